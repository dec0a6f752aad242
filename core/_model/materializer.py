"""Give a model that was built on the meta device its first values, one module at a time."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards
from core._model.draws import Draw, DrawWhole
from core._model.placement import slots
from core._utils import compat

_Place = tuple[nn.Module, str]
_Initialiser = Callable[[nn.Module], None] | None


class Materializer:
    """Makes the tensors on the CPU, so that their values do not depend on the device. They hold NaN until set."""

    def __init__(self, model: nn.Module, comm: Communicator, shards: Shards) -> None:
        self._model, self._comm, self._shards = model, comm, shards
        self._places: dict[int, list[_Place]] = {}
        self._dtype = torch.float32
        self._written: dict[_Place, int] = {}  # how often `__init__` wrote to each weight
        self._reset: Counter[_Place] = Counter()  # how often `reset_parameters` has here
        self._initialised: Counter[_Place] = Counter()  # and `_init_weights`
        for module, name, tensor in slots(model):
            if tensor.is_meta:
                self._places.setdefault(id(tensor), []).append((module, name))
                self._written[module, name] = compat.version_of(tensor)
                self._dtype = tensor.dtype if tensor.is_floating_point() else self._dtype
        self._classes = {module: type(module).__name__ for module in model.modules()}  # sharding renames them
        self._blank = {place for places in self._places.values() for place in places}

    def fill_each(self) -> Iterator[nn.Module]:
        """Yield every module, children first, once it and all that is in it have their values."""
        return self._visit(self._model, None, set())

    def _visit(self, module: nn.Module, inherited: _Initialiser, seen: set[nn.Module]) -> Iterator[nn.Module]:
        seen.add(module)
        own = found if callable(found := getattr(module, "_init_weights", None)) else None
        if own and _needs_argument(own):  # the way of transformers and timm: one function for all submodules
            own, inherited = None, own
        for child in module.children():
            if child not in seen:
                yield from self._visit(child, inherited, seen)
        if self._blank:
            self._fill(module, [*([lambda: inherited(module)] if inherited else []), *([own] if own else [])])
        yield module

    @torch.no_grad()
    def _fill(self, module: nn.Module, initialisers: list[Callable[[], None]]) -> None:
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
            with DrawWhole(self._shards, self._draw_on_rank_zero) if sharded else nullcontext():
                if reset := compat.reset_method(module):
                    self._run(reset, module, self._reset)
                for initialiser in initialisers:
                    self._run(initialiser, module, self._initialised)

    def _run(self, initialiser: Callable[[], None], module: nn.Module, writes: Counter[_Place]) -> None:
        before = [(tensor, compat.version_of(tensor)) for _, _, tensor in slots(module)]
        places = [(owner, name) for owner, name, _ in slots(module)]
        initialiser()
        for place, (tensor, version) in zip(places, before, strict=True):
            writes[place] += compat.version_of(tensor) - version

    def _draw_on_rank_zero(self, like: Tensor, draw: Draw) -> Tensor:
        """Draw a whole weight, for a parent that initialises a child which is already sharded."""
        whole = draw(torch.empty(like.shape, dtype=self._dtype, device="cpu"))
        self._comm.broadcast_into([whole])
        return whole

    def _lost_writes(self) -> set[_Place]:
        """Find the weights that `__init__` wrote to more often than their initialisers do, which had no effect."""
        extra = {place: written - self._reset[place] for place, written in self._written.items()}
        # transformers does not run `_init_weights` on the meta device, and then it explains no write.
        # One write in a layer that has no `reset_parameters` is its default, which `_init_weights` replaces anyway.
        skipped = any(self._initialised[place] and count <= 0 for place, count in extra.items())
        return {
            place
            for place, count in extra.items()
            if isinstance(getattr(*place), nn.Parameter) and self._reset[place] + self._initialised[place]
            if count > (not self._reset[place] if skipped else self._initialised[place])
        }

    def check(self) -> None:
        """Refuse what no checkpoint could restore. Anything else may still be set or loaded before the first call."""
        lost = self._lost_writes()
        for box in self._shards.local([getattr(*place).detach() for place in lost]):
            box.fill_(_unset(box))  # a layer's default value would pass for the one that the constructor gave it
        for prefix, module in self._model.named_modules() if self._blank else ():
            names = [name for owner, name, _ in slots(module) if owner is module and (owner, name) in self._blank]
            for name in (name for name in names if _is_unset(getattr(module, name), self._shards)):
                label = f"{self._classes[self._model]}.{prefix}".rstrip(".") + f".{name}"
                setter = self._model if (module, name) in lost else module
                cure = f"in {self._classes[setter]}.reset_parameters(), or build its layer on the CPU."
                if name in compat.non_persistent_buffers(module):
                    raise CoreError(
                        f"The buffer {label} was built on the meta device, nothing sets it, and no checkpoint holds "
                        f"it. Set it {cure}"
                    )
                message = (
                    f"{label} was built on the meta device and has no value, since what a constructor writes there has "
                    f"no effect. Load it with rt.load, set it after prepare or {cure}"
                )
                for called in {module, setter}:  # a model may use a layer's weight without calling the layer
                    _Guard(called, (module, name), message, self._shards)


def _needs_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return "module" in inspect.signature(function).parameters


def _unset(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bool:
        return False
    return torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max


def _is_unset(tensor: Tensor, shards: Shards) -> bool:
    boxes = [each.detach() for each in shards.local([tensor]) if each.numel()]
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return bool(boxes) and all((each.isnan() if is_float else each == _unset(each)).all() for each in boxes)


class _Guard:
    """Stops the first call of a module if nobody has set a weight by then."""

    def __init__(self, called: nn.Module, place: _Place, message: str, shards: Shards) -> None:
        self._place, self._message, self._shards = place, message, shards
        self._handle = called.register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if _is_unset(getattr(*self._place), self._shards):
            raise CoreError(self._message)
        self._handle.remove()
