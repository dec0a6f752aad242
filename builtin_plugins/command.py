"""The `core` command's entry point. It lives outside the `core` package, so it can tell when that is shadowed."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys


def main() -> int:
    spec = importlib.util.find_spec("core")
    found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    if found and not os.path.exists(os.path.join(found, "_contracts", "hookspecs.py")):
        print(f"core: {found} shadows the core library. Rename it, or take it off PYTHONPATH.", file=sys.stderr)
        return 1
    code: int = importlib.import_module("core.__main__").main()
    return code
