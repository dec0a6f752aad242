"""The private names of torch_xla that this plugin uses. No other file touches one, and each has a test."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plugins_xla.accelerator import import_xla

if TYPE_CHECKING:
    from torch import Tensor


def is_split(tensor: Tensor) -> bool:
    """Tell whether the devices hold different parts of a tensor, by a mark or by the compiler's own choice."""
    return tensor.device.type == "xla" and "devices=" in import_xla()._XLAC._get_xla_sharding_spec(tensor)


def is_pending(tensor: Tensor) -> bool:
    """Tell whether a graph has yet to compute the tensor."""
    return bool(import_xla()._XLAC._check_tensor_need_materialization([tensor])[0])


def split_like(tensor: Tensor, like: Tensor) -> None:
    """Mark a tensor as split the way that `like` is. The public `mark_sharding` takes only axes of a mesh."""
    bindings = import_xla()._XLAC
    bindings._xla_mark_sharding(tensor, bindings._get_xla_op_sharding(like))
