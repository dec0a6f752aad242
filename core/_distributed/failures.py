"""When a rank ends with an exception: tell the others, or find out whose failure it is an effect of."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

import attrs
from attrs import frozen

from core._contracts.errors import PACKAGE_FOLDER, CoreError, LostPeerError, RankError, UsageError
from core._contracts.strategy import Strategy

# The strategy of this rank's latest runtime, which knows its back end's exceptions. A traceback keeps it alive.
latest_strategy: ContextVar[Callable[[], Strategy | None]] = ContextVar("latest_strategy", default=lambda: None)
# What that runtime adds to an error for want of memory.
latest_account: ContextVar[Callable[[], Callable[[BaseException], str | None] | None]] = ContextVar(
    "latest_account", default=lambda: None
)


def account_for(error: BaseException | None) -> str | None:
    """Have the runtime say what held the memory. Failing at that must not hide the error."""
    with contextlib.suppress(Exception):
        if error and (account := latest_account.get()()):
            return account(error)
    return None


def explain(error: BaseException) -> CoreError | None:
    """Ask the plugins what an exception means. One that fails at this must not hide the exception."""
    if isinstance(error, CoreError) or not isinstance(error, Exception) or not (strategy := latest_strategy.get()()):
        return None
    with contextlib.suppress(Exception):
        if isinstance(meaning := strategy.explain(error), CoreError):
            return meaning
    return None


@frozen
class Report:
    """How a rank has failed, in a form that the launcher and the other ranks can read."""

    rank: int
    host: str  # empty if the text says who has failed
    exit_code: int
    text: str
    time: float
    is_effect: bool = False  # it only lost its connection to the rank that failed
    is_plain: bool = False  # one of our own messages, which needs no traceback

    @classmethod
    def of(cls, error: BaseException, rank: int, tracebacks: bool) -> Report:
        account_for(error)
        frames = error.__traceback__
        while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        plain = isinstance(error, CoreError) and not tracebacks
        if plain:
            theirs = [frame for frame in traceback.extract_tb(frames) if not _is_ours(frame.filename)]
            text = str(error) + "".join(f"\n  at {frame.filename}:{frame.lineno}" for frame in theirs[:1])
        else:
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        if isinstance(error, RankError) and error.rank != rank:  # the runtime has found the cause
            return cls(error.rank, "", error.exit_code % 256 or 1, str(error), time.time(), True)
        is_effect = isinstance((meaning := explain(error)) or error, LostPeerError)
        text += f"\n{meaning}" if meaning and not is_effect else ""
        return cls(
            rank,
            socket.gethostname(),
            2 if plain and isinstance(error, UsageError) else 1,
            text,
            time.time(),
            is_effect,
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


def describe_exit(rank: int, exit_code: int) -> str:
    who = f"Rank {rank} on {socket.gethostname()}"
    if exit_code >= 0:
        return f"{who} exited with code {exit_code}."
    names = {sign.value: sign.name for sign in signal.Signals}
    hint = {
        -signal.SIGKILL: " If nobody sent it, the machine ran out of memory; `core plan` shows what takes it.",
        -signal.SIGABRT: " A back end does that when the ranks make different collective calls; --debug shows them.",
    }.get(exit_code, "")
    return f"{who} was killed by {names.get(-exit_code, f'signal {-exit_code}')}.{hint}"


def uncaught_error() -> BaseException | None:
    """Return the exception that has ended the script, at exit. One that an embedded console handled does not count."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error.__traceback__.tb_frame if error and error.__traceback__ else None
    return error if outermost and (not outermost.f_back or _is_ours(outermost.f_code.co_filename)) else None


def trace_failure(strategy: Strategy, error: BaseException | None) -> RankError | None:
    """Tell the other ranks of `error`. Returns the first cause if `error` is only a lost connection."""
    rank = strategy.environment.global_rank
    if isinstance(error, SystemExit) and error.code:
        code = error.code if isinstance(error.code, int) else 1
        strategy.share_failure(RankError(describe_exit(rank, code), rank, code), is_effect=False)
    elif isinstance(error, KeyboardInterrupt):
        strategy.share_failure(RankError(f"Rank {rank} on {socket.gethostname()} was interrupted.", rank, 130), False)
    elif isinstance(error, Exception):
        report = Report.of(error, rank, tracebacks=True)
        cause = strategy.share_failure(attrs.evolve(report, is_effect=False).as_error(), report.is_effect)
        return cause if report.is_effect else None
    return None
