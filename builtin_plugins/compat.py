"""The private names of torch that the built-in plugins use. No other file touches one, and each has a test."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Mapping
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


def gradient_hooks(tensor: Tensor) -> Mapping[int, Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has put on it. The mapping follows later removals."""
    return tensor._backward_hooks or {}


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """By operator, the functions that run in place of DTensor's own rules. Each takes the operator, args and kwargs."""
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Callable[..., Any]] = DTensor._op_dispatcher._custom_op_handlers
    return handlers


def edits_of_lists() -> list[Any]:
    """The operators with which torch scales and clamps many gradients at once."""
    aten = torch.ops.aten
    scaling = [aten._foreach_mul_.Tensor, aten._foreach_div_.Tensor]
    return [*scaling, aten._foreach_clamp_min_.Scalar, aten._foreach_clamp_max_.Scalar]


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
