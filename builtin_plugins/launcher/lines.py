"""Output as a file or a pipe should get it: whole lines, without the redraws of a progress bar."""

from __future__ import annotations

import time

from attrs import define, field

LONGEST_LINE = 2**20
_REDRAW_SECONDS = 30.0


@define
class SettledLines:
    """Cuts a stream into whole lines, and keeps only the last state of a progress bar.

    A bar that is still running gets a line now and then, so that a log shows how far the job is.
    """

    _held: bytes = b""
    _shown: float = field(factory=time.monotonic)

    def take(self, data: bytes) -> bytes:
        *lines, rest = (self._held + data).split(b"\n")
        # The last redraw may be cut short, and the one before it counts if a line break comes next.
        *drawn, last = rest.split(b"\r")
        drawn = [each for each in drawn if each.strip()][-1:]
        self._held = b"\r".join([*drawn, last])
        if drawn and time.monotonic() - self._shown > _REDRAW_SECONDS:
            self._shown = time.monotonic()
            lines += drawn
        return b"".join(_last_state(line) + b"\n" for line in lines) + (
            self.rest() if len(last) > LONGEST_LINE else b""
        )

    def rest(self) -> bytes:
        rest, self._held = self._held, b""
        return _last_state(rest)


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
