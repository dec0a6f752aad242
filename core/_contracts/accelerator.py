"""The contract for a kind of device."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from core._contracts.errors import CoreError

if TYPE_CHECKING:
    import torch

    from core._contracts.environment import Environment


def _ask_torch(device: torch.device, function: str, *args: object) -> Any:
    """Call a function of torch's module for this type of device (`torch.xpu`, say), if it has one."""
    import torch

    found = getattr(getattr(torch, device.type, None), function, None)
    return found(*args) if found else None


class Accelerator:
    """A kind of device. Write `device`, and usually `device_count`; the rest has working defaults.

    Making one, `device_count` and `select_devices` also run in the launcher, so they must not start the device.

    Attributes:
        name: The offer's name. Filled in if left empty.
        precisions: The precisions that the device can run.
        distributed_backend: Its torch.distributed back end. With one, the built-in strategies work on several devices.
        strategies: The only strategies that work on it, by name. `None` admits any.
        collectives_on_cpu: It has no collective library, so the built-in strategies exchange copies on the CPU.
        fork_safe: A process that has only imported torch and this plugin may fork the ranks, which starts them sooner.
        lazy: Work is recorded until `mark_step`. The runtime then calls that once a step, and loaders read ahead.
        pin_memory: Loaders put their batches in pinned memory.
    """

    name: str = ""
    precisions: Collection[str] = ("32",)
    distributed_backend: str | None = None
    strategies: Collection[str] | None = None
    collectives_on_cpu: bool = False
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

    def setup(self, device: torch.device, environment: Environment) -> None:
        """Bind this rank to its device, before any allocation or collective."""
        if device.index is not None:
            _ask_torch(device, "set_device", device)

    def teardown(self, device: torch.device) -> None:
        """Undo `setup`, and give back cached memory."""
        _ask_torch(device, "empty_cache")

    def synchronize(self, device: torch.device) -> None:
        """Wait until the current device has done all that it was asked."""
        _ask_torch(device, "synchronize")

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
        functions = {"allocated": "memory_allocated", "peak": "max_memory_allocated", "reserved": "memory_reserved"}
        figures = {key: _ask_torch(device, function, device) for key, function in functions.items()}
        return {key: figure for key, figure in figures.items() if figure is not None}

    def manual_seed(self, device: torch.device, seed: int) -> None:
        """Seed the current device's own generator. torch asks a vendor's module only for `manual_seed_all`."""
        import torch

        has_own = hasattr(getattr(torch, device.type, None), "manual_seed")
        _ask_torch(device, "manual_seed" if has_own else "manual_seed_all", seed)

    def get_rng_state(self, device: torch.device) -> torch.Tensor | None:
        """Return the state of the device's own generator, on the CPU, or `None` if it has none."""
        state: torch.Tensor | None = _ask_torch(device, "get_rng_state", device)
        return state

    def set_rng_state(self, device: torch.device, state: torch.Tensor) -> None:
        """Put back what `get_rng_state` returned."""
        _ask_torch(device, "set_rng_state", state, device)
