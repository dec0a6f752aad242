"""Runs the user's script with a `core.Runtime` that is watched: `python -m core._verify ROLE FOLDER`."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

from core._utils.seeds import seed_host
from core._verify.reference import Reference
from core._verify.subject import Subject
from core._verify.watched import Verified
from core._watch.files import Diversion
from core._watch.process import request_in
from core._watch.runtime import run_script


def main(role: str, folder: Path) -> None:
    seed_host(request_in(folder)["seed"])  # for what the script draws before it makes its Runtime
    warnings.filterwarnings("ignore", ".* keeps holding the others up")  # rank 0 has the work of sending
    side = Reference if role == "reference" else Subject
    run_script(folder, Verified, lambda: side(folder), Diversion(folder, f"files-{role}", writes=True))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
