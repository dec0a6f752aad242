"""The threads that write, fetch and check a checkpoint's parts, and the progress bar of a long transfer."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from torch import Tensor

DELAY = 2.0  # seconds before a bar appears


@contextmanager
def progress(title: str | None, size: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar, on a terminal and with a `title` only. Yields the function that counts bytes."""
    if title is None or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=size, unit="B", unit_scale=True, delay=DELAY, leave=False) as bar:
        yield bar.update


def in_threads(work: Callable[[str], object], names: Iterable[str], count: int) -> None:
    """Raises the first failure, after which no more work starts.

    A script may save from an `atexit` handler, where a `ThreadPoolExecutor` takes no more work.
    """
    pending, failures = deque(names), list[BaseException]()

    def serve() -> None:
        while pending and not failures:
            try:
                name = pending.popleft()
            except IndexError:
                return
            try:
                work(name)
            except BaseException as error:
                failures.append(error)

    helpers = []
    with suppress(RuntimeError):  # Python 3.12 starts no thread there either
        for _ in range(min(count, len(pending)) - 1):
            (helper := threading.Thread(target=serve, name="core-save", daemon=True)).start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


class Fetcher(ThreadPoolExecutor):
    """Fetches and checks parts while a load is being planned."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._sizes: dict[Future[Tensor], int] = {}

    def fetch(self, read: Callable[[], Tensor], size: int) -> Future[Tensor]:
        self._sizes[future := self.submit(read)] = size
        return future

    def finish(self, title: str | None) -> None:
        """Wait for all of them, and raise the first failure."""
        with progress(title, sum(self._sizes.values())) as advance:
            for future, size in self._sizes.items():
                future.result()
                advance(size)
        self._sizes.clear()

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=True)
