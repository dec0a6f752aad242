"""Loss scaling for float16.

torch's GradScaler keeps its state by optimizer, and raises or goes wrong when a step is dropped after clipping, when
two optimizers share a backward, or with a closure. Here all gradients are unscaled together, once, and the scale
changes at that moment, by GradScaler's own rule.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from attrs import define
from torch import Tensor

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


@torch.no_grad()
def multiply(tensors: Sequence[Tensor], factor: float) -> None:
    if tensors and factor != 1:
        torch._foreach_mul_(list(tensors), factor)


@torch.no_grad()
def all_finite(tensors: Sequence[Tensor]) -> bool:
    """One wait for the device, however many tensors there are."""
    values = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    values = [tensor for tensor in values if tensor.numel()]
    return not values or bool(torch.nn.utils.get_total_norm(values, torch.inf).isfinite())
