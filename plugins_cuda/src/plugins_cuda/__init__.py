"""NVIDIA GPUs for `core`. No hook here makes a CUDA context, so the launcher can still fork."""

from __future__ import annotations

import os
from typing import NoReturn

import core
from plugins_cuda import cards, fp8
from plugins_cuda.accelerator import Cuda, built_for, missing_kernels
from plugins_cuda.dp import Dp


@core.hookimpl
def create_accelerator(config: core.Config) -> core.Offer | core.Decline:
    try:
        driver = cards.ask_driver()
    except cards.NoDriver as error:
        return core.Decline("cuda", str(error), warn=error.broken)
    if not driver.cards:
        return core.Decline("cuda", "the NVIDIA driver finds no GPU; in a container, start it with access to one")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (visible := cards.visible(driver.cards, chosen)):
        return core.Decline(
            "cuda",
            f"CUDA_VISIBLE_DEVICES={chosen!r} shows none of the {len(driver.cards)} GPU(s); unset or correct it",
            warn=str(chosen).strip() not in ("", "-1", "none", "NoDevFiles"),  # these hide them on purpose
        )
    if lost := next((card for card in visible if card.fault), None):
        # With fewer GPUs the global batch would change, and on the CPU the job would crawl.
        reason = f"the driver cannot reach {lost.name} ({lost.fault})"
        return core.Offer("cuda", 50, lambda: _refuse(reason), reason)
    if problem := _problem_of_torch(driver, visible):
        return core.Decline("cuda", problem, warn=True)
    return core.Offer("cuda", 50, lambda: Cuda(visible, config), f"{len(visible)} GPU(s): {visible[0].name}")


def _refuse(reason: str) -> NoReturn:
    raise core.CoreError(
        f"CUDA cannot be used: {reason}. Check nvidia-smi and reboot, or name the other GPUs in CUDA_VISIBLE_DEVICES, "
        "by their UUIDs. To do without them, give --accelerator cpu."
    )


def _problem_of_torch(driver: cards.Driver, visible: list[cards.Card]) -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"this machine has a GPU, but torch {torch.__version__} was built without CUDA; install a CUDA build"
    if int(torch.version.cuda.partition(".")[0]) > driver.cuda_major:
        return (
            f"this torch needs CUDA {torch.version.cuda}, and the driver goes up to CUDA {driver.cuda_major}; "
            f"update the driver, or install a torch built for CUDA {driver.cuda_major}"
        )
    built = built_for()
    problems = [missing_kernels(card.name, card.capability, built) for card in visible]
    return problems[0] if all(problems) else None


@core.hookimpl
def create_precision(config: core.Config, accelerator: core.Accelerator) -> core.Offer | core.Decline:
    return fp8.answer(config, accelerator)


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    if not isinstance(accelerator, Cuda):
        return core.Decline("dp", "it is for the cuda accelerator")
    if environment.world_size > 1:
        return core.Decline("dp", f"it runs one rank, and {environment.name} started {environment.world_size}")
    return core.Offer("dp", -1, lambda: Dp(config, accelerator, environment), "one process; slower than ddp")
