"""One rank's part of a load. It reads and checks everything first, and only then changes anything."""

from __future__ import annotations

import copy
import itertools
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from core._checkpoint.entries import kinds_of
from core._checkpoint.files import read_weights
from core._checkpoint.folders import description_of, from_folder
from core._checkpoint.formats import open_reader
from core._checkpoint.manifests import Content, Damaged
from core._checkpoint.optimizers import Optimizers, averaged, by_position, groups_of, is_divided
from core._checkpoint.parts import Parts
from core._checkpoint.reader import malformed
from core._checkpoint.tensors import is_compiler_placed
from core._checkpoint.transfers import Fetcher
from core._checkpoint.values import decode, tensor_keys
from core._checkpoint.weights import Matching, materialise, plan_weights, weights_of
from core._contracts.errors import CoreError, describe, log, suggest, warn
from core._data.loader import check_resumable
from core._distributed.objects import broadcast_object
from core._model.placement import parameters_of
from core._utils import compat
from core._utils.checksums import digest
from core._utils.seeds import GENERATOR_TYPES, set_state_of, state_of


class Restoring:
    """Plans the steps that restore a state, and then takes them."""

    def __init__(self, parts: Parts, fetcher: Fetcher, state: MutableMapping[str, Any], matching: Matching) -> None:
        self._parts, self._fetcher, self.state, self._matching = parts, fetcher, state, matching
        self._shards, self._comm, self._store = parts.models.shards, parts.comm, fetcher.store
        self._objects: list[tuple[str, Any, Any]] = []
        self._undo: list[tuple[Any, Any]] = []
        self._steps: list[Callable[[], Any]] = []
        self._random: Any = None
        self._alike: dict[str, bool] = {}  # whether the ranks' generators of each name stand at the same place
        self.is_damaged = False

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except Damaged:
            self.is_damaged = True
            raise

    def compare_generators(self) -> None:
        """Find the generators that the ranks share. It is a collective."""
        ours = {name: digest(state_of(each)) for name, each in self.state.items() if isinstance(each, GENERATOR_TYPES)}
        first = broadcast_object(self._comm, ours)
        differs = self._comm.on_any_rank([ours.get(name) != each for name, each in first.items()])
        self._alike = {name: not flag for name, flag in zip(first, differs, strict=True)}

    def plan(self, found: Content | str, back: int) -> None:
        """Read and check a version with this manifest, or the file of weights with this name."""
        with self.noting_damage():
            if isinstance(found, str):
                self._plan_file(found, back)
            else:
                with malformed(self._store):
                    self._plan_version(kinds_of(self.state), dict(found))
            self._fetcher.finish(None if self._comm.rank else "loading")

    def _plan_version(self, kinds: Mapping[str, str], content: Content) -> None:
        self._reader, resumes = (
            open_reader(content, self._fetcher),
            not {"optimizer", "loader"}.isdisjoint(kinds.values()),
        )
        content |= self._find_own(content)
        for name in kinds:
            if name not in content["entries"]:
                raise CoreError(
                    f"It holds nothing named {name!r}. {suggest(name, content['entries'])} If that is new, put it "
                    "into the state after load."
                )
        entries = {name: each for name, each in content["entries"].items() if name in kinds or each["kind"] == "value"}
        for name in () if self._same_layout else content.get("apart", ()):
            if name in kinds or (resumes and name in entries):
                self._matching.require(
                    f"Each of the {self._reader.ranks} ranks that wrote it had a {name!r} of its own, and this run has "
                    "another layout, so all its ranks would get rank 0's.",
                    "Resume on the same layout, or gather that state before a save.",
                )
        needed = [[each.get(part) for part in ("state", "unused", "loose")] for each in entries.values()]
        self._reader.prefetch(tensor_keys([needed, self._own["random"] if resumes else None]))
        if "optimizer" in kinds.values():
            self._steps.append(lambda: self._restore_loss_scale(content["loss_scale"]))
        for name, entry in entries.items():
            self._plan_entry(name, kinds.get(name, "value"), entry)
        if "optimizer" in kinds.values():
            self._plan_strategy(content.get("strategy"))
        self._random = decode(self._own["random"], self._tensor) if resumes else None

    def _find_own(self, content: Content) -> Content:
        """Choose the stored rank that this one goes on from. Returns what is different for that rank."""
        ranks, groups = self._reader.ranks, self._parts.groups
        stored = content.get("layout") or {"data": list(range(ranks)), "model": [0] * ranks}
        self._same_layout = stored == {"data": list(groups.layout.data), "model": list(groups.layout.model)}
        self._has_own = groups.data.rank in stored["data"]
        position = self._comm.rank if self._same_layout else self._has_own and stored["data"].index(groups.data.rank)
        self._own = self._reader.own(int(position))
        model = stored["model"][position if self._same_layout else 0]
        self._peers = [rank for rank, label in enumerate(stored["model"]) if label == model]
        if len(self._peers) < ranks and not self._same_layout:
            self._matching.require(
                f"The ranks that wrote {self._store} each trained weights of their own, and this run has another "
                "layout, so all its ranks would go on from rank 0's.",
                "Resume on the same layout.",
            )
        if not self._same_layout:
            return {}
        trained = self._own.get("model", {})
        return {**trained, "entries": content["entries"] | trained.get("entries", {}) | self._own.get("apart", {})}

    def _plan_strategy(self, stored: Mapping[str, Any] | None) -> None:
        strategy, state = self._comm.strategy, {}
        if stored and stored["name"] == strategy.name:
            state = decode(stored["state"], self._tensor, dict(strategy.state_dict()))
        elif stored:
            log("The strategy %r does not need the stored state of %r", strategy.name, stored["name"])
        self._steps.append(lambda: strategy.load_state_dict(state))

    def _plan_file(self, file: str, back: int) -> None:
        if back or list(kinds_of(self.state).values()) != ["model"]:
            raise CoreError(
                f"It holds one model's weights, in one version, and the state has {list(self.state)}. Pass that model "
                "alone."
            )
        ((name, model),), weights = self.state.items(), read_weights(file, self._fetcher)
        optional: Collection[str] = ()
        if not self._matching.rename and (description := description_of(model, self._comm.strategy)):
            keys = list(weights_of(model))
            weights, optional = from_folder(weights, keys, description, self._fetcher), description.optional_keys(keys)
            if file and (misfit := description.misfit(self._text_of)):
                self._matching.require(misfit, "Build the model as it was when it was saved.")
        skipped = {key: list[float]() for key in optional}
        self._plan_weights(name, weights, skipped)

    def _plan_weights(self, name: str, weights: Mapping[str, Any], skipped: Mapping[str, list[float]]) -> None:
        model, strategy = self.state[name], self._comm.strategy
        self._steps.append(plan_weights(name, model, weights, self._shards, strategy, self._matching, skipped))

    def _text_of(self, name: str) -> str | None:
        with self._store.explaining(), suppress(FileNotFoundError):
            return self._store.read(name).decode("utf-8-sig")
        return None

    def _stored(self, node: Any) -> Any:
        return decode(node, lambda key, on_device, _: self._reader.find(key, on_device))

    def _tensor(self, key: str, on_device: bool, like: Any) -> Tensor:
        stored = self._reader.find(key, on_device)
        if stored.was_sharded and self._shards.in_use and not isinstance(like, Tensor):
            like = Optimizers(self._parts).sharded_like(stored, self._parts.models.parameters())
        strategy, is_alike = self._comm.strategy, isinstance(like, Tensor) and tuple(like.shape) == stored.shape
        if is_alike and (self._shards.is_sharded(like) or is_compiler_placed(like, strategy)):
            return stored.read(like, self._shards).new_like(like, stored.dtype, strategy)
        return stored.whole().to(like.device if isinstance(like, Tensor) else self._comm.device if on_device else "cpu")

    def _plan_entry(self, name: str, kind: str, entry: Mapping[str, Any]) -> None:
        item, own = self.state.get(name), self._own["entries"].get(name)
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
            self._plan_weights(name, weights, skipped)
        elif kind == "optimizer":
            self._plan_optimizer(name, item, entry)
        elif kind == "loader":
            check_resumable(loader := self.state[name], position := decode(own, self._tensor))
            position["is_strict"] = self._matching.strict
            self._steps.append(lambda: loader.load_state_dict(position))
        elif kind == "generator":
            self._plan_generator(name, self.state[name], decode(own, self._tensor))
        elif kind == "object":
            self._objects.append((name, item, decode(entry["state"], self._tensor, self.state[name].state_dict())))
        else:
            self._plan_value(name, item, decode(entry["state"], self._tensor, item))

    def _plan_optimizer(self, name: str, optimizer: Any, entry: Mapping[str, Any]) -> None:
        optimizers = Optimizers(self._parts)
        stored, names = by_position(self._stored(entry["state"])), optimizers.names(optimizer, self.state)
        order = optimizers.reorder(name, optimizer, stored, names, self._renamed(entry.get("names")))
        if is_divided(optimizer):
            whole = materialise(stored)
            self._steps.append(lambda: optimizer.load_state_dict(whole))
        elif {"state", "param_groups"} <= set(stored):
            self._steps.append(optimizers.plan(name, optimizer, stored, self._stored(entry["parameters"]), order))
        else:  # it wraps others, in a form of its own
            self._objects.append((name, optimizer, optimizers.placed(stored, groups_of(optimizer))))
        held = zip(order, parameters_of(optimizer), names, strict=True)
        loose = {at: each for at, each, key in held if key is None}
        for at, value in (decode(entry.get("loose"), self._tensor, loose) or {}).items():
            if at in loose:
                self._steps.append(partial(loose[at].detach().copy_, value))
        had_schedule = any("initial_lr" in group for group in stored.get("param_groups", ()))
        if had_schedule and not any("initial_lr" in group for group in optimizer.param_groups):
            self._matching.require(
                f"{name} had a scheduler when it was saved, and has none yet. One that is made later may start the "
                "rate anew.",
                "Make the scheduler before load, and put it into the state.",
            )
        is_local = "unused" not in entry and self._same_layout and not self._shards.in_use
        if "unused" in entry:
            unused = self._stored(entry["unused"])
        elif is_local:
            unused = self._stored(self._own["entries"].get(name))
        else:  # each rank had gradients of its own
            by_rank = [self._stored(self._reader.own(rank)["entries"].get(name)) for rank in self._peers]
            unused = averaged(by_rank, len(order))
        self._steps.append(optimizers.plan_gradients(optimizer, unused, is_local, order))

    def _renamed(self, names: list[str | None] | None) -> list[str | None] | None:
        """Apply `rename` to the stored names of parameters.

        A name starts with that of its model, if the state holds that.
        """

        def renamed(name: str | None) -> str | None:
            prefix = next((f"{each}." for each in self.state if name and name.startswith(f"{each}.")), "")
            key = name and self._matching.key(name.removeprefix(prefix))
            return key and f"{prefix}{key}"

        return names and list(map(renamed, names))

    def _plan_generator(self, name: str, generator: Any, state: Any) -> None:
        """Plan to restore a generator, except on another kind of device. A new rank gets only one that all share."""
        if isinstance(state, Tensor) != isinstance(generator, torch.Generator):
            raise CoreError("It holds the state of another library's Generator. Pass the same kind as to save.")
        if not self._has_own:
            last = decode(self._reader.own(self._reader.ranks - 1)["entries"][name], self._tensor)
            if digest(last) != digest(state) or not (self._alike[name] or self._reader.ranks > 1):
                return
        if not isinstance(state, Tensor) or state.shape == generator.get_state().shape:
            self._steps.append(lambda: set_state_of(generator, state))

    def _plan_value(self, name: str, item: Any, value: Any) -> None:
        value = self._keeping_parameters(name, item, value)
        self._steps.append(lambda: self.state.__setitem__(name, value))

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
