"""Where each rank has been in the script, so that the command can say at which lines the ranks have parted.

A rank writes down each call that all ranks have to make, before it makes it, and each time that it leaves a loop around
an optimizer's step. That takes no exchange, so it also works where the ranks then hang or crash.
"""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from attrs import define, field, frozen

LEAVES = "leaves a loop"


class Trail:
    """Writes one rank's trail."""

    def __init__(self, folder: Path, rank: int, step: int) -> None:
        self._path, self.step = folder / f"trail-{rank}", step
        self._path.touch()
        self.is_over = False
        self._loops: dict[CodeType, set[range]] = {}  # the lines of each loop around a step
        self._seen: set[tuple[CodeType, int]] = set()

    def note(self, deed: str, line: str) -> None:
        if self.is_over:
            return
        with contextlib.suppress(FileNotFoundError), self._path.open("a") as file:  # the command may have ended
            print(json.dumps([self.step, deed, line]), file=file)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Follow the functions that `watch_loops` has found, unless a debugger or the like does already."""
        if is_free := sys.gettrace() is None:
            sys.settrace(self._enter)
        try:
            yield
        finally:
            if is_free:
                sys.settrace(None)

    def watch_loops(self, frames: Iterator[FrameType]) -> None:
        """Watch the loops that these frames are in."""
        for frame in frames:
            if (place := (frame.f_code, frame.f_lineno)) not in self._seen and sys.gettrace() == self._enter:
                self._seen.add(place)
                self._loops.setdefault(frame.f_code, set()).update(_loops_around(*place))
                follower: Any = frame.f_trace or self._follower(frame)
                frame.f_trace = follower

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._follower(frame) if frame.f_code in self._loops else None

    def _follower(self, frame: FrameType) -> Any:
        """Make the trace function of one frame, which notes where it leaves a loop other than by an exception."""
        loops, last, is_raising = self._loops[frame.f_code], frame.f_lineno, False

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last, is_raising
            if event == "exception":
                is_raising = not issubclass(argument[0], StopIteration)
                return follow
            now = frame.f_lineno if event == "line" else 0
            if not is_raising and any(last in loop and now not in loop for loop in loops):
                self.note(LEAVES, f"{frame.f_code.co_filename}:{last}")
            last, is_raising = now, is_raising and any(now in loop for loop in loops) and now > last
            return follow

        return follow


def _loops_around(code: CodeType, line: int) -> Iterator[range]:
    with contextlib.suppress(SyntaxError, ValueError):  # the file may have changed, or hold no source
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            is_loop = isinstance(node, ast.For | ast.While)
            lines = range(node.lineno, node.end_lineno + 1) if is_loop else range(0)  # type: ignore[attr-defined]
            if line in lines and lines.start >= code.co_firstlineno:
                yield lines


@frozen
class Parting:
    step: int
    cause: str


@define
class Trails:
    """Compares the trails of this machine's ranks while they grow.

    Attributes:
        parting: The first place at which they differ.
        is_stuck: Two ranks have made different calls, so they cannot go on together.
    """

    folder: Path
    parting: Parting | None = None
    is_stuck: bool = False
    _read: dict[int, int] = field(factory=dict)
    _deeds: dict[int, deque[list[Any]]] = field(factory=dict)
    _calls: dict[int, deque[list[Any]]] = field(factory=dict)

    def compare(self) -> None:
        """Read what the ranks have added. Call it only once all of them have begun their trails."""
        for path in self.folder.glob("trail-*"):
            rank = int(path.name.removeprefix("trail-"))
            with path.open("rb") as file:
                file.seek(self._read.setdefault(rank, 0))
                lines = [line for line in file if line.endswith(b"\n")]
            self._read[rank] += sum(map(len, lines))
            entries = list(map(json.loads, lines))
            self._deeds.setdefault(rank, deque()).extend(entries)
            self._calls.setdefault(rank, deque()).extend(each for each in entries if each[1] != LEAVES)
        if not self.parting and (deeds := _first_difference(self._deeds)):
            self.parting = Parting(min(each[0] for each in deeds.values()), _describe(deeds))
        if not self.is_stuck and (calls := _first_difference(self._calls)):
            assert self.parting is not None
            self.is_stuck = True
            if LEAVES in self.parting.cause and min(each[0] for each in calls.values()) == self.parting.step:
                self.parting = Parting(self.parting.step, f"{self.parting.cause} After that, {_listed(calls)}.")


def _first_difference(queues: dict[int, deque[list[Any]]]) -> dict[int, list[Any]] | None:
    """Drop the entries that all ranks have alike. Returns the first rank's entry for each deed, where they differ."""
    while queues:
        heads = {queues[rank][0][1]: rank for rank in sorted(queues, reverse=True) if queues[rank]}
        if len(heads) > 1:
            return {rank: queues[rank][0] for rank in sorted(heads.values())}
        if not all(queues.values()):
            break
        for queue in queues.values():
            queue.popleft()
    return None


def _listed(entries: dict[int, list[Any]]) -> str:
    return ", and ".join(f"rank {rank} {deed} at {line}" for rank, (_, deed, line) in entries.items())


def _describe(entries: dict[int, list[Any]]) -> str:
    return (
        f"The ranks part: {_listed(entries)}. The script decides something by a value of the rank's own, such as its "
        "loss or its KL divergence. Decide by one that all ranks share, as rt.mean(value) is."
    )
