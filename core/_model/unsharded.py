"""`Runtime.unsharded`: whole weights in place of the shards for a while, and the writes to them afterwards."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import define
from torch import Tensor, nn

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.randomness import Randomness
from core._exact.exact import Exact
from core._model.marker import StepMarker
from core._model.models import Models
from core._model.placement import slots
from core._model.same_data import SameData
from core._model.view import unwrap
from core._utils.checksums import checksum

_RESHAPED, _TRAINED = -1, -2
_PROBLEMS = {
    _RESHAPED: "got another shape inside rt.unsharded, which its shards cannot take. Resize it before prepare, or put "
    "a new layer in its place.",
    _TRAINED: "got a gradient inside rt.unsharded, which would be dropped with the whole weights. Run the backward "
    "outside, or use torch.autograd.grad; to train this model unsharded, prepare it with plan='whole'.",
}
_CONFLICT = (
    "was given different values by several ranks inside rt.unsharded, and only one can be kept. Write on one rank, as "
    "under `if rt.is_global_zero:`, or the same on all. For statistics that follow the data, call model.eval() first."
)


@define(eq=False)
class _Weight:
    held: Tensor  # outside the block
    shown: Tensor  # inside it
    places: list[tuple[nn.Module, str]]
    checksum: int = 0

    def current(self) -> Tensor:
        """Return what the module holds now. A script may have put another tensor in the shown one's place."""
        found = (getattr(module, name, None) for module, name in self.places)
        return next((each for each in found if isinstance(each, Tensor) and each is not self.shown), self.shown)

    def put(self, tensor: Tensor) -> None:
        for module, name in self.places:
            setattr(module, name, tensor)


class Unsharded:
    def __init__(
        self,
        comm: Communicator,
        models: Models,
        randomness: Randomness,
        marker: StepMarker,
        same_data: SameData | None,
        exact: Exact | None,
    ) -> None:
        self._comm, self._known, self._shards, self._randomness = comm, models, models.shards, randomness
        self._marker, self._same_data, self._exact = marker, same_data, exact
        self.models: list[nn.Module] = []  # that are unsharded now

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        if not isinstance(model, nn.Module) or model not in self._known:
            raise CoreError(
                f"unsharded needs a prepared model, and this {type(model).__name__} is none. Call prepare, or if it is "
                "a part of a prepared model, give unsharded all of that."
            )
        if (model := unwrap(model)) in self.models:
            yield
            return
        with ExitStack() as undo:
            undo.callback(self._note, self.models)
            self._note([*self.models, model])
            undo.enter_context(self._comm.strategy.suspend_sharding(model))
            weights = self._gather(model, undo)
            yield
            self._marker.flush(None)
            self._keep_writes(model, weights)
        self._randomness.align()

    def _note(self, models: list[nn.Module]) -> None:
        self.models = models
        if self._same_data:
            self._same_data.is_paused = bool(models)
        if self._exact:
            self._exact.is_alone = bool(models)

    def _gather(self, model: nn.Module, undo: ExitStack) -> list[_Weight]:
        synced = set(map(id, self._known.synced_buffers(model.modules())))
        weights: dict[int, _Weight] = {}
        for module, name, tensor in slots(model) if self._comm.world_size > 1 or self._shards.in_use else ():
            if (isinstance(tensor, nn.Parameter) or id(tensor) in synced) and not tensor.is_sparse:
                weights.setdefault(id(tensor), _Weight(tensor, tensor, [])).places.append((module, name))
        self._marker.flush(None)
        for weight in weights.values():
            if self._shards.is_sharded(held := weight.held):
                whole = self._shards.whole(held)
                weight.shown = nn.Parameter(whole, held.requires_grad) if isinstance(held, nn.Parameter) else whole
                undo.callback(weight.put, held)
                weight.put(weight.shown)
            weight.checksum = self._checksum(weight.shown)
        return list(weights.values())

    def _checksum(self, tensor: Tensor) -> int:
        """Sum a tensor up in a way that sees a write through `.data` too. A lazy device would compile a graph."""
        return hash((*tensor.shape, int(checksum(tensor.cpu() if self._comm.strategy.accelerator.lazy else tensor))))

    @torch.no_grad()
    def _keep_writes(self, model: nn.Module, weights: list[_Weight]) -> None:
        """Give all ranks what any has written. Where that would lose something, raise on all, and keep nothing."""
        structure = zlib.crc32(repr([(name, each.shape) for name, each in model.named_parameters()]).encode())
        rows = self._comm.gather_integers([structure, *map(self._change, weights)])
        structures, *columns = zip(*rows, strict=True)
        for weight, changes in zip(weights, columns, strict=True):
            if problem := _PROBLEMS.get(min(changes)) or (len(set(changes) - {0}) > 1 and _CONFLICT):
                raise CoreError(f"{type(weight.places[0][0]).__name__}.{weight.places[0][1]} {problem}")
        for weight, changes in zip(weights, columns, strict=True):
            if any(changes):
                whole = weight.current().detach().to(weight.held.device, weight.held.dtype, copy=True)
                self._comm.broadcast_into([whole], changes.index(max(changes)))
                self._shards.fill(weight.current() if weight.held is weight.shown else weight.held, whole)
            if weight.held is not weight.shown and weight.held.is_leaf:
                weight.held.requires_grad_(weight.current().requires_grad)
        if len(set(structures)) > 1:  # one rank may take a model apart to write it out, but the run ends there
            model.register_forward_pre_hook(_refuse_call, prepend=True)

    def _change(self, weight: _Weight) -> int:
        """Return 0 for no change, a positive number for each new value, or a key of the problems."""
        if (now := weight.current()).shape != weight.held.shape:
            return _RESHAPED if weight.held is not weight.shown else 0
        if weight.held is not weight.shown and weight.shown.grad is not None:
            return _TRAINED
        return 0 if (new := self._checksum(now)) == weight.checksum else new % 2**62 + 1


def _refuse_call(model: nn.Module, inputs: Any) -> None:
    raise CoreError(
        f"Only some ranks changed the layers of {type(model).__name__} inside rt.unsharded, so they no longer have the "
        "same model. Make the change on every rank, or on a copy.deepcopy(model) made in there."
    )
