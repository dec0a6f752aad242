"""Show the plugins the machine in SIMTPU_ROOT, a folder with a `sys` and a `dev` of its own."""

import os
from pathlib import Path

from builtin_plugins.accelerators import hints

hints.ROOT = Path(os.environ["SIMTPU_ROOT"])
if "tpu" not in os.environ.get("CORE_DISABLE_PLUGINS", ""):
    from plugins_tpu import host

    host.ROOT = hints.ROOT
