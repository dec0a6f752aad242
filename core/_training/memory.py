"""When a rank runs out of memory: say what held it, and which setting would help."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable

import psutil
import torch
from torch import Tensor

from core._distributed.shards import gradients_of
from core._model.context import Context
from core._utils.sizes import in_units
from core._utils.trees import flatten

_BEGINNING = "ran out of memory"
# How the allocators of the CPU and of XLA say it. They have no class for it.
_WORDS = ("can't allocate memory", "not enough memory", "RESOURCE_EXHAUSTED", "out of memory")
_PHASES = {"prepare": "in prepare", "load": "in load", "save": "in save", "backward": "in the backward"}
_PHASES |= {"optimizer_step": "in the optimizer's step", "step": "in the optimizer's step"}
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def explain_memory(context: Context, error: BaseException) -> str | None:
    """Add an account to the message of an error that is for want of memory, once. Its class stays. Returns the text."""
    is_ours = isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)
    )
    if not is_ours or _BEGINNING in str(error):
        return None
    account = _account(context, error)
    error.args = (f"{error}\n{account}".strip(),)
    return account


def _account(context: Context, error: BaseException) -> str:
    models, comm = context.models, context.groups.world

    def size(tensors: Iterable[object]) -> int:
        parts = models.shards.local(each for each in tensors if isinstance(each, Tensor) and not each.is_sparse)
        return sum(each.nbytes for each in parts if each.device.type == comm.device.type)

    held = {
        "weights": size([*models.parameters(), *(each for model in models for each in model.buffers())]),
        "gradients": size(gradients_of(models.parameters())),
        "optimizer state": size(flatten([list(optimizer.state.values()) for optimizer in models.optimizers])),
    }
    state, total = sum(held.values()), comm.strategy.accelerator.memory_stats(comm.device).get("allocated")
    if total is not None:
        held["activations and other tensors"] = max(total - state, 0)
    elif comm.device.type == "cpu":
        held["activations, data and code"] = max(psutil.Process().memory_info().rss - state, 0)
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    phase = next((_PHASES[name] for name in names if name in _PHASES and name != "step"), None)
    phase = phase or (
        "in the forward" if "forward" in names else _PHASES["step"] if "step" in names else "in the script"
    )
    asked = re.search(r"allocate ([0-9.]+) (bytes|[KMG]iB)", str(error))
    wanted = round(float(asked[1]) * _UNITS[asked[2]]) if asked else 0
    rest = sum(held.values()) - state + wanted
    is_state = phase in (_PHASES["prepare"], _PHASES["load"], _PHASES["step"]) or state > rest
    outsized = f"One tensor of {in_units(wanted)} is more than all that: check its shape. "
    return (
        f"Rank {comm.rank} {_BEGINNING} {phase}. It held "
        f"{', '.join(f'{in_units(each)} of {name}' for name, each in held.items())}. "
        f"{outsized * (wanted > sum(held.values()))}"
        f"{_for_state(context) if is_state else _for_activations(context)} "
        "`core plan --memory SIZE SCRIPT` finds the layouts that fit."
    )


def _for_state(context: Context) -> str:
    strategy = context.groups.world.strategy
    ranks = strategy.environment.world_size * strategy.devices_per_rank
    if ranks > 1 and (strategy.config.mesh or {"replicate": 1 if strategy.shards_models else ranks})["replicate"] > 1:
        return "Several devices hold the same weights: shard them with --mesh shard=-1."
    if strategy.device.type != "cpu" and not strategy.config.offload and not strategy.accelerator.lazy:
        return "Keep the weights and the optimizer's state on the host with --offload, or shard them over more devices."
    return "Shard the weights over more devices with --mesh shard=-1, and build the model on the meta device."


def _for_activations(context: Context) -> str:
    strategy = context.groups.world.strategy
    smaller = "a smaller batch_size with accumulation, or for long texts --mesh shard=-1,context=2."
    if strategy.config.recompute or strategy.accelerator.lazy:
        return f"To keep fewer activations, use {smaller}"
    return f"To keep fewer activations, use --recompute, {smaller}"
