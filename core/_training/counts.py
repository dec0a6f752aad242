"""`backward(count=)`: keep the gradients at the exact mean over everything that was counted since the last step.

The total is known only at the step. Rather than add up sums, which could overflow float16 and would mislead whoever
reads `.grad`, each call shrinks what is there and adds its own share. Between two exchanges a rank's gradients are a
mean over `shared / ranks + local` items: its part of what all ranks know of, and what it has counted alone since.
The counts are tensors on the device, and nothing here reads one.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import torch
from attrs import frozen
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards, gradients_of
from core._utils.graphs import nodes_of

if TYPE_CHECKING:
    from core._training.states import GradientSet, Members

_LIMIT = 2**40
_CURE = "Give the number of samples or tokens that the loss is the mean of, such as (labels != -100).sum()."


@frozen(eq=False)
class Count:
    """What has been counted into one set's gradients. It `is_closed` once anything else has changed them."""

    shared: Tensor
    local: Tensor
    is_closed: bool = False


class Counter:
    """Does the arithmetic among the ranks that average gradients. Totals are in units of 1 / ranks, so they are whole.

    Attributes:
        base: By the id of the parameter, the gradient that was there before its first counted call.
        is_local: The ranks have counted apart, inside `no_sync`, so their gradients are means over different totals.
    """

    def __init__(self, comm: Communicator, shards: Shards) -> None:
        self._comm, self._shards = comm, shards
        self._invalid: Tensor | None = None
        self.base: dict[int, Tensor] = {}
        self.is_local = False

    def number(self, value: int) -> Tensor:
        return self._comm.strategy.accelerator.transfer(torch.tensor(value, device="cpu"), self._comm.device)

    def accept(self, count: Any, may_wait: bool) -> int | Tensor:
        """Check that `count` is a whole number. Unless we `may_wait`, one on the device is left to `check`."""
        is_single = hasattr(count, "item") and count.reshape(-1).shape == (1,)
        is_there = is_single and isinstance(count, Tensor) and count.device == self._comm.device
        if is_there and not may_wait and count.dtype != torch.bool and not count.is_complex():
            whole: Tensor = count.detach().reshape(()).long()
            invalid = (whole != count.reshape(())) | (whole < 0)
            self._invalid = invalid if self._invalid is None else self._invalid | invalid
            return whole.clamp(min=0)
        value = count.item() if is_single else count
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _LIMIT or value % 1:
            raise CoreError(f"count={reprlib.repr(count)} is not valid. {_CURE}")
        return int(value)

    def check(self) -> None:
        invalid, self._invalid = self._invalid, None
        if invalid is not None and invalid:
            raise CoreError(f"A count= of one of the last steps was negative or no whole number. {_CURE}")

    def open(self, leftovers: list[Tensor]) -> Count:
        """Start to count into a set. The gradients of the parameters `leftovers` are no part of the mean."""
        self.base |= {id(each): each.grad.detach().clone() for each in leftovers if each.grad is not None}
        return Count(zero := self.number(0), zero)

    def add(self, sets: Members, count: int | Tensor) -> tuple[Tensor, dict[GradientSet, Tensor]]:
        """Make room in the gradients for one more counted loss.

        Returns:
            The weight of that loss. Sets that step at different times need different weights, so it also returns, for
            each other set, by how much this one is too large.
        """
        number, before = count if isinstance(count, Tensor) else self.number(count), self._totals(sets)
        for each in sets:
            assert each.count is not None
            each.count = attrs.evolve(each.count, local=each.count.local + number)
        after = self._shrink(sets, before)
        totals = dict(zip(sets, after.clamp(min=1), strict=True))
        unit = totals.pop(max(sets, key=lambda each: bool(each.optimizers)))
        excess = {each: _ratio(total, unit, sets) for each, total in totals.items()}
        return _ratio(number * self._comm.world_size, unit, sets), excess

    def share(self, sets: Members) -> None:
        """Weigh the ranks' gradients so that their plain mean is the mean over all that they have counted."""
        if self.is_local:
            self.is_local = False
            self._shrink(sets, self._totals(sets))

    def _totals(self, sets: Members) -> Tensor:
        ranks, counts = self._comm.world_size, [each.count for each in sets]
        return torch.stack([each.shared + each.local * ranks if each else self.number(0) for each in counts])

    @torch.no_grad()
    def _shrink(self, sets: Members, before: Tensor) -> Tensor:
        """Turn means over the totals `before` into parts of means over the new totals, which it returns."""
        totals = self._totals(sets)
        if not self.is_local:
            totals = self._comm.reduce(totals, "sum", None) // self._comm.world_size
        for (each, members), total, kept in zip(sets.items(), totals, _ratio(before, totals, sets), strict=True):
            if each.count and not self.is_local:
                each.count = attrs.evolve(each.count, shared=total, local=torch.zeros_like(total))
            self._shards.multiply(gradients_of(members), kept)
            based = [parameter for parameter in members if id(parameter) in self.base]
            bases = self._shards.local(self.base[id(parameter)] for parameter in based)
            for gradient, base in zip(self._shards.local(gradients_of(based)), bases, strict=True):
                gradient.add_(base * (1 - kept).to(base.device))
        return totals


def _ratio(part: Tensor, whole: Tensor, sets: Members) -> Tensor:
    """Divide two totals, with 1 where `whole` is 0. Not every device has float64, so only such weights get it."""
    is_wide = any(each.dtype in (torch.float64, torch.complex128) for members in sets.values() for each in members)
    return torch.where(whole > 0, part.to(torch.float64 if is_wide else torch.float32) / whole, 1)


@contextmanager
def only_finite(loss: Tensor, weight: float | Tensor) -> Iterator[None]:
    """Let a loss of weight 0 add exact zeros, though 0 times its NaN is NaN.

    Its backward still has to run: other ranks' gradients may come through it, and they wait for its collectives.
    A weight on the device may be 0 at any step. For that one, only what leaves the graph is cleaned, which costs less.
    """
    is_zero = weight == 0

    def clean_all(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else _cleaned(each, is_zero) for each in gradients)

    with ExitStack() as hooks:
        for node in () if is_zero is False else nodes_of(loss):
            if is_zero is True or not node.next_functions or isinstance(node, torch.autograd.function.FunctionCtx):
                hooks.enter_context(node.register_prehook(clean_all))
        yield


def _cleaned(gradient: Tensor, is_zero: bool | Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        values = _cleaned(gradient.values(), is_zero)
        return torch.sparse_coo_tensor(gradient.indices(), values, gradient.shape, check_invariants=False)
    finite = gradient.nan_to_num(0, 0, 0)
    return torch.where(is_zero.to(gradient.device), finite, gradient) if isinstance(is_zero, Tensor) else finite
