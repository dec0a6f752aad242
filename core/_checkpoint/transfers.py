"""The threads that write, fetch and check a checkpoint's parts, and the progress bar of a long transfer."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy
import numpy.typing
from attrs import field, frozen

if TYPE_CHECKING:
    from core._checkpoint.stores import Store

DELAY = 2.0  # seconds before a bar appears
# Ranges of one file are read together if no more than the first lies between them, up to the second in all.
_GAP_BYTES, _RUN_BYTES = 2**16, 16 * 2**20
Bytes = numpy.typing.NDArray[numpy.uint8]
T = TypeVar("T")


@contextmanager
def progress(title: str | None, size: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar, on a terminal and with a `title` only. Yields the function that counts bytes."""
    if title is None or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=size, unit="B", unit_scale=True, delay=DELAY, leave=False) as bar:
        yield bar.update


def in_threads(work: Callable[[T], object], names: Iterable[T], count: int) -> None:
    """Do the work for each name. Raises the first failure, after which no more work starts.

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
            (helper := threading.Thread(target=serve, name=threading.current_thread().name, daemon=True)).start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


@frozen(eq=False)
class _Request:
    name: str
    offset: int
    size: int
    convert: Callable[[Bytes], Any]
    result: Future[Any] = field(factory=Future)


class Fetcher(ThreadPoolExecutor):
    """Fetches and checks ranges of files. It collects them until one is needed, and then reads neighbours together."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.threads)
        self.store = store
        self._waiting: dict[_Request, None] = {}
        self._begun: list[_Request] = []

    def fetch(self, name: str, offset: int, size: int, convert: Callable[[Bytes], T]) -> Callable[[], T]:
        """Ask for a range. Returns a function that waits for what `convert` makes of it."""
        self._waiting[request := _Request(name, offset, size, convert)] = None
        return partial(self._result, request)

    def _result(self, request: _Request) -> Any:
        if request in self._waiting:
            self._begin()
        return request.result.result()

    def _begin(self) -> None:
        runs: list[list[_Request]] = []
        for request in sorted(self._waiting, key=lambda each: (each.name, each.offset)):
            first, last = (runs[-1][0], runs[-1][-1]) if runs else (None, request)
            is_near = request.name == last.name and request.offset - last.offset - last.size <= _GAP_BYTES
            if not (first and is_near and request.offset + request.size - first.offset <= _RUN_BYTES):
                runs.append([])
            runs[-1].append(request)
        self._begun += self._waiting
        self._waiting.clear()
        for run in runs:
            self.submit(self._read, run)

    def _read(self, run: list[_Request]) -> None:
        start, end = run[0].offset, max(each.offset + each.size for each in run)
        try:
            with self.store.explaining():
                data = self.store.read_range(run[0].name, start, end - start)
            for request in run:
                request.result.set_result(request.convert(data[request.offset - start :][: request.size]))
        except BaseException as error:
            for request in (each for each in run if not each.result.done()):
                request.result.set_exception(error)

    def finish(self, title: str | None = None) -> None:
        """Wait for all that has been asked for, and raise the first failure."""
        self._begin()
        with progress(title, sum(each.size for each in self._begun)) as advance:
            for request in self._begun:
                request.result.result()
                advance(request.size)
        self._begun.clear()

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=True)
