"""The devices and ranks that `core plan` pretends to have. They are offered only to a run that has `options["dry"]`.

This process is rank 0 of the job, and every other rank is taken to do just what it does.
"""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    import torch

NAME = "dry"


class DryAccelerator(core.Accelerator):
    precisions = ("32", "64", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
    distributed_backend = NAME

    def option_names(self) -> Collection[str]:
        return ("nodes",)

    def device_count(self) -> int:
        return 2**20

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")


class DryEnvironment(core.Environment):
    creates_processes_externally = True

    def __init__(self, config: core.Config) -> None:
        self.local_world_size = config.device_count or 1
        self.world_size = self.local_world_size * config.options[NAME]["nodes"]

    def option_names(self) -> Collection[str]:
        return ("nodes",)


@core.hookimpl
def create_accelerator(config: core.Config) -> core.Offer | None:
    return core.Offer(NAME, -1, DryAccelerator, "core plan has asked for it") if NAME in config.options else None


@core.hookimpl
def detect_environment(config: core.Config, accelerator: core.Accelerator) -> core.Offer | None:
    return core.Offer(NAME, -1, lambda: DryEnvironment(config)) if accelerator.name == NAME else None


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> list[core.Offer] | None:
    """Outrank the two strategies for several ranks with subclasses of them that need no other rank."""
    if accelerator.name != NAME:
        return None

    def offer(name: str, priority: int, kind: str) -> core.Offer:
        def build() -> object:
            return getattr(import_module(f"{__name__}.strategies"), kind)(config, accelerator, environment)

        return core.Offer(name, priority, build, "one rank stands for all")

    return [offer("ddp", 11, "DryDdp"), offer("fsdp", 6, "DryFsdp")]
