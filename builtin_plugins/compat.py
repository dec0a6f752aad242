"""The private names of torch that the built-in plugins use. No other file touches one, and each has a test."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]


def vendor_device_type() -> str:
    """The name of the device type that torch keeps for hardware from outside."""
    return torch._C._get_privateuse1_backend_name()


def preload_compiler() -> None:
    """Every optimizer imports it, which takes as long as importing torch itself."""
    importlib.import_module("torch._dynamo")


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_newest_in_graph(tensor: Tensor) -> bool:
    """This thread has recorded no operation since the one that made it."""
    node: Any = tensor.grad_fn
    return node is not None and bool(node._sequence_nr() + 1 == torch.autograd._get_sequence_nr())


def gradient_hooks(tensor: Tensor) -> Mapping[int, Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has put on it. The mapping follows later removals."""
    return tensor._backward_hooks or {}


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """By operator, the functions that run in place of DTensor's own rules. Each takes the operator, args and kwargs."""
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Callable[..., Any]] = DTensor._op_dispatcher._custom_op_handlers
    return handlers


def operators_on_lists() -> list[Any]:
    """Those with which torch's optimizers and its clipping work on many tensors at once, each one alone."""
    aten = torch.ops.aten
    kinds = "add sub mul div lerp addcmul addcdiv sqrt rsqrt pow neg abs sign reciprocal maximum minimum copy zero"
    names = [f"_foreach_{name}{end}" for name in f"{kinds} clamp_min clamp_max norm".split() for end in ("", "_")]
    names += [f"_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")]
    found = [getattr(aten, name) for name in names if hasattr(aten, name)]
    every = [getattr(operator, each) for operator in found for each in operator.overloads()]
    return [each for each in every if str(each._schema.arguments[0].type) == "List[Tensor]"]


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def local_tensor(tensor: Any) -> Tensor:
    """`DTensor.to_local()` outside autograd, at a tenth of the cost."""
    local: Tensor = tensor._local_tensor
    return local


def makes_dtensor(node: Any) -> bool:
    """This node of a graph is that of `DTensor.from_local`."""
    return type(node).__name__ == "_FromTorchTensorBackward"


class _Wait(torch.autograd.Function):
    """In torch 2.9, autograd cannot follow the wait itself."""

    @staticmethod
    def forward(context: Any, pending: Any) -> Any:
        return pending.wait().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def waited_for(tensor: Tensor) -> Tensor:
    """A plain tensor, in place of one whose collective may still run."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return _Wait.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor  # type: ignore[no-untyped-call]


def forget_meshes() -> None:
    """DTensor's caches would hand a later runtime an equal mesh, whose process groups have ended."""
    from torch.distributed.tensor import DTensor, _redistribute

    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()


def keeps_strided_shards(mesh: Any) -> bool:
    """Whether arithmetic on a mesh of two axes remembers that the second one has split a dimension first."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    placements = [_StridedShard(0, split_factor=mesh.size(1)), Shard(0)]
    tensor = DTensor.from_local(torch.zeros(2, device=mesh.device_type), mesh, placements, run_check=False)
    return hasattr(tensor.add(tensor, alpha=2).placements[0], "split_factor")  # type: ignore[attr-defined]


def let_go_of_groups(mesh: Any) -> None:
    """torch's caches hold on to a mesh, which would keep its ended process groups and their threads."""
    getattr(mesh, "_pg_registry", {}).clear()


def root_of(mesh: Any) -> Any:
    """The mesh that this one is a slice of."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)


def module_hooks(module: torch.nn.Module) -> list[MutableMapping[int, Any]]:
    kinds = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
    return [getattr(module, f"_{kind}_hooks") for kind in kinds]


def _fsdp_groups(block: Any) -> list[Any]:
    state = block._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def shards_of(block: Any) -> list[Tensor]:
    """The parameters that `fully_shard` has taken for this block itself."""
    return [each.sharded_param for group in _fsdp_groups(block) for each in group.fsdp_params]


def data_meshes_of(block: Any) -> list[Any]:
    return [group.mesh_info.mesh for group in _fsdp_groups(block)]


def is_fsdp_attribute(name: str) -> bool:
    """`fully_shard` keeps its state under this name in a module."""
    return name.startswith("__composable_api")


def run_before_fsdp(block: Any, handle: Any) -> None:
    """Move the newest forward hook to just before that of `fully_shard`."""
    hooks, theirs = block._forward_hooks, getattr(block._get_fsdp_state()._post_forward_hook_handle, "id", None)
    for key in list(hooks)[list(hooks).index(theirs) if theirs in hooks else 0 :]:
        if key != handle.id:
            hooks.move_to_end(key)


def tensors_that_fsdp_sees(output: Any) -> Sequence[Tensor]:
    """Those in a block's output whose gradients make `fully_shard` gather the weights."""
    from torch.distributed.fsdp import _common_utils

    find = getattr(_common_utils, "collect_grad_tensors", tree_leaves)
    return [each for each in find(output) if isinstance(each, Tensor) and each.requires_grad]


