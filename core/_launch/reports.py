"""A failing rank leaves a report in the job's folder; the launcher picks the first cause from them."""

from __future__ import annotations

import json
import signal
import socket
from pathlib import Path

from core._contracts.errors import RankError
from core._distributed.failures import Report, describe_exit

STOP_NOTE = "stop"


def first_cause(folder: str, alone: bool, rank: int, exit_code: int) -> RankError:
    """Pick the first cause from the reports, and remove them.

    `rank` is the one that the launcher saw fail first, which may only have lost its connection to another.
    """
    note = Path(folder, STOP_NOTE)
    sign, _, text = (note.read_text() if note.exists() else "").partition(" ")
    if text or (sign and exit_code == -int(sign)):
        ended = f"The job on {socket.gethostname()} got {signal.Signals(int(sign)).name}, which has ended its ranks."
        return RankError(text or f"{ended} To save first, call rt.should_stop() at each step.", rank, -int(sign))
    paths = list(Path(folder).glob("report-*.json"))
    reports = [Report(**json.loads(path.read_text())) for path in paths]
    for path in paths:
        path.unlink()
    reports.sort(key=lambda report: (report.is_effect, report.time))
    reported = any(each.rank == rank if each.host else each.exit_code == exit_code for each in reports)
    if exit_code < 0 or not reported:  # it was killed, or called sys.exit
        return RankError(describe_exit(rank, exit_code), rank, exit_code)
    first = reports[0]
    if first.is_plain and (alone or sum(report.text == first.text for report in reports) > 1):
        return RankError(first.text, first.rank, first.exit_code)
    return first.as_error()
