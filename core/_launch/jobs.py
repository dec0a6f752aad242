"""Hand a task to the chosen strategy's launcher."""

from __future__ import annotations

import atexit
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from attrs import field, frozen

from core._contracts.config import Launch, flag
from core._contracts.errors import RankError, UsageError
from core._contracts.values import Job
from core._distributed.failures import Report
from core._launch import signals
from core._launch.descendants import adopting, end_orphans
from core._launch.reports import STOP_NOTE, first_cause
from core._plugins.selection import Selection
from core._utils.processes import die_with_parent, handling, has_lost_reader, tie_forked_workers

# A rank that has only lost its connection waits this long, so that the launcher sees the cause first.
_YIELD_SECONDS = 3.0
# The rank of this process or thread, for what runs before there is a Runtime.
launched_rank: ContextVar[int] = ContextVar("launched_rank")
_launcher_is_rank = threading.Event()  # set if the launcher's own process is the only rank


@frozen
class _RankEntry:
    """Runs the task in a rank, and turns its ending into a report and an exit code."""

    task: Callable[[], None]
    folder: str
    tracebacks: bool
    launcher: int = field(factory=os.getpid)
    signs: list[signal.Signals] = field(factory=signals.relayed)

    def __call__(self, rank: int) -> int:
        if is_child := os.getpid() != self.launcher:
            die_with_parent()
        else:  # the script's own exit handlers come first, and may end its processes in order
            _launcher_is_rank.set()
            atexit.register(_end_orphans_of, self.launcher)
        signals.begin_rank(self.folder if is_child else None, self.signs)
        tie_forked_workers()
        launched_rank.set(rank)
        try:
            try:
                self.task()
            except BaseException as error:
                sys.last_value = error  # as Python does, for a Runtime that is closed at exit
                raise
        except SystemExit as ending:
            if ending.code is None or isinstance(ending.code, int):
                return (ending.code or 0) % 256
            print(ending.code, file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BaseException as error:
            if isinstance(error, BrokenPipeError) and has_lost_reader():
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                return 128 + signal.SIGPIPE
            report = Report.of(error, rank, self.tracebacks)
            report.write(self.folder)
            if report.is_effect:
                time.sleep(_YIELD_SECONDS)
            return report.exit_code
        return 0


def _end_orphans_of(launcher: int) -> None:
    if os.getpid() == launcher:
        end_orphans(patient=True)


def _explain(folder: str, alone: bool, rank: int, exit_code: int) -> RankError:
    """Return the first cause of a failure. End the orphans first, which must not hold a device at a restart."""
    if not _launcher_is_rank.is_set():
        end_orphans(patient=False)
    return first_cause(folder, alone, rank, exit_code)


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
    os.environ.update(strategy.launch_variables(launch.device_count // strategy.devices_per_rank))
    os.environ[Launch.VARIABLE] = launch.encode()
    stop = Path(folder, STOP_NOTE)
    alone = launch.device_count == 1 and "nodes" not in options and selection.environment.world_size == 1
    job = Job(
        run=_RankEntry(task, folder, tracebacks),
        explain=partial(_explain, folder, alone),
        is_stopping=stop.exists,
        **options,
    )
    with handling(signals.Relay(grace, folder), signals.relayed()), adopting():
        try:
            strategy.launch(job)
        finally:
            if not _launcher_is_rank.is_set():
                end_orphans(patient=sys.exc_info()[0] is None)
