"""Average a large model's gradients after its backward, with all exchanges under way together, as DDP's are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import core

# A gradient of this size is averaged where it lies. The smaller ones are packed, to save exchanges.
IN_PLACE_BYTES = 2**20


@torch.no_grad()
def average_together(parameters: Sequence[Tensor], strategy: core.Strategy) -> bool:
    """Returns `False`, and changes nothing, if a gradient is missing or unusual on any rank."""
    gradients = [each.grad for each in parameters if each.grad is not None and _is_plain(each.grad, strategy.device)]
    large = [each for each in gradients if each.nbytes >= IN_PLACE_BYTES]
    # Autograd can give two parameters views of one tensor, which two exchanges must not write at once.
    are_apart = len({each.untyped_storage().data_ptr() for each in large}) == len(large)
    if b"\0" in strategy.all_gather_bytes(bytes([len(gradients) == len(parameters) and are_apart]), None):
        return False
    small: dict[torch.dtype, list[Tensor]] = {}
    for each in gradients:
        if each.nbytes < IN_PLACE_BYTES:
            small.setdefault(each.dtype, []).append(each.view(-1))
    packs = [torch.cat(parts) for parts in small.values()]
    ranks = strategy.environment.world_size
    for exchange in [dist.all_reduce(each.div_(ranks), async_op=True) for each in (*large, *packs)]:
        exchange.wait()
    for pack, parts in zip(packs, small.values(), strict=True):
        for part, mean in zip(parts, pack.split([each.numel() for each in parts]), strict=True):
            part.copy_(mean)
    return True


def _is_plain(gradient: Tensor, device: torch.device) -> bool:
    is_dense = gradient.layout is torch.strided and gradient.is_contiguous()
    return is_dense and gradient.is_floating_point() and not gradient.is_neg() and gradient.device == device
