"""What the plugins for Hugging Face's libraries share."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.libraries import compat

if TYPE_CHECKING:
    from torch.nn import Module

SAVING_METHODS = ("save_pretrained", "push_to_hub")
BY_THE_LIBRARY = "Call its save_pretrained inside `with rt.unsharded(model):`."


def is_instance(model: Module, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def in_own_class(model: Any) -> Any:
    """Return the model in the class that it had before `fully_shard`, since libraries go by the class's name."""
    if not is_instance(model, "torch.distributed.fsdp", "FSDPModule"):
        return model
    twin: Any = object.__new__(type(model).__bases__[-1])
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def unsplittable_modules(model: Any) -> list[Module]:
    names = compat.unsplittable_classes(model)
    return [each for each in model.modules() if each is not model and type(each).__name__ in names]


def check_plain(model: Any) -> None:
    if compat.has_added_adapter(model) or getattr(model, "hf_quantizer", None):
        raise core.CoreError(f"It is quantized, or has an adapter from add_adapter. {BY_THE_LIBRARY}")


def renaming(names: Mapping[str, str]) -> core.Conversion:
    return core.Conversion(tuple(names), lambda tensors: {names[key]: each for key, each in tensors.items()})
