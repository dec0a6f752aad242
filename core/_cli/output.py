"""Sizes and tables for a person, and a stdout that holds nothing but the result."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from core._contracts.errors import UsageError

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield the real stdout. From here on, what a plugin or its C library prints goes to stderr, also at exit."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as stream:
        os.dup2(2, 1)
        yield stream


def parse_size(text: str, flag: str, examples: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    unit = (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1) if found and found[2] else 1
    if not found or not (size := int(float(found[1]) * unit)):
        raise UsageError(f"{flag} {text} is not valid. Give a size such as {examples}.")
    return size


class Printer:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def line(self, text: str = "", style: str = "") -> None:
        print(f"\033[{style}m{text}\033[0m" if style and self._colour else text, file=self._stream)

    def table(self, head: Sequence[str], rows: Sequence[tuple[Sequence[str], str]]) -> None:
        """Rows are cells and a style. The last column may be long: on a terminal it wraps within itself."""
        widths = [max(map(len, column)) for column in zip(head, *(cells for cells, _ in rows), strict=True)]
        for cells, style in [(head, BOLD), *rows]:
            start = "".join(cell.ljust(width + 2) for cell, width in zip(cells[:-1], widths, strict=False))
            for number, text in enumerate(self._wrapped(cells[-1], len(start))):
                self.line(((" " * len(start) if number else start) + text).rstrip(), style)

    def _wrapped(self, text: str, indent: int) -> list[str]:
        import textwrap

        room = os.get_terminal_size(self._stream.fileno()).columns - indent if self._stream.isatty() else 0
        return (textwrap.wrap(text, room) if room >= 20 else text.splitlines()) or [""]
