"""A state, as one rank's records for the manifest and the tensors that it may write."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from core._checkpoint.entries import kinds_of
from core._checkpoint.hub import config_of
from core._checkpoint.optimizers import Optimizers, is_divided
from core._checkpoint.parts import Parts
from core._checkpoint.tensors import is_whole
from core._checkpoint.values import encode
from core._checkpoint.weights import first_numbers, weights_of
from core._checkpoint.writer import Writer
from core._contracts.errors import CoreError
from core._model.placement import parameters_of
from core._model.view import unwrap
from core._training.unused import record_of
from core._utils.seeds import state_of


class Snapshot:
    """Once its writer has copied the tensors, nothing here changes with the training."""

    def __init__(
        self, parts: Parts, state: Mapping[str, Any], is_local: bool, is_within_step: bool, skip_frozen: bool
    ) -> None:
        """Encode the state. With `is_local` the gradients are each rank's own, and within a step the buffers are."""
        self._has_own_buffers = is_within_step or not parts.comm.strategy.syncs_buffers
        self._parts, self._rank, self._is_local, self._skip_frozen = parts, parts.comm.rank, is_local, skip_frozen
        self.writer = Writer(parts.models.shards, self._rank, parts.comm.strategy.accelerator.lazy)
        # Where ranks train weights of their own, the first model's are the checkpoint's, and the others come on top.
        layout, strategy, scale = parts.groups.layout, parts.comm.strategy, parts.gradients.loss_scale
        self._prefix = "" if layout.model[self._rank] == layout.model[0] else f"model-{layout.model[self._rank]}/"
        self._entries: dict[str, Any] = {}
        self.random = parts.randomness.state() | {"loaders": parts.loaders.prepared}
        self.random |= {"exact": parts.exact.state()} if parts.exact else {}
        self._own: dict[str, Any] = {"random": self._encode_own(self.random, "random"), "entries": {}}
        for name, kind in kinds_of(state).items():
            self._encode_entry(name, kind, state)
        held = self._encode(dict(strategy.state_dict()), strategy.name, "strategy/", lambda _: not self._rank)
        trained = {
            "entries": self._entries,
            "loss_scale": scale and {"value": scale.value, "clean_steps": scale.clean_steps},
        }
        if self._prefix:
            self._own["model"] = trained
        self._shared = trained | {
            "strategy": {"name": strategy.name, "state": held} if held["dict"] else None,
            "layout": {"data": layout.data, "model": layout.model},
        }

    def _encode(self, value: Any, where: str, prefix: str, holds: Callable[[Tensor], bool]) -> Any:
        return encode(value, where, lambda key, tensor: self.writer.add(prefix, key, tensor, holds(tensor)))

    def _encode_own(self, value: Any, where: str) -> Any:
        return self._encode(value, where, f"rank-{self._rank}/", lambda _: True)

    def _encode_entry(self, name: str, kind: str, state: Mapping[str, Any]) -> None:
        if isinstance(state[name], DataLoader) and state[name] in self._parts.loaders.progress:
            raise CoreError(
                f"{name} does not know how far its prepared loader has got. Save the one that prepare returned."
            )
        parts, item = self._parts, state[name]
        shared, own = self._split(kind, item, state)
        is_trained = kind in ("model", "optimizer") or (isinstance(item, Tensor) and item.requires_grad)
        is_first = (parts.groups.model if is_trained else parts.comm).rank == 0
        # The ranks keep these equal, so any of them may write them. Of everything else, the first rank's is stored.
        is_stepped = kind == "optimizer" and item in parts.training.optimizers and not is_divided(item)
        equal = set(map(id, parts.models.parameters())) if kind == "model" else set()

        def holds(tensor: Tensor) -> bool:
            return is_first or id(tensor) in equal or (is_stepped and tensor.dim() > 0)

        entry = {
            part: self._encode(value, _where(name, part), self._prefix * is_trained, holds)
            for part, value in shared.items()
        }
        if is_trained or not self._prefix:
            self._entries[name] = {"kind": kind, "class": type(item).__name__, **entry}
        if own is not None:
            self._own["entries"][name] = self._encode_own(own, name)

    def _split(self, kind: str, item: Any, state: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Split an entry into what is stored once and what is stored for each rank."""
        parts = self._parts
        if kind == "model":
            return self._split_model(item)
        if kind == "optimizer":
            optimizers = Optimizers(parts)
            shared = {"parameters": optimizers.describe(item), "names": optimizers.names(item, state)}
            shared["state"] = {} if is_divided(item) and self._rank else item.state_dict()
            unused = record_of(parts.gradients, parameters_of(item))
            return (shared, unused) if self._is_local else (shared | {"unused": unused}, None)
        if kind in ("loader", "generator"):
            return {}, item.state_dict() if kind == "loader" else state_of(item)
        if isinstance(item, LRScheduler):  # the script gives it its functions again
            return {"state": {key: each for key, each in item.state_dict().items() if not callable(each)}}, None
        return {"state": item.state_dict() if kind == "object" else item}, None

    def _split_model(self, model: nn.Module) -> tuple[dict[str, Any], Any]:
        weights, buffers = weights_of(model), set(map(id, model.buffers()))
        is_frozen = {key: isinstance(each, nn.Parameter) and not each.requires_grad for key, each in weights.items()}
        skipped = [key for key in weights if self._skip_frozen and is_frozen[key]]
        shared: dict[str, Any] = {
            "state": {key: each for key, each in weights.items() if not (skipped and is_frozen[key])}
        }
        if skipped and len(skipped) == sum(isinstance(each, nn.Parameter) for each in weights.values()):
            raise CoreError(
                f"skip_frozen would leave out all weights of a {type(unwrap(model)).__name__}, as none trains. "
                "If it is a moving average, save it without skip_frozen, under a path of its own. Else leave it out."
            )
        if skipped:
            shared["skipped"] = skipped
            shared["starts"] = {key: first_numbers(weights[key], self._parts.models.shards) for key in skipped}
        if config := config_of(unwrap(model)):
            shared["config"] = config
        own = {key: each for key, each in weights.items() if id(each) in buffers}
        return shared, own or None if self._has_own_buffers else None

    def receipt(self) -> dict[str, Any]:
        """Describe this rank's written files and records, for rank 0."""
        return {"own": self._own, "files": self.writer.files, "tensors": self.writer.tensors}

    def content(self, receipts: list[dict[str, Any]]) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        for rank in receipts:
            for key, record in rank["tensors"].items():
                tensors.setdefault(key, {**record, "parts": []})["parts"] += record["parts"]
        if broken := next((key for key, record in tensors.items() if not is_whole(record)), None):
            raise CoreError(
                f"The ranks' parts of {broken} do not make a whole. Every rank has to save the same objects."
            )
        files = {name: record for rank in receipts for name, record in rank["files"].items()}
        return self._shared | {"ranks": [rank["own"] for rank in receipts], "tensors": tensors, "files": files}


def _where(name: str, part: str) -> str:
    return name if part == "state" else f"{name}/{part}"
