"""Loss scaling for float16, by the rule of torch's GradScaler.

GradScaler itself raises or goes wrong when a step is dropped after clipping, when two optimizers share a backward, or
with a closure, and it has to be told when a round of steps is over. Here a round begins with a backward.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from core._contracts.errors import log
from core._distributed.shards import gradients_of
from core._model.context import Context
from core._training.states import States
from core._utils.graphs import nodes_of

GROWTH_INTERVAL = 2000
SMALLEST_SCALE = 2.0**-14


class LossScale:
    def __init__(self, value: float, context: Context, states: States) -> None:
        self._comm, self._models, self._states = context.groups.model, context.models, states
        self.value, self.clean_steps, self.is_used = value, 0, False
        self._before: tuple[float, int] | None = None  # both, at the start of the round, until that has overflowed

    def restore(self, value: float, clean_steps: int) -> None:
        self.value, self.clean_steps, self._before = value, clean_steps, None

    def begin_round(self) -> None:
        self._before, self.is_used = (self.value, self.clean_steps), True

    @contextmanager
    def applied(self, loss: Tensor) -> Iterator[float]:
        """Yield the scale for one backward, and take it out of every gradient that this reaches."""
        self.begin_round()
        leaves = (node.variable for node in nodes_of(loss) if hasattr(node, "variable"))
        tensors = {id(each): each for each in (*self._models.parameters(), *leaves, *[loss] * loss.is_leaf)}
        with self._models.shards.dividing(list(tensors.values()), self.value):
            yield self.value

    def judge(self, flags: list[Tensor], is_step: bool) -> bool:
        """Return whether any flag shows an overflow, and move the scale: once a round, however many optimizers step."""
        flag = torch.stack(flags).any().reshape(1).float()
        overflowed = bool(self._comm.reduce(flag, "max", None) if self._models.shards.in_use else flag)
        if self._before and overflowed:
            self.value, self.clean_steps, self._before = max(self._before[0] / 2, SMALLEST_SCALE), 0, None
            log("The gradients have overflowed, and the loss scale falls to %g", self.value)
        elif self._before and is_step:
            grows, self.clean_steps = divmod(self._before[1] + 1, GROWTH_INTERVAL)
            self.value = self._before[0] * 2**grows
        for gradient_set, members in self._states.grouped(self._models.parameters()).items() if overflowed else ():
            if not self._states.is_stepped(gradient_set):  # nothing zeroes these, so they would spoil every norm
                for gradient in self._models.shards.local(gradients_of(members)):
                    gradient.nan_to_num_(0, 0, 0)
                self._states.stamp(members)
        return overflowed
