"""Take a call of an experts module apart into one row for each choice of an expert, and put the results together."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from attrs import frozen
from torch import Tensor

from builtin_plugins.splits.calls import Call


@frozen
class Choices:
    """The arguments of one call, as a row for each choice of an expert.

    Attributes:
        leading: The dimensions that count tokens.
        each: `(k,)` if a token makes k choices, and `()` if it has no such dimension.
        at: The position of the experts' numbers among the call's tensors.
        by_choice: For each of those tensors, whether it has an entry for each choice, and not one for each token.
    """

    call: Call
    leading: tuple[int, ...]
    each: tuple[int, ...]
    at: int
    by_choice: list[bool]

    @classmethod
    def of(cls, call: Call) -> Choices | None:
        tensors = call.tensors
        numbers = [at for at, each in enumerate(tensors) if each.dtype in (torch.int32, torch.int64)]
        floats = [each for each in tensors if each.is_floating_point()]
        if len(numbers) != 1 or not floats:
            return None
        leading, shape = tuple(floats[0].shape[:-1]), tuple(tensors[numbers[0]].shape)
        if (
            not leading
            or len(shape) > len(leading) + 1
            or any(each.shape[: len(leading)] != leading for each in tensors)
        ):
            return None
        by_choice = [each is not floats[0] and each.shape == shape for each in tensors]
        return cls(call, leading, shape[len(leading) :], numbers[0], by_choice)

    def rows(self) -> list[Tensor]:
        return [
            each.reshape(-1)
            if flag
            else each.flatten(0, len(self.leading) - 1).repeat_interleave(math.prod(self.each), 0)
            for each, flag in zip(self.call.tensors, self.by_choice, strict=True)
        ]

    def run(self, rows: Sequence[Tensor]) -> Tensor:
        """Call the module on rows, each of which is a token with one choice. Returns a row for each."""
        count = len(rows[0])
        leading = (*[1] * (len(self.leading) - 1), count)
        shapes = [
            [1] * len(self.each) if flag else each.shape[1:] for each, flag in zip(rows, self.by_choice, strict=True)
        ]
        output = self.call.run(each.view(*leading, *shape) for each, shape in zip(rows, shapes, strict=True))
        if not isinstance(output, Tensor) or output.shape[: len(leading)] != leading:
            raise TypeError("it does not return one tensor with a row for each token")
        return output.flatten(0, len(leading) - 1)

    def weights_at(self) -> int | None:
        """Find the position of the router's weights among the call's tensors."""
        found = [at for at, each in enumerate(self.call.tensors) if self.by_choice[at] and each.is_floating_point()]
        return found[0] if len(found) == 1 else None

    def combine(self, rows: Tensor, weighs: bool) -> Tensor:
        """Join the module's results. With `weighs` it has had ones for the router's weights, which apply here."""
        dtype = rows.dtype
        if weighs and (at := self.weights_at()) is not None:
            rows = rows * self.call.tensors[at].reshape(-1, *[1] * (rows.dim() - 1))
        if self.each and rows.dim() == 2:
            return rows.view(*self.leading, *self.each, rows.size(-1)).sum(-2).to(dtype)
        return rows.view(*self.leading, *self.each, *rows.shape[1 + len(self.each) :]).to(dtype)
