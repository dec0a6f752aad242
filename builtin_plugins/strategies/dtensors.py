"""Two things that torch does differently for sharded tensors than for plain ones, put right while a runtime lasts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from builtin_plugins import compat

_aten = torch.ops.aten
_DRAWS_IN_PLACE = (_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float)
_DRAWS_LIKE = (_aten.rand_like.default, _aten.randn_like.default)


@contextmanager
def like_plain_tensors(mesh: DeviceMesh, rows: Callable[[Tensor], Any]) -> Iterator[None]:
    handlers = compat.dtensor_handlers()

    def as_usual(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ours = handlers.pop(operator)
        try:
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = ours

    def draw(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Ranks with one seed would each draw the same rows. So each draws the whole tensor, and keeps its own."""
        like = args[0]
        if not isinstance(like, DTensor) or like.device_mesh != mesh or like.placements != (Shard(0),):
            return as_usual(operator, args, kwargs)
        whole = operator(torch.empty(like.shape, dtype=like.dtype, device=like.device), *args[1:], **kwargs)
        result = like if operator in _DRAWS_IN_PLACE else torch.empty_like(like, dtype=whole.dtype)
        local, start = rows(result)
        local.copy_(whole[start : start + len(local)])
        return result

    def edit(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch's clipping would leave no trace in the versions, by which the runtime sees what a script has edited."""
        torch.autograd.graph.increment_version(args[0])
        return as_usual(operator, args, kwargs)

    wanted = dict.fromkeys((*_DRAWS_IN_PLACE, *_DRAWS_LIKE), draw) | dict.fromkeys(compat.edits_of_lists(), edit)
    added = {operator: handler for operator, handler in wanted.items() if operator not in handlers}
    handlers.update(added)
    try:
        yield
    finally:
        for operator in added:
            del handlers[operator]
