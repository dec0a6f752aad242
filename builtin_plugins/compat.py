"""The private names of torch that the built-in plugins use. No other file touches one, and each has a test."""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


def vendor_device_type() -> str:
    """The name of the device type that torch keeps for hardware from outside."""
    return torch._C._get_privateuse1_backend_name()


def preload_compiler() -> None:
    """Every optimizer imports it, which takes as long as importing torch itself."""
    importlib.import_module("torch._dynamo")


def gradient_hooks(tensor: Tensor) -> Mapping[int, Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has put on it. The mapping follows later removals."""
    return tensor._backward_hooks or {}


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor has been written to. One of inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's parameters. Unlike its attributes, that takes any tensor."""
    return module._parameters


def make_wrapper(kind: type[Tensor], shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Any:
    """Make an instance of a subclass that has this shape and no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=like.dtype, device=like.device)


def without_subclasses() -> Any:
    """Return a context in which torch's functions pass over a subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's numbers of any tensor. It is `DTensor.to_local()` outside autograd, at a tenth of the cost."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local_tensor(tensor: Any, local: Tensor) -> None:
    tensor._local_tensor = local


def forget_meshes() -> None:
    """DTensor's caches would hand a later runtime an equal mesh, whose process groups have ended."""
    from torch.distributed.tensor import DTensor, _redistribute

    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    _redistribute.clear_redistribute_planner_cache()


def let_go_of_groups(mesh: Any) -> None:
    """torch's caches hold on to a mesh, which would keep its ended process groups and their threads."""
    getattr(mesh, "_pg_registry", {}).clear()


def root_of(mesh: Any) -> Any:
    """The mesh that this one is a slice of."""
    return mesh._get_root_mesh()


def module_hooks(module: torch.nn.Module) -> list[MutableMapping[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks]


def _fsdp_groups(block: Any) -> Any:
    return block._get_fsdp_state()._fsdp_param_groups


def _fsdp_parameters(block: Any) -> list[Any]:
    return [each for group in _fsdp_groups(block) for each in group.fsdp_params]


def shards_of(block: Any) -> list[Tensor]:
    """The parameters that `fully_shard` has taken for this block itself."""
    return [each.sharded_param for each in _fsdp_parameters(block)]


def data_meshes_of(block: Any) -> list[Any]:
    return [group.mesh_info.mesh for group in _fsdp_groups(block)]


def is_fsdp_attribute(name: str) -> bool:
    """Say whether `fully_shard` keeps its state, or a mark for other libraries, under this name in a module."""
    return name.startswith(("__composable_api", "_is_fsdp_managed"))


def remove_fsdp_hooks(block: Any) -> None:
    """Leave it to the caller to begin and end each forward, and to show the shards to `state_dict`."""
    block._get_fsdp_state()._pre_forward_hook_handle.remove()
    block._get_fsdp_state()._post_forward_hook_handle.remove()
    for group in _fsdp_groups(block):
        group._register_state_dict_hooks = lambda: None


def begin_forward(root: Any, block: Any, args: Any, kwargs: Any) -> Any:
    """Gather a block's weights, and return its inputs. The first block to run would take itself for the root."""
    root._get_fsdp_state()._lazy_init()
    if torch.is_inference_mode_enabled():  # the memory of the gathered weights has to serve for training later
        with torch.inference_mode(False), torch.no_grad():
            block.unshard()
    return block._get_fsdp_state()._pre_forward(block, args, kwargs)


def end_forward(block: Any, output: Any) -> Any:
    return block._get_fsdp_state()._post_forward(block, (), output)


def begin_backward(block: Any) -> None:
    """Gather a block's weights from a hook, unless they are there, and have its gradients reduced."""
    block._get_fsdp_state()._pre_backward(None)


def before_post_backward(block: Any, callback: Callable[[], None]) -> None:
    """Call `callback` whenever `fully_shard` is about to reduce what gradients the block has."""

    def post_backward(reduce: Callable[..., None], *args: Any) -> None:
        callback()
        reduce(*args)

    for group in _fsdp_groups(block):
        group.post_backward = functools.partial(post_backward, group.post_backward)


def reset_after_error(block: Any) -> None:
    """Call `reset_iter_state` on the block's root, and drop the gradients that were still to be reduced."""
    for each in _fsdp_parameters(block):
        getattr(each, "_unsharded_param", torch.empty(0)).grad = None
    block._get_fsdp_state()._state_ctx.all_states[0]._reset_iter_state()


def refresh_shards(block: Any) -> None:
    """Have `fully_shard` gather from the memory that the shards have now."""
    for each in _fsdp_parameters(block):
        if each._sharded_param_data.data_ptr() != each._sharded_local_tensor.data_ptr():
            each.reset_sharded_param()


def tensors_with_gradients(output: Any) -> Sequence[Tensor]:
    """Find the tensors in a block's output whose gradients make `fully_shard` gather the weights."""
    return importlib.import_module("torch.distributed.fsdp._common_utils").collect_grad_tensors(output)  # type: ignore[no-any-return]


def has_chosen_inputs() -> bool:
    """Say whether the running backward is `torch.autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def current_backward() -> int:
    """A number for the backward that is running, or -1."""
    return torch._C._current_graph_task_id()


def queue_callback(callback: Callable[[], Any]) -> None:
    """From a hook: call this when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_collectives() -> dict[str, int]:
    """How many collectives this rank has begun in each process group whose back end counts, whoever made them."""
    groups: list[tuple[Any, str]] = list(dist.distributed_c10d._world.pg_names.items())
    counts = {}
    for group, name in groups:
        with contextlib.suppress(RuntimeError, AttributeError):
            counts[name] = group._get_sequence_number_for_group()
    return counts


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
    from unittest import mock

    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import api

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
            """Returns the process ids, by local rank.

            torch must not set its signal handlers, not even for a moment: they end the ranks, also under `nohup`.
            """
            with mock.patch.object(api, "signal", SimpleNamespace(**vars(signal) | {"signal": lambda *_: None})):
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
