"""Runs the user's script for `core profile`, on every rank: `python -m core._profile FOLDER`."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity, profile

from core._checkpoint.parts import Parts
from core._contracts.values import StepResult
from core._data.loader import Loader
from core._distributed.objects import gather_objects
from core._profile import causes
from core._profile.clock import BACKWARD, DATA, EXCHANGE, FORWARD, SCRIPT, STEP, WAITING, Clock
from core._profile.links import time_links
from core._utils import compat
from core._watch.files import Diversion
from core._watch.runtime import Watched, Watcher, run_script

WARM_UP = 2  # steps that compile, fill caches and compare the ranks. On the CPU they give the memory
_COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "broadcast",
    "all_to_all",
    "all_to_all_uneven",
    "all_gather_bytes",
    "barrier",
)


class Profiler(Watcher):
    """A step is what lies between two steps of the optimizer that steps first."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._steps: list[dict[str, float]] = []
        self._first: Optimizer | None = None
        self._profile: profile | None = None
        self._peak, self._has_reported = 0, False
        self._before_calls, self._is_between = 0.0, True  # the script's time between a backward and the next call

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        super().attach(parts, hooks)
        self._strategy = strategy = parts.comm.strategy
        waits = strategy.device.type != "cpu" and not strategy.accelerator.lazy
        self.clock = clock = Clock(lambda: strategy.accelerator.synchronize(strategy.device) if waits else None)
        parts.events.stepped.append(self._after_step)
        parts.events.backward.append(self._on_backward)
        _replace(hooks, Loader, "__iter__", self._fetching)
        _replace(hooks, compat.LoaderIterator, "__next__", functools.partial(clock.timing, DATA))
        _replace(hooks, parts.loaders.calls, "call", self._calling)
        _replace(hooks, strategy, "waiting", lambda _: functools.partial(clock.phase, EXCHANGE))
        for name in _COLLECTIVES:
            _replace(hooks, strategy, name, functools.partial(clock.timing, EXCHANGE))
        for owner, name in () if strategy.ranks_share_process else compat.places_that_wait():
            _replace(hooks, owner, name, lambda function: clock.timing(WAITING, _to_its_end(function)))
        hooks.callback(self._stop_profile)

    def _fetching(self, iterate: Callable[[Loader], Iterator[Any]]) -> Callable[[Loader], Iterator[Any]]:
        def timed(loader: Loader) -> Iterator[Any]:
            batches = self.clock.timing(DATA, iterate)(loader)
            return _each_of(self.clock.timing(DATA, batches.__next__), batches)

        return timed

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        timed = self.clock.timing(FORWARD, call)

        def noted(*args: Any) -> Any:
            if not torch.compiler.is_compiling() and self._is_between:
                self.clock.tick()
                self._before_calls, self._is_between = self._before_calls + self.clock.seconds[SCRIPT], False
            return timed(*args)

        return noted

    def _on_backward(self, loss: Tensor) -> None:
        if not self._is_between:
            self.clock.tick()
            self._before_calls, self._is_between = self._before_calls - self.clock.seconds[SCRIPT], True

    def prepared(self, models: Any, loaders: Any) -> None:
        if self._steps or self._strategy.device.type != "cpu":
            return
        self._stop_profile()  # the CPU's allocator has no figures of its own, but it tells torch's profiler
        tensors = [*self.parts.models.parameters(), *(each for model in self.parts.models for each in model.buffers())]
        self._peak = sum(
            each.nbytes for each in self.parts.models.shards.local(tensors) if not torch.nn.parameter.is_lazy(each)
        )
        self._start_profile(profile(activities=[ProfilerActivity.CPU], profile_memory=True))

    def _start_profile(self, started: profile) -> None:
        self._profile = started
        started.start()

    def _stop_profile(self, path: Path | None = None) -> None:
        stopped, self._profile = self._profile, None
        if stopped:
            stopped.stop()
        if stopped and path:
            stopped.export_chrome_trace(str(path))

    def _after_step(self, optimizer: Optimizer, _: bool) -> None:
        self._first = self._first or optimizer
        if optimizer is not self._first:
            return
        self._on_backward(torch.empty(0))
        seconds = self.clock.take()
        if DATA not in seconds:  # without a loader, the script makes its batch before it calls the model
            seconds[DATA] = self._before_calls + seconds.get(SCRIPT, 0)
            seconds[SCRIPT] = -self._before_calls
        self._steps.append(seconds)
        if len(self._steps) == WARM_UP:
            self._end_warm_up()
            if self.request["trace"] and not (self._strategy.ranks_share_process and self.parts.comm.rank):
                self._start_profile(profile())
                self.clock.marks = True
            self.parts.comm.on_any_rank([True])  # the ranks start together
            self.clock.take()
        self._before_calls = 0
        if len(self._steps) == WARM_UP + self.request["steps"]:
            self.finish()
            raise SystemExit(0)

    def _end_warm_up(self) -> None:
        if self._profile:
            self._stop_profile(path := self.folder / f"memory-{self.parts.comm.rank}")
            changes = [each for each in json.loads(path.read_text())["traceEvents"] if each.get("name") == "[memory]"]
            totals = [each["args"]["Total Allocated"] for each in sorted(changes, key=lambda each: each["ts"])]
            first = min(changes, key=lambda each: each["ts"])["args"] if changes else {"Total Allocated": 0, "Bytes": 0}
            self._peak += max(totals, default=0) - first["Total Allocated"] + first["Bytes"]

    def finish(self) -> None:
        """Gather the ranks' times. Rank 0 leaves the report."""
        if self._has_reported or not self._steps:
            return
        self._has_reported, comm, strategy = True, self.parts.comm, self._strategy
        if len(self._steps) < WARM_UP:
            self._end_warm_up()
        self._stop_profile(self.folder / f"rank-{comm.rank}.json" if self.clock.marks else None)
        peak = strategy.accelerator.memory_stats(strategy.device).get("peak", self._peak or None)
        steps = self._steps[min(WARM_UP, len(self._steps) - 1) :]
        ranks, peaks = zip(*gather_objects(comm, (steps, peak)), strict=True)
        links = time_links(comm) if causes.share_of(ranks, EXCHANGE, WAITING) > 0.2 else {}
        run = {
            "precision": strategy.config.precision,
            "device": strategy.device.type,
            "recompute": strategy.config.recompute,
        }
        slowest, cause = causes.judge(ranks, links, run)
        phases = {"data": [DATA], "compute": causes.COMPUTE, "waiting": [EXCHANGE, WAITING]}
        rows = [
            {
                "rank": rank,
                **{name: causes.seconds_in(own, *parts) for name, parts in phases.items()},
                "peak_bytes": peak,
            }
            for rank, (own, peak) in enumerate(zip(ranks, peaks, strict=True))
        ]
        report = {"ranks": rows, "slowest": slowest, "likely_cause": cause, "steps": len(steps)}
        if len(self._steps) <= WARM_UP:
            report["likely_cause"] = f"The script ended while it warmed up, so take this as a guide only. {cause}"
        (self.folder / ("report" if comm.rank == 0 else "elsewhere")).write_text(json.dumps(report))


class Profiled(Watched):
    def backward(self, loss: Tensor, count: Any = None, **kwargs: Any) -> None:
        self._watcher.clock.timing(BACKWARD, super().backward)(loss, count, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, closure: Any = None, **kwargs: Any) -> StepResult:
        result: StepResult = self._watcher.clock.timing(STEP, super().optimizer_step)(optimizer, closure, **kwargs)
        return result


def _replace(hooks: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    hooks.callback(setattr, owner, name, original := getattr(owner, name))
    setattr(owner, name, wrap(original))


def _each_of(fetch: Callable[[], Any], batches: Any) -> Iterator[Any]:
    try:
        while True:
            yield fetch()
    except StopIteration:
        return
    finally:
        batches.close()


def _to_its_end(collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(work := collective(*args, **kwargs), dist.Work):
            work.wait()
        return work

    return run


if __name__ == "__main__":
    _command = Path(sys.argv[1])
    run_script(_command, Profiled, functools.partial(Profiler, _command), Diversion(_command, "files", writes=False))
