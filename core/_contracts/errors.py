"""Our errors and warnings, and the helpers that word them."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CoreError(Exception):
    """The base of every error that `core` raises."""


class UsageError(CoreError):
    """A setting or an argument that is wrong on any machine. The command exits with 2."""


class LostPeerError(CoreError):
    """A collective has failed because another rank has gone. The job then reports that rank's failure instead."""


class RankError(CoreError):
    """A launched rank failed. The message holds its original traceback.

    Attributes:
        rank: The global rank that failed first.
        exit_code: Its exit code, or minus the signal that killed it.
        error: From `core.launch`, the rank's own exception. It is `None` if there was none, or it cannot be pickled.
    """

    error: BaseException | None = None

    def __init__(self, message: str, rank: int, exit_code: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.exit_code = exit_code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank, self.exit_code)


class CoreWarning(UserWarning):
    """The category of every warning that `core` gives."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest line outside this package and torch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and (
        frame.f_code.co_filename.startswith(PACKAGE_FOLDER) or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CoreWarning, stacklevel=level)


def log(message: str, *values: object) -> None:
    """Tell the logger `core` what was chosen or decided."""
    import logging  # `import core` is quicker without it

    logging.getLogger("core").info(message, *values, stacklevel=2)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def suggest(word: str, known: Iterable[str], likely: Iterable[str] = ()) -> str:
    """Word the cure for an unknown name: the nearest known one, and then all of them."""
    names = list(dict.fromkeys(known))
    if not names:
        return "There are none to choose from."
    match = nearest(word, likely) or nearest(word, names)
    return (f"Did you mean {match!r}? " if match else "") + f"Choose one of: {', '.join(names)}."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
