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

STOP_NOTE = "stop"
# What a rank says when another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error \[|Failed to recv|remote process exited|ncclRemoteError"
    r"|Timed out waiting \d+ms"
)


@frozen
class Report:
    rank: int
    host: str  # empty if the text says who has failed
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
        if isinstance(error, RankError) and error.rank != rank:  # the runtime has found the cause
            return cls(error.rank, "", error.exit_code % 256 or 1, str(error), time.time(), True)
        return cls(
            rank,
            socket.gethostname(),
            2 if plain and isinstance(error, UsageError) else 1,
            text,
            time.time(),
            lost,
            plain,
        )

    def as_error(self) -> RankError:
        text = f"Rank {self.rank} on {self.host} failed:\n{self.text}" if self.host else self.text
        if self.is_effect and self.host:
            text += "\nAnother rank has ended, or did not make this collective call. Every rank has to make the same."
        return RankError(text, self.rank, self.exit_code)

    def write(self, folder: str) -> None:
        draft = Path(folder, f"report-{os.urandom(8).hex()}.draft")
        draft.write_text(json.dumps(attrs.asdict(self)))
        os.replace(draft, draft.with_suffix(".json"))


def _is_ours(filename: str) -> bool:
    return filename.startswith((PACKAGE_FOLDER, "<frozen runpy>")) or filename.endswith("runpy.py")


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


def ending(rank: int, exit_code: int) -> str:
    who = f"Rank {rank} on {socket.gethostname()}"
    if exit_code >= 0:
        return f"{who} exited with code {exit_code}."
    names = {sign.value: sign.name for sign in signal.Signals}
    hint = {
        -signal.SIGKILL: " If nobody sent it, the machine ran out of memory.",
        -signal.SIGABRT: " A back end does that when the ranks make different collective calls; --debug shows them.",
    }.get(exit_code, "")
    return f"{who} was killed by {names.get(-exit_code, f'signal {-exit_code}')}.{hint}"
