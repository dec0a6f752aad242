"""A state, as one rank's records for the manifest and the tensors that it may write."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from core._checkpoint.entries import kinds_of
from core._checkpoint.folders import description_of, folder_record
from core._checkpoint.optimizers import Optimizers, by_name, is_divided
from core._checkpoint.parts import Parts
from core._checkpoint.values import encode
from core._checkpoint.weights import first_numbers, weights_of
from core._checkpoint.writer import Writer
from core._contracts.errors import CoreError
from core._distributed.objects import broadcast_object
from core._model.placement import parameters_of
from core._model.view import unwrap
from core._training.unused import record_of
from core._utils.checksums import checksum, digest
from core._utils.seeds import state_of


class Snapshot:
    """Once its writer has copied the tensors, nothing here changes with the training.

    Attributes:
        shared: What goes into the manifest, if this is rank 0.
        own: What goes into this rank's index.
    """

    def __init__(
        self, parts: Parts, state: Mapping[str, Any], is_local: bool, is_within_step: bool, skip_frozen: bool
    ) -> None:
        """Encode the state. With `is_local` the gradients are each rank's own, and within a step the buffers are."""
        self._has_own_buffers = is_within_step or not parts.comm.strategy.syncs_buffers
        self._parts, self._rank, self._is_local, self._skip_frozen = parts, parts.comm.rank, is_local, skip_frozen
        layout, strategy, scale = parts.groups.layout, parts.comm.strategy, parts.gradients.loss_scale
        self.writer = Writer(parts.models.shards, self._rank, strategy.accelerator.lazy, strategy.to_host)
        # Where ranks train weights of their own, the first model's are the checkpoint's, and the others come on top.
        self._prefix = "" if layout.model[self._rank] == layout.model[0] else f"model-{layout.model[self._rank]}/"
        self._entries: dict[str, Any] = {}
        # Of each entry that the runtime does not keep equal: a digest, its states, and whether another layout needs it.
        self._unsynced: dict[str, tuple[int, dict[str, Any], bool]] = {}
        self._names = sorted(kinds := kinds_of(state))
        self.random: dict[str, Any] = parts.randomness.state() | {"loaders": parts.loaders.prepared}
        self.random |= {"exact": parts.exact.state()} if parts.exact else {}
        self.own: dict[str, Any] = {"random": encode(self.random, "random", self.writer.add_own), "entries": {}}
        for name, kind in kinds.items():
            self._encode_entry(name, kind, state)
        add = partial(self.writer.add, "strategy/", counts=not self._rank)
        held = encode(dict(strategy.state_dict()), strategy.name, add)
        trained = {
            "entries": self._entries,
            "loss_scale": scale and {"value": scale.value, "clean_steps": scale.clean_steps},
        }
        if self._prefix:
            self.own["model"] = trained
        self.shared: dict[str, Any] = trained | {
            "strategy": {"name": strategy.name, "state": held} if held["dict"] else None,
            "layout": {"data": layout.data, "model": layout.model},
        }

    def _encode_entry(self, name: str, kind: str, state: Mapping[str, Any]) -> None:
        if isinstance(state[name], DataLoader) and state[name] in self._parts.loaders.progress:
            raise CoreError(
                f"{name} does not know how far its prepared loader has got. Save the one that prepare returned."
            )
        parts, item = self._parts, state[name]
        shared, own = self._split(kind, item, state)
        is_trained = kind in ("model", "optimizer") or (isinstance(item, Tensor) and item.requires_grad)
        is_first = (parts.groups.model if is_trained else parts.comm).rank == 0
        # The runtime keeps these equal, so any rank may write them.
        is_stepped = kind == "optimizer" and item in parts.training.optimizers
        equal = set(map(id, parts.models.parameters())) if kind == "model" else set()

        def add(part: str, key: str, tensor: Tensor) -> str:
            is_copy = id(tensor) in equal or (is_stepped and tensor.dim() > 0 and not is_divided(item))
            key = self.writer.add(self._prefix * is_trained, key, tensor, is_first, is_copy)
            if is_trained and part in ("state", "loose"):
                self.writer.watched[key] = isinstance(tensor, nn.Parameter)
            return key

        entry = {part: encode(value, _where(name, part), partial(add, part)) for part, value in shared.items()}
        if is_trained or not self._prefix:
            self._entries[name] = {"kind": kind, "class": type(item).__name__, **entry}
        if own is not None:
            self.own["entries"][name] = encode(own, name, self.writer.add_own)
        is_synced = (
            is_stepped or is_divided(item) or (kind == "model" and (item in parts.models or _is_within(item, equal)))
        )
        if "state" in shared and not is_synced and parts.comm.world_size > 1 and not (is_trained and self._prefix):
            is_measurement = isinstance(item, float) or (
                isinstance(item, Tensor) and item.dim() == 0 and not is_trained
            )
            found = digest(shared["state"], self._summed)[0]
            self._unsynced[name] = found, {"kind": kind, "class": type(item).__name__, **shared}, not is_measurement

    def _summed(self, tensor: Tensor) -> int:
        if self._parts.models.shards.is_sharded(tensor):
            return 0
        return int(checksum(tensor.cpu() if self._parts.comm.strategy.accelerator.lazy else tensor))

    def add_what_differs(self) -> None:
        """Store as this rank's own each entry in which it differs from rank 0. It is a collective."""
        comm, shards, unsynced = self._parts.comm, self._parts.models.shards, self._unsynced

        def add(key: str, tensor: Tensor) -> str:
            return (
                self.writer.add("", key, tensor, False)
                if shards.is_sharded(tensor)
                else self.writer.add_own(key, tensor)
            )

        first = broadcast_object(comm, {name: found for name, (found, _, _) in unsynced.items()})
        ours = {name: each for name, each in unsynced.items() if each[0] != first.get(name)}
        self.own["apart"] = {
            name: {
                part: each if part in ("kind", "class") else encode(each, _where(name, part), add)
                for part, each in entry.items()
            }
            for name, (_, entry, _) in ours.items()
        }
        anywhere = comm.on_any_rank([name in ours and ours[name][2] for name in self._names])
        self.shared["apart"], self._unsynced = list(itertools.compress(self._names, anywhere)), {}

    def _split(self, kind: str, item: Any, state: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Split an entry into what is stored once and what is stored for each rank."""
        parts = self._parts
        if kind == "model":
            return self._split_model(item)
        if kind == "optimizer":
            optimizers = Optimizers(parts)
            shared = {"parameters": optimizers.describe(item), "names": (names := optimizers.names(item, state))}
            shared["state"] = {} if is_divided(item) and self._rank else by_name(item.state_dict(), names)
            if None in names and item in parts.training.optimizers:  # such as a learnt temperature
                shared["loose"] = {at: each for at, each in enumerate(parameters_of(item)) if names[at] is None}
            unused = record_of(parts.gradients, parameters_of(item))
            return (shared, unused) if self._is_local else (shared | {"unused": unused}, None)
        if kind in ("loader", "generator"):
            return {}, item.state_dict() if kind == "loader" else state_of(item)
        if isinstance(item, LRScheduler):  # the script gives it its functions again
            return {"state": {key: each for key, each in item.state_dict().items() if not callable(each)}}, None
        return {"state": parts.comm.plain(item.state_dict() if kind == "object" else item)}, None

    def _split_model(self, model: nn.Module) -> tuple[dict[str, Any], Any]:
        weights, buffers = weights_of(model), set(map(id, model.buffers()))
        skipped = self._skipped(model, weights) if self._skip_frozen else {}
        shared: dict[str, Any] = {"state": {key: each for key, each in weights.items() if key not in skipped}}
        if skipped and len(skipped) == sum(isinstance(each, nn.Parameter) for each in weights.values()):
            raise CoreError(
                f"skip_frozen would leave out all weights of a {type(unwrap(model)).__name__}, as none trains. "
                "If it is a moving average, save it without skip_frozen, under a path of its own. Else leave it out."
            )
        if skipped:
            shared["skipped"] = list(skipped)
            shared["starts"] = {key: first_numbers(weights[key], self._parts.models.shards) for key in skipped}
        if self._rank == 0 and (record := folder_record(model, weights, self._parts.comm.strategy)) is not None:
            shared["folder"] = record
        own = {key: each for key, each in weights.items() if id(each) in buffers}
        return shared, own or None if self._has_own_buffers else None

    def _skipped(self, model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        description = description_of(model, self._parts.comm.strategy)
        new = set(description.new_weights(list(weights)) if description else ())
        parameters = {key: each for key, each in weights.items() if isinstance(each, nn.Parameter)}
        return {key: each for key, each in parameters.items() if not each.requires_grad and key not in new}


def _is_within(model: nn.Module, synced: set[int]) -> bool:
    """Tell whether a model has parameters, and all of them are among those that the ranks keep equal."""
    held = set(map(id, model.parameters()))
    return bool(held) and held <= synced


def _where(name: str, part: str) -> str:
    return name if part == "state" else f"{name}/{part}"
