"""Gradients that no step has used yet, as the records that a checkpoint holds of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from core._distributed.shards import Shards
from core._training.counts import Count
from core._training.gradients import Gradients
from core._training.sets import GradientSet, Stage


def agree_on_unused(gradients: Gradients, shards: Shards) -> bool:
    """Before a save, on all ranks. Returns whether each rank has gradients of its own to store."""
    sets = gradients.survey(may_wait=True)
    gradients.judge_dropped_step()
    if not gradients.reducer:
        return False
    local = gradients.agree("save", sets)
    gradients.agree_on_edits(sets)
    if (local or gradients.unshared) and not shards.in_use:
        for one in local:
            one.stage = Stage.LOCAL
        return True
    gradients.reduce(sets, local)
    # What was there before the counted calls was set apart on each rank, and has not been reduced with the rest.
    whole = [(one, each) for one, members in sets.items() for each in members if not shards.is_sharded(each)]
    if gradients.counts:
        kept = [each.grad for _, each in whole]
        for one, parameter in whole:
            parameter.grad = one.count.base.get(id(parameter)) if one.count else None
        gradients.reducer.reduce([each for _, each in whole], ask=True)
        for (one, parameter), gradient in zip(whole, kept, strict=True):
            if one.count and parameter.grad is not None:
                one.count.base[id(parameter)] = parameter.grad
            parameter.grad = gradient
    for one, members in sets.items():
        one.stamp(members, shards)
    return False


def record_of(gradients: Gradients, parameters: list[Tensor]) -> dict[str, Any] | None:
    """For an optimizer's parameters. What a step has used is left out: the script may not zero it again."""
    grouped, position = gradients.sets.grouped(parameters), {id(each): at for at, each in enumerate(parameters)}
    sets = {one: members for one, members in grouped.items() if one.stage is not Stage.EMPTY or one.count}
    zeros = [position[id(each)] for one in grouped if one.zeroed for each in grouped[one] if each.grad is not None]
    if not sets and not zeros:
        return None
    record: dict[str, Any] = {"gradients": {}, "base": {}, "zeros": zeros, "unshared": gradients.unshared}
    states = []
    for one, members in sets.items():
        count = one.count
        states.append({"scale": None if one.scale == 1 else one.scale, "counts": count and count.record()})
        for parameter in () if one.zeroed else members:
            if parameter.grad is not None:
                record["gradients"][position[id(parameter)]] = parameter.grad
                if count and id(parameter) in count.base:
                    record["base"][position[id(parameter)]] = count.base[id(parameter)]
    # Where some are shared with another optimizer, their history may differ from the rest's.
    positions = [[position[id(each)] for each in members] for members in sets.values()]
    if any(state != states[0] for state in states) or sum(map(len, positions)) < len(parameters):
        record["sets"] = [state | {"parameters": each} for state, each in zip(states, positions, strict=True)]
    return record | (states[0] if states else {"scale": None, "counts": None})


def restore(
    gradients: Gradients, parameters: list[Tensor], record: Mapping[str, Any] | None, shards: Shards, is_local: bool
) -> None:
    """Put back what `record_of` returned, with its tensors on the device."""
    for at, parameter in enumerate(parameters):
        parameter.grad = record["gradients"].get(at) if record else None
    for at in record.get("zeros", ()) if record else ():  # an optimizer steps with a zero, and passes over None
        parameters[at].grad = torch.zeros_like(parameters[at]) if parameters[at].grad is None else parameters[at].grad
    for one, members in gradients.sets.cut_out(parameters).items():
        one.empty(zeroed=True)
        one.dropped_scale = 1.0
        one.stamp(members, shards)
    if not record:
        return
    gradients.unshared |= record["unshared"]
    stored = {id(parameters[at]) for at in record["gradients"]}
    bases = {id(parameters[at]): each for at, each in record["base"].items()}
    for state in record.get("sets", [{**record, "parameters": range(len(parameters))}]):
        for one, members in gradients.sets.cut_out([parameters[at] for at in state["parameters"]]).items():
            one.zeroed = stored.isdisjoint(map(id, members))
            _restore_set(gradients, one, members, state, bases)
            one.stage = Stage.LOCAL if is_local else Stage.READY if one.scale == 1 else Stage.REDUCED
            one.stamp(members, shards)


def _restore_set(
    gradients: Gradients, one: GradientSet, members: list[Tensor], state: Mapping[str, Any], bases: Mapping[int, Tensor]
) -> None:
    one.scale = state["scale"] or 1.0
    if counts := state["counts"]:
        gradients.counts, number = True, gradients.counter.number
        base = {id(each): bases[id(each)] for each in members if id(each) in bases}
        shared, local = number(counts["shared"]), number(counts["local"])
        # How many calls there were is not stored. NaN is unlike any other number.
        one.count = Count(shared, local, math.nan, counts["closed"], counts.get("edited", False), base)
    if not gradients.loss_scale:
        gradients.rescale(one, members, 1.0)
    elif state["scale"]:
        gradients.loss_scale.begin_round()
