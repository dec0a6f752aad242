"""An optimizer's state, and the gradients that it has not used yet."""

from __future__ import annotations

import copy
import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.optim import Optimizer

from core._checkpoint.parts import Parts
from core._checkpoint.tensors import Stored
from core._checkpoint.weights import materialise
from core._contracts.errors import CoreError
from core._model.placement import KERNEL_OPTIONS, parameters_of
from core._model.view import unwrap
from core._training.unused import restore
from core._utils.trees import map_tree

Names = list[str | None]  # of an optimizer's parameters


@frozen
class _Later:
    """A tensor whose files have been checked. Making it waits until the old one can be let go."""

    make: Callable[[], Tensor]


def _made(tree: Any) -> Any:
    return map_tree(lambda leaf: leaf.make() if isinstance(leaf, _Later) else leaf, tree)


def _beside(parameter: Tensor, value: Any, dtype: torch.dtype | None, parts: Parts) -> Any:
    """Plan to put a stored tensor on the parameter's device, sharded as that is."""
    if not isinstance(value, Stored):
        return value.to(parameter.device, dtype) if isinstance(value, Tensor) else value
    dtype, alike = dtype or value.dtype, value.shape == tuple(parameter.shape)
    pieces = value.read(parameter if alike else None, parts.models.shards)

    def make() -> Tensor:
        if alike:
            return pieces.new_like(parameter, dtype, parts.comm.strategy)
        return pieces.copy_to(parameter.detach().new_empty(value.shape, dtype=dtype))

    return _Later(make)


