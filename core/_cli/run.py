"""`core run`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import Any

from core._contracts.config import resolve
from core._contracts.errors import UsageError
from core._launch.jobs import job_folder, run_job
from core._launch.script import Script
from core._launch.signals import parse_grace
from core._plugins.selection import Selection


def main(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise UsageError("Give the script to run: `core run [options] SCRIPT`, or `core run [options] -m MODULE`.")
    script = Script(words[0], tuple(words[1:]), is_module=arguments.module is not None)
    script.check()
    options, grace = _job_options(arguments), parse_grace(arguments.grace, os.environ)
    selection = Selection(resolve(arguments.flags, os.environ), os.environ).choose(launching=True)
    if selection.environment.world_size == 1 and ("nodes" in options) != ("rendezvous" in options):
        raise UsageError(
            "Several machines need both --nodes N and --rendezvous HOST:PORT, and one needs neither. A scheduler that "
            "starts core run once on each machine gives both, as srun --ntasks-per-node=1 does."
        )
    for notice in selection.warnings():
        print(f"core: warning: {notice}", file=sys.stderr)
    with job_folder() as folder:
        run_job(selection, arguments.flags, script, folder, tracebacks=selection.config.debug, grace=grace, **options)
    return 0


def _job_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Job` that were given."""
    options: dict[str, Any] = {}
    if (text := arguments.nodes) is not None:
        found = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise UsageError(f"--nodes {text} is not valid. Give a count such as 4, or MIN:MAX such as 2:4.")
        options["nodes"] = int(found[1]), int(found[2] or found[1])
    if (text := arguments.rendezvous) is not None:
        found = re.fullmatch(r"(?:\[([^\s\]]+)\]|([\w.-]+)):([0-9]{1,5})", text)
        if not found or not 0 < int(found[3]) < 2**16:
            raise UsageError(f"--rendezvous {text} is not valid. Give HOST:PORT, as in node1:29400 or [fd00::1]:29400.")
        options["rendezvous"] = found[1] or found[2], int(found[3])
    if (text := arguments.max_restarts) is not None:
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise UsageError(f"--max-restarts {text} is not valid. Give a whole number of 0 or more.")
        options["max_restarts"] = int(text)
    if arguments.log_dir is not None:
        options["log_dir"] = os.path.abspath(arguments.log_dir)
    if options.get("nodes") == (1, 1):  # a script for any number of machines may give both
        options = {name: value for name, value in options.items() if name not in ("nodes", "rendezvous")}
    return {name: value for name, value in options.items() if value != 0}
