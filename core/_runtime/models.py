"""The models and optimizers of a runtime: preparing them, keeping their ranks alike, and letting them go."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._errors import CoreError
from core._runtime.calls import Calls
from core._runtime.objects import gather_objects
from core._runtime.placement import Placement, move_loose, parameters_of
from core._runtime.precision import Precision
from core._runtime.view import is_prepared, make_view, unwrap
from core._runtime.wire import Wire


class Models:
    def __init__(self, wire: Wire, calls: Calls) -> None:
        self._wire, self._calls, self._strategy = wire, calls, wire.strategy
        self._placement = Placement()
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        # Ranks collect garbage at different times. They must agree on what is prepared, so they keep it until close.
        self._kept: list[object] = []
        self._buffered: list[tuple[nn.Module, list[str]]] = []
        self._norms: list[nn.Module] = []
        self._lone_hooks: list[Any] = []
        self.sparse_weights: set[int] = set()

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._models)

    def has(self, model: nn.Module) -> bool:
        return unwrap(model) in self._models

    def optimized(self) -> list[Tensor]:
        return _unique(parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer))

    def parameters(self) -> list[Tensor]:
        """Those of the models, and the loose ones that only an optimizer holds, such as a learnt temperature."""
        return _unique([*(each for model in self._models for each in model.parameters()), *self.optimized()])

    def prepare_model(self, model: nn.Module) -> nn.Module:
        if self.has(model):
            if is_prepared(model):
                return model
            return make_view(model, model, self._calls)
        if is_prepared(model):  # by a runtime that has been closed, or a copy of a prepared model
            model = unwrap(model)
        module = unwrap(model)
        _refuse_meta(module)
        self._placement.convert(module, self._calls.precision, self._calls.layout)
        self._placement.move(module, self._wire.device)
        if self._wire.world_size > 1:
            self._start_alike(list(_named_tensors(module)), type(module).__name__)
            self._kept.append(module)
            self._survey(module)
        with self._placement.replacing(module):
            forward = self._strategy.prepare_model(module)
        self._models[module] = None
        for optimizer in self._optimizers:
            self._placement.follow(optimizer)
        return make_view(model, model if forward is module else forward, self._calls)

    def prepare_optimizer(self, optimizer: Optimizer, place: bool) -> list[Tensor]:
        """Returns the parameters that are new to the runtime. With `place`, they are treated as a model's are."""
        self._placement.follow(optimizer)
        known = {id(parameter) for parameter in self.parameters()}
        new = [parameter for parameter in parameters_of(optimizer) if id(parameter) not in known]
        self._optimizers[optimizer] = None
        if self._wire.world_size > 1:
            self._kept.append(optimizer)
        if place and (real := [each for each in new if not each.is_meta and not nn.parameter.is_lazy(each)]):
            for parameter in real:
                move_loose(parameter, self._wire.device, self._calls.precision)
            if self._wire.world_size > 1:
                self._start_alike([(f"parameter {at}", each) for at, each in enumerate(real)], type(optimizer).__name__)
            self._placement.follow(optimizer)
        return new

    def _start_alike(self, tensors: list[tuple[str, Tensor]], owner: str) -> None:
        if lazy := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            raise CoreError(
                f"{owner}.{lazy[0]} has no shape yet, so the ranks cannot start from the same weights. "
                "Run one batch through the model before prepare."
            )
        layouts = gather_objects(self._wire, [f"{name} {tuple(each.shape)} {each.dtype}" for name, each in tensors])
        for rank, layout in enumerate(layouts):
            for ours, theirs in zip([*layouts[0], "nothing more"], [*layout, "nothing more"], strict=False):
                if ours != theirs:
                    raise CoreError(
                        f"The ranks prepare different versions of {owner}: rank 0 has {ours} where rank {rank} has "
                        f"{theirs}. Every rank has to prepare the same models, in the same order."
                    )
        self._wire.broadcast_into([tensor for _, tensor in tensors if tensor.layout == torch.strided])

    def _survey(self, model: nn.Module) -> None:
        for module in model.modules():
            # Non-persistent buffers are caches, which may grow differently on each rank.
            skipped = module._non_persistent_buffers_set
            names = [name for name, each in module.named_buffers(recurse=False) if not each.is_sparse]
            if (names := [name for name in names if name not in skipped]) and self._strategy.syncs_buffers:
                self._buffered.append((module, names))
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                self._norms.append(module)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.sparse_weights.add(id(module.weight))

    def sync_buffers(self) -> None:
        if self._buffered:
            # Through `data`, or autograd would refuse a backward that is still to come, as in a GAN.
            self._wire.broadcast_into(
                [getattr(module, name).data for module, names in self._buffered for name in names]
            )

    def allow_lone_sample(self, lone: bool) -> None:
        """While splitting has left this rank one sample, batch norm uses its running statistics instead of failing."""
        while self._lone_hooks:
            self._lone_hooks.pop().remove()
        for norm in self._norms if lone else ():
            self._lone_hooks.append(norm.register_forward_pre_hook(_pause_statistics))
            self._lone_hooks.append(norm.register_forward_hook(_resume_statistics, always_call=True))

    def close(self, move_back: bool) -> None:
        self.allow_lone_sample(False)
        if move_back and self._wire.device.type != "cpu":
            for model in self._models:
                self._placement.move(model, torch.device("cpu"))
            for parameter in self.optimized():
                move_loose(self._placement.current(parameter), torch.device("cpu"), Precision())
            for optimizer in self._optimizers:
                self._placement.follow(optimizer)
        for held in (self._models, self._optimizers, self._kept, self._buffered, self._norms):
            held.clear()


def _unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _refuse_meta(model: nn.Module) -> None:
    if name := next((name for name, tensor in _named_tensors(model) if tensor.is_meta), None):
        raise CoreError(f"{type(model).__name__}.{name} is on the meta device and has no values. Build it on the CPU.")


def _pause_statistics(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
    if norm.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
        vars(norm).update(training=False, _core_paused=True)


def _resume_statistics(norm: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    if vars(norm).pop("_core_paused", False):
        norm.training = True
