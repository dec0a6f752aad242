"""Start the suite's ranks, or join those that exist, and collect what they found."""

from __future__ import annotations

import json
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from core._contracts.config import parse_settings
from core._contracts.errors import CoreError
from core._launch.function import has_ranks, plan, start_ranks
from core.testing._report import Event, Report, Result, finished, merge

PATIENCE = 120.0


def check(**settings: Any) -> Report:
    """Run every check on the real devices, against plain PyTorch on the CPU.

    The ranks are started as by `core.launch`, so a plugin that crashes or hangs cannot harm the caller.

    Args:
        **settings: Those of `Runtime`. Without `precision`, each one that the accelerator declares is checked.
            `timeout` is the seconds after which one check counts as hung; 120 by default.

    Raises:
        CoreError: The settings cannot be had, so nothing was checked.
    """
    return run(
        settings, on_result=lambda result: None, on_hang=lambda report: print(_failures(report), file=sys.stderr)
    )[0]


def assert_conforms(**settings: Any) -> None:
    """Run `check`, and raise an `AssertionError` that describes each failure."""
    if not (report := check(**settings)).passed:
        raise AssertionError(_failures(report))


def _failures(report: Report) -> str:
    return "\n\n".join(str(result) for result in report.checks if not result.passed)


def run(
    settings: Mapping[str, Any], on_result: Callable[[Result], None], on_hang: Callable[[Report], None]
) -> tuple[Report, bool]:
    """Run the suite. Returns the report, and whether this process is the one to show it.

    `on_result` gets each result as it comes. Where the ranks exist already, they have no parent to do that for them:
    rank 0 passes on its own results and the others their failures, and a rank that hangs calls `on_hang` and exits.
    """
    given = {*parse_settings(settings), *(name for name in ("precision", "timeout") if _is_variable(name))}
    selection = plan(settings)
    config, environment = selection.config, selection.environment
    patience = config.timeout if "timeout" in given else PATIENCE
    precisions = (
        [config.precision] if "precision" in given else sorted(selection.accelerator.precisions, key=_plain_first)
    )
    # The suite's own watch has to fire before a back end gives up, which would leave no line to report.
    settings = {**settings, "timeout": 2 * patience + 5, "precision": None}
    planned: dict[str, Any] = {
        "accelerator": selection.accelerator.name,
        "strategy": selection.strategy.name,
        "environment": environment.name,
        "world_size": (config.device_count or 1) // selection.strategy.devices_per_rank,
    }
    if has_ranks(selection):
        from core.testing._rank import Journal, run_suite

        planned["world_size"] = environment.world_size

        def pass_on(event: Event) -> None:
            if event["problem"] or environment.global_rank == 0:
                on_result(*finished([event], 1))

        journal = Journal(None, patience, pass_on, lambda events: on_hang(merge(planned, events)))
        journal.rank = environment.global_rank
        events = run_suite(settings, precisions, journal)
        return merge(planned, events), environment.global_rank == 0 or events is journal.events
    with tempfile.TemporaryDirectory(prefix="core-check-") as folder:
        ending = None
        try:
            with _following(folder, planned["world_size"], on_result):
                start_ranks(selection, settings, _rank, folder, precisions, patience)
        except CoreError as error:
            ending = str(error)
        return merge(planned, _read(folder), ending), True


@contextmanager
def _following(folder: str, ranks: int, on_result: Callable[[Result], None]) -> Iterator[None]:
    """Read the ranks' journals while the block runs, and pass on each result once."""

    def follow() -> None:
        shown, is_last_look = 0, False
        while not is_last_look:
            is_last_look = ended.wait(0.2)
            for result in finished(_read(folder), ranks)[shown:]:
                on_result(result)
                shown += 1

    ended, thread = threading.Event(), threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _is_variable(name: str) -> bool:
    return bool(parse_settings({name: os.environ.get(f"CORE_{name.upper()}")}))


def _plain_first(precision: str) -> bool:
    return precision != "32"


def _rank(settings: Mapping[str, Any], folder: str, precisions: list[str], patience: float) -> tuple[int, bytes]:
    from core.testing._rank import Journal, run_suite

    run_suite(settings, precisions, journal := Journal(folder, patience))
    return journal.rank, pickle.dumps(None)


def _read(folder: str) -> list[Event]:
    journals = [path.read_text().split("\n")[:-1] for path in Path(folder).glob("journal-*")]
    return [json.loads(line) for journal in sorted(journals, key=len, reverse=True) for line in journal]
