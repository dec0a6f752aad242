"""`Runtime.load`. It reads and checks everything on every rank first, and only then changes anything."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from core._checkpoint.entries import check_path, kinds_of
from core._checkpoint.folder import MANIFEST, read_manifest
from core._checkpoint.optimizers import Optimizers, averaged
from core._checkpoint.parts import Parts
from core._checkpoint.reader import open_tensors
from core._checkpoint.values import decode
from core._checkpoint.weights import plan_weights, read_weights
from core._contracts.errors import CoreError, describe, suggest, warn
from core._data.loader import check_resumable
from core._model.placement import parameters_of
from core._utils import compat


def load(parts: Parts, path: str | os.PathLike[str], state: MutableMapping[str, Any]) -> None:
    check_path(path)
    parts.flush()
    loading = _Loading(parts, Path(path), state)
    try:
        _load(parts, loading, path)
    finally:
        vars(loading).clear()  # its steps refer to it, so the mapped files would stay open until a garbage collection


def _load(parts: Parts, loading: _Loading, path: object) -> None:
    failure = f"Nothing was loaded from {path}"
    if len(set(parts.together(failure, loading.plan))) > 1:
        raise CoreError(f"{failure}. The ranks see different checkpoints there. Copy one to every machine.")
    try:
        parts.together(failure, loading.load_objects)
    except CoreError:
        loading.undo_objects()
        raise
    parts.together(f"Loading from {path} stopped part of the way", loading.load_rest)
    parts.flush()
    loading.finish()


@contextmanager
def malformed(path: Path) -> Iterator[None]:
    """Around reading a manifest whose checksum is right, and which something else may have written."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        raise CoreError(f"{path / MANIFEST} does not follow the format ({describe(error)}).") from error


