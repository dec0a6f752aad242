"""The private names of Hugging Face's libraries that their plugins use. Each has a test."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


def tensor_plan(model: Any) -> Mapping[str, str]:
    """Return the model's own plan for tensor parallelism. The class's attribute lacks the plans of its submodules."""
    return vars(model).get("_tp_plan") or {}


def expert_plan(model: Any) -> Mapping[str, str]:
    """Return the model's own plan for expert parallelism, with those of its submodules."""
    return vars(model).get("_ep_plan") or {}


def unsplittable_classes(model: Any) -> Collection[str]:
    """Name the modules that the library keeps on one device when it spreads a model over several."""
    return set(getattr(model, "_no_split_modules", None) or ())


def has_added_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def unsaved_keys(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def ignored_patterns(model: Any) -> Collection[str]:
    """Return the patterns of the keys that a folder may have though the model does not."""
    return model._keys_to_ignore_on_load_unexpected or ()


def current_keys(model: Any, stored: Collection[str]) -> dict[str, str]:
    """Let diffusers rename the keys of its earlier attention layers. Maps each stored key to today's."""
    return {old: new for new, old in model._fix_state_dict_keys_on_load({key: key for key in stored}).items()}
