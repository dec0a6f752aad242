"""The contract for a kind of device."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from core._contracts.errors import CoreError

if TYPE_CHECKING:
    import torch

    from core._contracts.environment import Environment


def _ask_module(device: torch.device, function: str, *args: object) -> Any:
    """Call a function of torch's module for this type of device (`torch.xpu`, say), if it has one."""
    import torch

    found = getattr(getattr(torch, device.type, None), function, None)
    return found(*args) if found else None


def _ask_torch(device: torch.device, function: str, *args: object, otherwise: Callable[[], Any]) -> Any:
    """Call a function of `torch.accelerator`, or `otherwise` if this torch or this device does not support that."""
    import torch

    current = torch.accelerator.current_accelerator()
    try:
        if current is not None and current.type == device.type:
            return attrgetter(function)(torch.accelerator)(*args)
    except (AttributeError, NotImplementedError):
        pass
    except RuntimeError as error:  # torch has no type for what a back end lacks, and a real failure must not be lost
        if not re.search("support|implement|allocator", str(error), re.IGNORECASE):
            raise
    return otherwise()


class Accelerator:
    """A kind of device. Write `device`, and usually `device_count`; the rest has working defaults.

    The defaults ask `torch.accelerator`, and torch's module for the device where that lacks something. Making an
    accelerator, `device_count`, `select_devices` and `launch_variables` also run in the launcher, so they must not
    start the device.

    Attributes:
        name: The offer's name. Filled in if left empty.
        precisions: The precisions that the device can run.
        distributed_backend: Its torch.distributed back end. With one, the built-in strategies work on several devices.
        strategies: The only strategies that work on it, by name. `None` admits any.
        collectives_on_cpu: It has no collective library, so the built-in strategies exchange copies on the CPU.
        has_subgroups: Its back end serves a group of any ranks, whatever the others do. Without that, the built-in
            strategies use it for all ranks and for the axes of a mesh, and other groups exchange copies on the CPU.
        fork_safe: A process that has only imported torch and this plugin may fork the ranks, which starts them sooner.
        lazy: Work is recorded until `mark_step`. The runtime then calls that once a step, and loaders read ahead.
        pin_memory: Loaders put their batches in pinned memory.
    """

    name: str = ""
    precisions: Collection[str] = ("32",)
    distributed_backend: str | None = None
    strategies: Collection[str] | None = None
    collectives_on_cpu: bool = False
    has_subgroups: bool = True
    fork_safe: bool = False
    lazy: bool = False
    pin_memory: bool = False

    def device_count(self) -> int:
        """Count the devices that this process can see."""
        return 1

    def device(self, index: int) -> torch.device:
        """Return the torch device with this index. Heavy imports belong here."""
        raise CoreError(f"Accelerator {self.name!r} has no device(index) method. Its plugin has to define one.")

    def select_devices(self, devices: int | tuple[int, ...] | None) -> tuple[int, ...]:
        """Return the indices that the `devices` setting stands for. `None` asks for what a launcher should use."""
        count = self.device_count()
        wanted = max(count, 1) if devices is None else devices
        if (max(wanted) + 1 if isinstance(wanted, tuple) else wanted) > count:
            cure = f"Ask for at most {count}, with indices below {count}." if count else "Check its driver."
            raise CoreError(f"devices={wanted!r} needs more than the {count} that {self.name!r} has here. {cure}")
        return wanted if isinstance(wanted, tuple) else tuple(range(wanted))

    def check_precision(self, precision: str, device: torch.device | None = None) -> None:
        """Refuse a precision, with the cure. Called before any work, and again with the rank's own `device`."""
        if precision not in self.precisions:
            raise CoreError(
                f"precision={precision!r} cannot run on accelerator {self.name!r}, which does not support it. "
                f"Choose one of: {', '.join(self.precisions)}."
            )

    def option_names(self) -> Collection[str]:
        """List the keys that `config.options[name]` may hold. The runtime refuses others."""
        return ()

    def launch_variables(self, ranks: int) -> Mapping[str, str]:
        """Return environment variables for a machine with this number of ranks, such as ports that all have to know.

        It is called once for each machine, under any launcher. Every rank there has them before `device` is called.
        """
        return {}

    def explain(self, error: Exception) -> CoreError | None:
        """Say what an exception of the device or its back end means, or return `None` if it is none of theirs.

        Return a `LostPeerError` if it only follows from another rank's end. Any other error names a cure: it is
        raised instead while the ranks set up, and later it is added to the report of the failure.
        """
        return None

    def setup(self, device: torch.device, environment: Environment) -> None:
        """Bind this rank to its device, before any allocation or collective."""
        if device.index is not None:
            _ask_torch(device, "set_device_index", device.index, otherwise=lambda: None)
            # For a back end that is written in Python, torch accepts any index and keeps none.
            if _ask_torch(device, "current_device_index", otherwise=lambda: None) != device.index:
                _ask_module(device, "set_device", device.index)

    def teardown(self, device: torch.device) -> None:
        """Undo `setup`, and give back cached memory."""
        _ask_torch(device, "empty_cache", otherwise=lambda: _ask_module(device, "empty_cache"))

    def synchronize(self, device: torch.device) -> None:
        """Wait until the current device has done all that it was asked."""
        _ask_torch(device, "synchronize", otherwise=lambda: _ask_module(device, "synchronize"))

    def mark_step(self) -> None:
        """Run a lazy device's pending work."""

    def transfer(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy a tensor to the device, in its own dtype."""
        return tensor.to(device)

    def autocast(self, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """Return the context in which mixed precision runs."""
        import torch

        return torch.autocast(device.type, dtype=dtype)

    def memory_stats(self, device: torch.device) -> Mapping[str, int]:
        """Return bytes under `allocated`, `peak` and `reserved`, as far as the device reports them."""
        stats = _ask_torch(device, "memory_stats", device.index, otherwise=dict)
        figures = {
            key: stats[stat] if stat in stats else _ask_module(device, function, device)
            for key, stat, function in (
                ("allocated", "allocated_bytes.all.current", "memory_allocated"),
                ("peak", "allocated_bytes.all.peak", "max_memory_allocated"),
                ("reserved", "reserved_bytes.all.current", "memory_reserved"),
            )
        }
        return {key: figure for key, figure in figures.items() if figure is not None}

    def manual_seed(self, device: torch.device, seed: int) -> None:
        """Seed the current device's own generator. torch asks a vendor's module only for `manual_seed_all`."""
        import torch

        module = getattr(torch, device.type, None)
        if seeder := getattr(module, "manual_seed", None) or getattr(module, "manual_seed_all", None):
            seeder(seed)
        elif device.type != "cpu":
            raise CoreError(
                f"The seed cannot reach {device}, since torch.{device.type} has no manual_seed_all. The plugin of "
                f"{self.name!r} has to define Accelerator.manual_seed, an empty one if the device draws on the CPU."
            )

    def get_rng_state(self, device: torch.device) -> torch.Tensor | None:
        """Return the state of the device's own generator, on the CPU, or `None` if it has none."""
        state: torch.Tensor | None = _ask_torch(
            device, "random.get_rng_state", device, otherwise=lambda: _ask_module(device, "get_rng_state", device)
        )
        return state

    def set_rng_state(self, device: torch.device, state: torch.Tensor) -> None:
        """Put back what `get_rng_state` returned."""
        _ask_module(device, "set_rng_state", state, device)
