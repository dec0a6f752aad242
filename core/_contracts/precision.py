"""The contract for the number formats in which a model is held and computed."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module

    from core import Accelerator, Config


class Precision:
    """A way to compute. The defaults change nothing, and most precisions only set attributes.

    Dtypes are given by name, such as `"bfloat16"`, since one of these is also made where torch is not imported.

    Attributes:
        name: The offer's name. Filled in if left empty.
        dtype: What the floating-point weights, buffers and inputs are cast to, or `None` to leave them.
        autocast_dtype: What autocast computes in during a model's calls, or `None` for no autocast.
        loss_scale: The first loss scale, or `None` for no scaling. With one, a step that overflows is skipped.
    """

    name: str = ""
    dtype: str | None = None
    autocast_dtype: str | None = None
    loss_scale: float | None = None

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        self.config = config
        self.accelerator = accelerator

    def option_names(self) -> Collection[str]:
        """List the keys that `config.options[name]` may hold. The runtime refuses others."""
        return ()

    def check(self, device: torch.device) -> None:
        """Refuse this rank's own device, with the cure, if it cannot compute so. Called before any work."""

    def convert_model(self, model: Module) -> None:
        """Change or replace a model's layers in place, before it is cast, placed, split and sharded.

        Its weights may be on the meta device. Keep the parameters and their names, so that an optimizer and a
        checkpoint find them. Layers that have been converted may come again.
        """

    def convert_input(self, tensor: Tensor) -> Tensor:
        """Convert each tensor among the arguments of a model's call, once it is on the device and cast to `dtype`."""
        return tensor

    def convert_output(self, tensor: Tensor) -> Tensor:
        """Convert each tensor that a call returns. By default, what autocast has made narrow becomes float32."""
        is_narrow = self.autocast_dtype and tensor.is_floating_point() and tensor.element_size() == 2
        return tensor.float() if is_narrow else tensor

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context around a model's calls, which is also `Runtime.autocast`."""
        import torch

        name = self.autocast_dtype
        return self.accelerator.autocast(device, getattr(torch, name)) if name else nullcontext()
