"""What a check is, and how it states what it expects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen
from torch import Tensor

from core._runtime import Runtime


@frozen
class Problem:
    text: str
    look_at: str | None = None  # what would mend it, where that is known more closely than for the whole check


@frozen
class Probe:
    """A failed expectation is noted and does not raise, so that the ranks stay in step."""

    rt: Runtime
    problems: list[Problem]

    def expect(self, what: str, got: Any, expected: Any, look_at: str | None = None) -> None:
        if isinstance(expected, Tensor):
            is_alike = isinstance(got, Tensor) and (got.dtype, got.shape) == (expected.dtype, expected.shape)
        else:
            is_alike = got == expected
        if not is_alike:
            self.problems.append(Problem(f"Expected {what} to be {_shown(expected)}, but got {_shown(got)}.", look_at))
        elif isinstance(expected, Tensor) and (differs := (got := got.detach().cpu()) != expected).any():
            text = f"Expected {what} to be exact, but {_first_of(differs, got, expected)}."
            self.problems.append(Problem(text, look_at))

    def expect_near(self, what: str, got: Tensor, expected: Tensor) -> None:
        """Equal as far as the precision allows, measured against the size of the whole."""
        got, expected = got.detach().cpu().double(), expected.detach().double()
        allowed = {"64": 1e-9, "32": 1e-3}.get(self.rt.precision, 0.1)
        if not (error := float((got - expected).norm() / expected.norm())) <= allowed:
            # Where the whole is off by more than is allowed, so is some element, measured against the typical one.
            differs = ~((got - expected).abs() <= allowed * expected.square().mean().sqrt())
            self.problems.append(
                Problem(
                    f"Expected {what} to be within {allowed:g} of plain PyTorch's, but it is off by {error:.2g}, and "
                    f"{got.norm() / expected.norm():.3g} times as large: {_first_of(differs, got, expected)}."
                )
            )


def _first_of(differs: Tensor, got: Tensor, expected: Tensor) -> str:
    """Word the first element that differs, with all its digits."""
    at = tuple(next(iter(differs.nonzero().tolist()), [0] * differs.dim()))
    return (
        f"element {list(at)} is {got[at].item()!r} and should be {expected[at].item()!r} ({int(differs.sum())} of "
        f"{differs.numel()} differ, in {str(got.dtype).removeprefix('torch.')})"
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
