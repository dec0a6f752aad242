"""`backward(count=)`: keep the gradients at the exact mean over everything that was counted since the last step.

The total is known only at the step. Rather than add up sums, which could overflow float16 and would mislead whoever
reads `.grad`, each call shrinks what is there and adds its own share. Between two exchanges a rank's gradients are a
mean over `shared / ranks + local` items: its part of what all ranks know of, and what it has counted alone since.
The counts are tensors on the device, and nothing here reads one.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch
from attrs import define, field
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards, gradients_of
from core._utils.graphs import nodes_of

_LIMIT = 2**40
_CURE = "Give the number of samples or tokens that the loss is the mean of, such as (labels != -100).sum()."


@define(eq=False)
class Count:
    """What has been counted into one set's gradients.

    Attributes:
        calls: How many counted calls there were. Sets with equally many have the same total.
        closed: A call without a count has been added.
        edited: The script has written to the gradients.
        base: By the id of the parameter, a gradient that is no part of the mean.
    """

    shared: Tensor
    local: Tensor
    calls: float = 0
    closed: bool = False
    edited: bool = False
    base: dict[int, Tensor] = field(factory=dict)

    def record(self) -> dict[str, int]:
        """For a checkpoint, which holds the base beside the gradients."""
        return {"shared": int(self.shared), "local": int(self.local), "closed": self.closed, "edited": self.edited}

    def copy(self) -> Count:
        return attrs.evolve(self, base={key: each.clone() for key, each in self.base.items()})


Counted = Sequence[tuple[Count | None, list[Tensor]]]


class Counter:
    """The arithmetic, among the ranks that average gradients. Totals are in units of 1 / ranks, so they are whole."""

    def __init__(self, comm: Communicator, shards: Shards) -> None:
        self._comm, self._shards = comm, shards
        self._invalid: Tensor | None = None

    def number(self, value: int) -> Tensor:
        return self._comm.strategy.accelerator.transfer(torch.tensor(value, device="cpu"), self._comm.device)

    def accept(self, count: Any, may_wait: bool) -> int | Tensor:
        """A whole number. Unless we `may_wait` for the device, one that lies there is judged by a later `check`."""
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
        """Start to count into gradients. Those of the parameters `leftovers` are there already."""
        count = Count(zero := self.number(0), zero)
        self.keep_apart(count, leftovers)
        return count

    def keep_apart(self, count: Count, parameters: list[Tensor]) -> None:
        count.base |= {id(each): each.grad.detach().clone() for each in parameters if each.grad is not None}

    @contextmanager
    def adding(self, sets: Counted, stepped: Sequence[int], number: Tensor, exchange: bool) -> Iterator[Tensor]:
        """Around one counted backward. Yields the weight of its loss. `stepped` says which sets have an optimizer."""
        before = self._totals(sets)
        for count, _ in sets:
            assert count is not None
            count.local, count.calls = count.local + number, count.calls + 1
        after = self._exchange(sets) if exchange else self._totals(sets)
        # One backward has one weight, so sets with different totals share a unit while it runs.
        dtype = _ratio_dtype(sets)
        unit = torch.stack([after[at] for at in stepped or range(len(sets))]).max().clamp(min=1).to(dtype)
        first, *others = [count.calls for count, parameters in sets if count and parameters] or [0]
        alike = all(calls == first for calls in others)
        during = None if alike else torch.where(after > 0, after.to(dtype) / unit, 1)
        self._rescale(sets, before.to(dtype) / unit, during)
        try:
            yield (number * self._comm.world_size).to(dtype) / unit
        finally:
            for at, (_, parameters) in enumerate(sets if during is not None else ()):
                assert during is not None
                self._shards.multiply(gradients_of(parameters), 1 / during[at])

    def share(self, sets: Counted) -> None:
        """Weigh the ranks' gradients so that their plain mean is the mean over all that they have counted."""
        before, dtype = self._totals(sets), _ratio_dtype(sets)
        after = self._exchange(sets)
        self._rescale(sets, torch.where(after > 0, before.to(dtype) / after.clamp(min=1).to(dtype), 1), None)

    def _totals(self, sets: Counted) -> Tensor:
        ranks = self._comm.world_size
        return torch.stack([count.shared + count.local * ranks if count else self.number(0) for count, _ in sets])

    def _exchange(self, sets: Counted) -> Tensor:
        totals = self._comm.reduce(self._totals(sets), "sum", None) // self._comm.world_size
        for (count, _), total in zip(sets, totals.unbind(), strict=True):
            if count:
                count.shared, count.local = total, torch.zeros_like(total)
        return totals

    @torch.no_grad()
    def _rescale(self, sets: Counted, of_mean: Tensor, of_base: Tensor | None) -> None:
        local = self._shards.local
        for at, (count, parameters) in enumerate(sets):
            if count is None:
                continue
            based = [
                pair
                for each in (parameters if count.base else ())
                if each.grad is not None and id(each) in count.base
                for pair in zip(local([each.grad]), local([count.base[id(each)]]), strict=True)
            ]
            for gradient, base in based:
                gradient.sub_(base)
            self._shards.multiply(gradients_of(parameters), of_mean[at])
            for gradient, base in based:
                gradient.add_(base if of_base is None else base * of_base[at])


def _ratio_dtype(sets: Counted) -> torch.dtype:
    """Not every device has float64."""
    dtypes = {each.dtype for _, parameters in sets for each in parameters}
    return torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32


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
