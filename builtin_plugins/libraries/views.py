"""Let a library's conversion of weights return views, which a checkpoint can describe without their numbers."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class WithoutCopies(TorchFunctionMode):
    """Makes `contiguous` and `clone` return the tensor itself."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return args[0] if function in (Tensor.contiguous, Tensor.clone) else function(*args, **(kwargs or {}))
