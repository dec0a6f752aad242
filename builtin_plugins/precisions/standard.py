"""Full, mixed and half precision, on each accelerator that declares them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    import torch

# The dtype of the weights, that of autocast, and a description.
_KINDS = {
    "32": (None, None, "the model's own dtypes"),
    "64": ("float64", None, "weights and inputs in float64"),
    "bf16-mixed": (None, "bfloat16", "autocast to bfloat16"),
    "16-mixed": (None, "float16", "autocast to float16, with a loss scale"),
    "bf16-true": ("bfloat16", None, "weights and inputs in bfloat16"),
    "16-true": ("float16", None, "weights and inputs in float16"),
}


class Standard(core.Precision):
    def __init__(self, config: core.Config, accelerator: core.Accelerator, name: str) -> None:
        super().__init__(config, accelerator)
        self.name, (self.dtype, self.autocast_dtype, _) = name, _KINDS[name]
        self.loss_scale = 2.0**16 if name == "16-mixed" else None

    def check(self, device: torch.device) -> None:
        self.accelerator.check_precision(self.name, device)


@core.hookimpl
def create_precision(config: core.Config, accelerator: core.Accelerator) -> list[core.Offer | core.Decline]:
    def answer(name: str) -> core.Offer | core.Decline:
        try:
            accelerator.check_precision(name)
        except core.CoreError as error:
            return core.Decline(name, str(error))
        return core.Offer(name, 0, partial(Standard, config, accelerator, name), _KINDS[name][2])

    return list(map(answer, _KINDS))
