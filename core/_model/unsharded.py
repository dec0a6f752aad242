"""`Runtime.unsharded`: whole weights in place of the shards for a while, and the writes to them afterwards."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import define
from torch import Tensor, nn

from core._contracts.errors import CoreError, warn
from core._distributed.communicator import Communicator
from core._distributed.randomness import Randomness
from core._exact.exact import Exact
from core._model.marker import StepMarker
from core._model.models import Models
from core._model.placement import slots
from core._model.same_data import SameData
from core._model.view import unwrap
from core._utils.checksums import checksum

_SAME, _WRITTEN, _RESHAPED = range(3)


@define(eq=False)
class _Weight:
    held: Tensor  # outside the block
    shown: Tensor  # inside it
    places: list[tuple[nn.Module, str]]
    checksum: int = 0

    def current(self) -> Tensor:
        """A script may have put another tensor in its place."""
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
        if not isinstance(model, nn.Module) or not self._is_known(unwrap(model)):
            raise CoreError(f"unsharded needs a prepared model, and this {type(model).__name__} is none. Call prepare.")
        if (model := unwrap(model)) in self.models:
            yield
            return
        with ExitStack() as undo:
            self._note([*self.models, model], undo)
            undo.enter_context(self._comm.strategy.suspend_sharding(model))
            weights = self._gather(model, undo)
            yield
            self._marker.flush(None)
            reshaped = self._keep_writes(weights)
            self._guard_structure(model)
        self._randomness.align()
        if reshaped:
            raise CoreError(
                f"{type(reshaped[0]).__name__}.{reshaped[1]} got another shape inside rt.unsharded, which its shards "
                "cannot take, so it is as it was. Resize it before prepare, or put a new layer in its place."
            )

    def _is_known(self, model: nn.Module) -> bool:
        if model not in self._known and any(module is model for module in self._known.modules()):
            raise CoreError(f"This {type(model).__name__} is a part of a prepared model. Give unsharded all of that.")
        return model in self._known

    def _note(self, models: list[nn.Module], undo: ExitStack | None = None) -> None:
        if undo:
            undo.callback(self._note, self.models)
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
        """It also sees a write through `.data`. A lazy device would compile a graph for it."""
        return int(checksum(tensor.cpu() if self._comm.strategy.accelerator.lazy else tensor))

    def _change(self, weight: _Weight) -> int:
        if (now := weight.current()).shape != weight.held.shape:
            return _RESHAPED if weight.held is not weight.shown else _SAME
        return _SAME if self._checksum(now) == weight.checksum else _WRITTEN

    @torch.no_grad()
    def _keep_writes(self, weights: list[_Weight]) -> tuple[nn.Module, str] | None:
        """Of the ranks that wrote to a weight, the first one counts. Returns the place of one that cannot be kept."""
        rows, reshaped = self._comm.gather_bytes(bytes(map(self._change, weights))), None
        for weight, *changes in zip(weights, *rows, strict=True):
            if _RESHAPED in changes:
                reshaped = weight.places[0]
            elif _WRITTEN in changes:
                whole = weight.current().detach().to(weight.held.device, weight.held.dtype, copy=True)
                self._comm.broadcast_into([whole], changes.index(_WRITTEN))
                self._shards.fill(weight.current() if weight.held is weight.shown else weight.held, whole)
            if weight.held is not weight.shown and weight.held.is_leaf:
                weight.held.requires_grad_(weight.current().requires_grad)
        if any(each.held is not each.shown and each.shown.grad is not None for each in weights):
            warn(
                "The gradients from a backward inside rt.unsharded are dropped with the whole weights. To train this "
                "model unsharded, prepare it with plan='whole'."
            )
        return reshaped

    def _guard_structure(self, model: nn.Module) -> None:
        """One rank may take a model apart to write it out, as `merge_and_unload` does, but the run ends there."""
        ours = [zlib.crc32(repr([(name, each.shape) for name, each in model.named_parameters()]).encode())]
        if any(row != ours for row in self._comm.gather_integers(ours)):
            model.register_forward_pre_hook(_refuse_call, prepend=True)


def _refuse_call(model: nn.Module, inputs: Any) -> None:
    raise CoreError(
        f"Only some ranks changed the layers of {type(model).__name__} inside rt.unsharded, so they no longer have the "
        "same model. Make the change on every rank, or on a copy.deepcopy(model) made in there."
    )
