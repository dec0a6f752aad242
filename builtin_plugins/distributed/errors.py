"""Recognise what gloo and torch's stores raise when another rank has gone. Every back end has these beside it."""

from __future__ import annotations

import re

_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error \[|Failed to recv|Timed out waiting \d+ms"
)
# gloo raises a plain RuntimeError, which begins with the place in gloo's own source. A script may use the same words.
_GLOO_SOURCE = re.compile(r"gloo[/\\]\S+:\d+\]")


def is_lost_peer(error: Exception) -> bool:
    is_back_ends = type(error).__module__.startswith("torch.distributed") or _GLOO_SOURCE.search(str(error))
    return isinstance(error, RuntimeError) and bool(is_back_ends and _GONE.search(str(error)))
