"""The `torch` accelerator: any device that `torch.accelerator` knows and no plugin covers."""

from __future__ import annotations

import contextlib
import platform
import runpy
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    import torch


def _sign_of_a_device() -> str | None:
    """Return a reason to import torch and ask it for a device, if there is one."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "this is a Mac with Apple silicon"
    # A build from source has no such suffix in its version as "+rocm".
    if (spec := find_spec("torch")) and spec.origin:
        with contextlib.suppress(OSError):
            build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
            if kind := next((each for each in ("hip", "xpu") if build.get(each)), None):
                return f"this torch is built for {kind}"
    for distribution in metadata.distributions():
        with contextlib.suppress(Exception):  # another package's damaged metadata
            # TorchTPU has a plugin of its own, and importing torch would load it.
            if (
                "[torch.backends]" in (points := distribution.read_text("entry_points.txt") or "")
                and "torch_tpu" not in points
            ):
                return f"{distribution.name} adds a device to torch"
    return None


class TorchDevice(core.Accelerator):
    name = "torch"

    def __init__(self, kind: str) -> None:
        import torch

        self._kind = kind
        backends = torch.distributed.Backend.default_device_backend_map if torch.distributed.is_available() else {}
        if backends.get(kind, "gloo") == "gloo":  # which carries few devices' tensors
            self.collectives_on_cpu = True
        else:
            self.distributed_backend = backends[kind]
        self.pin_memory = is_gpu = kind in ("cuda", "xpu")  # torch calls ROCm's devices cuda
        modes = ("mixed", "true") if torch.amp.is_autocast_available(kind) else ("true",)
        self.precisions = ("32", *["64"] * is_gpu, *(f"{name}-{mode}" for mode in modes for name in ("bf16", "16")))

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        """Bind the device, and drop the precisions that it lacks. To ask for those may start it."""
        import torch

        from builtin_plugins.compat import vendor_device_type

        super().setup(device, environment)
        module, lacking = torch.get_device_module(self._kind), []
        if self._kind == vendor_device_type():  # a vendor's device has to say what it can do
            supported: list[torch.dtype] = getattr(module, "get_amp_supported_dtype", list)()
            lacking = [
                name for name, dtype in (("bf16", torch.bfloat16), ("16", torch.float16)) if dtype not in supported
            ]
        elif self._kind == "xpu" and not module.get_device_properties(device).has_fp64:
            lacking = ["64"]
        self.precisions = tuple(each for each in self.precisions if each.partition("-")[0] not in lacking)

    def device_count(self) -> int:
        import torch

        return torch.accelerator.device_count()

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self._kind, index)

    def transfer(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        import torch

        if self._kind == "mps" and tensor.dtype == torch.float64:
            wide, tensor = tensor, tensor.float()
            if ((tensor != wide) & (wide.abs() > 2**24)).any():  # from there on, float32 cannot tell integers apart
                raise core.CoreError(
                    "MPS has no float64, and float32 would lose whole digits of a tensor with values above 2**24. "
                    "Cast it yourself, to int64 or float32, or use accelerator='cpu'."
                )
        return tensor.to(device)


@core.hookimpl
def create_accelerator(config: core.Config) -> core.Offer | core.Decline:
    if not (sign := _sign_of_a_device()):
        return core.Decline("torch", "no sign of another device that torch knows, such as MPS or XPU")
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return core.Decline("torch", f"{sign}, but torch finds no such device; check its driver")
    if device.type in ("tpu", "xla") or (device.type == "cuda" and not torch.version.hip):
        return core.Decline("torch", f"torch's device is {device.type}, which has a plugin of its own")
    if device.type == "mps" and (config.device_count or 1) > 1:  # no Mac has more, so processes on the CPU are meant
        return core.Decline("torch", f"MPS is one device, and {config.device_count} were asked for", warn=True)
    reason = f"torch finds {torch.accelerator.device_count()} {device.type} device(s)"
    return core.Offer("torch", 10, lambda: TorchDevice(device.type), reason)
