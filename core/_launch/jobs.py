"""Hand a task to the chosen strategy's launcher."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from attrs import field, frozen

from core._contracts.config import Launch, flag
from core._contracts.errors import UsageError
from core._contracts.values import Job
from core._distributed.failures import Report
from core._launch import signals
from core._launch.reports import STOP_NOTE, first_cause
from core._plugins.selection import Selection
from core._utils.processes import die_with_parent, handling, tie_forked_workers

# A rank that has only lost its connection waits this long, so that the launcher sees the cause first.
_YIELD_SECONDS = 3.0
# The rank of this process or thread, for what runs before there is a Runtime.
launched_rank: ContextVar[int] = ContextVar("launched_rank")


@frozen
class _Guarded:
    """Runs the task in a rank, and turns its ending into a report and an exit code."""

    task: Callable[[], None]
    folder: str
    tracebacks: bool
    launcher: int = field(factory=os.getpid)

    def __call__(self, rank: int) -> int:
        if os.getpid() != self.launcher:
            die_with_parent()
        signals.reset()
        tie_forked_workers()
        launched_rank.set(rank)
        try:
            self.task()
        except SystemExit as ending:
            if ending.code is None or isinstance(ending.code, int):
                return (ending.code or 0) % 256
            print(ending.code, file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BaseException as error:
            report = Report.of(error, rank, self.tracebacks)
            report.write(self.folder)
            if report.is_effect:
                time.sleep(_YIELD_SECONDS)
            return report.exit_code
        return 0


@contextmanager
def job_folder() -> Iterator[str]:
    # Not TemporaryDirectory: a forked rank would run its exit handler, and take the reports with it.
    folder = tempfile.mkdtemp(prefix="core-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def run_job(
    selection: Selection,
    flags: Mapping[str, Any],
    task: Callable[[], None],
    folder: str,
    *,
    tracebacks: bool,
    grace: float,
    **options: Any,
) -> None:
    """Run `task` in every rank of this machine. Call it in a clean process only. `options` are fields of `Job`.

    Raises:
        RankError: With the first cause.
    """
    strategy, launch = selection.strategy, selection.as_launch(flags)
    for name in options:
        if name not in strategy.launch_options:
            raise UsageError(f"The launcher of {strategy.name} has no {flag(name)}. Leave that out.")
    os.environ[Launch.VARIABLE] = launch.encode()
    stop = Path(folder, STOP_NOTE)
    alone = launch.device_count == 1 and "nodes" not in options and selection.environment.world_size == 1
    job = Job(
        run=_Guarded(task, folder, tracebacks),
        explain=partial(first_cause, folder, alone),
        is_stopping=stop.exists,
        **options,
    )
    with handling(signals.Relay(grace, stop)):
        strategy.launch(job)
