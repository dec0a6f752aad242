"""Gradients that no step has used yet, as the records that a checkpoint holds of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from core._distributed.shards import Shards, gradients_of
from core._training.counts import Count
from core._training.gradients import Gradients
from core._training.states import Stage


def agree_on_unused(gradients: Gradients, shards: Shards) -> bool:
    """Run before a save, on all ranks. Returns whether each rank has gradients of its own to store."""
    sets = gradients.changes.survey()
    gradients.judge_dropped_step()
    local = gradients.agree(sets, may_wait=True)
    if (local or gradients.counter.is_local) and gradients.reducer.has_peers and not shards.in_use:
        return True
    gradients.reduce(sets, local)
    # What was there before the counted calls was set apart on each rank, and has not been reduced with the rest.
    base, whole = gradients.counter.base, [each for key in sets if key.count for each in sets[key]]
    kept = [each.grad for each in whole]
    for parameter in whole:
        parameter.grad = base.get(id(parameter))
    gradients.reducer.reduce(whole)
    for parameter, gradient in zip(whole, kept, strict=True):
        base |= {id(parameter): each for each in gradients_of([parameter])}
        parameter.grad = gradient
    return False


def record_of(gradients: Gradients, parameters: list[Tensor]) -> dict[str, Any] | None:
    """Describe an optimizer's gradients. What a step has used is left out: the script may not zero it again."""
    states, base = gradients.states, gradients.counter.base
    stages = {at: states.stage(each) for at, each in enumerate(parameters) if each.grad is not None}
    unused = {at: parameters[at] for at, stage in stages.items() if stage in (Stage.LOCAL, Stage.REDUCED)}
    position, sets = {id(each): at for at, each in enumerate(parameters)}, states.grouped(parameters)
    record = {
        "gradients": {at: each.grad for at, each in unused.items()},
        "base": {at: base[id(each)] for at, each in unused.items() if id(each) in base},
        "zeros": [at for at, stage in stages.items() if stage is Stage.EMPTY],
        "assigned": [at for at in unused if stages[at] is Stage.LOCAL and id(unused[at]) not in states.reached],
        "unshared": gradients.counter.is_local,
        "sets": [
            {"scale": None, "counts": _counts(key.count), "parameters": [position[id(each)] for each in members]}
            for key, members in sets.items()
        ],
    }
    return record if unused or record["zeros"] or any(key.count for key in sets) else None


def _counts(count: Count | None) -> dict[str, int] | None:
    return {"shared": int(count.shared), "local": int(count.local), "closed": count.is_closed} if count else None


def restore(
    gradients: Gradients, parameters: list[Tensor], record: Mapping[str, Any] | None, shards: Shards, is_local: bool
) -> None:
    """Put back what `record_of` returned, with its tensors on the device. An older record may carry a loss scale."""
    gradients.stepped(parameters)
    if not record:
        return
    for at in record.get("zeros", ()):  # an optimizer steps with a zero, and passes over None
        parameters[at].grad = torch.zeros_like(parameters[at])
    gradients.states.stamp(parameters, Stage.EMPTY)
    gradients.counter.is_local |= record["unshared"]
    gradients.counter.base |= {id(parameters[at]): each for at, each in record["base"].items()}
    loaded = {id(parameters[at]) for at in record["gradients"]}
    for state in record.get("sets", [{**record, "parameters": range(len(parameters))}]):
        stored = [at for at in state["parameters"] if at in record["gradients"]]
        for at in stored:
            parameters[at].grad = record["gradients"][at]
        gradients.states.reached.update(id(parameters[at]) for at in stored if at not in record.get("assigned", ()))
        tensors = [record[part][at] for part in ("gradients", "base") for at in stored if at in record[part]]
        shards.multiply(tensors, 1 / (state["scale"] or 1))
        for key, members in gradients.states.grouped(parameters[at] for at in state["parameters"]).items():
            if counts := state["counts"]:
                shared, local = map(gradients.counter.number, (counts["shared"], counts["local"]))
                key.count = Count(shared, local, counts["closed"] or bool(counts.get("edited")))
                gradients.is_idle = False
            filled = [each for each in members if id(each) in loaded]
            gradients.mark(key, filled, filled if is_local else ())
    if gradients.loss_scale and record["gradients"]:
        gradients.loss_scale.begin_round()
