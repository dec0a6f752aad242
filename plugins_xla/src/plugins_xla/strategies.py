"""The strategies with one rank: `xla_single` and `xla_spmd`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import core
from plugins_xla import compat, host
from plugins_xla.accelerator import Xla, import_xla

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

_ONE_CHIP = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}
_NOT_ON_A_POD = (
    f"xla_spmd drives one host, and this is a pod. Use `core run --strategy xla_parallel`. {host.FOR_SHARDS}"
)
FEWER_CHIPS = (
    "give xla_spmd some chips: TPU_VISIBLE_CHIPS=0,1 TPU_CHIPS_PER_PROCESS_BOUNDS=1,2,1 TPU_PROCESS_BOUNDS=1,1,1"
)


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
            fewer = f"set {self.accelerator.runtime}_NUM_DEVICES" if self.accelerator.runtime != "TPU" else FEWER_CHIPS
            raise core.CoreError(
                f"{self.name} uses all {present} XLA devices of a host, but devices={self.config.devices or 1!r} asks "
                f"for {asked}. Ask for {present}, or {fewer}."
            )

    def load(self) -> None:
        """Import torch_xla and say how its runtime is to start, which it does at the first use of a device."""
        self.accelerator.load(self.config.devices)

    def launch(self, job: core.Job) -> None:
        """Run the script, and start XLA's runtime before its first backward, which may come before the Runtime.

        autograd serves only the devices that exist then. The runtime is not started sooner, since the script may still
        set variables for it.
        """
        import torch

        originals = {name: getattr(torch.autograd, name) for name in ("backward", "grad")}

        def first_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            vars(torch.autograd).update(originals)
            if not Xla.has_started:
                self.load()
                Xla.has_started = bool(import_xla().devices())
            return function(*args, **kwargs)

        vars(torch.autograd).update({name: wraps(each)(partial(first_call, each)) for name, each in originals.items()})
        super().launch(job)


class XlaSingle(XlaStrategy):
    name = "xla_single"
    _chip: int | None = None  # the one that this process holds. XLA's runtime lasts as long as the process

    def load(self) -> None:
        """Start XLA on one chip. Left to itself, libtpu takes all chips, and on a pod waits for the other hosts."""
        xla = self.accelerator.load(self.config.devices)
        if self.accelerator.runtime != "TPU" or host.visible_chips() or XlaSingle._chip is not None:
            return
        chip = super().device_indices()[0] // host.chips()[0]
        ours = {name: value for name, value in _ONE_CHIP.items() if name not in os.environ}
        os.environ.update(ours := {"TPU_VISIBLE_CHIPS": str(chip), **ours})
        try:
            if len(xla.devices()) == host.chips()[0]:  # else the script had started the runtime itself
                XlaSingle._chip = chip
        finally:
            for name in ours:  # a process that this one starts must see all chips again
                del os.environ[name]

    def device_indices(self) -> tuple[int, ...]:
        if XlaSingle._chip is None:
            return super().device_indices()
        chip, index = divmod(super().device_indices()[0], host.chips()[0])
        if chip != XlaSingle._chip:
            raise core.CoreError(f"This process holds chip {XlaSingle._chip}, and cannot change. Start a new one.")
        return (index,)

    def setup(self) -> None:
        if host.is_pod() and not self.config.strategy and self.config.environment != "local":
            raise core.CoreError(
                "This host is one of a TPU pod, and this process would train alone, on one device. Start `core run "
                "SCRIPT` on every host. If it is meant to train alone, ask for strategy='xla_single'."
            )
        self.load()
        super().setup()


class XlaSpmd(XlaStrategy):
    """The compiler divides the work and averages the gradients, so to the runtime this is one large device."""

    name = "xla_spmd"
    axes = ("replicate", "shard", "tensor")

    def __init__(self, config: core.Config, accelerator: core.Accelerator, environment: core.Environment) -> None:
        super().__init__(config, accelerator, environment)
        self.devices_per_rank = config.device_count or 1
        self._plan: Mapping[str, Any] | None = {}  # of the model that is being prepared

    def load(self) -> None:
        if host.is_pod():  # its runtime would wait for the other hosts
            raise core.CoreError(_NOT_ON_A_POD)
        super().load()
        self.require_all_devices()
        from torch_xla import runtime

        if not runtime.is_spmd():
            runtime.use_spmd()

    def setup(self) -> None:
        self.load()
        from torch_xla import runtime
        from torch_xla.distributed import spmd

        if runtime.process_count() > 1:
            raise core.CoreError(_NOT_ON_A_POD)
        super().setup()
        sizes = self.config.mesh or {"replicate": self.devices_per_rank}
        self._sizes = {axis: sizes.get(axis, 1) for axis in self.axes}
        self._mesh = spmd.Mesh(range(self.devices_per_rank), tuple(self._sizes.values()), tuple(self._sizes))

    def _mark(self, tensor: Tensor, axes: Mapping[int, Any]) -> None:
        """Mark a tensor as split. `axes` maps some of its dimensions to axes of the mesh."""
        from torch_xla.distributed import spmd

        spmd.mark_sharding(tensor, self._mesh, tuple(axes.get(at) for at in range(tensor.dim())))

    def place_batch(self, tensor: Tensor) -> Tensor:
        placed, replicas = super().place_batch(tensor), self._sizes["replicate"] * self._sizes["shard"]
        # The compiler aborts on some uneven shards, so a short last batch is computed whole on every device.
        if placed is not tensor and placed.dim() and placed.numel() and replicas > 1 and len(placed) % replicas == 0:
            self._mark(placed, {0: ("replicate", "shard")})
        return placed

    def place_like(self, tensor: Tensor, like: Tensor) -> Tensor:
        placed = super().place_like(tensor, like)  # nothing is sent before its first use or its mark
        if compat.is_split(like):
            compat.split_like(placed, like)
        return placed

    def to_host(self, tensor: Tensor) -> Tensor:
        """Join the devices' parts on the host. `cpu()` would compile a graph that gathers them, at every call."""
        import torch
        from torch_xla.core import xla_model
        from torch_xla.distributed import spmd

        xla_model.wait_device_ops()  # the last step may still be running, and its parts cannot be read before it ends
        if not compat.is_split(tensor) or compat.is_pending(tensor):
            return super().to_host(tensor)
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for shard in spmd.XLAShardedTensor(tensor).local_shards:
            if shard.replica_id == 0:
                part = whole[tuple(shard.indices)]
                part.copy_(shard.data[tuple(map(slice, part.shape))])  # an uneven shard is padded
        return whole

    def use_plan(self, model: Module, plan: Mapping[str, Any] | None) -> None:
        for path, style in (plan or {}).items():
            if not isinstance(style, str):
                raise core.CoreError(
                    f"The plan's style for {path} is a {type(style).__name__}, which is for torch.distributed. "
                    "On xla_spmd give 'column', 'row' or 'whole', which work on every back end."
                )
        self._plan = plan

    def prepare_model(self, model: Module) -> Module:
        """Mark how the weights are split. The compiler adds the collectives, so the marks change no result."""
        split, shards = _split_dimensions(model, self._plan or {}), self._sizes["shard"]
        for parameter in () if self._plan is None else model.parameters():
            axes: dict[int, Any] = {split[id(parameter)]: "tensor"} if id(parameter) in split else {}
            free = [at for at, size in enumerate(parameter.shape) if at not in axes and size and size % shards == 0]
            if shards > 1 and free:
                axes[max(free, key=parameter.size)] = "shard"
            if axes:
                self._mark(parameter, axes)
        return super().prepare_model(model)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Split the state that the optimizer has brought along, as it does when it was loaded before `prepare`."""
        for parameter in (
            each for group in optimizer.param_groups for each in group["params"] if compat.is_split(each)
        ):
            for value in optimizer.state.get(parameter, {}).values():
                is_alike = getattr(value, "shape", None) == parameter.shape and value.device == parameter.device
                if is_alike and not compat.is_split(value):
                    compat.split_like(value, parameter)


def _split_dimensions(model: Module, plan: Mapping[str, str]) -> dict[int, int]:
    """Map the id of each parameter that the plan splits to the dimension. A `Linear` holds its matrix transposed."""
    from torch import nn

    found = {}
    for path, style in plan.items():
        layer = model.get_submodule(path)
        found[id(layer.weight)] = int((style == "column") == isinstance(layer, nn.Embedding))
        if style == "column" and getattr(layer, "bias", None) is not None:
            found[id(layer.bias)] = 0
    return found
