"""What each precision does to a model's weights, inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from core._contracts.accelerator import Accelerator
from core._contracts.errors import warn

HALVES = (torch.float16, torch.bfloat16)


@frozen
class Precision:
    """`weights` is the dtype that the model and its inputs are cast to; `mixed` is the one that autocast uses."""

    weights: torch.dtype | None = None
    mixed: torch.dtype | None = None

    @staticmethod
    def named(name: str) -> Precision:
        return {
            "32": Precision(),
            "64": Precision(weights=torch.float64),
            "bf16-mixed": Precision(mixed=torch.bfloat16),
            "16-mixed": Precision(mixed=torch.float16),
            "bf16-true": Precision(weights=torch.bfloat16),
            "16-true": Precision(weights=torch.float16),
        }[name]

    def context(self, accelerator: Accelerator, device: torch.device) -> AbstractContextManager[Any]:
        """The precision for code whose tensors nobody has cast."""
        if (dtype := self.mixed or self.weights) is None:
            return nullcontext()
        return accelerator.autocast(device, dtype) if dtype in HALVES else _default_dtype(dtype)

    def cast(self, tensor: Tensor) -> Tensor:
        if self.weights is torch.float64 and tensor.is_complex():
            return tensor.to(torch.complex128)
        return tensor.to(self.weights) if self.weights and tensor.is_floating_point() else tensor

    def tensors_to_keep(self, model: nn.Module) -> set[int]:
        """The ids of the buffers that a half precision leaves alone. Warns of others that it would round."""
        if self.weights not in HALVES:
            return set()
        kept = set()
        for module in model.modules():
            patterns = getattr(module, "keep_float32", ())
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                kept |= {id(buffer) for name, buffer in module.named_buffers() if fnmatchcase(name, pattern)}
        rounded = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in model.named_modules()
            if not hasattr(module, "running_mean")  # a norm layer needs its statistics in the dtype of its weights
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) not in kept and self._rounds(buffer)
        ]
        if rounded and not hasattr(model, "keep_float32"):
            warn(
                f"Casting to {self.weights} rounds these buffers: {', '.join(rounded[:5])}. To keep some as they are, "
                f"set model.keep_float32 = [{rounded[0]!r}] before prepare; to accept the rounding, set it to []."
            )
        return kept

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
