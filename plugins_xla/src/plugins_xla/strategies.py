"""The strategies with one rank: `xla_single` and `xla_spmd`."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import core
from plugins_xla.accelerator import Xla

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class XlaStrategy(core.Strategy):
    accelerator: Xla

    def prepare_model(self, model: Module) -> Module:
        if self.accelerator.runtime == "TPU" and self.config.precision == "32":
            from torch_xla import backends

            if backends.get_mat_mul_precision() == "default":  # which multiplies float32 in bfloat16
                backends.set_mat_mul_precision("highest")
        return model

    def require_all_devices(self) -> None:
        asked, present = self.config.device_count or 1, self.accelerator.device_count()
        if asked != present:
            raise core.CoreError(
                f"{self.name} uses all {present} XLA devices of a host, but devices={self.config.devices or 1!r} asks "
                f"for {asked}. Ask for {present}, or hide the others with TPU_VISIBLE_CHIPS or CPU_NUM_DEVICES."
            )


class XlaSingle(XlaStrategy):
    name = "xla_single"


class XlaSpmd(XlaStrategy):
    """The compiler divides the work and averages the gradients, so to the runtime this is one large device."""

    name = "xla_spmd"

    def __init__(self, config: core.Config, accelerator: core.Accelerator, environment: core.Environment) -> None:
        super().__init__(config, accelerator, environment)
        self.devices_per_rank = config.device_count or 1

    def option_names(self) -> Collection[str]:
        return ("shard_parameters",)

    def setup(self) -> None:
        self.accelerator.load(self.config.devices)
        self.require_all_devices()
        from torch_xla import runtime
        from torch_xla.distributed import spmd

        if not runtime.is_spmd():
            runtime.use_spmd()
        if runtime.process_count() > 1:
            raise core.CoreError("xla_spmd drives one host, and this is a pod. Use `core run --strategy xla_parallel`.")
        super().setup()
        self._mesh = spmd.Mesh(range(self.devices_per_rank), (self.devices_per_rank,), ("data",))

    def _shard(self, tensor: Tensor, dimension: int) -> None:
        from torch_xla.distributed import spmd

        spmd.mark_sharding(tensor, self._mesh, tuple("data" if at == dimension else None for at in range(tensor.dim())))

    def place_batch(self, tensor: Tensor) -> Tensor:
        placed = super().place_batch(tensor)
        # The compiler aborts on some uneven shards, so a short last batch is computed whole on every device.
        if placed is not tensor and placed.dim() and placed.numel() and len(placed) % self.devices_per_rank == 0:
            self._shard(placed, 0)
        return placed

    def prepare_model(self, model: Module) -> Module:
        for parameter in model.parameters() if self.options.get("shard_parameters") else ():
            if even := [size for size in parameter.shape if size and size % self.devices_per_rank == 0]:
                self._shard(parameter, parameter.shape.index(max(even)))
        return super().prepare_model(model)
