"""`core run`."""

from __future__ import annotations

import argparse
import os
import sys

from core._config import resolve
from core._errors import UsageError
from core._launch.jobs import job_folder, run_job
from core._launch.script import Script
from core._selection import Selection


def main(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise UsageError("Give the script to run: `core run [options] SCRIPT`, or `core run [options] -m MODULE`.")
    script = Script(words[0], tuple(words[1:]), is_module=arguments.module is not None)
    script.check()
    selection = Selection(resolve(arguments.flags, os.environ), os.environ).choose(launching=True)
    for notice in selection.warnings():
        print(f"core: warning: {notice}", file=sys.stderr)
    with job_folder() as folder:
        run_job(selection, arguments.flags, script, folder, tracebacks=selection.config.debug)
    return 0
