"""The private names of torch and Python that `core` uses. No other file touches one, and each has a test."""

from __future__ import annotations

import contextlib
import functools
import operator
import pathlib
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

__all__ = ["TorchDispatchMode"]

# The attribute under which `torch.compile` keeps a module, and so a part of its `state_dict` keys.
COMPILED_MODULE = "_orig_mod"
# The same for `checkpoint_wrapper`, which keeps it out of the keys.
CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"

# In Python 3.10, pathlib keeps copies of the functions of `os` in this object.
PATHLIB_COPIES = [each] if (each := getattr(pathlib, "_normal_accessor", None)) else []

# What `iter` of a DataLoader gives.
LoaderIterator = _BaseDataLoaderIter

# How often a tensor has been written to in place. Writes through `.data` do not count.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")

# The tensor that a view was taken from, or `None`.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")

multiply_each: Callable[[Any, Any], Any] = torch._foreach_mul_


def before_threads_end(callback: Callable[[], None]) -> None:
    """Register a callback for the exit, as `atexit` does, but before `concurrent.futures` stops taking work."""
    with contextlib.suppress(RuntimeError):  # that has happened already
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return what `named_parameters(recurse=False)` would, several times as fast."""
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    return module._non_persistent_buffers_set


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert a module's tensors as `module.to` does, with a function of our own."""
    module._apply(convert)


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """Find the method that gives a layer its first values. torch's attention and transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_state_dict(value: object) -> bool:
    """Tell whether `Module.state_dict` made this value."""
    return isinstance(value, Mapping) and hasattr(value, "_metadata")


def loads_in_its_own_way(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def writes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def is_collective(operation: Any) -> bool:
    """Whether it is one of the operators with which a DTensor is gathered or reduced."""
    return bool(operation.namespace == "_c10d_functional")


def returns_nothing(operation: Any) -> bool:
    return not operation._schema.returns


def run_composite(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's own kernel from a dispatch mode, which then sees the operators that it is made of."""
    return operation._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def is_faking() -> bool:
    """Tell whether operators now make tensors without memory, as when a DTensor works out a shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def places_that_wait() -> list[tuple[Any, str]]:
    """List the owners and names of the functions by which Python begins or awaits a collective of torch.distributed."""
    from torch.distributed import ProcessGroup, _functional_collectives

    names = ("allreduce", "broadcast", "allgather", "alltoall", "all_gather", "all_to_all", "reduce_scatter", "barrier")
    methods = [name for name in dir(ProcessGroup) if name.lstrip("_").startswith(names)]
    return [*((ProcessGroup, name) for name in methods), (_functional_collectives, "wait_tensor")]


def operator_name(operation: Any) -> str:
    """Return an operator's name, without its namespace and its overload."""
    return str(operation._schema.name).partition("::")[2]


@functools.cache
def argument_names(operation: Any) -> tuple[str, ...]:
    return tuple(each.name for each in operation._schema.arguments)


def as_dispatched(tensor: Tensor) -> Tensor:
    """Return the tensor that a dispatch mode sees. A lazy device's have a wrapper that turns writes into copies."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor


def forget_workers(loader: DataLoader[Any]) -> None:
    """Let a copy of a loader start persistent workers of its own."""
    loader._iterator = None


def current_backward() -> int:
    """Return a number for the running backward. A reentrant checkpoint runs one of its own inside the user's."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Queue a callback from a hook, for the end of the outermost backward and after those that others have queued."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_end() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            queue(callback)
        else:  # this backward ran inside a node of another
            outer.register_hook(lambda *_: queue(at_end))

    queue(at_end)


def shape_of_result(node: Any, position: int) -> tuple[int, ...]:
    """Return the shape of one of the tensors that the node's operation returned. A nested tensor has none."""
    metadata = node._input_metadata[position]
    return (0,) if metadata.is_nested_tensor else tuple(metadata.shape)


def reduction_of(node: Any) -> int | None:
    """Return the `reduction=` of one of torch's losses as a number, or `None` for any other operation."""
    return getattr(node, "_saved_reduction", None)


# A context without dispatch modes. A mode would get a Python number that autograd has saved as that number, and fail.
without_modes: Callable[[], Any] = _disable_current_modes
_IS_ASKED = "core has hooked it"


def saved_by(node: Any, name: str) -> Any:
    """Return what an operation saved for its backward, or `None` if hooks hold it, as those of checkpointing do.

    To read such a tensor would run the forward again. Older versions of torch tell of these hooks only by refusing a
    second pair, after which they no longer notice a write to that tensor. So a loss's own result is asked if it can be.
    """
    if name not in node.metadata:
        try:
            raw = getattr(node, "_raw_saved_total_weight", None) or getattr(node, f"_raw_saved_{name}", None)
            if raw and not hasattr(raw, "unpack_hook") and not node.metadata.get(_IS_ASKED):
                raw.register_hooks(Tensor.detach, lambda saved: saved)
                node.metadata[_IS_ASKED] = True
            is_held = getattr(raw, "unpack_hook", None) is not None
            node.metadata[name] = None if is_held else getattr(node, f"_saved_{name}")
        except RuntimeError:
            node.metadata[name] = None
    return node.metadata[name]
