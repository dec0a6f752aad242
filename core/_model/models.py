"""The models and optimizers of a runtime: preparing them, keeping their ranks alike, and letting them go."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._distributed.shards import Shards
from core._model.calls import Calls
from core._model.materializer import Materializer
from core._model.placement import Placement, move_loose, parameters_of
from core._model.precision import Precision
from core._model.view import is_prepared, make_view, unwrap


class Models:
    def __init__(self, comm: Communicator, calls: Calls) -> None:
        self._comm, self._calls, self._strategy = comm, calls, comm.strategy
        self.shards = Shards(comm)
        self._placement = Placement()
        # With a sharded model's parameters: between a forward and its backward it may show whole stand-ins for them.
        self._models: weakref.WeakKeyDictionary[nn.Module, list[Tensor] | None] = weakref.WeakKeyDictionary()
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

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    def parameters_in(self, model: nn.Module) -> Iterable[Tensor]:
        return self._models[model] or model.parameters()

    def has(self, model: nn.Module) -> bool:
        return unwrap(model) in self._models

    def optimized(self) -> list[Tensor]:
        return _unique(parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer))

    def parameters(self) -> list[Tensor]:
        """Those of the models, and the loose ones that only an optimizer holds, such as a learnt temperature."""
        return _unique([*(each for model in self._models for each in self.parameters_in(model)), *self.optimized()])

    def prepare_model(self, model: nn.Module) -> nn.Module:
        if self.has(model):
            if is_prepared(model):
                return model
            return make_view(model, model, self._calls)
        if is_prepared(model):  # by a runtime that has been closed, or a copy of a prepared model
            model = unwrap(model)
        module = unwrap(model)
        if self._comm.world_size > 1:
            self._check_alike(list(_named_tensors(module)), type(module).__name__)
            self._kept.append(module)
        with self._placement.replacing(module):
            forward = self._place(module)
        if self._comm.world_size > 1:
            self._survey(module)
        self._models[module] = list(module.parameters()) if self.shards.in_use else None
        placed = set(map(id, module.parameters()))
        for optimizer in self._optimizers:
            if any(id(self._placement.current(each)) in placed for each in parameters_of(optimizer)):
                self.follow(optimizer)
        return make_view(model, model if forward is module else forward, self._calls)

    def _place(self, model: nn.Module) -> nn.Module:
        """Give a model its values, precision and device, block by block where the strategy shards it."""
        precision, device = self._calls.precision, self._comm.device
        blocks = set(self._strategy.blocks(model))
        materializer = Materializer(model, self._comm, self.shards)
        for module in materializer.fill_each():
            if module in blocks:
                _place_weights(module, precision, device)
                self._start_alike(module.parameters())
                self._strategy.shard_block(module)
        materializer.check()
        placement = Placement()
        placement.convert(model, precision, None if self.shards.in_use else self._calls.layout)
        placement.move(model, device)
        self._start_alike(tensor for _, tensor in _named_tensors(model))
        return self._strategy.prepare_model(model)

    @property
    def has_replaced(self) -> bool:
        return self._placement.has_replaced

    def catch_up(self, optimizer: Optimizer) -> None:
        """`follow`, for an optimizer that was never prepared and still holds replaced parameters."""
        if any(self._placement.current(each) is not each for each in parameters_of(optimizer)):
            self.follow(optimizer)

    def follow(self, optimizer: Optimizer) -> None:
        """Point an optimizer at the parameters that have taken the place of its own."""
        self._placement.follow(optimizer, self.shards)
        for group in optimizer.param_groups if self.shards.in_use else ():
            sharded = set(map(self.shards.is_sharded, group["params"]))
            if True in sharded and isinstance(optimizer, torch.optim.LBFGS):
                raise CoreError(f"LBFGS needs whole parameters, and {self._strategy.name} shards them. Use ddp.")
            if len(sharded) > 1:  # torch's kernels for many tensors take one kind or the other
                group.update({option: False for option in ("foreach", "fused") if option in group})

    def prepare_optimizer(self, optimizer: Optimizer, place: bool) -> list[Tensor]:
        """Returns the parameters that are new to the runtime. With `place`, they are treated as a model's are."""
        self.follow(optimizer)
        known = {id(parameter) for parameter in self.parameters()}
        new = [parameter for parameter in parameters_of(optimizer) if id(parameter) not in known]
        self._optimizers[optimizer] = None
        if self._comm.world_size > 1:
            self._kept.append(optimizer)
        if place and (real := [each for each in new if not each.is_meta and not nn.parameter.is_lazy(each)]):
            for parameter in real:
                move_loose(parameter, self._comm.device, self._calls.precision)
            if self._comm.world_size > 1:
                self._check_alike([(f"parameter {at}", each) for at, each in enumerate(real)], type(optimizer).__name__)
            self._start_alike(real)
            self.follow(optimizer)
        return new

    def _check_alike(self, tensors: list[tuple[str, Tensor]], owner: str) -> None:
        if lazy := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            raise CoreError(
                f"{owner}.{lazy[0]} has no shape yet, so the ranks cannot start from the same weights. "
                "Run one batch through the model before prepare."
            )
        layouts = gather_objects(self._comm, [f"{name} {tuple(each.shape)} {each.dtype}" for name, each in tensors])
        for rank, layout in enumerate(layouts):
            for ours, theirs in zip([*layouts[0], "nothing more"], [*layout, "nothing more"], strict=False):
                if ours != theirs:
                    raise CoreError(
                        f"The ranks prepare different versions of {owner}: rank 0 has {ours} where rank {rank} has "
                        f"{theirs}. Every rank has to prepare the same models, in the same order."
                    )

    def _start_alike(self, tensors: Iterable[Tensor]) -> None:
        if self._comm.world_size > 1:
            dense = (each for each in tensors if each.layout == torch.strided)
            self._comm.broadcast_into([each for each in dense if not self.shards.is_sharded(each)])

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
            self._comm.broadcast_into(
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
        if move_back and self._comm.device.type != "cpu" and not self.shards.in_use:
            for model in self._models:
                self._placement.move(model, torch.device("cpu"))
            for parameter in self.optimized():
                move_loose(self._placement.current(parameter), torch.device("cpu"), Precision())
            for optimizer in self._optimizers:
                self.follow(optimizer)
        for held in (self._models, self._optimizers, self._kept, self._buffered, self._norms):
            held.clear()


def _unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _place_weights(block: nn.Module, precision: Precision, device: torch.device) -> None:
    buffers = set(map(id, block.buffers()))  # they wait for the rules of the whole model
    with Placement().replacing(block):
        block._apply(lambda tensor: tensor if id(tensor) in buffers else precision.cast(tensor).to(device))


def _pause_statistics(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
    if norm.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
        vars(norm).update(training=False, _core_paused=True)


def _resume_statistics(norm: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    if vars(norm).pop("_core_paused", False):
        norm.training = True