class Optimizers:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._shards = parts, parts.models.shards

    def describe(self, optimizer: Optimizer) -> list[list[Any]]:
        self._parts.preparation.catch_up(optimizer)
        return [[[list(each.shape), each.dtype] for each in group["params"]] for group in optimizer.param_groups]

    def names(self, optimizer: Optimizer, state: Mapping[str, Any]) -> list[str | None]:
        """Name the optimizer's parameters, by the models of the state or else by the prepared ones."""
        models = [(name, each) for name, each in state.items() if isinstance(each, nn.Module)]
        found: dict[int, str] = {}
        for name, model in (*sorted(models, key=lambda each: each[0]), *(("", each) for each in self._parts.models)):
            for key, parameter in unwrap(model).named_parameters(name):
                found.setdefault(id(parameter), key)
        return [found.get(id(each)) for each in parameters_of(optimizer)]

    def reorder(self, name: str, optimizer: Optimizer, stored: Any, ours: Names, theirs: Names | None) -> list[int]:
        """Find each parameter's position in the stored optimizer, by name. torch would go by position alone."""
        if not theirs or ours == theirs or Counter(ours) != Counter(theirs):
            return list(range(len(ours)))
        places: defaultdict[str | None, deque[int]] = defaultdict(deque)
        for at, each in enumerate(theirs):
            places[each].append(at)
        order = [places[each].popleft() for each in ours]
        group_of = [at for at, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        # Any state besides that of each parameter may go by position too.
        is_plain = set(stored) == {"state", "param_groups"} and set(stored["state"]) <= set(order)
        lists = (key for group in stored.get("param_groups", ()) for key in group if isinstance(group[key], list))
        is_plain &= set(lists) <= {"params", "param_names", "betas"} and not isinstance(optimizer, torch.optim.LBFGS)
        if not is_plain or is_divided(optimizer) or [group_of[at] for at in order] != group_of:
            at = next(at for at, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
            raise CoreError(
                f"{name} lists its parameters in another order: number {at} is {ours[at]} here, and {theirs[at]} "
                "there. Give it the same parameters, in the same groups and order, as when it was saved."
            )
        return order

    def placed(self, tree: Any, groups: list[list[Tensor]], owner: Tensor | None = None) -> Any:
        """Read the state of an optimizer that wraps another, whose parameters are in these `groups`.

        What stands under a parameter's number, or in a list with one tensor for each, is sharded as that parameter is.
        """
        parameters = [each for group in groups for each in group] if isinstance(tree, dict | list | tuple) else []
        if type(tree) in (dict, OrderedDict, defaultdict):
            owners = {key: parameters[key] for key in tree if type(key) is int and 0 <= key < len(parameters)}
            result = copy.copy(tree)
            result.update({key: self.placed(each, groups, owners.get(key, owner)) for key, each in tree.items()})
            return result
        if type(tree) in (list, tuple):
            shapes = [each.shape if isinstance(each, Stored) else None for each in tree]
            fitting = (each for each in (parameters, *groups) if [one.shape for one in each] == shapes)
            likes = next(fitting if owner is None else iter(()), [owner] * len(tree))
            return type(tree)(self.placed(each, groups, like) for each, like in zip(tree, likes, strict=True))
        if not isinstance(tree, Stored):
            return tree
        if owner is None or tree.shape != tuple(owner.shape):
            owner = self.sharded_like(tree, (each for group in groups for each in group))
        if owner is not None and owner.dim():
            return _beside(owner, tree, None, self._parts).make()
        return tree.whole().to(self._parts.comm.device if tree.on_device else "cpu")

    def sharded_like(self, stored: Stored, parameters: Iterable[Tensor]) -> Tensor | None:
        """Find by its shape the parameter whose layout a tensor is to get, if that was sharded when it was saved."""
        alike = (each for each in parameters if each.shape == stored.shape) if stored.was_sharded else ()
        layouts = {
            tuple((start, local.shape) for local, start in self._shards.boxes(each)): each
            for each in alike
            if self._shards.is_sharded(each)
        }
        if len(layouts) > 1:
            raise CoreError(
                f"{stored.key} was sharded, and the parameters of its shape are split in several ways here. Make that "
                "tensor before load, so that state_dict shows how it is split."
            )
        return next(iter(layouts.values()), None)

    def plan(
        self, name: str, optimizer: Optimizer, stored: Any, described: list[list[Any]], order: list[int]
    ) -> Callable[[], None]:
        """Check that the state fits, and return the function that loads it. `order` is what `reorder` returned."""
        if order != sorted(order):
            flat, places = [each for group in described for each in group], iter(order)
            for group in stored["param_groups"]:
                group["params"] = list(itertools.islice(places, len(group["params"])))
                group.pop("param_names", None)
            described = [[flat[at] for at in group["params"]] for group in stored["param_groups"]]
        _check_shapes(name, self.describe(optimizer), described)
        state, parameters = {}, {}
        for live, group, kinds in zip(optimizer.param_groups, stored["param_groups"], described, strict=True):
            group |= {option: live[option] for option in KERNEL_OPTIONS if option in live}
            for index, parameter, (_, dtype) in zip(group["params"], live["params"], kinds, strict=True):
                if parameter.is_meta:
                    raise CoreError(f"{name}'s parameters are on the meta device. Prepare the model before you load.")
                if index in stored["state"]:
                    parameters[index] = parameter
                    state[index] = {
                        key: self._place(parameter, dtype, group, key, value)
                        for key, value in stored["state"][index].items()
                    }
        others = {at: each for at, each in stored["state"].items() if at not in state}
        rest = self.placed({**stored, "state": others}, groups_of(optimizer))
        for live, group in zip(optimizer.param_groups, rest["param_groups"], strict=True):
            group |= {key: group[key].to(live[key].device) for key in live if _both_tensors(live[key], group.get(key))}

        def load() -> None:
            optimizer.state.clear()
            made = _made(state)
            optimizer.load_state_dict({**rest, "state": {**rest["state"], **made}})
            for index, parameter in parameters.items():  # torch has cast all of it to the parameter's dtype
                optimizer.state[parameter].update(made[index])

        return load

    def _place(self, parameter: Tensor, dtype: torch.dtype, group: Mapping[str, Any], key: Any, tree: Any) -> Any:
        def place(value: Any) -> Any:
            if not isinstance(value, Stored | Tensor):
                return value
            if isinstance(value, Stored) and (key == "step" or (not value.shape and parameter.dim())):
                on_device = group.get("fused") or group.get("capturable") or (value.on_device and key != "step")
                return value.whole().to(parameter.device if on_device else "cpu")
            return _beside(parameter, value, parameter.dtype if value.dtype == dtype else None, self._parts)

        return map_tree(place, tree)

    def plan_gradients(
        self, optimizer: Optimizer, stored: Mapping[str, Any] | None, is_local: bool, order: list[int]
    ) -> Callable[[], None]:
        """Return the function that loads unused gradients.

        With `is_local` they are this rank's own, and not reduced.
        """
        pairs = sorted(zip(order, parameters_of(optimizer), strict=True), key=lambda each: each[0])
        parameters, parts = [each for _, each in pairs], self._parts
        later = {
            part: {at: _beside(parameters[at], each, parameters[at].dtype, parts) for at, each in stored[part].items()}
            for part in ("gradients", "base")
            if stored
        }

        def load() -> None:
            self._parts.training.optimizers.register(optimizer)
            for parameter in parameters:  # before their successors are made
                parameter.grad = None
            restore(parts.gradients, parameters, stored and {**stored, **_made(later)}, self._shards, is_local)

        return load


def groups_of(optimizer: Any) -> list[list[Tensor]]:
    return [group["params"] for group in optimizer.param_groups]


def _keys_in(state: Any) -> list[Any]:
    """List the parameters' keys in an optimizer's `state_dict`, if that has torch's form."""
    has_form = isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state
    return [key for group in state["param_groups"] for key in group["params"]] if has_form else []


def _rekeyed(state: Any, keys: Mapping[Any, Any]) -> Any:
    if not keys:
        return state
    groups = [{**group, "params": [keys.get(key, key) for key in group["params"]]} for group in state["param_groups"]]
    return {
        **state,
        "state": {keys.get(key, key): each for key, each in state["state"].items()},
        "param_groups": groups,
    }


def by_name(state: Any, names: Names) -> Any:
    """Put the parameters' names in place of their numbers, in an optimizer's `state_dict`."""
    uses, is_numbered = Counter(names), _keys_in(state) == list(range(len(names)))
    named = enumerate(names if is_numbered else ())
    return _rekeyed(state, {at: name for at, name in named if name and uses[name] == 1 and name not in state["state"]})


def by_position(state: Any) -> Any:
    """Undo `by_name`."""
    return _rekeyed(state, {key: at for at, key in enumerate(_keys_in(state)) if isinstance(key, str)})


def averaged(ranks: Sequence[Mapping[str, Any] | None], size: int) -> dict[str, Any] | None:
    """Reduce the gradients that each rank has stored, for a run with another number of ranks.

    `size` is the number of the optimizer's parameters.
    """
    if not (records := [each for each in ranks if each]):
        return None
    zeros = sorted({at for each in records for at in each.get("zeros", ())})
    result: dict[str, Any] = {"gradients": {}, "base": {}, "zeros": zeros, "unshared": False}
    result["assigned"] = sorted({at for each in records for at in each.get("assigned", ())})
    for at in sorted({at for each in records for at in each["gradients"]}):
        states = [_state_of(each, at) for each in records]
        totals = [
            each["counts"]["shared"] + each["counts"]["local"] * len(ranks) if each["counts"] else 0 for each in states
        ]
        means, bases = [], []
        for record, state, total in zip(records, states, totals, strict=True):
            if at in record["gradients"]:
                gradient, base = materialise(record["gradients"][at]), materialise(record["base"].get(at))
                factor = (states[0]["scale"] or 1) / (state["scale"] or 1)
                bases += [] if base is None else [base * (factor / len(ranks))]
                weight = total / sum(totals) if any(totals) else 1 / len(ranks)
                means.append((gradient if base is None else gradient - base) * (factor * weight))
        for part, terms in (("gradients", means + bases), ("base", bases)):
            if terms:
                whole = sum(terms[1:], terms[0])
                result[part][at] = (
                    whole if whole.is_sparse else Stored(str(at), tuple(whole.shape), whole.dtype, source=whole)
                )
    # The ranks may have grouped the parameters differently.
    merged = [(at, _shared([_state_of(each, at) for each in records], len(ranks))) for at in range(size)]
    alike = itertools.groupby(sorted(merged, key=lambda each: repr(each[1])), lambda each: each[1])
    return result | {"sets": [state | {"parameters": [at for at, _ in group]} for state, group in alike]}


def _state_of(record: Mapping[str, Any], position: int) -> Mapping[str, Any]:
    found = (each for each in record["sets"] if position in each["parameters"]) if "sets" in record else iter([record])
    return next(found, {"scale": None, "counts": None})


def _shared(states: Sequence[Mapping[str, Any]], ranks: int) -> dict[str, Any]:
    """Return a parameter's state once the ranks have added up their counts."""
    counts = [each["counts"] for each in states if each["counts"]]
    total = sum(each["shared"] + each["local"] * ranks for each in counts) // ranks
    return {"scale": states[0]["scale"], "counts": {**counts[0], "shared": total, "local": 0} if counts else None}


def _both_tensors(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor)


def _check_shapes(name: str, ours: list[list[Any]], theirs: list[list[Any]]) -> None:
    cure = "Give it the same parameters, in the same groups and order, as when it was saved."
    if (here := list(map(len, ours))) != (there := list(map(len, theirs))):
        raise CoreError(f"It is for another optimizer: {name} has groups of {here} parameters, not {there}. {cure}")
    for group, pair in enumerate(zip(ours, theirs, strict=True)):
        for at, ((one, _), (other, _)) in enumerate(zip(*pair, strict=True)):
            if one != other:
                raise CoreError(
                    f"It is for another optimizer: parameter {at} of {name}'s group {group} is {tuple(one)} here, and "
                    f"{tuple(other)} there. {cure}"
                )


def is_divided(optimizer: Any) -> bool:
    """Tell whether each rank has the state of only some parameters, as with torch's `ZeroRedundancyOptimizer`."""
    return isinstance(optimizer, Optimizer) and hasattr(optimizer, "consolidate_state_dict")
