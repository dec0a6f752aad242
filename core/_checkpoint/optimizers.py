"""An optimizer's state, and the gradients that it has not used yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.optim import Optimizer

from core._checkpoint.tensors import Stored
from core._checkpoint.weights import materialise
from core._contracts.errors import CoreError
from core._distributed.shards import Shards
from core._model.models import Models
from core._model.placement import parameters_of
from core._training.counts import Window
from core._training.training import Training
from core._utils.trees import map_tree

# These choose a kernel for the device at hand, and say nothing about the training.
_KERNEL_OPTIONS = ("capturable", "foreach", "fused")


@frozen
class _Later:
    """A tensor whose files have been checked. Making it waits until the old one can be let go."""

    make: Callable[[], Tensor]


def _made(tree: Any) -> Any:
    return map_tree(lambda leaf: leaf.make() if isinstance(leaf, _Later) else leaf, tree)


def _beside(parameter: Tensor, value: Any, dtype: torch.dtype | None, shards: Shards) -> Any:
    """A stored tensor on the parameter's device, and sharded as that is."""
    if not isinstance(value, Stored):
        return value.to(parameter.device, dtype) if isinstance(value, Tensor) else value
    dtype, alike = dtype or value.dtype, value.shape == tuple(parameter.shape)
    rows = value.rows_for(parameter, shards) if alike else value.rows()

    def make() -> Tensor:
        like = parameter.detach()
        tensor = torch.empty_like(like, dtype=dtype) if alike else like.new_empty(value.shape, dtype=dtype)
        rows.copy_to(shards.rows(tensor)[0])
        return tensor

    return _Later(make)


class Optimizers:
    def __init__(self, models: Models, training: Training) -> None:
        self._models, self._training, self._shards = models, training, models.shards

    def describe(self, optimizer: Optimizer) -> list[list[Any]]:
        self._models.catch_up(optimizer)
        return [[[list(each.shape), each.dtype] for each in group["params"]] for group in optimizer.param_groups]

    def plan(self, name: str, optimizer: Optimizer, stored: Any, described: list[list[Any]]) -> Callable[[], None]:
        """Check that the state fits, and return the function that loads it."""
        _check_shapes(name, self.describe(optimizer), described)
        state, parameters = {}, {}
        for live, group, kinds in zip(optimizer.param_groups, stored["param_groups"], described, strict=True):
            group |= {option: live[option] for option in _KERNEL_OPTIONS if option in live}
            for index, parameter, (_, dtype) in zip(group["params"], live["params"], kinds, strict=True):
                if parameter.is_meta:
                    raise CoreError(f"{name}'s parameters are on the meta device. Prepare the model before you load.")
                if index in stored["state"]:
                    parameters[index] = parameter
                    state[index] = {
                        key: self._place(parameter, dtype, group, key, value)
                        for key, value in stored["state"][index].items()
                    }
        rest = materialise({**stored, "state": {at: each for at, each in stored["state"].items() if at not in state}})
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
            return _beside(parameter, value, parameter.dtype if value.dtype == dtype else None, self._shards)

        return map_tree(place, tree)

    def _owner(self, optimizer: Optimizer) -> Any:
        return optimizer if optimizer in self._models.optimizers else self._training.counts

    def unused_gradients(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """Those that a step is still to use. What a step has used is left out: the script may not zero it again."""
        training, parameters = self._training, parameters_of(optimizer)
        if not training.is_due(optimizer):
            return None
        gradients = {at: each.grad for at, each in enumerate(parameters) if each.grad is not None}
        window = training.counts.current(self._owner(optimizer))
        base = {}
        for at, gradient in gradients.items():
            if window and parameters[at] in window.base:
                base[at] = torch.empty_like(gradient)
                self._shards.rows(base[at])[0].copy_(window.base[parameters[at]])
        return {
            "gradients": gradients,
            "scale": training.scale.value if training.scale and training.scaled else None,
            "counts": window and {"shared": window.shared, "local": window.local, "closed": window.closed},
            "unshared": training.counts.unshared,
            "base": base,
        }

    def plan_gradients(self, optimizer: Optimizer, stored: Mapping[str, Any] | None) -> Callable[[], None]:
        training, parameters, shards = self._training, parameters_of(optimizer), self._shards
        later = {
            part: {at: _beside(parameters[at], each, parameters[at].dtype, shards) for at, each in stored[part].items()}
            for part in ("gradients", "base")
            if stored
        }

        def load() -> None:
            for parameter in parameters:
                parameter.grad = None
            training.counts.windows.pop(self._owner(optimizer), None)
            if not stored:
                return
            gradients, base = _made(later["gradients"]), _made(later["base"])
            training.backwards += 1
            training.scaled = bool(training.scale and stored["scale"])
            factor = (training.scale.value if training.scale and training.scaled else 1) / (stored["scale"] or 1)
            shards.multiply([*gradients.values(), *base.values()], factor)
            for at, gradient in gradients.items():
                parameters[at].grad = gradient
            if stored["counts"]:
                rows = {parameters[at]: shards.rows(each)[0] for at, each in base.items()}
                window = training.counts.windows[self._owner(optimizer)] = Window(**stored["counts"], base=rows)
                window.witness(parameters)
                training.direct, training.counts.in_use, training.counts.unshared = False, True, stored["unshared"]

        return load


def averaged(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What gradients that had not met would have become, for a run with another number of ranks."""
    counts = [each["counts"] for each in ranks]
    masses = [each["shared"] + each["local"] * len(ranks) if each else 1 for each in counts]
    weights = [mass / sum(masses) if any(masses) else 1 / len(ranks) for mass in masses]
    gradients: dict[int, Any] = {}
    for each, weight in zip(ranks, weights, strict=True):
        for at, gradient in each["gradients"].items():
            part = materialise(gradient) * weight
            gradients[at] = gradients[at] + part if at in gradients else part
    for at, gradient in gradients.items():
        if not gradient.is_sparse:
            gradients[at] = Stored(str(at), tuple(gradient.shape), gradient.dtype, source=gradient)
    total = counts[0] and {**counts[0], "shared": sum(masses) // len(ranks), "local": 0}
    return {**ranks[0], "gradients": gradients, "counts": total, "unshared": False}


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
