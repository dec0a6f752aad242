"""The `dp` strategy: torch's DataParallel."""

from __future__ import annotations

from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    from torch.nn import Module


class Dp(core.Strategy):
    name = "dp"

    def __init__(self, config: core.Config, accelerator: core.Accelerator, environment: core.Environment) -> None:
        super().__init__(config, accelerator, environment)
        self.devices_per_rank = config.device_count or 1

    def prepare_model(self, model: Module) -> Module:
        from plugins_cuda.replicas import replicated

        return replicated(model, self.device_indices(), bf16=self.config.precision == "bf16-mixed")
