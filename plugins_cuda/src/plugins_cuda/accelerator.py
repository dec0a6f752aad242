"""The `cuda` accelerator. Binding, memory figures and random state are the contract's defaults."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import core
from plugins_cuda import tf32
from plugins_cuda.cards import Card
from plugins_cuda.compat import architecture_flags

if TYPE_CHECKING:
    import torch

_NATIVE_BF16 = (8, 0)
_LOST_PEER = re.compile("remote process exited|ncclRemoteError")


def built_for() -> list[str]:
    """List the architectures that torch has kernels for.

    Once a process has asked, torch refuses CUDA to all that it forks. So until CUDA is in use, a child asks.
    """
    import torch

    if torch.cuda.is_initialized() or not hasattr(os, "fork"):
        return architecture_flags().split()
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, whose locks the child does not need
        child = os.fork()
    if not child:
        try:
            os.write(writing, architecture_flags().encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as answer, contextlib.suppress(ChildProcessError):
        built = answer.read().split()
        os.waitpid(child, 0)
    return built


def missing_kernels(name: str, capability: tuple[int, int], built: Sequence[str]) -> str | None:
    import torch

    for kind, major, minor, exact in re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(built)):
        target = int(major), int(minor)
        # Machine code runs within its major version. PTX ("compute") is compiled for anything newer.
        if target == capability or (
            not exact and target < capability and (kind == "compute" or target[0] == capability[0])
        ):
            return None
    if not built:  # a build that does not say
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {name} (sm_{capability[0]}{capability[1]}), only for "
        f"{', '.join(built)}; install a build of torch that has, or hide the card with CUDA_VISIBLE_DEVICES"
    )


class Cuda(core.Accelerator):
    name = "cuda"
    distributed_backend = "nccl"
    fork_safe = True
    pin_memory = True

    def __init__(self, cards: Sequence[Card], config: core.Config | None = None) -> None:
        self.cards, self._config = cards, config or core.Config()
        has_bf16 = any(card.capability >= _NATIVE_BF16 for card in cards)
        self.precisions = ("32", "64", "16-mixed", "16-true", *(("bf16-mixed", "bf16-true") if has_bf16 else ()))

    def option_names(self) -> Collection[str]:
        return ("tf32",)

    def device_count(self) -> int:
        return len(self.cards)

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cuda", index)

    def check_precision(self, precision: str, device: torch.device | None = None) -> None:
        import torch

        # NVML and CUDA may number unlike cards differently, so the rank's own card is asked about too.
        if precision.startswith("bf16") and (
            precision not in self.precisions or (device and torch.cuda.get_device_capability(device) < _NATIVE_BF16)
        ):
            raise core.CoreError(
                f"precision={precision!r} needs a GPU of compute capability 8.0 or more; this one would only emulate "
                f"bfloat16. Use {precision.removeprefix('bf')!r}."
            )

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        import torch

        if not isinstance(keeps_tf32 := self._config.options.get(self.name, {}).get("tf32", False), bool):
            raise core.CoreError(f"The option tf32={keeps_tf32!r} of {self.name!r} is not valid. Give True or False.")
        try:
            super().setup(device, environment)
        except RuntimeError as error:
            raise core.CoreError(
                f"CUDA cannot use {device}: {str(error).splitlines()[0]}. Check nvidia-smi, and set "
                "CUDA_VISIBLE_DEVICES before anything in this process has used CUDA."
            ) from error
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        if problem := missing_kernels(name, capability, built_for()):
            raise core.CoreError(f"{device} cannot be used: {problem}.")
        if self._config.precision == "32" and not keeps_tf32:
            tf32.turn_off(self)

    def teardown(self, device: torch.device) -> None:
        tf32.release(self)
        super().teardown(device)

    def explain(self, error: Exception) -> core.CoreError | None:
        import torch.distributed as dist

        text = str(error) if dist.is_available() and isinstance(error, dist.DistError) else ""
        if "invalid device ordinal" in text and len(self.cards) == 1:
            return core.CoreError(
                "NCCL has failed with 'invalid device ordinal'. This rank sees one GPU, and NCCL likely tried to reach "
                "another of this machine that is hidden from it. Let every rank see all of the job's GPUs on its "
                "machine: under Slurm, give --gpus-per-node=N with --ntasks-per-node=N, in place of --gpus-per-task "
                "and --gpu-bind."
            )
        return core.LostPeerError(text) if _LOST_PEER.search(text) else super().explain(error)

    def transfer(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device, non_blocking=tensor.is_cpu)
