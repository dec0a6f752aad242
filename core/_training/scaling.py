"""Loss scaling for float16, by the rule of torch's GradScaler.

GradScaler itself raises or goes wrong when a step is dropped after clipping, when two optimizers share a backward, or
with a closure, and it has to be told when a round of steps is over. Here a round begins with a backward.
"""

from __future__ import annotations

from core._contracts.errors import log

GROWTH_INTERVAL = 2000
SMALLEST_SCALE = 2.0**-14


class LossScale:
    def __init__(self, value: float) -> None:
        self.value, self.clean_steps, self.is_used = value, 0, False
        self._before: tuple[float, int] | None = None  # both, at the start of the round, until that has overflowed

    def restore(self, value: float, clean_steps: int) -> None:
        self.value, self.clean_steps, self._before = value, clean_steps, None

    def begin_round(self) -> float:
        self._before, self.is_used = (self.value, self.clean_steps), True
        return self.value

    def judge(self, overflowed: bool) -> None:
        """Move the scale. It moves once in a round, however many optimizers step."""
        if self._before is None:
            return
        value, clean_steps = self._before
        if overflowed:
            self.value, self.clean_steps, self._before = max(value / 2, SMALLEST_SCALE), 0, None
            log("The gradients have overflowed, and the loss scale falls to %g", self.value)
        elif clean_steps + 1 == GROWTH_INTERVAL:
            self.value, self.clean_steps = value * 2, 0
        else:
            self.clean_steps = clean_steps + 1
