"""An all-to-all of parts whose lengths differ, which autograd can follow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from attrs import frozen
from torch import Tensor

from core._contracts.errors import CoreError
from core._contracts.values import Group
from core._distributed.communicator import Communicator
from core._utils.seeds import derive


@frozen
class _Route:
    """How many numbers this rank sends to each member, and gets from each. `sizes` has those between any two."""

    comm: Communicator
    group: Group | None
    sent: list[int]
    received: list[int]
    sizes: set[int]

    def carry(self, flat: Tensor) -> Tensor:
        if len(self.sent) == 1 or self.sizes == {0}:
            return flat.clone()
        if len(self.sizes) == 1:
            return self.comm.strategy.all_to_all(flat, self.group)
        return self.comm.strategy.all_to_all_uneven(flat, self.sent, self.received, self.group)


class _Exchange(torch.autograd.Function):
    """Sends the parts of a flat tensor along a route. Their gradients come back the same way."""

    @staticmethod
    def forward(context: Any, flat: Tensor, route: _Route) -> Tensor:
        context.route = route
        context.save_for_backward(flat.new_empty(0))
        return route.carry(flat.detach().contiguous()).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Inside a checkpoint, reading this runs the forward's collectives again. A rank that has saved nothing else
        # there would otherwise come to them later than the others.
        _ = context.saved_tensors
        back = attrs.evolve(context.route, sent=context.route.received, received=context.route.sent)
        return _Exchange.apply(gradient, back), None  # type: ignore[no-untyped-call]


def exchange_parts(comm: Communicator, parts: Sequence[Tensor], dim: int, group: Group | None) -> list[Tensor]:
    """Send `parts[i]` to the i-th member, and return what each has sent. They may differ in their lengths along `dim`.

    If gradients are recorded, the results need them on every rank, since another rank's input may.
    """
    lengths = [part.shape[dim] if -part.dim() <= dim < part.dim() else -1 for part in parts]
    moved = [part.movedim(dim, 0) for part, length in zip(parts, lengths, strict=True) if length >= 0]
    kinds = {(tuple(part.shape[1:]), part.dtype) for part in moved}
    is_valid = len(kinds) == 1 and len(moved) == len(parts) == comm.size(group)
    # A rank whose own parts do not fit takes part too, so that all of them raise.
    rows = comm.gather_integers([derive(*kinds), *lengths] if is_valid else [-1] * (comm.size(group) + 1), group)
    if not is_valid or any(row[0] != rows[0][0] for row in rows):
        ours = ", ".join(dict.fromkeys(f"{part.dtype} {tuple(part.shape)}" for part in parts))
        raise CoreError(
            f"all_to_all needs one part for each of the {len(rows)} ranks, from each of them, and the parts may "
            f"differ in dimension {dim} only. Rank {comm.rank} has {len(parts)}, with {ours or 'no shape'}. Give all "
            "parts on all ranks one dtype and the same other sizes, also the empty ones, as x[:0] has."
        )
    shape, place = moved[0].shape[1:], group.ranks.index(comm.rank) if group else comm.rank
    arriving, unit = [row[1 + place] for row in rows], math.prod(shape)
    sent, received = ([unit * length for length in each] for each in (lengths, arriving))
    route = _Route(comm, group, sent, received, {unit * length for row in rows for length in row[1:]})
    flat = comm.pack(moved)
    if torch.is_grad_enabled() and not flat.requires_grad and (flat.is_floating_point() or flat.is_complex()):
        flat = flat.detach().requires_grad_()
    result = _Exchange.apply(flat, route).to(parts[0].device)  # type: ignore[no-untyped-call]
    # Copies, since autograd refuses a write in place to one of the views that `split` returns.
    pieces = result.reshape(sum(arriving), *shape).split(arriving)
    return [piece.movedim(0, dim).clone(memory_format=torch.contiguous_format) for piece in pieces]
