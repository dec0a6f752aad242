"""A failing rank leaves a report in the job's folder; the launcher picks the first cause from them."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import time
import traceback
from pathlib import Path

import attrs
from attrs import frozen

from core._errors import PACKAGE_FOLDER, CoreError, RankError, UsageError

# What a rank says when another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error \[|Failed to recv|remote process exited|ncclRemoteError"
)


@frozen
class Report:
    rank: int
    host: str
    exit_code: int
    text: str
    time: float
    is_effect: bool = False  # it only lost its connection to the rank that failed
    is_plain: bool = False  # one of our own messages, which needs no traceback

    @classmethod
    def of(cls, error: BaseException, rank: int, tracebacks: bool) -> Report:
        frames = error.__traceback__
        while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        plain = isinstance(error, CoreError) and not tracebacks
        if plain:
            theirs = [frame for frame in traceback.extract_tb(frames) if not _is_ours(frame.filename)]
            text = str(error) + "".join(f"\n  at {frame.filename}:{frame.lineno}" for frame in theirs[:1])
        else:
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        lost = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
        return cls(
            rank,
            socket.gethostname(),
            2 if plain and isinstance(error, UsageError) else 1,
            text,
            time.time(),
            lost,
            plain,
        )

    def write(self, folder: str) -> None:
        draft = Path(folder, f"report-{self.rank}.draft")
        draft.write_text(json.dumps(attrs.asdict(self)))
        os.replace(draft, draft.with_suffix(".json"))


def _is_ours(filename: str) -> bool:
    return filename.startswith((PACKAGE_FOLDER, "<frozen runpy>")) or filename.endswith("runpy.py")


def first_cause(folder: str, seen: RankError, ranks: int) -> RankError:
    """`seen` is the failure that the launcher noticed first, which may be a mere effect of another."""
    reports = [Report(**json.loads(path.read_text())) for path in Path(folder).glob("report-*.json")]
    reports.sort(key=lambda report: (report.is_effect, report.time))
    if not any(report.rank == seen.rank for report in reports):  # it was killed, or called sys.exit
        return RankError(_ending(seen), seen.rank, seen.exit_code)
    first = reports[0]
    alone = first.is_plain and (ranks == 1 or sum(report.text == first.text for report in reports) > 1)
    text = first.text if alone else f"Rank {first.rank} on {first.host} failed:\n{first.text}"
    return RankError(text, first.rank, first.exit_code)


def _ending(seen: RankError) -> str:
    who = f"Rank {seen.rank} on {socket.gethostname()}"
    if seen.exit_code >= 0:
        return f"{who} exited with code {seen.exit_code}."
    names = {sign.value: sign.name for sign in signal.Signals}
    hint = " If nobody sent it, the machine ran out of memory." if seen.exit_code == -signal.SIGKILL else ""
    return f"{who} was killed by {names.get(-seen.exit_code, f'signal {-seen.exit_code}')}.{hint}"
