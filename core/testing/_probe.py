"""What a check is, and how it states what it expects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from core._runtime import Runtime


@frozen
class Probe:
    """A failed expectation is noted and does not raise, so that the ranks stay in step."""

    rt: Runtime
    problems: list[str]

    def expect(self, what: str, got: Any, expected: Any) -> None:
        if isinstance(expected, Tensor):
            same = isinstance(got, Tensor) and (got.dtype, got.shape) == (expected.dtype, expected.shape)
            same = same and torch.equal(got.detach().cpu(), expected)
        else:
            same = got == expected
        if not same:
            self.problems.append(f"Expected {what} to be {_shown(expected)}, but got {_shown(got)}.")

    def expect_near(self, what: str, got: Tensor, expected: Tensor) -> None:
        """Equal as far as the precision allows, measured against the size of the whole."""
        got, expected = got.detach().cpu().double(), expected.detach().double()
        allowed = {"64": 1e-9, "32": 1e-3}.get(self.rt.precision, 0.1)
        if not (error := float((got - expected).norm() / expected.norm())) <= allowed:
            self.problems.append(
                f"Expected {what} to be within {allowed:g} of plain PyTorch's, {_shown(expected.float())}, but got "
                f"{_shown(got.float())}: off by {error:.2g}, and {got.norm() / expected.norm():.3g} times as large."
            )


def _shown(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    numbers = [f"{number:.4g}" for number in value.detach().cpu().reshape(-1)[:6].tolist()] + ["..."] * (
        value.numel() > 6
    )
    return f"[{', '.join(numbers)}] ({str(value.dtype).removeprefix('torch.')}, shape {tuple(value.shape)})"


@frozen
class Check:
    run: Callable[[Probe], None]
    look_at: str
    precisions: tuple[str, ...] | None = ()  # besides the first that is checked; None is all
    only: bool = False  # not at the first, unless it is among them

    @property
    def name(self) -> str:
        return self.run.__name__

    def applies(self, precision: str, first: bool) -> bool:
        return self.precisions is None or precision in self.precisions or (first and not self.only)
