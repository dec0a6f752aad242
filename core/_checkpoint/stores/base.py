"""What every store can do.

A save asks little of a store, since a folder may be a mounted bucket: it creates, lists, reads and deletes files. It
renames nothing, and overwrites nothing.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from core._checkpoint.transfers import Bytes, in_threads
from core._contracts.errors import CoreError, describe

# Drivers raise errors of any class, so their words decide.
_CURES = {
    r"expired": "The credentials have expired. Renew them, or use a kind that the store's library can refresh.",
    r"no space|quota|storage ?full|insufficient ?storage|no (more )?(free|writable) volumes": (
        "A save needs room for the old and the new checkpoint."
    ),
    r"checksum": (
        "The server's replies fail its client's own check. For S3, set AWS_RESPONSE_CHECKSUM_VALIDATION=when_required: "
        "a checkpoint has checksums of its own."
    ),
}
_THREAD = "core-store"  # the name of a thread that another waits for, so that it needs no more
P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Store")


class File(NamedTuple):
    size: int
    stamp: str  # changes when the file is written again


Listing = dict[str, File | None]  # with `None` for each folder


def bounded(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Make a store's method obey its timeout."""

    @functools.wraps(method)
    def call(store: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return store.wait_for(functools.partial(method, store, *args, **kwargs))

    return call


class Store:
    """Names are relative to its path. What is not there raises `FileNotFoundError`, or has an empty listing."""

    file_bytes = 256 * 2**20  # the size of a data file
    threads = 4

    def __init__(self, written: str, timeout: float | None) -> None:
        self._written, self.timeout = written, timeout
        self._answered, self._is_stalled = time.monotonic(), False

    def __str__(self) -> str:
        return self._written

    def shown(self, name: str) -> str:
        return f"{self._written.rstrip('/')}/{name}".rstrip("/")

    def wait_for(self, work: Callable[[], T]) -> T:
        """Make requests in a thread that can be left behind, since nothing interrupts a stalled mount or driver."""
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)

        if self.timeout is not None and threading.current_thread().name != _THREAD and not self._is_stalled:
            thread, started = threading.Thread(target=run, name=_THREAD, daemon=True), time.monotonic()
            try:
                thread.start()
            except RuntimeError:  # Python starts no thread at exit
                run()
            while thread.is_alive() and not self._is_stalled:
                self._is_stalled |= time.monotonic() - max(started, self._answered) > self.timeout
                thread.join(0.1)
        elif not self._is_stalled:
            run()
        if not (results or errors):
            raise CoreError(
                f"The store has not answered for {self.timeout:g} s. Check that it is up; if it is only slow, raise "
                "the timeout."
            )
        self._answered = time.monotonic()
        if errors:
            raise errors.pop()
        return results.pop()

    def is_file(self) -> bool:
        raise NotImplementedError

    def is_link(self, name: str) -> bool:
        """Tell whether a name leads out of the path, so that nothing may be changed behind it."""
        return False

    def size(self, name: str) -> int:
        raise NotImplementedError

    def listing(self, folder: str = "") -> Listing:
        raise NotImplementedError

    def read(self, name: str) -> bytes:
        raise NotImplementedError

    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        raise NotImplementedError

    def make_folder(self, name: str) -> bool:
        """Make a folder and those above it. Returns whether the store's own path had to be made."""
        raise NotImplementedError

    def creating(self, name: str, is_synced: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Open a new file, which others may see before it is whole. If it `is_synced`, it outlasts a power cut."""
        raise NotImplementedError

    @bounded
    def write(self, name: str, chunks: Iterable[Any], is_synced: bool = True) -> None:
        with self.creating(name, is_synced) as file:
            for chunk in chunks:
                file.write(chunk)
                self._answered = time.monotonic()

    def sync(self, folder: str) -> None:
        """Let the removals in a folder outlast a power cut."""

    def forget(self) -> None:
        """Let go of what reading has mapped."""

    def move(self, name: str, target: str) -> None:
        """Put a file in another's place, in one step if the store can. Only an export needs that."""
        raise NotImplementedError

    @bounded
    def remove(self, names: Iterable[str]) -> None:
        """Remove files and links, several at a time. One that has gone already is no error."""
        in_threads(self._remove_file, names, 2 * self.threads)

    def _remove_file(self, name: str) -> None:
        raise NotImplementedError

    def remove_folder(self, name: str) -> None:
        """Remove a folder if it is empty."""
        raise NotImplementedError

    def check_reachable(self) -> None:
        """Stop if the store cannot be reached, so that an empty path is not taken for a missing checkpoint."""

    def cure(self, error: Exception) -> str:
        raise NotImplementedError

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the driver's errors into ours, with a cure. Use it around calls of this store, and nothing else."""
        try:
            yield
        except CoreError:
            raise
        except Exception as error:
            words = re.sub(r"\S*/\S*", "", f"{describe(error)} {error.__cause__}")  # a path may hold any word
            cures = (cure for pattern, cure in _CURES.items() if re.search(pattern, words, re.IGNORECASE))
            missing = "Give a path that all machines share, or copy all of it to each."
            cure = missing if isinstance(error, FileNotFoundError) else next(cures, None) or self.cure(error)
            raise CoreError(f"{describe(error).rstrip('.')}. {cure}") from error
