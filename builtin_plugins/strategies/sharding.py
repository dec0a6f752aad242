"""Models under torch's `fully_shard`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

import core
from builtin_plugins import compat
from builtin_plugins.strategies.dtensors import like_plain_tensors
from builtin_plugins.strategies.stand_ins import Unused, Use, Writes


class Sharding:
    def __init__(self, strategy: core.Strategy) -> None:
        self._strategy, self._options, kind = strategy, strategy.options, strategy.device.type
        if not hasattr(getattr(torch, kind, None), "Stream"):
            raise core.CoreError(f"fsdp needs streams, and torch.{kind} has no Stream class. Use ddp.")
        assert dist.group.WORLD is not None
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, kind)
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._fills_unused = self._ranks > 1 and hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        self._whole: set[nn.Parameter] = set()
        self._calls: dict[nn.Module, Callable[..., Any]] = {}
        self._inside: set[nn.Module] = set()
        self._uses: list[Use] = []  # of the blocks of the model that is being prepared
        self._undo = ExitStack()
        self._undo.enter_context(like_plain_tensors(self._mesh, self.rows))

    def release(self) -> None:
        self._undo.close()
        self._whole, self._calls = set(), {}

    def rows(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        if not isinstance(tensor, DTensor):
            return None
        with torch.no_grad():
            if tensor.placements != (Shard(0),):  # an optimizer's summary of a weight
                return tensor.to_local() if tensor.placements[0].is_replicate() else tensor.full_tensor(), 0
            return tensor.to_local(), min(len(tensor), -(-len(tensor) // self._ranks) * self._rank)

    def shard(self, block: nn.Module) -> None:
        if isinstance(block, FSDPModule):
            raise core.CoreError(f"{type(block).__name__} is sharded already. Build it anew, and load its weights.")
        slots = self._slots(block)
        options = {"reshard_after_forward": True, **self._options}
        options = {name: options[name] for name in ("reshard_after_forward", "mp_policy") if name in options}
        block.register_forward_hook(lambda module, inputs, output: _without_views(output))
        earlier = [compat.gradient_hooks(getattr(module, name)) for module, name in slots]
        sharded = fully_shard(block, mesh=self._mesh, ignored_params=self._whole, **options)
        if dist.get_backend() != "nccl":  # few other back ends can average
            sharded.set_force_sum_reduction_for_comms(True)
        writes = self._writes = Writes(type(block).__name__.removeprefix("FSDP"), slots, self._strategy)
        block.register_forward_pre_hook(writes.before)
        block.register_forward_hook(writes.after, prepend=True)
        if self._fills_unused:
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        self._uses.append(use := Use(slots, earlier))
        block.register_forward_pre_hook(use.listen)

    def _slots(self, block: nn.Module) -> list[tuple[nn.Module, str]]:
        """Where the parameters are that this block will shard. Those that `fully_shard` refuses stay whole."""
        found = [
            (module, name, parameter)
            for module in block.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if not isinstance(parameter, DTensor) and parameter not in self._whole
        ]
        sizes: Counter[torch.dtype] = Counter()
        for module, name, parameter in found:
            if nn.parameter.is_lazy(parameter):
                raise core.CoreError(f"{type(module).__name__}.{name} has no shape yet. Run a batch before prepare.")
            sizes[parameter.dtype] += parameter.numel() * (parameter.is_floating_point() and parameter.dim() > 0)
        for module, _, parameter in found:
            usual = parameter.dim() and parameter.is_floating_point() and parameter.dtype == sizes.most_common(1)[0][0]
            if not usual or not parameter.numel() or getattr(module, "sparse", False) is True:
                self._whole.add(parameter)
            elif not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        return [(module, name) for module, name, parameter in found if parameter not in self._whole]

    def shard_root(self, model: nn.Module) -> None:
        if type(model).forward is nn.Module.forward and isinstance(model, nn.ModuleList | nn.ModuleDict):
            raise core.CoreError(f"fsdp cannot shard a bare {type(model).__name__}. Prepare each of its members.")
        self.shard(model)
        uses, self._uses, writes = self._uses, [], self._writes
        unused = Unused(uses if self._fills_unused else (), self._strategy)

        def run(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            for use in uses[-1:]:  # the model's own
                use.listen()
            self._inside.add(model)
            try:
                writes.before()
                result = method(*args, **kwargs)
                writes.after()
                return _without_views(result)
            finally:
                self._inside.discard(model)

        vars(model)["_core_run"] = run
        register_fsdp_forward_method(model, "_core_run")
        gathered = vars(model).pop("_core_run")
        self._calls[model] = lambda *args, **kwargs: unused.follow(gathered(*args, **kwargs))
        model.register_forward_hook(lambda module, inputs, output: unused.follow(output))
        # A method that calls its own model needs the whole weights afterwards too.
        model.register_forward_hook(lambda root, *_: root.unshard() if root in self._inside else None)

    def with_whole_weights(self, model: nn.Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Gathering is a collective, so a method that takes no tensor, such as `count_parameters`, goes without."""

        def call(*args: Any, **kwargs: Any) -> Any:
            computes = name in self._options.get("methods", ()) or any(map(_holds_tensor, (*args, *kwargs.values())))
            if computes and model not in self._inside and model in self._calls:
                return self._calls[model](method, *args, **kwargs)
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                if computes or "mixed torch.Tensor and DTensor" not in str(error):
                    raise
                cure = f"options={{'fsdp': {{'methods': [{name!r}]}}}}"
                raise core.CoreError(f"{name} takes no tensor, so it ran on sharded weights. Give {cure}.") from error

        return functools.wraps(method, updated=())(call)


class _NoView(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_views(output: Any) -> Any:
    """Changing a view in place drops its hooks, and with them the one that gathers the weights for the backward."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and compat.is_view(leaf)

    if not any(map(is_view, compat.tree_leaves(output))):
        return output
    return compat.tree_map(lambda leaf: _NoView.apply(leaf) if is_view(leaf) else leaf, output)  # type: ignore[no-untyped-call]


def _holds_tensor(value: Any) -> bool:
    leaves = compat.tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return any(isinstance(leaf, Tensor) or hasattr(leaf, "__dataclass_fields__") for leaf in leaves)
