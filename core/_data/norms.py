"""Batch norm on a rank that splitting a short batch has left a single sample."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn


def allow_lone_sample(modules: Iterable[nn.Module], undo: ExitStack) -> None:
    """Let batch norm use its running statistics where it would fail, until `undo` is closed."""
    for norm in modules:
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            undo.enter_context(norm.register_forward_pre_hook(_pause_statistics))
            undo.enter_context(norm.register_forward_hook(_resume_statistics, always_call=True))


def _pause_statistics(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
    if norm.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
        vars(norm).update(training=False, _core_paused=True)


def _resume_statistics(norm: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    if vars(norm).pop("_core_paused", False):
        norm.training = True
