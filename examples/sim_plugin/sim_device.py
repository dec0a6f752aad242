"""A device named `sim`, in pure Python. It computes on the CPU, but refuses to mix with CPU tensors, as a GPU does.

It stands on torch's experimental support for back ends in Python, so it is for trying plugins, not for real work.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "sim"


class SimTensor(torch.Tensor):
    """Says that it is on `sim`, and keeps its numbers in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=f"{NAME}:0"
        )
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"sim({self.inner!r})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return SimTensor(parts["inner"])

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if function not in _MAY_MIX and any(not isinstance(each, cls) and each.dim() for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got {NAME}:0 and cpu.")
        leaves_device = kwargs.get("device") is not None and torch.device(kwargs["device"]).type != NAME
        if kwargs.get("device") is not None and not leaves_device:
            kwargs["device"] = "cpu"
        given = {id(each.inner if isinstance(each, cls) else each): each for each in tensors}
        args, kwargs = tree_map(lambda leaf: leaf.inner if isinstance(leaf, cls) else leaf, (args, kwargs))
        result = function(*args, **kwargs)

        def wrap(leaf):
            if not isinstance(leaf, torch.Tensor) or leaves_device:
                return leaf
            return given[id(leaf)] if id(leaf) in given else cls(leaf)

        return tree_map(wrap, result)


_MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class _DeviceModule:
    """What torch offers as `torch.sim`."""

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        """It draws from the CPU's generator."""


def _empty(size, *, dtype=None, memory_format=None, **_):
    return SimTensor(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, *, dtype=None, **_):
    return SimTensor(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy_from(source, target, non_blocking=False):
    ours, theirs = (each.inner if isinstance(each, SimTensor) else each for each in (target, source))
    ours.copy_(theirs)
    return target


def _in_low_precision(function):
    def cast(leaf):
        is_float = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32
        return leaf.to(torch.get_autocast_dtype(NAME)) if is_float else leaf

    def kernel(*args):
        with torch.autocast(NAME, enabled=False):
            return function(*tree_map(cast, args))

    return kernel


@functools.cache  # once, and the kernels last only as long as their libraries
def register():
    _setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy_from,
    }.items():
        kernels.impl(name, kernel, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "conv2d", "matmul"):
        kernels.impl(name, _in_low_precision(getattr(aten, name).default), "AutocastPrivateUse1")
    return kernels, fallback
