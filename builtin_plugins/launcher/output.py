"""Carry the ranks' output to the launcher's own, in whole lines that are marked by rank, and to their logs."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import selectors
import struct
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterable
from typing import IO

from attrs import define, field

import core
from builtin_plugins.launcher.lines import LONGEST_LINE, SettledLines

_PROMPT_SECONDS, _STALL_SECONDS = 0.2, 1.0
# macOS cannot poll a terminal, and select takes only the first 1024 descriptors.
_Selector = selectors.SelectSelector if sys.platform == "darwin" else selectors.PollSelector


@define(eq=False)
class _Source:
    """One stream of one rank."""

    descriptors: tuple[int, ...]  # the first is read
    target: int
    mark: bytes
    is_live: bool  # it has the terminal, where its unfinished lines are shown too: a progress bar, or a prompt
    log: IO[bytes] | None
    lines: SettledLines = field(factory=SettledLines)
    held: bytes = b""  # what a live source has written, and is not shown yet
    since: float = field(factory=time.monotonic)


class Output:
    def __init__(self, folder: str, marked: bool, log_dir: str | None, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping
        self._folder, self._marked, self._log_dir = folder, marked, log_dir
        self._sources: dict[int, _Source] = {}
        self._logs = contextlib.ExitStack()
        self._unfinished: _Source | None = None  # whose line the cursor is in
        self._selector = _Selector()
        self._dropped: set[int] = set()  # the launcher's streams that take no more
        self.has_lost_reader = False
        self.drops_stalled_readers = False  # set when the job has to end at once
        if log_dir:
            try:
                os.makedirs(log_dir, exist_ok=True)
            except OSError as error:
                raise core.CoreError(f"--log-dir {log_dir} cannot be made: {error.strerror}. Choose another.") from None

    def log_of(self, rank: int) -> IO[bytes] | None:
        path = os.path.join(self._log_dir, f"rank-{rank}.log") if self._log_dir else None
        return self._logs.enter_context(open(path, "ab", buffering=0)) if path else None

    def open(self, ranks: Iterable[int]) -> dict[int, list[str]]:
        """Open a pipe or a terminal for each of a rank's two streams. Returns their paths, by rank."""
        self.close()
        paths: dict[int, list[str]] = {}
        for position, rank in enumerate(ranks if self._marked or self._log_dir else ()):
            log, mark = self.log_of(rank), f"[rank {rank}] ".encode() * self._marked
            for target in (1, 2):
                on_terminal = position == 0 and os.isatty(target)
                path, descriptors = _open_terminal(target, len(mark)) if on_terminal else self._pipe(f"{rank}.{target}")
                paths.setdefault(rank, []).append(path)
                self._sources[descriptors[0]] = _Source(descriptors, target, mark, on_terminal, log)
                self._selector.register(descriptors[0], selectors.EVENT_READ)
        return paths

    def _pipe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Named, because a spawned rank inherits no descriptors."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._folder, name))
        os.mkfifo(path := os.path.join(self._folder, name))
        return path, (os.open(path, os.O_RDWR),)

    def carry(self, seconds: float) -> None:
        """Pass on what comes within this time. It runs in the launcher's own thread, which may have to fork again."""
        deadline = time.monotonic() + seconds
        while True:
            for key, _ in self._selector.select(max(0, deadline - time.monotonic())):
                self._take(self._sources[key.fd], os.read(key.fd, 2**16))
            if time.monotonic() >= deadline:
                break
        for source in self._sources.values():
            if source.held and deadline - source.since > _PROMPT_SECONDS:
                self._show_held(source, len(source.held))

    def _take(self, source: _Source, data: bytes) -> None:
        self._settle(source, source.lines.take(data))
        if source.is_live:
            source.held, source.since = source.held + data, time.monotonic()
            end = source.held.rfind(b"\n") + 1
            redraws = b"\r" in source.held[end:] or self._unfinished is source
            self._show_held(source, len(source.held) if redraws or len(source.held) - end > LONGEST_LINE else end)

    def _settle(self, source: _Source, lines: bytes) -> None:
        if source.log:
            with contextlib.suppress(OSError):  # a full disk must not end the job
                source.log.write(lines)
        if not source.is_live:
            self._show(source, lines)

    def _show_held(self, source: _Source, length: int) -> None:
        data, source.held = source.held[:length], source.held[length:]
        self._show(source, data)

    def _show(self, source: _Source, data: bytes) -> None:
        if not data:
            return
        continues = self._unfinished is source
        if not continues:
            self.finish_line()
        parts = data.replace(b"\r\n", b"\n").splitlines(keepends=True)
        marked = [
            each if each == b"\r" or (continues and not at) else source.mark + each for at, each in enumerate(parts)
        ]
        self._write(source.target, b"".join(marked) + source.mark * data.endswith(b"\r"))
        self._unfinished = None if data.endswith(b"\n") else source

    def _write(self, target: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and target not in self._dropped:
            if not select.select([], [target], [], _STALL_SECONDS)[1]:
                if self.drops_stalled_readers or self._is_stopping():
                    self._dropped.add(target)
                continue
            try:
                rest = rest[os.write(target, rest[: select.PIPE_BUF]) :]  # more than this might block
            except BlockingIOError:
                continue
            except OSError as error:  # a full disk, or a terminal that has gone, must not end the job
                self._dropped.add(target) if error.errno in (errno.EPIPE, errno.EIO, errno.EBADF) else None
                self.has_lost_reader |= error.errno == errno.EPIPE
                return

    def finish_line(self) -> None:
        if self._unfinished:
            self._write(self._unfinished.target, b"\n")
            self._unfinished = None

    def close(self) -> None:
        deadline = time.monotonic() + 1  # a process that a rank has left behind may never stop writing
        while self._selector.select(0) and time.monotonic() < deadline:
            self.carry(0)
        while self._sources:
            _, source = self._sources.popitem()
            self._settle(source, source.lines.rest())
            self._show_held(source, len(source.held))
            self._selector.unregister(source.descriptors[0])
            for descriptor in source.descriptors:
                os.close(descriptor)
        if self._marked:
            self.finish_line()
        self._logs.close()


def _open_terminal(like: int, indent: int) -> tuple[str, tuple[int, ...]]:
    """Open a pseudo-terminal, so that a progress bar knows its width and a program may use colours."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    size = os.get_terminal_size(like)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size.lines, max(size.columns - indent, 0), 0, 0))
    return os.ttyname(theirs), (ours, theirs)
