"""Loss scaling for float16.

torch's GradScaler keeps its state by optimizer, and raises or goes wrong when a step is dropped after clipping, when
two optimizers share a backward, or with a closure. Here all gradients are unscaled together, once, and the scale
changes at that moment, by GradScaler's own rule.
"""

from __future__ import annotations

from attrs import define

GROWTH_INTERVAL = 2000
SMALLEST_SCALE = 2.0**-14


@define
class LossScale:
    value: float
    clean_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value = max(self.value / 2, SMALLEST_SCALE)
        elif self.clean_steps == GROWTH_INTERVAL:
            self.value, self.clean_steps = self.value * 2, 0