class _Loading:
    def __init__(self, parts: Parts, path: Path, state: MutableMapping[str, Any]) -> None:
        self._parts, self._path, self._state = parts, path, state
        self._shards, self._comm = parts.models.shards, parts.comm
        self._objects: list[tuple[str, Any, Any]] = []
        self._undo: list[tuple[Any, Any]] = []
        self._steps: list[Callable[[], Any]] = []
        self._random: Any = None
        self._notices: list[str] = []

    def plan(self) -> str | None:
        kinds = kinds_of(self._state)
        if not isinstance(self._state, MutableMapping):
            raise CoreError("The state has to be a dict, so that plain values can be put into it.")
        if self._path.is_file():
            self._plan_file(kinds)
            return None
        content = read_manifest(self._path)
        with malformed(self._path):
            self._reader = open_tensors(self._path, content)
            content |= self._find_own(content)
            entries = content["entries"]
            for name in kinds:
                if name not in entries:
                    raise CoreError(f"It holds nothing named {name!r}. {suggest(name, entries)}")
            if "optimizer" in kinds.values():
                self._steps.append(lambda: self._restore_loss_scale(content["loss_scale"]))
            for name, entry in entries.items():
                if name in kinds or entry["kind"] == "value":
                    self._plan_entry(name, kinds.get(name, "value"), entry)
            if "optimizer" in kinds.values():
                self._plan_strategy(content.get("strategy"))
            self._random = decode(self._own["random"], self._tensor)
        return str(content["folder"])

    def _find_own(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Choose the stored rank that this one goes on from. Returns what is different for its model."""
        ranks, groups = content["ranks"], self._parts.groups
        stored = content.get("layout") or {"data": list(range(len(ranks))), "model": [0] * len(ranks)}
        self._same_layout = stored == {"data": list(groups.layout.data), "model": list(groups.layout.model)}
        self._has_own = groups.data.rank in stored["data"]
        position = self._comm.rank if self._same_layout else self._has_own and stored["data"].index(groups.data.rank)
        self._own = ranks[position]
        model = stored["model"][position if self._same_layout else 0]
        self._ranks = [each for each, label in zip(ranks, stored["model"], strict=True) if label == model]
        if len(self._ranks) < len(ranks) and not self._same_layout:
            self._notices.append(
                f"The ranks that wrote {self._path} each trained weights of their own, and this run has another "
                "layout, so all its ranks go on from rank 0's."
            )
        own = self._own.get("model") if self._same_layout else None
        return {"entries": content["entries"] | own["entries"], "loss_scale": own["loss_scale"]} if own else {}

    def _plan_strategy(self, stored: Mapping[str, Any] | None) -> None:
        strategy, state = self._comm.strategy, {}
        if stored and stored["name"] == strategy.name:
            state = decode(stored["state"], self._tensor, dict(strategy.state_dict()))
        elif stored:
            self._notices.append(
                f"{self._path} holds state of the strategy {stored['name']!r}, which {strategy.name!r} cannot use, so "
                "this run goes on without it."
            )
        self._steps.append(lambda: strategy.load_state_dict(state))

    def _plan_file(self, kinds: Mapping[str, str]) -> None:
        weights = read_weights(self._path)
        if list(kinds.values()) != ["model"]:
            raise CoreError(
                f"A file holds one model's weights, and the state has {list(kinds)}. Pass that model alone."
            )
        ((name, model),) = self._state.items()
        self._steps.append(plan_weights(name, model, weights, self._shards))

    def _stored(self, node: Any) -> Any:
        return decode(node, lambda key, on_device, _: self._reader.find(key, on_device))

    def _tensor(self, key: str, on_device: bool, like: Any) -> Tensor:
        stored = self._reader.find(key, on_device)
        if isinstance(like, Tensor) and self._shards.is_sharded(like) and tuple(like.shape) == stored.shape:
            return stored.read(like, self._shards).copy_to(torch.empty_like(like.detach(), dtype=stored.dtype))
        return stored.whole().to(like.device if isinstance(like, Tensor) else self._comm.device if on_device else "cpu")

    def _plan_entry(self, name: str, kind: str, entry: Mapping[str, Any]) -> None:
        item, own = self._state.get(name), self._own["entries"].get(name)
        is_torch = kind == "optimizer" or isinstance(item, LRScheduler)
        if kind == "value" and compat.is_state_dict(item):
            raise CoreError(f"{name} is a state_dict(), and filling that would not change its model. Pass the model.")
        is_weights = kind == "model" and entry["kind"] == "value" and entry["class"] in ("dict", "OrderedDict")
        if (entry["kind"] != kind and not is_weights) or (is_torch and entry["class"] != type(item).__name__):
            raise CoreError(
                f"It holds a {entry['class']} under {name!r}, and the state a {type(item).__name__}. "
                f"Pass the same kind of thing as to save, or leave {name!r} out."
            )
        if kind == "model":
            weights = self._stored(entry["state"]) | (self._stored(own) if own and self._same_layout else {})
            self._steps.append(plan_weights(name, item, weights, self._shards))  # type: ignore[arg-type]
        elif kind == "optimizer":
            self._plan_optimizer(name, item, entry)
        elif kind == "loader":
            check_resumable(loader := self._state[name], position := decode(own, self._tensor))
            self._steps.append(lambda: loader.load_state_dict(position))
        elif kind == "generator":
            self._plan_generator(self._state[name], decode(own, self._tensor))
        elif kind == "object":
            self._objects.append((name, item, decode(entry["state"], self._tensor, self._state[name].state_dict())))
        else:
            self._plan_value(name, item, decode(entry["state"], self._tensor, item))

    def _plan_optimizer(self, name: str, optimizer: Any, entry: Mapping[str, Any]) -> None:
        optimizers = Optimizers(self._parts)
        stored = self._stored(entry["state"])
        if {"state", "param_groups"} <= set(stored):
            self._steps.append(optimizers.plan(name, optimizer, stored, self._stored(entry["parameters"])))
        else:  # it wraps others, in a form of its own
            self._objects.append((name, optimizer, decode(entry["state"], self._tensor, optimizer.state_dict())))
        by_rank = [rank["entries"].get(name) for rank in self._ranks]
        is_local = any(by_rank) and self._same_layout and not self._shards.in_use
        if is_local:
            unused = self._stored(by_rank[self._parts.groups.model.rank])
        elif any(by_rank):
            unused = averaged(list(map(self._stored, by_rank)), len(parameters_of(optimizer)))
        else:
            unused = self._stored(entry.get("unused"))
        self._steps.append(optimizers.plan_gradients(optimizer, unused, is_local))

    def _plan_generator(self, generator: torch.Generator, state: Tensor) -> None:
        """A rank that the saving run did not have keeps its own stream, and so does another kind of device."""
        if self._has_own and state.shape == generator.get_state().shape:
            self._steps.append(lambda: generator.set_state(state))

    def _plan_value(self, name: str, item: Any, value: Any) -> None:
        if not (isinstance(item, Tensor) and item.requires_grad and item.is_leaf):
            self._steps.append(lambda: self._state.__setitem__(name, value))
        elif isinstance(value, Tensor) and value.shape == item.shape:  # an optimizer holds this very tensor
            self._steps.append(lambda: item.detach().copy_(value))
        else:
            raise CoreError(f"It holds no tensor of shape {tuple(item.shape)} under {name!r}, as the state does.")

    def _restore_loss_scale(self, scale: Mapping[str, Any] | None) -> None:
        gradients = self._parts.gradients
        if gradients.loss_scale and scale:
            gradients.loss_scale.restore(scale["value"], scale["clean_steps"])

    def load_objects(self) -> None:
        """These go first, because only they know whether their state fits."""
        for name, item, state in self._objects:
            self._undo.append((item, _snapshot(item.state_dict())))
            try:
                item.load_state_dict(state)
            except Exception as error:
                raise CoreError(f"{name}.load_state_dict refused its state with {describe(error)}.") from error

    def undo_objects(self) -> None:
        for item, state in reversed(self._undo):
            item.load_state_dict(state)

    def load_rest(self) -> None:
        self._undo.clear()
        for step in self._steps:
            step()

    def finish(self) -> None:
        for notice in self._notices if self._comm.is_global_zero else ():
            warn(notice)
        if self._random:
            self._parts.randomness.restore(self._random, self._has_own)
            self._parts.loaders.prepared |= self._random.get("loaders", {})


def _snapshot(state: Any) -> Any:
    """A copy that shares functions: copying a bound method would copy its object."""
    if type(state) is dict:
        return {key: value if callable(value) else _snapshot(value) for key, value in state.items()}
    return state.detach().clone() if isinstance(state, Tensor) else copy.deepcopy(state)
