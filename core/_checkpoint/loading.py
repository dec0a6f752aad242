"""`Runtime.load`. It reads and checks everything on every rank first, and only then changes anything."""

from __future__ import annotations

import copy
import itertools
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from core._checkpoint import manifests
from core._checkpoint.entries import kinds_of
from core._checkpoint.hub import read_folder
from core._checkpoint.manifests import Damaged
from core._checkpoint.optimizers import Optimizers, averaged, is_divided
from core._checkpoint.parts import Parts
from core._checkpoint.reader import damage_of, malformed, open_tensors
from core._checkpoint.stores import Store, open_store
from core._checkpoint.transfers import Fetcher
from core._checkpoint.values import decode
from core._checkpoint.weights import Matching, materialise, plan_weights, read_weights
from core._contracts.errors import CoreError, describe, log, suggest, warn
from core._data.loader import check_resumable
from core._distributed.objects import broadcast_object
from core._model.placement import parameters_of
from core._utils import compat
from core._utils.seeds import set_state_of

_REPLACED, _ATTEMPTS = "replaced", 100


def load(
    parts: Parts, path: Any, state: MutableMapping[str, Any], *, back: int, missing_ok: bool, strict: bool, rename: Any
) -> bool:
    if rename is not None and not callable(rename):
        raise CoreError(f"rename is a {type(rename).__name__}. Give a function, as in lambda key: names.get(key, key).")
    parts.flush()
    failure, seen = f"Nothing was loaded from {open_store(path)}", None
    for _ in range(_ATTEMPTS):
        loading = _Loading(parts, open_store(path), state, Matching(bool(strict), rename, []))
        try:
            found = _plan(parts, loading, failure, back, missing_ok)
            if len(set(found)) == 1 and _REPLACED not in found:
                return found[0] is not None and _apply(parts, loading, failure)
            if found == seen and _REPLACED not in found:
                raise CoreError(f"{failure}. The ranks see different checkpoints there. Copy one to every machine.")
            seen = found
        finally:
            vars(loading).clear()  # its steps refer to it, so the files would stay mapped until a garbage collection
    raise CoreError(f"{failure}. Another job replaces it faster than it can be read. Have that job save with keep=2.")


def _plan(parts: Parts, loading: _Loading, failure: str, back: int, missing_ok: bool) -> list[str | None]:
    try:
        return parts.together(failure, lambda: loading.plan(back, missing_ok))
    except CoreError as error:
        if not parts.comm.on_any_rank([loading.is_damaged])[0]:
            raise
        hint = broadcast_object(parts.comm, None if parts.comm.rank else _newest_whole(loading.store, back))
        raise CoreError(f"{error}{hint}") from error.__cause__


def _newest_whole(store: Store, back: int) -> str:
    try:
        try:
            found = [(each, f"back={at}") for at, each in enumerate(manifests.versions(store)) if at > back]
        except Damaged:
            found = [
                (each, f"its {each['folder']}/{manifests.MANIFEST} copied to the top")
                for each in manifests.survey(store)[0]
            ]
        for content, how in found:
            if "is_damaged" not in content and damage_of(store, content, "checking") is None:
                return f" The newest whole version is number {content['number']}: load it with {how}."
    except CoreError:
        pass
    return ""


def _apply(parts: Parts, loading: _Loading, failure: str) -> bool:
    try:
        parts.together(failure, loading.load_objects)
    except CoreError:
        loading.undo_objects()
        raise
    parts.together(f"Loading from {loading.store} stopped part of the way", loading.load_rest)
    parts.flush()
    loading.finish()
    return True


