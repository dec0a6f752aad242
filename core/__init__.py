"""One PyTorch training script for any device and any number of ranks, through plugins."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from core._contracts.accelerator import Accelerator
from core._contracts.axis import Axis
from core._contracts.config import Config
from core._contracts.description import Conversion, Description
from core._contracts.environment import Environment
from core._contracts.errors import CoreError, CoreWarning, LostPeerError, RankError
from core._contracts.hookspecs import hookimpl
from core._contracts.precision import Precision
from core._contracts.sharding import Sharding
from core._contracts.strategy import Strategy
from core._contracts.values import Decline, Group, Job, Layout, Offer, StepResult

__all__ = [
    "Accelerator",
    "Axis",
    "Config",
    "Conversion",
    "CoreError",
    "CoreWarning",
    "Decline",
    "Description",
    "Environment",
    "Group",
    "Job",
    "Layout",
    "LostPeerError",
    "Offer",
    "Precision",
    "RankError",
    "Runtime",
    "Sharding",
    "StepResult",
    "Strategy",
    "hookimpl",
    "launch",
]

if _TYPE_CHECKING:
    from core._launch.function import launch
    from core._runtime import Runtime
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that `import core` does not import torch.
        homes = {"Runtime": "core._runtime", "launch": "core._launch.function"}
        if name == "testing":
            return _import_module("core.testing")
        if name not in homes:
            raise AttributeError(f"module 'core' has no attribute {name!r}")
        return getattr(_import_module(homes[name]), name)

    def __dir__() -> list[str]:
        return __all__
