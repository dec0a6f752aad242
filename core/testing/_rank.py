"""The suite inside one rank."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from core._contracts.accelerator import Accelerator
from core._contracts.environment import Environment
from core._contracts.errors import PACKAGE_FOLDER, CoreWarning, describe
from core._contracts.precision import Precision
from core._contracts.strategy import Strategy
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._launch.jobs import launched_rank
from core._runtime import Runtime
from core.testing import _behaviours, _collectives, _device, _exact, _training
from core.testing._probe import Probe, Problem
from core.testing._report import Event

_SETUP = "Accelerator.device, Accelerator.setup, Strategy.setup and the environment's ranks and address"
_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "broadcast")
_WITHOUT_BACK_END = "if that cannot carry the device's tensors, set Accelerator.collectives_on_cpu"


class Journal:
    """What this rank has begun and found. It is written as it goes, so that it outlives a crash."""

    def __init__(
        self,
        folder: str | None,
        patience: float,
        on_result: Callable[[Event], None] | None = None,
        on_hang: Callable[[list[Event]], None] | None = None,
    ) -> None:
        self.folder, self._patience, self._on_result, self._on_hang = folder, patience, on_result, on_hang
        self.rank = launched_rank.get(0)
        self.events: list[Event] = []

    def write(self, event: Event) -> None:
        self.events.append(event)
        if self.folder:
            with Path(self.folder, f"journal-{self.rank}").open("a") as file:
                file.write(json.dumps(event) + "\n")

    def observe(self, look: Callable[[], Mapping[str, Any]]) -> None:
        """Record what `look` sees. A faulty plugin only leaves a gap here, since it fails a check elsewhere."""
        with contextlib.suppress(Exception):
            if (seen := look()) and self.rank == 0:
                self.write({"observed": seen})

    @contextmanager
    def checking(self, name: str, precision: str, look_at: str) -> Iterator[list[Problem]]:
        """Time one check, and yield a list for its problems. An exception or a hang is one too."""
        event = {"name": name, "precision": precision, "look_at": look_at, "rank": self.rank, "problem": None}
        self.write(event | {"seconds": None})
        problems: list[Problem] = []
        started, watch = time.monotonic(), threading.Timer(self._patience, self._hung, [event, threading.get_ident()])
        watch.daemon = True
        watch.start()
        faulthandler.dump_traceback_later(self._patience + 10, exit=True, file=2)  # for a hang that holds the GIL
        try:
            yield problems
        except Exception as error:
            place = _place(traceback.extract_tb(error.__traceback__))
            problems.append(Problem(f"Expected no error, but got {describe(error)}{place}", _failing_method(error)))
        finally:
            watch.cancel()
            faulthandler.cancel_dump_traceback_later()
        found = {"problem": problems[0].text, "look_at": problems[0].look_at or look_at} if problems else {}
        self.write(event | found | {"seconds": time.monotonic() - started})
        if self._on_result:
            self._on_result(self.events[-1])

    def _hung(self, event: dict[str, Any], thread: int) -> None:
        place = _place(traceback.extract_stack(sys._current_frames()[thread]))
        problem = f"Expected it to finish within {self._patience:g} s, but it hangs{place}"
        self.write(event | {"problem": problem, "seconds": self._patience, "hung": True})
        if self._on_hang:
            self._on_hang(self.events)
        time.sleep(1)  # for the other ranks to say where they are
        os._exit(1)


def _failing_method(error: Exception) -> str | None:
    """Name what a plugin has to write or mend: a missing kernel, or the innermost method of a contract that raised."""
    if isinstance(error, NotImplementedError) and (operator := re.search(r"aten(::|\.)[\w.]*\w", str(error))):
        return f"the device's kernel for {operator[0]}"
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        part, method = frame.f_locals.get("self"), frame.f_code.co_name
        for contract in (Accelerator, Precision, Environment, Strategy):
            if isinstance(part, contract) and not method.startswith("_") and hasattr(contract, method):
                if isinstance(part, Strategy) and method in _COLLECTIVES and part.accelerator.distributed_backend:
                    return f"Strategy.{method} and Accelerator.distributed_backend; {_WITHOUT_BACK_END}"
                is_default = getattr(type(part), method) is getattr(contract, method)
                return f"{contract.__name__}.{method}" + ", whose default fails here: write your own" * is_default
    return None


def _place(frames: traceback.StackSummary) -> str:
    """Name the innermost line that is neither torch's, Python's nor ours."""
    skipped = (PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep, threading.__file__, "<")
    frame = next((each for each in reversed(frames) if not each.filename.startswith(skipped)), frames[-1])
    return f" (in {frame.name}, {frame.filename}:{frame.lineno})."


def run_suite(settings: Mapping[str, Any], precisions: Sequence[str], journal: Journal) -> list[Event]:
    """Run the checks.

    Returns all ranks' events if they have no common folder and can exchange, and else this rank's.
    """
    warnings.filterwarnings("ignore", category=CoreWarning)  # the launcher has given those about plugins
    declared: Collection[str] = precisions
    for precision in precisions:
        if precision not in declared:  # a device may know what it lacks only once it has started
            continue
        with journal.checking("setup", precision, _SETUP) as problems:
            rt = Runtime(**{**settings, "precision": precision})
        if problems:
            return journal.events
        declared = rt.accelerator.precisions
        if precision == precisions[0]:
            journal.write({"facts": {"accelerator": rt.accelerator.name, "strategy": rt.strategy.name}})
            journal.observe(lambda rt=rt: _behaviours.system(rt))  # type: ignore[misc]
        trains_one_model = len(set(rt.strategy.layout().model)) == 1
        training = _training.CHECKS if trains_one_model else _training.FOR_ANY_LAYOUT
        for check in (*_device.CHECKS, *_collectives.CHECKS, *training):
            if check.applies(precision, first=precision == precisions[0]):
                with journal.checking(check.name, precision, check.look_at) as problems:
                    check.run(Probe(rt, problems))
        with journal.checking("teardown", precision, "Accelerator.teardown and Strategy.teardown") as problems:
            _device.teardown(Probe(rt, problems))
        if precision == precisions[0] and trains_one_model:
            with journal.checking("exact", precision, _exact.LOOK_AT) as problems:
                _exact.check({**settings, "precision": precision}, problems)
    if rt.world_size == 1:
        return journal.events
    with journal.checking("speed", precisions[0], "Strategy.all_reduce and the network"):
        with Runtime(**{**settings, "precision": precisions[0]}) as rt:
            journal.observe(lambda: _behaviours.collectives(rt))
            journal.observe(lambda: {"close_waits_for_peers": _behaviours.close_waits_for_peers(rt)})
        with Runtime(**{**settings, "precision": precisions[0]}) as rt:
            begun = next(event for event in reversed(journal.events) if "name" in event)
            journal.write({"facts": {"environment": rt.environment.name, **_collectives.speed(rt)}})
            events = [*journal.events, {**begun, "seconds": 0.0}]
            if rows := [] if journal.folder else gather_objects(Communicator(rt.strategy), events):
                return [event for row in rows for event in row]
    return journal.events
