"""Tell the user, unasked, of the first loss that is not finite, and of a rank that keeps holding the others up.

Neither adds an exchange or a wait to a steady step: two numbers ride along when the ranks agree before their step.
"""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from core._contracts.errors import warn
from core._model.context import Context

# A rank is slow once it has been the last in this many steps in a row, and has cost the others this many seconds.
_STEPS, _SECONDS = 4, 1.5
# In each of those it has to need this many times the time of the others, and this many seconds more.
_FACTOR, _LEAST_SECONDS = 1.5, 0.02
_MOST_UNREAD = 4096


class Health:
    """Watches the ranks that train one model. A step is a step of any optimizer, counted from 1 in this run."""

    def __init__(self, context: Context) -> None:
        self._comm, self._strategy = context.groups.model, context.groups.world.strategy
        self._ranks = self._comm.group.ranks if self._comm.group else range(self._comm.world_size)
        self._is_scaled, self._step = bool(context.precision.loss_scale), 1
        self._unread: list[tuple[int, Tensor, float | Tensor]] = []  # losses on a device, with steps and weights
        self._first_bad_step, self._has_told_of_loss = 0, False
        self._since: tuple[float, float] | None = None  # the clock, and the time spent waiting, at the last agreement
        self._suspect, self._delays, self._has_told_of_rank = -1, list[float](), False
        context.events.stepped.append(self._after_step)

    def note_loss(self, loss: Tensor, weight: float | Tensor) -> None:
        """Look at a loss on the host at once. One on a device is kept until reading it costs nothing more."""
        if self._first_bad_step or self._has_told_of_loss:
            return
        if not loss.is_cpu:
            self._unread.append((self._step, loss.detach(), weight))
            del self._unread[:-_MOST_UNREAD]
        elif not _is_finite(loss) and weight:
            self._first_bad_step = self._step

    def read_losses(self, leaves_this_step: bool = False) -> None:
        """Wait for the device, and find the first of the kept losses that is not finite and has a weight.

        A lazy device has not computed this step's losses before the step, and would run a graph for each of them.
        """
        ready = sum(step < self._step or not leaves_this_step for step, _, _ in self._unread)
        unread, self._unread = self._unread[:ready], self._unread[ready:]
        self._first_bad_step = self._first_bad_step or next(
            (step for step, loss, weight in unread if not _is_finite(loss.cpu()) and weight), 0
        )

    def numbers(self, is_step: bool) -> list[int]:
        """Return this rank's first bad step, and the microseconds that it has not waited for others in this step."""
        if not is_step:
            return [self._first_bad_step, 0]
        since, self._since = self._since, (time.perf_counter(), self._strategy.waited)
        own = (self._since[0] - since[0]) - (self._since[1] - since[1]) if since else 0
        return [self._first_bad_step, round(own * 1e6)]

    def hear(self, rows: Sequence[Sequence[int]]) -> None:
        """Take what `numbers` has returned on each rank."""
        steps, times = zip(*rows, strict=True)
        if any(steps) and not self._has_told_of_loss:
            first = min(filter(None, steps))
            ranks = [rank for rank, step in zip(self._ranks, steps, strict=True) if step == first]
            self._tell_of_loss(first, ranks, speaks=self._comm.rank == 0)
        if len(times) > 1 and any(times) and not self._has_told_of_rank:
            self._compare_times([each / 1e6 for each in times])

    def _after_step(self, optimizer: object, is_due: bool) -> None:
        if self._comm.world_size == 1:
            self.tell_alone(reads=is_due)
        self._step += 1

    def tell_alone(self, reads: bool) -> None:
        """Tell of this rank's own loss, where no agreement is to come."""
        if reads and self._unread:
            self.read_losses()
        if self._first_bad_step and not self._has_told_of_loss:
            self._tell_of_loss(self._first_bad_step, [self._ranks[self._comm.rank]], speaks=True)

    def _tell_of_loss(self, step: int, ranks: Sequence[int], speaks: bool) -> None:
        self._has_told_of_loss = True
        listed = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
        fact = (
            f"The loss is not finite (NaN or infinite) for the first time at step {step} of this run, on rank {listed}."
        )
        if speaks and self._is_scaled:  # no harm is done, so a filter that turns warnings into errors must not stop it
            logging.getLogger("core").warning(
                "%s Loss scaling skips such a step. If that goes on, use bf16-mixed.", fact
            )
        elif speaks:
            warn(
                f"{fact} Its gradients reach every rank's weights, unless the script skips the step. Look at the "
                "samples of that batch, and at the learning rate if the loss had been rising. "
                "torch.autograd.set_detect_anomaly(True) finds the operation."
            )

    def _compare_times(self, seconds: Sequence[float]) -> None:
        slowest, usual = max(range(len(seconds)), key=seconds.__getitem__), statistics.median_low(seconds)
        if seconds[slowest] < max(_FACTOR * usual, usual + _LEAST_SECONDS) or slowest != self._suspect:
            self._delays.clear()
        if seconds[slowest] >= max(_FACTOR * usual, usual + _LEAST_SECONDS):
            self._suspect = slowest
            self._delays.append(seconds[slowest] - usual)
        # The smallest delay counts for each step, so that one long pause, as for an evaluation, names nobody.
        if len(self._delays) >= _STEPS and min(self._delays[-_STEPS:]) * len(self._delays) >= _SECONDS:
            self._has_told_of_rank, rank, hosts = True, self._ranks[slowest], self._strategy.environment.hosts
            if self._comm.rank == 0:
                warn(
                    f"Rank {rank}{f' on {hosts[rank]}' if hosts else ''} keeps holding the others up: in each of the "
                    f"last {len(self._delays)} steps they have waited about {statistics.median(self._delays):.2g} s "
                    "for it. Run the script with `core profile` in place of `core run` to see where that time goes."
                )


def _is_finite(loss: Tensor) -> bool:
    if loss.dim() == 0 and loss.is_floating_point() and type(loss) is Tensor:
        return math.isfinite(loss.item())
    return bool(torch.isfinite(loss).all())
