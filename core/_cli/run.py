"""`core run`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from core._cli.torchrun import torchrun_defaults
from core._contracts.config import flag, parse_settings, resolve
from core._contracts.errors import UsageError
from core._launch.jobs import job_folder, run_job
from core._launch.script import Script
from core._launch.signals import parse_grace
from core._plugins.selection import Selection


def script_of(arguments: argparse.Namespace) -> Script:
    words, command = [*(arguments.module or ()), *arguments.script], f"core {arguments.command} [options]"
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise UsageError(f"Give the script to run: `{command} SCRIPT`, or `{command} -m MODULE`.")
    script = Script(words[0], tuple(words[1:]), is_module=arguments.module is not None)
    script.check()
    return script


def main(arguments: argparse.Namespace) -> int:
    script = script_of(arguments)
    options, grace = _job_options(vars(arguments), flag), parse_grace(arguments.grace, os.environ)
    inherited, notices = torchrun_defaults(os.environ)
    settings = dict(arguments.flags)
    if (devices := inherited.pop("devices", None)) and not resolve(settings, os.environ).devices:
        settings |= parse_settings({"devices": devices.value}, lambda *_: devices.written)
    selection = Selection(resolve(settings, os.environ), os.environ)
    selection.joins_machines = "nodes" in options or "nodes" in inherited
    selection.choose(launching=True)
    decided = {name for name in inherited if getattr(arguments, name) is not None}
    if selection.environment.world_size > 1 or {"nodes", "rendezvous"} & {*options, *decided}:
        decided |= {"nodes", "rendezvous"}
    undecided = set(selection.strategy.launch_options) - decided
    usable = {name: each.value for name, each in inherited.items() if name in undecided}
    options = _job_options(usable, lambda name, _: inherited[name].written) | options
    selection.joins_machines = "nodes" in options
    if selection.environment.world_size == 1 and ("nodes" in options) != ("rendezvous" in options):
        raise UsageError(
            "Several machines need both --nodes N and --rendezvous HOST:PORT, and one needs neither. A scheduler that "
            "starts core run once on each machine gives both, as srun --ntasks-per-node=1 does."
        )
    selection.check_not_alone()
    for notice in (*selection.warnings(), *notices):
        print(f"core: warning: {notice}", file=sys.stderr)
    with job_folder() as folder:
        run_job(selection, arguments.flags, script, folder, tracebacks=selection.config.debug, grace=grace, **options)
    return 0


def _job_options(given: Mapping[str, Any], written: Callable[[str, str], str]) -> dict[str, Any]:
    """Parse the fields of `Job` that were given. `written` spells one as the user did, for the error."""
    options: dict[str, Any] = {}

    def invalid(name: str, cure: str) -> UsageError:
        return UsageError(f"{written(name, given[name])} is not valid. Give {cure}.")

    if (text := given.get("nodes")) is not None:
        found = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise invalid("nodes", "a count such as 4, or MIN:MAX such as 2:4")
        options["nodes"] = int(found[1]), int(found[2] or found[1])
    if (text := given.get("rendezvous")) is not None and options.get("nodes") != (1, 1):
        found = re.fullmatch(r"(?:\[([^\s\]]+)\]|([\w.-]+)):([0-9]{1,5})", text)
        if not found or not 0 < int(found[3]) < 2**16:
            raise invalid("rendezvous", "HOST:PORT, as in node1:29400 or [fd00::1]:29400")
        options["rendezvous"] = found[1] or found[2], int(found[3])
    if (text := given.get("max_restarts")) is not None:
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise invalid("max_restarts", "a whole number of 0 or more")
        options["max_restarts"] = int(text)
    if (text := given.get("log_dir")) is not None:
        options["log_dir"] = os.path.abspath(os.path.expanduser(text))
    if options.get("nodes") == (1, 1):  # a script for any number of machines may give both
        options = {name: value for name, value in options.items() if name not in ("nodes", "rendezvous")}
    return {name: value for name, value in options.items() if value != 0}
