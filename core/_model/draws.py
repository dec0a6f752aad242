"""Random draws that give weights their values, which have to be the same on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core._distributed.shards import Shards
from core._utils import compat

Draw = Callable[..., Tensor]


def _draw_here(like: Tensor, draw: Draw) -> Tensor:
    return draw(torch.empty(like.shape, dtype=like.dtype, device=like.device))


class DrawWhole(compat.TorchDispatchMode):
    """Draws a sharded weight as a whole one. Left to torch, each rank would draw the same numbers for its own part."""

    def __init__(self, shards: Shards, whole: Callable[[Tensor, Draw], Tensor] = _draw_here) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shards, self._whole = shards, whole

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in function.tags
        if not draws or not (args and isinstance(args[0], Tensor) and self._shards.is_sharded(args[0])):
            return function(*args, **(kwargs or {}))
        whole = self._whole(args[0], lambda blank: function(blank, *args[1:], **(kwargs or {})))
        return self._shards.fill(args[0] if compat.writes_in_place(function) else torch.empty_like(args[0]), whole)
