"""Small numbers that stand for large values, for ranks to compare."""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# How many numbers are widened to int64 at a time. Small chunks take less memory; a device prefers few kernels.
_CPU_CHUNK, _DEVICE_CHUNK = 2**16, 2**20
INTERVAL = 256
# A tensor with more numbers has the checksum 0. Only `core plan` sets this, since its large tensors hold no real ones.
LONGEST: int | None = None


def is_due(step: int) -> bool:
    """Tell whether to compare: at steps 1, 2, 4, 8 and so on, and from `INTERVAL` on at its multiples."""
    return step % INTERVAL == 0 or step & (step - 1) == 0


@torch.no_grad()
def checksum(tensor: Tensor) -> Tensor:
    """Sum a tensor's bits on its device. Integers add up alike in any order, and so on any hardware."""
    if LONGEST and tensor.numel() > LONGEST:
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    flat = tensor.detach().to_dense().resolve_conj().contiguous().reshape(-1)
    bits = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    bits = bits.view(_INTEGERS[bits.element_size()])
    total = bits.new_zeros((), dtype=torch.int64)
    size = _CPU_CHUNK if bits.is_cpu else _DEVICE_CHUNK
    # Each place has an odd factor of its own, so that one change, or a swap, cannot cancel out.
    factors = torch.ones_like(bits[:size], dtype=torch.int64).cumsum(0) * 2 + 1
    for chunk in bits.split(size):
        total = total + (chunk.long() * factors[: len(chunk)]).sum()
        factors += 2 * size
    return total


def _on_host(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    summed: Callable[[Tensor], int]

    def persistent_id(self, item: object) -> Any:
        if isinstance(item, Tensor):  # its pickle holds an address
            return tuple(item.shape), self.summed(item)
        if isinstance(item, set | frozenset):  # its order differs from one process to the next
            return sorted(digest(each) for each in item)
        return getattr(item, "__qualname__", "") if isinstance(item, type) else None


def digest(value: Any, summed: Callable[[Tensor], int] = _on_host) -> tuple[int, bool]:
    """Hash any value, alike in every process. Also returns whether all of it could be read, which takes pickling."""
    pickler = _Pickler(body := io.BytesIO())
    pickler.summed = summed
    pickler.fast = True  # so that it does not matter which of the equal parts are one object
    is_whole = False
    with contextlib.suppress(pickle.PicklingError, TypeError, ValueError, RecursionError, RuntimeError):
        pickler.dump(value)
        is_whole = True
    return int.from_bytes(hashlib.blake2b(body.getvalue(), digest_size=7).digest(), "little"), is_whole
