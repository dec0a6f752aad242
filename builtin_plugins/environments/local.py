"""The `local` environment: a process that nothing has launched."""

from __future__ import annotations

import core


@core.hookimpl
def detect_environment() -> core.Offer:
    return core.Offer("local", 0, core.Environment, "this machine alone")
