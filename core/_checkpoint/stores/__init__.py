"""Where a checkpoint lies: in a folder of this machine, or at any URL that fsspec has a driver for."""

from __future__ import annotations

import os
import re
import reprlib
from typing import Any

from core._checkpoint.stores.base import Listing, Store
from core._checkpoint.stores.folder import Folder
from core._checkpoint.stores.remote import Remote
from core._contracts.errors import CoreError

__all__ = ["Folder", "Listing", "Remote", "Store", "open_store"]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)(://|::)")


def open_store(path: Any, timeout: float | None = None) -> Store:
    """Open a path. A call then fails if the store has been silent for `timeout` seconds."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CoreError(f"{reprlib.repr(path)} is no path. Give the checkpoint's path first, and then the state.")
    text = os.fsdecode(path)
    if found := _URL.match(text.strip()):
        scheme, rest = found[1].lower(), text.strip()[found.end(1) :]
        if scheme in ("file", "local"):
            return Folder(rest[3:], text, timeout)
        return Remote(scheme + rest.rstrip("/"), timeout)
    if not isinstance(path, str) and (found := re.match(r"([a-z][a-z0-9]+):/", text)):
        raise CoreError(f"pathlib has turned a URL into {text!r}. Give it as a string: '{found[1]}://...'.")
    return Folder(text, text, timeout)
