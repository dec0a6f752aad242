"""The `fsdp` strategy: a process for each device, which holds a part of each weight. It serves all axes of a mesh."""

from importlib import import_module, metadata

import core


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    if accelerator.collectives_on_cpu or not accelerator.distributed_backend:
        return core.Decline("fsdp", f"accelerator {accelerator.name} has no collective library of its own")
    if tuple(map(int, (version := metadata.version("torch")).split(".")[:2])) < (2, 13):
        return core.Decline("fsdp", f"it needs torch 2.13 or newer, and this is {version}. Upgrade torch, or use ddp")
    return core.Offer(
        "fsdp",
        5 if config.mesh or config.offload else -1,
        lambda: import_module(f"{__name__}.strategy").Fsdp(config, accelerator, environment),
        "a process and a part of the model for each device",
    )
