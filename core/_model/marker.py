"""When a lazy device runs what it has recorded."""

from __future__ import annotations

from typing import TypeVar

import torch

from core._contracts.strategy import Strategy

T = TypeVar("T")


class StepMarker:
    """Cuts a lazy device's graph once for each step, whether that is a training step or an evaluation batch."""

    def __init__(self, strategy: Strategy) -> None:
        self._accelerator = strategy.accelerator
        self._has_peers = strategy.accelerator.lazy and strategy.environment.world_size > 1
        self._pending = self._evaluated = False

    def cut(self) -> None:
        self._accelerator.mark_step()
        self.stepped()

    def flush(self, result: T) -> T:
        """Run a lazy device's collective now. Left pending, it would run only on the ranks that read its result."""
        if self._has_peers:
            self.cut()
        return result

    def stepped(self) -> None:
        self._pending = self._evaluated = False

    def between_batches(self) -> None:
        if self._pending:
            self.cut()
        self._pending = self._accelerator.lazy

    def before_call(self) -> None:
        """Cut the graph at a second call in a row without gradients: it is the next batch of a loop with no loader."""
        if torch.is_grad_enabled():
            self._evaluated = False
            return
        if self._evaluated:
            self.cut()
        self._pending = self._evaluated = True
