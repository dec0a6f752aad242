"""What torch does differently for sharded tensors than for plain ones, put right or explained while a runtime lasts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.boxes import Boxes
from builtin_plugins.strategies.fsdp.mirrors import gathered, slicing_methods

_aten = torch.ops.aten
_DRAWS_IN_PLACE = (_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float)
_DRAWS_LIKE = (_aten.rand_like.default, _aten.randn_like.default)
_NEED_ALL_NUMBERS = (_aten.histogram.bin_ct, _aten.histogram.bins_tensor, _aten.quantile.scalar)
UNSHARDED = "Do that inside `with rt.unsharded(model):`, which every rank has to enter."


def _kind(tensor: Any) -> Any:
    return tensor.device_mesh if isinstance(tensor, DTensor) else None


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise core.CoreError(f"{what} needs all of a tensor, and this rank holds only a shard of it. {UNSHARDED}")

    return refuse


class _Handlers:
    """Each runs in place of DTensor's own rule for an operator."""

    def __init__(self, boxes: Boxes) -> None:
        self._boxes, self._installed = boxes, compat.dtensor_handlers()

    def _as_usual(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ours = self._installed.pop(operator)
        try:
            return operator(*args, **kwargs)
        finally:
            self._installed[operator] = ours

    def draw(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Ranks with one seed would each draw the same box. So each draws the whole tensor, and keeps its own."""
        like = args[0]
        if not isinstance(like, DTensor) or any(each.is_partial() for each in like.placements):
            return self._as_usual(operator, args, kwargs)
        whole = operator(torch.empty(like.shape, dtype=like.dtype, device=like.device), *args[1:], **kwargs)
        result = like if operator in _DRAWS_IN_PLACE else torch.empty_like(like, dtype=whole.dtype)
        self._boxes.fill(result, whole)
        return result

    def by_kind(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operator on lists takes plain tensors, or those of one mesh. So it is called once for each kind."""
        if compat.writes_in_place(operator):  # torch would leave no trace, by which the runtime sees an edit
            torch.autograd.graph.increment_version(args[0])
        positions: dict[Any, list[int]] = {}
        for at, tensor in enumerate(args[0]):
            positions.setdefault(_kind(tensor), []).append(at)
        if len(positions) == 1 and None not in positions:
            return self._as_usual(operator, args, kwargs)
        results: dict[int, Any] = {}
        for chosen in positions.values():
            ours = [[each[at] for at in chosen] if isinstance(each, list) and each else gathered(each) for each in args]
            results |= dict(zip(chosen, self._as_usual(operator, ours, kwargs) or (), strict=False))
        return [results[at] for at in sorted(results)] or None

    def stack(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch's clipping stacks the gradients' norms, whatever their kinds."""
        if len(set(map(_kind, args[0]))) > 1 and not any(each.dim() for each in args[0]):
            return operator(list(map(gathered, args[0])), *args[1:], **kwargs)
        return self._as_usual(operator, args, kwargs)


@contextmanager
def like_plain_tensors(boxes: Boxes) -> Iterator[None]:
    ours, installed = _Handlers(boxes), compat.dtensor_handlers()
    wanted: dict[Any, Any] = dict.fromkeys((*_DRAWS_IN_PLACE, *_DRAWS_LIKE), ours.draw)
    wanted |= dict.fromkeys(compat.operators_on_lists(), ours.by_kind) | {_aten.stack.default: ours.stack}
    wanted |= {operator: _refusal(operator.overloadpacket.__name__) for operator in _NEED_ALL_NUMBERS}
    with ExitStack() as undo:
        undo.callback(compat.forget_meshes)
        for operator in set(wanted) - set(installed):
            installed[operator] = wanted[operator]
            undo.callback(installed.pop, operator)
        # torch's own errors for these two speak of tensor subclasses.
        methods = {name: _refusal(f"{name}()") for name in ("numpy", "tolist")} | slicing_methods(boxes)
        for name in set(methods) - set(vars(DTensor)):
            setattr(DTensor, name, methods[name])
            undo.callback(delattr, DTensor, name)
        yield
