"""The `cuda` accelerator. Binding, memory figures, random state and teardown are the contract's defaults."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import core
from plugins_cuda.cards import Card
from plugins_cuda.compat import architecture_flags

if TYPE_CHECKING:
    import torch

_NATIVE_BF16 = (8, 0)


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

    def __init__(self, cards: Sequence[Card]) -> None:
        self.cards = cards
        has_bf16 = any(card.capability >= _NATIVE_BF16 for card in cards)
        self.precisions = ("32", "64", "16-mixed", "16-true", *(("bf16-mixed", "bf16-true") if has_bf16 else ()))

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

    def transfer(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device, non_blocking=tensor.is_cpu)
