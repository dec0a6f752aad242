"""A failing rank leaves a report in the job's folder; the launcher picks the first cause from them."""

from __future__ import annotations

import json
from pathlib import Path

from core._contracts.errors import RankError
from core._distributed.failures import Report, ending

STOP_NOTE = "stop"


def first_cause(folder: str, alone: bool, rank: int, exit_code: int) -> RankError:
    """`rank` is the one that the launcher saw fail first, which may be a mere effect of another."""
    if (note := Path(folder, STOP_NOTE)).exists() and note.stat().st_size:
        sign, _, text = note.read_text().partition(" ")
        return RankError(text, rank, -int(sign))
    paths = list(Path(folder).glob("report-*.json"))
    reports = [Report(**json.loads(path.read_text())) for path in paths]
    for path in paths:
        path.unlink()
    reports.sort(key=lambda report: (report.is_effect, report.time))
    reported = any(each.rank == rank if each.host else each.exit_code == exit_code for each in reports)
    if exit_code < 0 or not reported:  # it was killed, or called sys.exit
        return RankError(ending(rank, exit_code), rank, exit_code)
    first = reports[0]
    if first.is_plain and (alone or sum(report.text == first.text for report in reports) > 1):
        return RankError(first.text, first.rank, first.exit_code)
    return first.as_error()
