"""The kinds of thing that a state may hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from core._contracts.errors import CoreError
from core._data.loader import Loader
from core._utils.seeds import GENERATOR_TYPES


def kind_of(name: str, item: Any) -> str:
    if isinstance(item, torch.nn.Module):
        return "model"
    if isinstance(item, Loader):
        return "loader"
    if isinstance(item, GENERATOR_TYPES):
        return "generator"
    if isinstance(item, torch.optim.Optimizer):
        return "optimizer"
    if callable(getattr(item, "state_dict", None)) and not isinstance(item, type):
        if not callable(getattr(item, "load_state_dict", None)):
            raise CoreError(f"{name} has state_dict but no load_state_dict. Add that, or pass {name}.state_dict().")
        return "object"
    if isinstance(item, DataLoader):
        raise CoreError(f"{name} is a plain DataLoader, which has no position. Pass the one that prepare returned.")
    return "value"


def kinds_of(state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise CoreError(
            f"The state has to map names to things, as in {{'model': model}}, not be {type(state).__name__}."
        )
    return {name: kind_of(name, item) for name, item in state.items()}
