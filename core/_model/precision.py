"""Cast a model's weights and inputs to a precision's dtype."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from core._contracts.accelerator import Accelerator
from core._contracts.errors import CoreError
from core._contracts.precision import Precision

HALVES = (torch.float16, torch.bfloat16)


@frozen
class Casts:
    """Casts a model and its inputs to the dtype `weights`, if that is set."""

    weights: torch.dtype | None = None

    @classmethod
    def of(cls, precision: Precision) -> Casts:
        for attribute in ("dtype", "autocast_dtype"):
            name = getattr(precision, attribute)
            if name is not None and not isinstance(vars(torch).get(name), torch.dtype):
                raise CoreError(
                    f"The precision {precision.name!r} has {attribute}={name!r}. Its plugin has to give the name of "
                    "one of torch's dtypes, such as 'bfloat16', or None."
                )
        return cls(getattr(torch, precision.dtype) if precision.dtype else None)

    def context(self, accelerator: Accelerator, device: torch.device) -> AbstractContextManager[Any]:
        """Return a context that computes in the weights' dtype, for code whose tensors nobody has cast."""
        if self.weights is None:
            return nullcontext()
        return accelerator.autocast(device, self.weights) if self.weights in HALVES else _default_dtype(self.weights)

    def cast(self, tensor: Tensor) -> Tensor:
        if self.weights is torch.float64 and tensor.is_complex():
            return tensor.to(torch.complex128)
        return tensor.to(self.weights) if self.weights and tensor.is_floating_point() else tensor

    def tensors_to_keep(self, model: nn.Module) -> set[int]:
        """Return the ids of the buffers that a half precision leaves alone, and stop at others that it would round."""
        if self.weights not in HALVES:
            return set()
        kept, decided = set(), set()
        for module in model.modules():
            # A norm layer needs its statistics in the dtype of its weights.
            if (patterns := getattr(module, "keep_float32", None)) is not None or hasattr(module, "running_mean"):
                decided |= set(map(id, module.buffers()))
            for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
                kept |= {id(buffer) for name, buffer in module.named_buffers() if fnmatchcase(name, pattern)}
        rounded = {name: each for name, each in model.named_buffers() if id(each) not in decided and self._rounds(each)}
        # A single number changes no result's dtype, and rotary layers compute their angles in float32 anyway.
        if names := [name for name, each in rounded.items() if each.dim() and not name.endswith("inv_freq")]:
            raise CoreError(
                f"Casting {type(model).__name__} to {self.weights} would round these buffers: {', '.join(names[:5])}. "
                f"To keep some as they are, set model.keep_float32 = [{names[0]!r}] before prepare; to accept the "
                "rounding, set it to []."
            )
        return kept | set(map(id, rounded.values()))

    def _rounds(self, buffer: Tensor) -> bool:
        if buffer.is_meta or nn.parameter.is_lazy(buffer) or buffer.is_sparse:
            return False
        return not torch.equal(self.cast(buffer).to(buffer.dtype), buffer)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