@contextlib.contextmanager
def neither_freed_nor_reduced(block: Any) -> Iterator[None]:
    """Meanwhile the block keeps its gathered weights, and their gradients."""
    for group in _fsdp_groups(block):
        group.reshard = group.post_backward = lambda *_: None
    try:
        yield
    finally:
        for group in _fsdp_groups(block):
            del group.reshard, group.post_backward


def reduce_and_free(block: Any) -> None:
    for group in _fsdp_groups(block):
        group.post_backward()


def never_free(block: Any) -> None:
    """The memory of the block's gathered weights stays, so a graph that has saved them can run at any time."""
    for group in _fsdp_groups(block):
        for each in group.fsdp_params:
            each.free_unsharded_param = lambda: None


def keep_after_this_forward(block: Any) -> None:
    """Where `fully_shard` would free the gathered weights, the modules only get their shards back."""

    def show_shards(group: Any) -> None:
        del group.reshard
        for each in group.fsdp_params:
            each._setattr_on_modules(each.sharded_param)

    for group in _fsdp_groups(block):
        group.reshard = functools.partial(show_shards, group)


def is_gathered(block: Any) -> bool:
    return any(group.is_unsharded for group in _fsdp_groups(block))


def show_gathered(block: Any) -> None:
    """Give the modules the weights that were kept."""
    for group in _fsdp_groups(block):
        for each in group.fsdp_params if group.is_unsharded else ():
            each.to_unsharded()


def expect_end_of_backward(root: Any) -> None:
    """From a hook: have `fully_shard` finish this backward, though none of its own hooks may run."""
    root._get_fsdp_state()._register_root_post_backward_final_callback()


@contextlib.contextmanager
def around_each_backward(wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets each `backward` and `autograd.grad` to run, with its outputs, `inputs` and `create_graph`."""
    original = torch.autograd._engine_run_backward

    def run(*args: Any, **kwargs: Any) -> Any:
        return wrapper(lambda: original(*args, **kwargs), args[0], args[4], args[3])

    torch.autograd._engine_run_backward = run
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = original


def current_backward() -> int:
    """A number for the backward that is running, or -1."""
    return torch._C._current_graph_task_id()


def queue_callback(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_collectives() -> dict[str, int]:
    """How many collectives this rank has begun in each of its process groups, whoever made them."""
    groups: list[tuple[Any, str]] = list(dist.distributed_c10d._world.pg_names.items())
    return {name: group._get_sequence_number_for_group() for group, name in groups}


def abort_groups() -> None:
    """End all process groups without waiting for anybody. NCCL needs them aborted together."""
    dist.distributed_c10d._abort_process_group()


def default_store() -> dist.Store:
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store


def timeout_of_world(device: torch.device) -> float | None:
    """The seconds after which the default group gives up, if its back end says."""
    world: Any = dist.group.WORLD
    for kind in (device, torch.device("cpu")):
        with contextlib.suppress(RuntimeError, AttributeError):
            return float(world._get_backend(kind).options._timeout.total_seconds())
    return None


def stop_heartbeats(handler: Any) -> None:
    """Let one launcher leave torchelastic's rendezvous."""
    handler._stop_heartbeats()


def agent_base() -> type[Any]:
    """torchelastic's agent, with public names for the steps that a subclass takes over. Importing it is slow."""
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    class Agent(LocalElasticAgent):
        def _start_workers(self, worker_group: Any) -> Any:
            return self.start_ranks(worker_group)

        def _monitor_workers(self, worker_group: Any) -> Any:
            return self.monitor_ranks(worker_group)  # type: ignore[attr-defined]

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            self.end_ranks(*args, **kwargs)

        def _exit_barrier(self) -> None:
            """`monitor_ranks` does the waiting for other machines."""

        def start_ranks(self, worker_group: Any) -> dict[int, Any]:
            """Returns the process ids, by local rank."""
            return dict(super()._start_workers(worker_group))

        def end_ranks(self, *args: Any, **kwargs: Any) -> None:
            super()._shutdown(*args, **kwargs)

        def processes(self) -> list[Any]:
            return list(self._pcontext._pc.processes)  # type: ignore[union-attr]

        @property
        def restarts_left(self) -> int:
            return self._remaining_restarts

        @restarts_left.setter
        def restarts_left(self, count: int) -> None:
            self._remaining_restarts = count

    return Agent
