"""Random draws that give weights their values, which have to be the same on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from core._contracts.errors import warn
from core._distributed.randomness import Randomness
from core._distributed.shards import Shards
from core._utils import compat
from core._utils.seeds import fingerprints
from core._utils.trees import flatten

Draw = Callable[..., Tensor]


class DrawWhole(compat.TorchDispatchMode):
    """Draws a sharded weight as a whole one. Left to torch, each rank would draw the same numbers for its own part."""

    def __init__(self, shards: Shards, whole: Callable[[Tensor, Draw], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shards, self._whole = shards, whole

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not _draws(function) or not (args and isinstance(args[0], Tensor) and self._shards.is_sharded(args[0])):
            return function(*args, **(kwargs or {}))
        whole = self._whole(args[0], lambda blank: function(blank, *args[1:], **(kwargs or {})))
        return self._shards.fill(args[0] if compat.writes_in_place(function) else torch.empty_like(args[0]), whole)


class _PartUnlessWeights(compat.TorchDispatchMode):
    """Parts the ranks' streams at the first draw that cannot be for a weight, since no weight has its size."""

    def __init__(self, model: nn.Module, randomness: Randomness) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._randomness, self.drew = model, randomness, False

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not _draws(function) or not self._randomness.shared:
            return result
        weights = (*self._model.parameters(), *self._model.buffers())
        is_new_weight = args and isinstance(args[0], nn.Parameter)
        if is_new_weight or (isinstance(result, Tensor) and result.numel() in map(Tensor.numel, weights)):
            self.drew = True
            return result
        return function(*args, **(kwargs or {})) if self._randomness.part() else result


def _draws(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in function.tags


def run_in_set_up(
    method: Callable[[], Any], name: str, model: nn.Module, randomness: Randomness, shards: Shards
) -> Any:
    """Run a method that takes no tensor while the streams are shared. It may be `init_weights()`, or `sample(n)`."""

    def whole(like: Tensor, draw: Draw) -> Tensor:
        return draw(torch.empty(like.shape, dtype=like.dtype, device=like.device))

    before = fingerprints()
    with _PartUnlessWeights(model, randomness) as mode, DrawWhole(shards, whole):
        result = method()
    drew = mode.drew or fingerprints() != before
    made = [leaf for leaf in flatten(result) if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)]
    if drew and made and randomness.shared and randomness.part():
        warn(
            f"{type(model).__name__}.{name} drew the same random numbers on all ranks, as if for weights, but returned "
            "tensors. From here on the ranks draw apart. To have that from the start, pass it its noise as a tensor."
        )
    return result
