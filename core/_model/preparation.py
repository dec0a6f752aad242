"""Give models and optimizers their device, their precision and rank 0's values, and take them back at the end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._contracts.errors import CoreError, log
from core._distributed.objects import gather_objects
from core._model.calls import Calls
from core._model.context import Context
from core._model.materializer import Materializer
from core._model.placement import Placement, move_loose, parameters_of
from core._model.precision import Casts
from core._model.same_data import SameData
from core._model.view import Caller, is_prepared, make_view, unwrap
from core._utils import compat
from core._utils.references import TensorMap
from core._utils.seeds import derive


class Preparation:
    def __init__(self, context: Context, calls: Calls, same_data: SameData | None) -> None:
        comm, models = context.groups.world, context.models
        self._comm, self._models, self._calls, self._same_data = comm, models, calls, same_data
        self._strategy, self._shards = comm.strategy, models.shards
        self.placement, self._events = Placement(), context.events
        self._plans: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # as the user gave them
        self._placed = TensorMap[bool]()  # the parameters that need no preparing any more
        if comm.world_size > 1:
            context.events.calling.append(self._before_call)

    def _before_call(self, model: nn.Module) -> None:
        """Give a layer that has been put in since `prepare` rank 0's values before it is first trained."""
        if torch.is_grad_enabled() and model in self._models and self._new_in(model):
            self.prepare_new_layers()

    def _new_in(self, model: nn.Module) -> set[int]:
        """Find the ids of the parameters that nothing has prepared. `functional_call` puts in other tensors."""
        parameters = self._models.parameters_in(model)
        return {id(each) for each in parameters if each not in self._placed and isinstance(each, nn.Parameter)}

    def note_plan(self, plan: Any, models: list[nn.Module]) -> None:
        """Remember each model's plan, and refuse another. The same may come again, with a layer that is new."""
        for model in models:
            if model not in self._models:
                self._plans[model] = plan
            elif plan is not None and repr(plan) != repr(self._plans.get(model)):
                raise CoreError(
                    f"{type(model).__name__} has been prepared with another plan, and cannot be split anew. Give this "
                    "plan to its first prepare, and prepare the other models in a call of their own."
                )

    def convert(self, model: nn.Module) -> None:
        """Let the precision replace layers. This comes before a plan is matched to them."""
        with self.placement.replacing(model):
            self._calls.precision.convert_model(model)

    def prepare_model(self, model: nn.Module, plan: Mapping[str, Any] | None) -> nn.Module:
        """Place, split and shard a model, and return its view. `plan` is what `Strategy.use_plan` takes."""
        if model in self._models:
            self._events.placing(model)  # a layer may have been replaced by one with the same parameters
            self.prepare_new_layers()
            return model if is_prepared(model) else make_view(model, model, self._caller(model))
        if is_prepared(model):  # by a runtime that has been closed, or a copy of a prepared model
            model = unwrap(model)
        forward = module = unwrap(model)
        if self._calls.exact:
            self._calls.exact.agree_on_seed()
        self._check_alike(list(_named_tensors(module)), type(module).__name__)
        adopted = self._sharded_by_user(module, plan)
        with self.placement.replacing(module):
            self._strategy.use_plan(module, plan)
            is_hidden = plan is None and self._shards.in_use
            self._place(module, set(self._strategy.blocks(module) if self._shards.in_use and not is_hidden else ()))
            for tensor in adopted:  # its copies may have been built from different seeds
                self._shards.fill(tensor, self._shards.whole(tensor))
            if not is_hidden:
                forward = self._strategy.prepare_model(module)
        self._models.add(module)
        self._settle_in(module)
        return make_view(model, model if forward is module else forward, self._caller(module))

    def _caller(self, model: nn.Module) -> Caller:
        is_sharded = any(map(self._shards.is_sharded, self._models.parameters_in(model)))
        return self._same_data if self._same_data and is_sharded else self._calls

    def _sharded_by_user(self, model: nn.Module, plan: Mapping[str, Any] | None) -> list[Tensor]:
        found: list[Tensor] = [each for each in model.parameters() if hasattr(each, "device_mesh")]
        sharded = f"{type(model).__name__} is sharded already"
        if found and self._comm.world_size > 1 and not all(map(self._shards.is_sharded, found)):
            raise CoreError(
                f"{sharded}, and {self._strategy.name} needs whole weights. Give the Runtime the mesh= that you have "
                "sharded it on, such as {'shard': -1}."
            )
        if found and plan is None:
            raise CoreError(f"{sharded}, so it cannot stay whole. Leave out plan='whole', or your own sharding.")
        if any(each.is_meta for each in found):
            raise CoreError(f"{sharded}, on the meta device. Call to_empty and set its weights before prepare.")
        return found if self._shards.in_use else []

    def _place(self, model: nn.Module, blocks: set[nn.Module]) -> None:
        """Give a model its values, precision and device, block by block where the strategy shards it."""
        casts, device = self._calls.casts, self._comm.device
        self._events.placing(model)
        materializer = Materializer(model, self._comm, self._shards)
        for module in materializer.fill_each():
            if module in blocks:
                _place_weights(module, casts, device)
                self._start_alike(module.parameters())
                self._strategy.shard_block(module)
        materializer.check()
        placement = Placement()
        placement.convert(model, casts, None if self._shards.in_use else self._calls.layout)
        placement.move(model, device, self._shards.is_sharded if self._strategy.config.offload else None)
        self._check_placed(model.parameters(), type(model).__name__)
        self._start_alike(tensor for _, tensor in _named_tensors(model))
        log("Prepared a %s on %s, with %d sharded blocks", type(model).__name__, device, len(blocks))

    def _check_placed(self, parameters: Iterable[Tensor], owner: str) -> None:
        """Stop at a device whose tensors pass for ones without values. Those are neither compared nor averaged."""
        if self._comm.world_size > 1 and any(each.is_meta for each in parameters):
            raise CoreError(
                f"A parameter of {owner} says is_meta although it has been moved to {self._comm.device}, so its "
                f"gradient would not be averaged over the ranks. Use one device, or have the makers of "
                f"{self._strategy.accelerator.name!r} give their tensors a device of their own."
            )

    def _settle_in(self, module: nn.Module) -> None:
        self.accept(module.parameters())
        placed = set(map(id, module.parameters()))
        self._models.add_parameters(map(self.placement.current, self._models.optimized()), replace=True)
        for optimizer in self._models.optimizers:
            if any(id(self.placement.current(each)) in placed for each in parameters_of(optimizer)):
                self.follow(optimizer)

    def accept(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Take these as they are. Returns those that had not been prepared."""
        new = [each for each in parameters if each not in self._placed]
        for parameter in new:
            self._placed[parameter] = True
        return new

    def prepare_new_layers(self) -> None:
        """Prepare what has been put into the prepared models since. It stays whole in a sharded model."""
        for model in self._models:
            new = self._new_in(model)
            for module in model.modules() if new else ():  # the outermost come first
                inside = set(map(id, module.parameters()))
                if inside and inside <= new:
                    self._check_alike(list(_named_tensors(module)), type(module).__name__)
                    if any(module.children()):
                        self.convert(module)
                    with self.placement.replacing(module):
                        self._place(module, set())
                    self._settle_in(module)
                    new -= inside
            self._place_alone([each for each in model.parameters() if id(each) in new], type(model).__name__)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        if any(self.placement.current(each) not in self._placed for each in parameters_of(optimizer)):
            self.prepare_new_layers()
        self.follow(optimizer)
        self._place_alone(parameters_of(optimizer), type(optimizer).__name__)
        self.follow(optimizer)

    def _place_alone(self, parameters: list[Tensor], owner: str) -> None:
        """Place parameters that no prepared module holds. Skip those that have no values yet."""
        if new := self.accept(each for each in parameters if not each.is_meta and not nn.parameter.is_lazy(each)):
            for parameter in new:
                move_loose(parameter, self._comm.device, self._calls.casts)
            self._check_placed(new, owner)
            self._check_alike([(f"parameter {at}", each) for at, each in enumerate(new)], owner)
            self._start_alike(new)

    def catch_up(self, optimizer: Optimizer) -> None:
        """Call `follow` for an optimizer that was never prepared, if it still holds replaced parameters."""
        if any(self.placement.current(each) is not each for each in parameters_of(optimizer)):
            self.follow(optimizer)

    def follow(self, optimizer: Optimizer) -> None:
        """Point an optimizer at the parameters that have taken the place of its own."""
        self.placement.follow(optimizer, self._shards)
        if isinstance(optimizer, torch.optim.LBFGS) and any(map(self._shards.is_sharded, parameters_of(optimizer))):
            raise CoreError(
                f"LBFGS needs whole parameters, and {self._strategy.name} shards them. Use ddp, or plan='whole'."
            )
        self._strategy.prepare_optimizer(optimizer)

    def _check_alike(self, tensors: list[tuple[str, Tensor]], owner: str) -> None:
        if self._comm.world_size == 1:
            return
        if lazy := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            raise CoreError(
                f"{owner}.{lazy[0]} has no shape yet, so the ranks cannot start from the same weights. "
                "Run one batch through the model before prepare."
            )
        described = [f"{name} {tuple(each.shape)} {each.dtype}" for name, each in tensors]
        layouts = [] if self._comm.are_equal(derive(described)) else gather_objects(self._comm, described)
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
            self._comm.broadcast_into([each for each in dense if not self._shards.is_sharded(each)])

    def close(self, move_back: bool) -> None:
        if move_back and self._comm.device.type != "cpu" and not self._shards.in_use:
            for model in self._models:
                self.placement.move(model, torch.device("cpu"))
            for parameter in self._models.optimized():
                move_loose(self.placement.current(parameter), torch.device("cpu"), Casts())
            for optimizer in self._models.optimizers:
                self.placement.follow(optimizer, self._shards)
        self._models.clear()
        self._placed.clear()


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _place_weights(block: nn.Module, casts: Casts, device: torch.device) -> None:
    buffers = set(map(id, block.buffers()))  # they wait for the rules of the whole model
    with Placement().replacing(block):
        compat.convert_tensors(block, lambda each: each if id(each) in buffers else casts.cast(each).to(device))
