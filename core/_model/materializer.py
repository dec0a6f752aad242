"""Give a model that was built on the meta device its first values, one module at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards
from core._model.placement import slots

_Initialiser = Callable[[nn.Module], None] | None


class Materializer:
    """Makes the tensors on the CPU, so that their values do not depend on the device. They hold NaN until set."""

    def __init__(self, model: nn.Module, comm: Communicator, shards: Shards) -> None:
        self._model, self._comm, self._shards = model, comm, shards
        self._places: dict[int, list[tuple[nn.Module, str]]] = {}
        self._dtype = torch.float32
        for module, name, tensor in slots(model):
            if tensor.is_meta:
                self._places.setdefault(id(tensor), []).append((module, name))
                self._dtype = tensor.dtype if tensor.is_floating_point() else self._dtype
        self._classes = {module: type(module).__name__ for module in model.modules()}  # sharding renames them
        self._blank = {place for places in self._places.values() for place in places}

    def fill_each(self) -> Iterator[nn.Module]:
        """Yield every module, children first, once it and all that is in it have their values."""
        return self._visit(self._model, None, set())

    def _visit(self, module: nn.Module, inherited: _Initialiser, seen: set[nn.Module]) -> Iterator[nn.Module]:
        seen.add(module)
        inherited = getattr(module, "_init_weights", inherited)  # transformers' way: one function for all submodules
        for child in module.children():
            if child not in seen:
                yield from self._visit(child, inherited, seen)
        if self._blank:
            self._fill(module, inherited)
        yield module

    @torch.no_grad()
    def _fill(self, module: nn.Module, inherited: _Initialiser) -> None:
        for old in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if old.is_meta:
                new = torch.full(old.shape, _unset(old), dtype=old.dtype, device="cpu")
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                for owner, name in self._places[id(old)]:
                    setattr(owner, name, new)
        inside = [((owner, name) in self._blank, tensor) for owner, name, tensor in slots(module)]
        if any(not blank and isinstance(tensor, nn.Parameter) for blank, tensor in inside):
            return  # resetting would overwrite weights that the user has set
        if any(blank for blank, _ in inside):
            sharded = any(self._shards.is_sharded(tensor) for _, tensor in inside)
            with _DrawWhole(self._comm, self._shards, self._dtype) if sharded else nullcontext():
                if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
                    reset()
                if inherited:
                    inherited(module)

    def check(self) -> None:
        """Refuse what no checkpoint could restore. Anything else may still be loaded before the first call."""
        for prefix, module in self._model.named_modules() if self._blank else ():
            names = [name for owner, name, _ in slots(module) if owner is module and (owner, name) in self._blank]
            label = f"{self._classes[self._model]}.{prefix}".rstrip(".")
            for name in set(names) & module._non_persistent_buffers_set:
                if _is_unset(getattr(module, name), self._shards):
                    raise CoreError(
                        f"The buffer {label}.{name} was built on the meta device, nothing sets it, and no checkpoint "
                        f"holds it. Set it in {self._classes[module]}.reset_parameters(), or build it on the CPU."
                    )
            if unset := [name for name in names if _is_unset(getattr(module, name), self._shards)]:
                _Guard(module, label, self._classes[module], unset, self._shards)


def _unset(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bool:
        return False
    return torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max


def _is_unset(tensor: Tensor, shards: Shards) -> bool:
    local = shards.rows(tensor)[0].detach()
    marked = local.isnan() if local.is_floating_point() or local.is_complex() else local == _unset(local)
    return bool(local.numel() and marked.all())


class _Guard:
    """Stops the first call of a module whose weights nobody has set."""

    def __init__(self, module: nn.Module, label: str, kind: str, names: list[str], shards: Shards) -> None:
        self._label, self._kind, self._names, self._shards = label, kind, names, shards
        self._handle = module.register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        for name in self._names:
            if _is_unset(getattr(module, name), self._shards):
                raise CoreError(
                    f"{self._label}.{name} was built on the meta device and has no value. Load it with rt.load, or set "
                    f"it in {self._kind}.reset_parameters()."
                )
        self._handle.remove()


class _DrawWhole(TorchDispatchMode):
    """A parent may draw new values for a child that is already sharded. Each rank would draw the same for its rows."""

    def __init__(self, comm: Communicator, shards: Shards, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._comm, self._shards, self._dtype = comm, shards, dtype

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in function.tags and args and isinstance(args[0], Tensor)
        if not draws or not self._shards.is_sharded(args[0]):
            return function(*args, **(kwargs or {}))
        whole = function(torch.empty(args[0].shape, dtype=self._dtype, device="cpu"), *args[1:], **(kwargs or {}))
        self._comm.broadcast_into([whole])
        return self._shards.fill(args[0] if function._schema.is_mutable else torch.empty_like(args[0]), whole)
