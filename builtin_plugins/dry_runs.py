"""Whether `core plan` is running the script. Large tensors then hold no real numbers, so checking those is futile."""

import os


def is_dry_run() -> bool:
    return bool(os.environ.get("CORE_DRY_RUN"))
