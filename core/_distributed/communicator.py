"""Exchange lists of tensors, packed into one flat buffer per dtype."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from core._contracts.strategy import Strategy
from core._contracts.values import Group
from core._utils.trees import flatten, unflatten

# Packing copies. Above this size the copy costs more than one more exchange, and malloc gets fresh pages for each.
PACK_BYTES = 25 * 2**20


def packs(tensors: Sequence[Tensor], limit: float = float("inf")) -> Iterator[list[int]]:
    """Positions of the tensors that travel together: one dtype, and `limit` bytes at most. A larger one goes alone."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_dtype.setdefault(tensor.dtype, []).append(position)
    for dtype, positions in by_dtype.items():
        start = size = 0
        for end, position in enumerate(positions):
            size += (own := tensors[position].numel() * dtype.itemsize)
            if size > limit and end > start:
                yield positions[start:end]
                start, size = end, own
        yield positions[start:]


class Communicator:
    """The strategy's flat collectives, for lists. Results are new tensors, on the devices of the inputs.

    One that `among` has made takes its `group` for the world: ranks count within it, and `None` stands for it.
    """

    def __init__(self, strategy: Strategy, group: Group | None = None) -> None:
        self.strategy, self.device, self.group = strategy, strategy.device, group
        rank = strategy.environment.global_rank
        self.rank = group.ranks.index(rank) if group else rank
        self.world_size = len(group.ranks) if group else strategy.environment.world_size
        self.is_global_zero = rank == 0

    def among(self, group: Group) -> Communicator:
        return Communicator(self.strategy, group)

    def plain(self, tree: Any) -> Any:
        """Gather the split activations in any nesting, before only some ranks read them. It may be a collective."""
        leaves = flatten(tree) if self.strategy.mesh else []
        wholes = [self.strategy.as_plain(each) if isinstance(each, Tensor) else each for each in leaves]
        return tree if all(map(operator.is_, leaves, wholes)) else unflatten(tree, wholes)

    def size(self, group: Group | None) -> int:
        return len(group.ranks) if group else self.world_size

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join tensors into a new flat one, on the device that sends."""
        if any(tensor.device != tensors[0].device for tensor in tensors):
            tensors = [tensor.to(self.device) for tensor in tensors]
        if all(tensor.dim() == 0 for tensor in tensors):
            return self.outgoing(torch.stack(list(tensors)))
        return self.outgoing(torch.cat([tensor.reshape(-1) for tensor in tensors]))

    def outgoing(self, tensor: Tensor) -> Tensor:
        """Move a tensor to our device. On one rank nothing is sent, so float64 stays off a device that may lack it."""
        is_double = self.world_size == 1 and tensor.dtype in (torch.float64, torch.complex128)
        return tensor if is_double and "64" not in self.strategy.accelerator.precisions else tensor.to(self.device)

    @staticmethod
    def unpack(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
        """Cut the last dimension of `flat` into the shapes of `like`."""
        if flat.dim() == 1 and all(tensor.dim() == 0 for tensor in like):
            parts: Sequence[Tensor] = flat.unbind()
        else:
            pieces = flat.split([tensor.numel() for tensor in like], dim=-1)
            parts = [piece.reshape((*flat.shape[:-1], *each.shape)) for piece, each in zip(pieces, like, strict=True)]
        device = flat.device
        return [part if each.device == device else part.to(each.device) for part, each in zip(parts, like, strict=True)]

    def exchange(self, tensors: Sequence[Tensor], collective: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Run `collective` once for each dtype."""
        results = list(tensors)
        for positions in packs(tensors):
            like = [tensors[position] for position in positions]
            for position, part in zip(positions, self.unpack(collective(self.pack(like)), like), strict=True):
                results[position] = part
        return results

    def gather(self, flat: Tensor, group: Group | None) -> Tensor:
        if self.size(group) == 1 or not flat.numel():
            return flat.repeat(self.size(group), 1)
        return self.strategy.all_gather(flat, group or self.group)

    def reduce(self, flat: Tensor, op: str, group: Group | None) -> Tensor:
        if self.size(group) == 1 or not flat.numel():
            return flat
        return self.strategy.all_reduce(flat, op, group or self.group)

    def broadcast(self, flat: Tensor, src: int, group: Group | None) -> Tensor:
        if self.size(group) == 1 or not flat.numel():
            return flat
        sent = flat if self.rank == src else flat.zero_()
        return self.strategy.broadcast(sent, self.group.ranks[src] if self.group else src, group or self.group)

    @torch.no_grad()
    def broadcast_into(self, tensors: Sequence[Tensor], src: int = 0, group: Group | None = None) -> None:
        for positions in packs(tensors, PACK_BYTES):
            like = [tensors[position] for position in positions]
            for tensor, part in zip(like, self.unpack(self.broadcast(self.pack(like), src, group), like), strict=True):
                tensor.copy_(part)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Gather each rank's `data`, of one length.

        Most strategies do this between the hosts, while the devices work on.
        """
        if self.world_size == 1 or not data:
            return [data] * self.world_size
        return self.strategy.all_gather_bytes(data, self.group)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return [any(column) for column in zip(*set(self.gather_bytes(bytes(flags))), strict=True)]

    def are_equal(self, digest: int) -> bool:
        """Tell whether all members have the same digest, of at most 63 bits."""
        return len(set(self.gather_bytes(digest.to_bytes(8, "little", signed=True)))) == 1

    def gather_integers(self, values: Sequence[int], group: Group | None = None) -> list[list[int]]:
        """Gather each member's `values`, of which all have equally many."""
        if group is None:
            return [array("q", row).tolist() for row in self.gather_bytes(array("q", values).tobytes())]
        return self.gather(torch.tensor(values, dtype=torch.int64).to(self.device), group).cpu().tolist()

    def announce(
        self, call: str, group: Group | None = None, tree: Any = None, free_dim: int | None = None, /, **options: Any
    ) -> None:
        """Announce a collective call of the user's. Only the communicator of `debug` does anything with that."""
