"""The `tpu` accelerator. It is eager and has a torch.distributed back end, so the built-in strategies serve it."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import core
from plugins_tpu import slices
from plugins_tpu.host import Tpus

if TYPE_CHECKING:
    import torch

_VISIBLE = "TPU_VISIBLE_DEVICES"


class Tpu(core.Accelerator):
    name = "tpu"
    precisions = ("32", "bf16-mixed", "bf16-true")
    distributed_backend = "tpu_dist"
    has_subgroups = False
    _held: str | None = None  # the device of TorchTPU's runtime, which lasts as long as the process

    def __init__(self, config: core.Config, tpus: Tpus) -> None:
        self._config, self.tpus, self._index = config, tpus, 0
        self._replaced: dict[str, str | None] = {}
        self._raised_precision = False

    def _visible(self) -> list[str]:
        """List the devices that the user allows. TorchTPU would overwrite either variable by the local rank."""
        present = list(map(str, range(self.tpus.count)))
        for name in (_VISIBLE, "TPU_VISIBLE_CHIPS"):
            if named := slices.listed(os.environ, name):
                if len(set(named) & set(present)) < len(named):
                    raise core.CoreError(
                        f"{name}={os.environ[name]!r} is not valid. Give different numbers from 0 to {present[-1]}."
                    )
                return named
        return present

    def device_count(self) -> int:
        return len(self._visible())

    def launch_variables(self, ranks: int) -> Mapping[str, str]:
        is_alone = self._config.environment == "local"
        return slices.variables({} if is_alone else os.environ, self.tpus, ranks)

    def explain(self, error: Exception) -> core.CoreError | None:
        if re.search(r"/dev/vfio.*resource busy|TPU is already in use", str(error)):
            return core.CoreError(
                "Another process holds this TPU device. A process keeps it until it ends, also after its Runtime has "
                "closed. End that process, or restart the notebook and use the TPU only through core.launch."
            )
        return None

    def check_precision(self, precision: str, device: torch.device | None = None) -> None:
        if precision.startswith("16-"):
            raise core.CoreError(
                f"precision={precision!r} cannot run on accelerator 'tpu': TPUs have no float16. "
                f"Use 'bf{precision}', which needs no loss scaling."
            )
        super().check_precision(precision, device)

    def device(self, index: int) -> torch.device:
        """Return `tpu:0`. A process sees one device, and `setup` tells TorchTPU which."""
        import torch

        if not hasattr(torch, "tpu"):
            raise core.CoreError(
                "torch has not loaded TorchTPU, although that is installed. Unset TORCH_DEVICE_BACKEND_AUTOLOAD, and "
                "check that `python -c 'import torch; torch.tpu'` works."
            )
        self._index = index
        return torch.device("tpu", 0)

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        import torch

        module = torch.get_device_module(device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*experimental")  # it says so of nearly all that it offers
            if module.is_initialized():
                self._check_started(environment)
            self._replaced = _set_variables(self._rank_variables(environment))
            # This starts the device. The module's get_rng_state would serve only callers inside torch.
            self._generator: torch.Generator = module.default_generators[0]
        Tpu._held = os.environ[_VISIBLE]
        self._raised_precision = self._config.precision == "32" and torch.get_float32_matmul_precision() == "medium"
        if self._raised_precision:  # TorchTPU's default multiplies float32 in bfloat16
            torch.set_float32_matmul_precision("highest")

    def _check_started(self, environment: core.Environment) -> None:
        """Stop if the runtime of this process has started otherwise than this rank needs it."""
        if not Tpu._held and "WORLD_SIZE" not in os.environ and environment.world_size > 1:
            raise core.CoreError(
                "The script has used the TPU before it made the Runtime, so this rank's device has started without "
                "the others. Make the Runtime first, or start one `core run SCRIPT` on each host."
            )
        named = slices.listed(os.environ, _VISIBLE)
        held = Tpu._held or (named[0] if len(named) == 1 else os.environ.get("LOCAL_RANK", "0"))
        if held != (wanted := self._visible()[self._index]):
            raise core.CoreError(
                f"This process holds TPU device {held}, and cannot change to {wanted}. Start a new process, and make "
                "the Runtime before anything else uses the TPU."
            )

    def _rank_variables(self, environment: core.Environment) -> dict[str, str | None]:
        """Tell TorchTPU where this rank stands in torchrun's words, which are the only ones that it reads."""
        size, rank, here = environment.world_size, environment.global_rank, environment.local_world_size
        found: dict[str, str | None] = {_VISIBLE: self._visible()[self._index]}
        topology = slices.given_topology(os.environ, self.tpus) or ()
        if size == 1 and len(slices.listed(os.environ, slices.ADDRESSES)) != 1:
            return {**found, "WORLD_SIZE": None}
        if math.prod(topology) != size:
            raise core.CoreError(
                f"The job's {size} rank(s), of which {here} run on this host with its {self.tpus.count} device(s), do "
                f"not make up a TPU slice. {slices.HOW_TO_JOIN}. To use this host alone, set CORE_ENVIRONMENT=local."
            )
        if not slices.listed(os.environ, slices.ADDRESSES):
            found[slices.ADDRESSES] = slices.addresses_on(os.environ, environment.hosts)
        index = slices.host_index(os.environ) if size > here and slices.listed(os.environ, slices.HOSTS) else None
        if index is not None and rank != index * here + environment.local_rank:
            raise core.CoreError(
                f"Rank {rank} runs on host {index} of {slices.HOSTS}, but TorchTPU needs the ranks in the order of "
                "that list. Unset it, so that the ranks use their own host names."
            )
        places = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": environment.local_rank, "LOCAL_WORLD_SIZE": here}
        return {
            **found,
            **{name: str(value) for name, value in places.items()},
            "MASTER_ADDR": environment.main_address or "localhost",
            "MASTER_PORT": str(environment.main_port or 29500),
        }

    def teardown(self, device: torch.device) -> None:
        import torch

        if self._raised_precision:
            torch.set_float32_matmul_precision("medium")
        _set_variables(self._replaced)
        super().teardown(device)

    def manual_seed(self, device: torch.device, seed: int) -> None:
        self._generator.manual_seed(seed)

    def get_rng_state(self, device: torch.device) -> torch.Tensor:
        return self._generator.get_state()

    def set_rng_state(self, device: torch.device, state: torch.Tensor) -> None:
        self._generator.set_state(state)


def _set_variables(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set or unset environment variables, and return what they were."""
    before = {name: os.environ.pop(name, None) for name in values}
    os.environ.update({name: value for name, value in values.items() if value is not None})
    return before