class _Loading:
    def __init__(self, parts: Parts, store: Store, state: MutableMapping[str, Any], matching: Matching) -> None:
        self._parts, self.store, self._state, self._matching, self.is_damaged = parts, store, state, matching, False
        self._shards, self._comm = parts.models.shards, parts.comm
        self._objects: list[tuple[str, Any, Any]] = []
        self._undo: list[tuple[Any, Any]] = []
        self._steps: list[Callable[[], Any]] = []
        self._random: Any = None

    def plan(self, back: int, missing_ok: bool) -> str | None:
        """Read and check the checkpoint. Returns a name for what it has found, or `None` for nothing."""
        kinds, store = kinds_of(self._state), self.store
        if not isinstance(self._state, MutableMapping):
            raise CoreError("The state has to be a dict, so that plain values can be put into it.")
        with Fetcher(store.threads) as fetcher:
            with store.explaining():
                is_file = store.is_file()
                is_ours = not is_file and manifests.MANIFEST in store.listing()
            weights = read_weights(store, fetcher) if is_file else None if is_ours else read_folder(store, fetcher)
            if weights is not None:
                self._plan_file(kinds, weights, back)
                fetcher.finish(None if self._comm.rank else "loading")
                return "weights"
            content = None
            try:
                if (content := manifests.choose(store, back, missing_ok)) is None:
                    return None
                self._plan_version(kinds, content, fetcher)
            except CoreError as error:
                if content and content["folder"] != (manifests.choose(store, back, True) or content)["folder"]:
                    return _REPLACED  # by another job, while we were reading it
                self.is_damaged = isinstance(error, Damaged)
                raise
            return str(content["folder"])

    def _plan_version(self, kinds: Mapping[str, str], content: dict[str, Any], fetcher: Fetcher) -> None:
        with malformed(self.store):
            self._reader = open_tensors(self.store, content, fetcher)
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
            fetcher.finish(None if self._comm.rank else "loading")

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
            self._matching.require(
                f"The ranks that wrote {self.store} each trained weights of their own, and this run has another "
                "layout, so all its ranks would go on from rank 0's.",
                "Resume on the same layout.",
            )
        own = self._own.get("model") if self._same_layout else None
        return {"entries": content["entries"] | own["entries"], "loss_scale": own["loss_scale"]} if own else {}

    def _plan_strategy(self, stored: Mapping[str, Any] | None) -> None:
        strategy, state = self._comm.strategy, {}
        if stored and stored["name"] == strategy.name:
            state = decode(stored["state"], self._tensor, dict(strategy.state_dict()))
        elif stored:
            log("The strategy %r does not need the stored state of %r", strategy.name, stored["name"])
        self._steps.append(lambda: strategy.load_state_dict(state))

    def _plan_file(self, kinds: Mapping[str, str], weights: Mapping[str, Any], back: int) -> None:
        if back or list(kinds.values()) != ["model"]:
            raise CoreError(
                f"It holds one model's weights, in one version, and the state has {list(kinds)}. Pass that model alone."
            )
        ((name, model),) = self._state.items()
        self._steps.append(plan_weights(name, model, weights, self._shards, self._matching, {}))

    def _stored(self, node: Any) -> Any:
        return decode(node, lambda key, on_device, _: self._reader.find(key, on_device))

    def _tensor(self, key: str, on_device: bool, like: Any) -> Tensor:
        stored = self._reader.find(key, on_device)
        if isinstance(like, Tensor) and self._shards.is_sharded(like) and tuple(like.shape) == stored.shape:
            return stored.read(like, self._shards).copy_to(torch.empty_like(like.detach(), dtype=stored.dtype))
        return stored.whole().to(like.device if isinstance(like, Tensor) else self._comm.device if on_device else "cpu")

    def _plan_entry(self, name: str, kind: str, entry: Mapping[str, Any]) -> None:
        item, own = self._state.get(name), self._own["entries"].get(name)
        is_torch = kind in ("optimizer", "generator") or isinstance(item, LRScheduler)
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
            skipped: dict[str, list[float]] = {key: [] for key in entry.get("skipped", ())}
            skipped |= self._stored(entry.get("starts")) or {}
            self._steps.append(plan_weights(name, self._state[name], weights, self._shards, self._matching, skipped))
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
        optimizers.check_order(name, optimizers.names(optimizer, self._state), self._renamed(entry.get("names")))
        if is_divided(optimizer):
            whole = materialise(stored)
            self._steps.append(lambda: optimizer.load_state_dict(whole))
        elif {"state", "param_groups"} <= set(stored):
            self._steps.append(optimizers.plan(name, optimizer, stored, self._stored(entry["parameters"])))
        else:  # it wraps others, in a form of its own
            self._objects.append((name, optimizer, optimizers.placed(stored, parameters_of(optimizer))))
        had_schedule = any("initial_lr" in group for group in stored.get("param_groups", ()))
        if had_schedule and not any("initial_lr" in group for group in optimizer.param_groups):
            self._matching.require(
                f"{name} had a scheduler when it was saved, and has none yet. One that is made later may start the "
                "rate anew.",
                "Make the scheduler before load, and put it into the state.",
            )
        by_rank = [rank["entries"].get(name) for rank in self._ranks]
        is_local = any(by_rank) and self._same_layout and not self._shards.in_use
        if is_local:
            unused = self._stored(by_rank[self._parts.groups.model.rank])
        elif any(by_rank):
            unused = averaged(list(map(self._stored, by_rank)), len(parameters_of(optimizer)))
        else:
            unused = self._stored(entry.get("unused"))
        self._steps.append(optimizers.plan_gradients(optimizer, unused, is_local))

    def _renamed(self, names: list[str | None] | None) -> list[str | None] | None:
        """Apply `rename` to the stored names of parameters.

        A name starts with that of its model, if the state holds that.
        """

        def renamed(name: str | None) -> str | None:
            prefix = next((f"{each}." for each in self._state if name and name.startswith(f"{each}.")), "")
            key = name and self._matching.key(name.removeprefix(prefix))
            return key and f"{prefix}{key}"

        return names and list(map(renamed, names))

    def _plan_generator(self, generator: Any, state: Any) -> None:
        """Plan to restore a generator, except on a rank that is new, or on another kind of device."""
        if isinstance(state, Tensor) != isinstance(generator, torch.Generator):
            raise CoreError("It holds the state of another library's Generator. Pass the same kind as to save.")
        if self._has_own and (not isinstance(state, Tensor) or state.shape == generator.get_state().shape):
            self._steps.append(lambda: set_state_of(generator, state))

    def _plan_value(self, name: str, item: Any, value: Any) -> None:
        value = self._keeping_parameters(name, item, value)
        self._steps.append(lambda: self._state.__setitem__(name, value))

    def _keeping_parameters(self, where: str, item: Any, value: Any) -> Any:
        """Plan to fill trainable tensors in place, at any depth, since models and optimizers hold those objects."""
        if isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and item.requires_grad and item.is_leaf):
            if not isinstance(value, Tensor) or value.shape != item.shape:
                raise CoreError(f"It holds no tensor of shape {tuple(item.shape)} under {where!r}, as the state does.")
            self._steps.append(lambda: item.detach().copy_(value))
            return item
        if isinstance(item, list | tuple):
            values = list(value) if isinstance(value, list | tuple) else []
            pairs = enumerate(itertools.zip_longest(item, values))
            kept = [self._keeping_parameters(f"{where}/{at}", *pair) for at, pair in pairs]
            return type(value)(kept[: len(values)]) if type(value) in (list, tuple) else value
        ours, theirs = (each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in (item, value))
        for key, each in ours.items() if isinstance(item, dict | Namespace | SimpleNamespace) else ():
            kept = self._keeping_parameters(f"{where}/{key}", each, theirs.get(key))
            if key in theirs:
                theirs[key] = kept
        return value

    def _restore_loss_scale(self, scale: Mapping[str, Any] | None) -> None:
        gradients = self._parts.gradients
        if gradients.loss_scale and scale:
            gradients.loss_scale.restore(scale["value"], scale["clean_steps"])

    def load_objects(self) -> None:
        """Load the user's own objects. They go first, because only they know whether their state fits."""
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
        for notice in self._matching.notices if self._comm.is_global_zero else ():
            warn(notice)
        if self._random:
            self._parts.randomness.restore(self._random, self._has_own)
            self._parts.loaders.prepared |= self._random.get("loaders", {})
            if self._parts.exact:
                self._parts.exact.restore(self._random.get("exact"))


def _snapshot(state: Any) -> Any:
    """Copy a state, but not its functions: copying a bound method would copy its object."""
    if type(state) is dict:
        return {key: value if callable(value) else _snapshot(value) for key, value in state.items()}
    return state.detach().clone() if isinstance(state, Tensor) else copy.deepcopy(state)
