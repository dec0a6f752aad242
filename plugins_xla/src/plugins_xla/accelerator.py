"""The `xla` accelerator."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING

import core
from plugins_xla import host

if TYPE_CHECKING:
    import torch

# A few compilations are normal: the first steps, a short batch, a rate that reaches exactly 0.
_WATCHED_STEPS, _TOO_MANY = 12, 10
# In a forked process, the first backward rebuilds autograd's engine. Two threads that do so at once can hang.
_first_backward = threading.Lock()


def import_xla() -> ModuleType:
    try:
        import torch_xla
    except ImportError as error:
        cure = (
            "It needs Python's shared library: install libpython, or put its folder on LD_LIBRARY_PATH."
            if "libpython" in str(error)
            else "Reinstall it together with the torch of the same version."
        )
        raise core.CoreError(f"torch_xla cannot be imported: {error}. {cure}") from error
    module: ModuleType = torch_xla
    return module


def _check_autograd(device: torch.device) -> None:
    """Stop if autograd cannot serve the device. It makes its queues at a process's first backward, and none later."""
    import torch

    try:
        with _first_backward, torch.inference_mode(False), torch.enable_grad():
            (torch.empty((), device=device, requires_grad=True) * 2).backward()
    except RuntimeError as error:
        if "device_ready_queues" not in str(error):
            raise
        raise core.CoreError(
            "A backward has run in this process before XLA's runtime had started, and so autograd cannot serve its "
            "devices. Make the Runtime before the first backward, or start the script with `core run`."
        ) from None


class Xla(core.Accelerator):
    name = "xla"
    precisions = ("32", "bf16-mixed", "bf16-true")
    strategies: tuple[str, ...] = ("xla_single", "xla_spmd", "xla_parallel")
    lazy = True
    has_started = False  # XLA's runtime, which belongs to the process

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self._compiles = 0
        self._recent: deque[bool] | None = deque(maxlen=_WATCHED_STEPS)

    def device_count(self) -> int:
        if self.runtime == "TPU":
            return host.tpu_devices()
        name = f"{self.runtime}_NUM_DEVICES"
        if not (count := os.environ.get(name, "1").strip()).isdigit() or int(count) < 1:
            raise core.CoreError(f"{name}={count!r} is not valid. Give a count of 1 or more.")
        return int(count)

    def select_devices(self, devices: int | tuple[int, ...] | None) -> tuple[int, ...]:
        if isinstance(devices, int) and self._makes_devices():
            return tuple(range(devices))
        return super().select_devices(devices)

    def _makes_devices(self) -> bool:
        """Whether this is the CPU runtime before its start, when it has as many devices as we ask for."""
        return self.runtime == "CPU" and "CPU_NUM_DEVICES" not in os.environ

    def load(self, devices: int | tuple[int, ...] | None) -> ModuleType:
        """Import torch_xla, for the runtime that was chosen."""
        if isinstance(devices, int) and devices > 1 and self._makes_devices() and "torch_xla" not in sys.modules:
            os.environ["CPU_NUM_DEVICES"] = str(devices)
        if not host.requested_runtime():
            os.environ["PJRT_DEVICE"] = self.runtime
        return import_xla()

    def check_precision(self, precision: str, device: torch.device | None = None) -> None:
        if precision.startswith("16-"):
            raise core.CoreError(
                f"precision={precision!r} cannot run on accelerator 'xla': TPUs have no float16. "
                f"Use 'bf{precision}', which needs no loss scaling."
            )
        super().check_precision(precision, device)

    def device(self, index: int) -> torch.device:
        device: torch.device = self.load(None).device(index)
        return device

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        Xla.has_started = True
        _check_autograd(device)
        if environment.local_rank:  # the count is the process's, so one replica speaks for all
            self._recent = None

    def teardown(self, device: torch.device) -> None:
        """Do nothing: XLA's runtime lasts as long as the process, and has no cache to give back."""

    def synchronize(self, device: torch.device) -> None:
        """Launch the pending graph, and wait for it. `sync` returns before that has run, even when told to wait."""
        from torch_xla.core import xla_model

        import_xla().sync(wait=True)
        xla_model.wait_device_ops(xla_model.xla_real_devices([str(device)]))

    @cached_property
    def _step_calls(self) -> tuple[Callable[[], None], Callable[[str], int | None]]:
        from torch_xla.debug import metrics

        return import_xla().sync, metrics.counter_value

    def mark_step(self) -> None:
        sync, counter_value = self._step_calls
        sync()
        if self._recent is not None:
            before, self._compiles = self._compiles, counter_value("UncachedCompile") or 0
            self._recent.append(self._compiles > before)
            if self._compiles > before and sum(self._recent) >= _TOO_MANY:
                self._recent = None
                warnings.warn(
                    f"XLA has compiled a new graph in {_TOO_MANY} of the last {_WATCHED_STEPS} steps, which is far "
                    "slower than running them. Pad inputs to a few fixed shapes, and keep Python branches on tensor "
                    "values out of the step. PT_XLA_DEBUG_LEVEL=2 shows what causes each compilation.",
                    core.CoreWarning,
                    stacklevel=2,
                )

    def memory_stats(self, device: torch.device) -> Mapping[str, int]:
        from torch_xla import runtime
        from torch_xla.core import xla_model

        if self.runtime == "CPU" or runtime.is_spmd():  # which keep no figures
            return {}
        figures = xla_model.get_memory_info(device)
        return {"allocated": figures["bytes_used"], "peak": figures["peak_bytes_used"]}

    def manual_seed(self, device: torch.device, seed: int) -> None:
        import_xla().manual_seed(seed)

    def get_rng_state(self, device: torch.device) -> torch.Tensor:
        import torch
        from torch_xla.core import xla_model

        import_xla().sync()  # the state is one number, and stands for the whole stream only between two graphs
        return torch.tensor(list(xla_model.get_rng_state().to_bytes(8, "little")), dtype=torch.uint8)

    def set_rng_state(self, device: torch.device, state: torch.Tensor) -> None:
        import_xla().sync()
        self.manual_seed(device, int.from_bytes(bytes(state.tolist()), "little"))
