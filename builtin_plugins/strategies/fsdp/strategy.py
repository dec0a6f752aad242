"""The strategy itself, which puts models under torch's `fully_shard` over the data axes of the mesh."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import core
from builtin_plugins import compat
from builtin_plugins.distributed import ProcessGroupStrategy
from builtin_plugins.splits.split import recut
from builtin_plugins.strategies.fsdp import (
    adoption,
    blocks,
    gathering,
    meshes,
    order,
    plain,
    shards,
    splitting,
    tensors,
)

# These kernels use an operator that has no rule for DTensors. The optimizer's other kernels give the same result.
_NOT_ON_SHARDS = {torch.optim.Rprop: "foreach", torch.optim.SGD: "fused", torch.optim.Adagrad: "fused"}


class Fsdp(ProcessGroupStrategy):
    """Shards one model after another: `use_plan`, then `shard_block` for each block, then `prepare_model`."""

    name = "fsdp"
    shards_models = can_offload = True
    local_shard = staticmethod(shards.boxes_of)
    suspend_sharding = staticmethod(plain.as_plain_model)

    def __init__(self, config: core.Config, accelerator: core.Accelerator, environment: core.Environment) -> None:
        super().__init__(config, accelerator, environment)
        self.axes = tuple(config.mesh or ())  # it lets any plugin's axis change a model

    def option_names(self) -> Collection[str]:
        return ("blocks", "methods", "mp_policy", "reshard_after_forward")

    def setup(self) -> None:
        super().setup()
        if not hasattr(getattr(torch, self.device.type, None), "Stream"):
            super().teardown()
            raise core.CoreError(f"fsdp needs streams, and torch.{self.device.type} has no Stream class. Use ddp.")
        self._meshes = meshes.Meshes(self, self._world)
        self._order = order.Order(self._world.spare_group(), "all", order.BLOCKS_DIFFER)
        self._backward = gathering.Backward(self, self._order)
        # The ranks that read the same data keep in step among themselves too, for the script's uses of split tensors.
        self._alike: order.Order | None = None
        if names := self._meshes.same_data():
            self._alike_ranks, self._last_backward = self._world.own_group(self.config.mesh or {}, names).ranks, -1
            group = self._world.spare_group(self.config.mesh, names)
            self._alike = order.Order(group, str(self._alike_ranks[0]), order.USES_DIFFER, joins_others=False)
        if self._world.watchdog:
            self._world.watchdog.listeners += [each.watch for each in (self._order, self._alike) if each]
        for axis in self._meshes.axes:
            axis.setup()

    def teardown(self) -> None:
        compat.forget_meshes()
        compat.let_go_of_groups(self._meshes.dense)
        for axis in self._meshes.axes:
            axis.group = core.Group(axis.group.ranks)
        super().teardown()

    def use_plan(self, model: nn.Module, plan: Mapping[str, Any] | None) -> None:
        adoption.check_adopted(model, self)
        self._model, self._splitting = model, splitting.Splitting(model, plan or {}, self._meshes.axes)
        self._placed: set[nn.Parameter] = set()  # the parameters that a block has taken, or left whole

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return blocks.choose_blocks(model, self.options.get("blocks"), super().blocks(model))

    def shard_block(self, block: nn.Module) -> None:
        """Let the axes split a block, and shard it. What one has split is sharded over other ranks than the rest."""
        self._splitting.split_within(block)
        for axis, mesh in self._meshes.of_axes.items():
            for module in filter(blocks.is_called, block.modules()):
                new = [each for each in module.parameters() if each not in self._placed]
                if new and all(getattr(each, "device_mesh", None) == axis.mesh for each in new):
                    self._shard(module, mesh)
        if adoption.MARK not in vars(block):
            self._shard(block, self._meshes.dense)

    def _shard(self, block: Any, mesh: DeviceMesh | None) -> None:
        is_adopted = isinstance(block, FSDPModule)
        if mesh is None and not is_adopted:
            vars(block)[adoption.MARK] = adoption.Uncopyable()
            self._placed.update(map(shards.mark, block.parameters()))
            return
        slots = self._slots(block)
        hooks = [{} if is_adopted else compat.gradient_hooks(getattr(*each)) for each in slots]
        if not is_adopted:
            # The backward begins with the weights that are in no block, so those are kept.
            options = {"reshard_after_forward": block is not self._model, **self.options}
            options = {name: options[name] for name in ("reshard_after_forward", "mp_policy") if name in options}
            if self.config.offload:
                options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
            if mesh is not None and mesh is not self._meshes.dense:
                options["shard_placement_fn"] = functools.partial(_even_dimension, mesh.size(-1))
            fully_shard(block, mesh=mesh, ignored_params=self._placed, **options)
        block.set_force_sum_reduction_for_comms(dist.get_backend() != "nccl")  # few other back ends can average
        vars(block)[adoption.MARK] = gathering.Block(block, self._model, slots, hooks, self._backward)
        self._placed.update(block.parameters())

    def is_averaged(self, weight: Tensor) -> bool:
        return gathering.AVERAGED in vars(weight)

    def as_plain(self, tensor: Tensor) -> Tensor:
        return recut(tensor, ())

    def check_together(self, event: int) -> None:
        if self._alike and (backward := compat.current_backward()) == -1:
            self._alike.announce(event)
        elif self._alike and backward != self._last_backward:
            self._last_backward = backward
            self._alike.announce(order.END_OF_BACKWARD)

    def _slots(self, block: nn.Module) -> list[tuple[nn.Module, str]]:
        """Find the parameters that this block shards. Those that `fully_shard` would refuse stay whole."""
        found = [
            (module, name, parameter)
            for module in block.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter not in self._placed
        ]
        sizes: Counter[torch.dtype] = Counter()
        for _, _, parameter in found:
            sizes[parameter.dtype] += parameter.numel() * (parameter.is_floating_point() and parameter.dim() > 0)
        adopted = set(compat.shards_of(block)) if isinstance(block, FSDPModule) else None
        for module, name, parameter in found:
            usual = parameter.dim() and parameter.is_floating_point() and parameter.dtype == sizes.most_common(1)[0][0]
            fits = usual and parameter.numel() and getattr(module, "sparse", False) is not True
            if fits if adopted is None else parameter in adopted:
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()
            elif isinstance(parameter, DTensor):
                raise core.CoreError(
                    f"{type(module).__name__}.{name} is split along an axis of the mesh, but cannot be sharded with "
                    "its block, so its gradient would not be averaged. Give it the dtype of the others, or leave it "
                    "whole."
                )
            else:
                self._placed.add(parameter)
        return [(module, name) for module, name, parameter in found if parameter not in self._placed]

    def prepare_model(self, model: nn.Module) -> nn.Module:
        if type(model).forward is nn.Module.forward and isinstance(model, nn.ModuleList | nn.ModuleDict):
            raise core.CoreError(f"fsdp cannot shard a bare {type(model).__name__}. Prepare each of its members.")
        self.shard_block(model)
        del self._model, self._splitting, self._placed
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Choose the kernels for many tensors, unless the script has chosen, or torch cannot run them on shards.

        Each operator on shards has a cost.
        """
        for group in optimizer.param_groups:
            if not (sharded := [each for each in group["params"] if isinstance(each, DTensor)]):
                continue
            is_factored = isinstance(optimizer, torch.optim.Adafactor) and any(each.dim() > 1 for each in sharded)
            if is_factored and self.environment.world_size > 1:
                raise core.CoreError(
                    "torch's Adafactor cannot step a sharded matrix, since it takes norms across the shards. Use "
                    "another optimizer, or prepare the model with plan='whole'."
                )
            group.update({option: False for kind, option in _NOT_ON_SHARDS.items() if isinstance(optimizer, kind)})
            is_usual = isinstance(group.get("lr"), float) and not (group.get("fused") or group.get("differentiable"))
            if is_usual and group.get("foreach", False) is None:
                group["foreach"] = True

    def backward(self, loss: Tensor, models: Sequence[nn.Module], kwargs: Mapping[str, Any]) -> Collection[nn.Module]:
        """Run a backward, and name the cure for the kinds that cannot work."""
        if isinstance(loss, shards.Sharded):
            raise core.CoreError(
                "This loss has a term that is computed from the shards of a weight, such as a penalty on its size. "
                "Call .full_tensor() on that term before you add it."
            )
        try:
            return super().backward(loss, models, kwargs)
        except RuntimeError as error:
            if not any(words in str(error) for words in ("storage of size 0", "data is not allocated")):
                raise
            raise core.CoreError(
                "This backward needs a sharded weight that has been freed. The loss has a tensor from inside a block, "
                "but not that block's output. Have the block return that tensor, by itself or in a tuple, a dict or a "
                "dataclass; or prepare the model with plan='whole'."
            ) from error

    def wrap_method(self, model: nn.Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method. Gathering is a collective, so one that takes no tensor, such as a count, goes without."""

        def call(*args: Any, **kwargs: Any) -> Any:
            gathers = name in self.options.get("methods", ()) or any(map(_holds_tensor, (*args, *kwargs.values())))
            if gathers and isinstance(block := vars(model).get(adoption.MARK), gathering.Block):
                return block.run(method, *args, **kwargs)
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                if gathers or not any(words in str(error) for words in ("DTensor", "invalid python storage")):
                    raise
                raise core.CoreError(
                    f"{name} needs whole weights, and it ran on the shards, since it takes no tensor. "
                    f"{tensors.UNSHARDED} If it only computes with the model, give "
                    f"options={{'fsdp': {{'methods': [{name!r}]}}}}."
                ) from error

        return functools.wraps(method, updated=())(call)

    # A rank that has come to a collective of all ranks must not meet another that is at a block. A split
    # activation is gathered first, since that is a collective too.

    def all_gather(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        return super().all_gather(self.as_plain(tensor), self._announced(group))

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        return super().all_reduce(self.as_plain(tensor), op, self._announced(group))

    def broadcast(self, tensor: Tensor, src: int, group: core.Group | None) -> Tensor:
        return super().broadcast(self.as_plain(tensor), src, self._announced(group))

    def all_gather_bytes(self, data: bytes, group: core.Group | None) -> list[bytes]:
        return super().all_gather_bytes(data, self._announced(group))

    def all_to_all(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        return super().all_to_all(self.as_plain(tensor), self._announced(group))

    def all_to_all_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], group: core.Group | None
    ) -> Tensor:
        return super().all_to_all_uneven(self.as_plain(tensor), sent, received, self._announced(group))

    def _announced(self, group: core.Group | None) -> core.Group | None:
        axis = next((each for each in self._meshes.axes if each.group is group), None)
        if self._alike and not axis and (group is None or group.ranks == self._alike_ranks):
            self._alike.announce(order.OTHER_COLLECTIVE)
        if group is None:
            self._order.announce(order.OTHER_COLLECTIVE)
        elif axis and not axis.same_data:
            self._order.announce_next()
        return group


def _even_dimension(ranks: int, weight: DTensor) -> Shard:
    """Choose a dimension that the ranks divide. A rank may hold fewer experts than there are ranks to shard them."""
    return Shard(next((dim for dim, size in enumerate(weight.to_local().shape) if size % ranks == 0), 0))


def _holds_tensor(value: Any) -> bool:
    leaves = compat.tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return any(isinstance(leaf, Tensor) or hasattr(leaf, "__dataclass_fields__") for leaf in leaves)
