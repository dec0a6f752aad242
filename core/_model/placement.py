"""Move and cast models so that ties hold and optimizers follow, on devices that make new parameters too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._distributed.shards import Shards
from core._model.precision import Casts
from core._utils import compat
from core._utils.references import TensorMap, hold_strongly
from core._utils.trees import map_tree

# These options of an optimizer choose a kernel for the device at hand, and say nothing about the training.
KERNEL_OPTIONS = ("capturable", "foreach", "fused")
_LAYOUT_DIMENSIONS = {torch.channels_last: (4,), torch.channels_last_3d: (5,), torch.contiguous_format: (4, 5)}


def in_layout(tensor: Tensor, layout: torch.memory_format | None) -> Tensor:
    """Apply a memory format to a tensor that has the dimensions for it."""
    if layout is not None and tensor.dim() in _LAYOUT_DIMENSIONS[layout] and tensor.layout == torch.strided:
        return tensor.to(memory_format=layout)
    return tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        yield from ((module, *each) for each in module.named_parameters(recurse=False, remove_duplicate=False))
        yield from ((module, *each) for each in module.named_buffers(recurse=False, remove_duplicate=False))


class _Replaced(nn.Parameter):
    """A parameter whose shard has taken its place. A script that listed it before `prepare` now acts on that shard."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tree(lambda each: each.successor if type(each) is cls else each, (args, kwargs or {}))
        # The shard's class may have its own version of an attribute or a method, as of `grad` or `data`.
        name = function.__name__
        if isinstance(descriptor := getattr(function, "__self__", None), GetSetDescriptorType):
            function = getattr(getattr(type(args[0]), descriptor.__name__), name)
        elif function == getattr(Tensor, name, None):
            function = getattr(type(args[0]), name)
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.successor)


class Placement:
    """Remembers which tensor took the place of which, for as long as something still holds the old one."""

    def __init__(self) -> None:
        self._successors = TensorMap[Tensor]()

    def current(self, tensor: Tensor) -> Tensor:
        while tensor in self._successors:
            tensor = self._successors[tensor]
        return tensor

    @contextmanager
    def replacing(self, model: nn.Module) -> Iterator[None]:
        """Record which tensors the block replaces in `model`, and tie those again that were tied before."""
        before = list(slots(model))
        yield
        for module, name, old in before:
            new = getattr(module, name)
            if old in self._successors:
                setattr(module, name, self.current(old))
            elif new is not old:
                self._successors[old] = new
                if type(old) is nn.Parameter and hasattr(new, "device_mesh"):
                    old.__class__, vars(old)["successor"] = _Replaced, new

    def move(self, model: nn.Module, device: torch.device, stays: Callable[[Tensor], bool] | None = None) -> None:
        with self.replacing(model):
            if stays:
                compat.convert_tensors(model, lambda tensor: tensor if stays(tensor) else tensor.to(device))
            else:
                model.to(device)

    def convert(self, model: nn.Module, casts: Casts, layout: torch.memory_format | None) -> None:
        """Cast the model, and lay out its weights."""
        if casts.weights is None and layout is None:
            return
        kept = casts.tensors_to_keep(model)

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in kept:
                return tensor
            return casts.cast(tensor) if nn.parameter.is_lazy(tensor) else in_layout(casts.cast(tensor), layout)

        with self.replacing(model):
            compat.convert_tensors(model, convert)  # `to` cannot leave a buffer out

    def follow(self, optimizer: Optimizer, shards: Shards) -> None:
        """Point an optimizer at its parameters' successors, and bring its state to their device and dtype."""
        for group in optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                new = group["params"][position] = self.current(old)  # in place: LBFGS keeps this very list
                if old in optimizer.state:
                    on_device = bool(group.get("fused") or group.get("capturable"))
                    state = optimizer.state.pop(old)
                    optimizer.state[new] = {
                        key: _state_for(new, key, value, on_device, shards) for key, value in state.items()
                    }


def _state_for(parameter: Tensor, key: object, state: Any, step_on_device: bool, shards: Shards) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor) or shards.is_sharded(value):
            return value
        if key == "step":  # torch counts on the CPU in float32, unless the optimizer's kernel needs the count
            return value.to(parameter.device) if step_on_device else value.cpu()
        if parameter.dim() and not value.dim():  # a number, such as a product of betas, in a dtype of its own
            return value.to(parameter.device) if step_on_device or not value.is_cpu else value
        same_kind = value.is_floating_point() and parameter.is_floating_point()
        dtype = parameter.dtype if same_kind else value.dtype
        if value.shape != parameter.shape or value.is_sparse:
            return value.to(parameter.device, dtype)
        if shards.is_sharded(parameter):
            return shards.fill(torch.empty_like(parameter, dtype=dtype, requires_grad=False), value)
        if (value.device, value.dtype, value.stride()) == (parameter.device, dtype, parameter.stride()):
            return value
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False).copy_(value)

    return map_tree(convert, state)


def move_loose(tensor: Tensor, device: torch.device, casts: Casts) -> None:
    """Move a parameter that belongs to no model. The object has to stay: only the user's variable refers to it."""
    if tensor.device == device and casts.cast(tensor).dtype == tensor.dtype:
        return
    new = casts.cast(tensor.detach()).to(device)
    tensor.grad = None
    try:
        tensor.data = new
    except RuntimeError:  # the device has tensors of another kind
        new = nn.Parameter(new) if isinstance(tensor, nn.Parameter) else new
        hold_strongly(tensor)
        torch.utils.swap_tensors(tensor, new.requires_grad_(tensor.requires_grad))
