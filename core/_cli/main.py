"""The command line. Exit codes: 0 success, 1 failure, 2 bad usage."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from core._contracts.config import FLAG_SETTINGS, MEMORY_FORMATS, PRECISIONS, flag, parse_settings
from core._contracts.errors import CoreError, RankError, UsageError, nearest
from core._plugins.discovery import core_version

_SETTINGS_HELP = {
    "accelerator": ("NAME", "use this accelerator in place of the best one"),
    "strategy": ("NAME", "use this strategy in place of the best one"),
    "environment": ("NAME", "use this environment in place of the detected one"),
    "devices": ("N", "how many devices of each machine, or their indices: 0,2"),
    "mesh": ("AXES", "how all devices share the work: shard=-1,expert=8,context=2,tensor=2"),
    "precision": ("P", f"{', '.join(PRECISIONS)}, or a plugin's"),
    "seed": ("N", "seed Python, NumPy and torch"),
    "memory_format": ("F", ", ".join(MEMORY_FORMATS)),
    "timeout": ("SECONDS", "how long a rank waits for the others (1800)"),
}
_SWITCHES_HELP = {
    "debug": "check that ranks make the same collectives",
    "exact": "make dropout and batch norm independent of the ranks",
    "recompute": "save memory by running each block again in the backward",
    "offload": "keep sharded weights and optimizer state on the host",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each is also a variable, such as CORE_DEVICES.")
    for name, (metavar, text) in _SETTINGS_HELP.items():
        group.add_argument(flag(name), metavar=metavar, help=text)
    for name, text in _SWITCHES_HELP.items():
        group.add_argument(flag(name), action="store_const", const=True, help=text)


def _add_machines(job: Any) -> None:
    job.add_argument("--nodes", metavar="N", help="how many machines run this command, or MIN:MAX")
    job.add_argument("--rendezvous", metavar="HOST:PORT", help="where they meet: one of them, and a free port")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="core", description="Run one PyTorch script on any device and any number of ranks.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, text: str, **keywords: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", **keywords)

    listing = add("list-plugins", "show the plugins, and what a run would choose and why")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.add_argument("--strict", action="store_true", help="exit with 1 if a plugin is broken")
    _add_settings(listing)

    def add_for_script(name: str, text: str) -> argparse.ArgumentParser:
        command = add(name, text, usage=f"core {name} [options] SCRIPT | -m MODULE [arguments]")
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
        command.add_argument(
            "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, with its arguments"
        )
        _add_settings(command)
        return command

    run = add_for_script("run", "start a script's ranks")
    job = run.add_argument_group("the job")
    _add_machines(job)
    job.add_argument("--max-restarts", metavar="N", help="how often to start all ranks again after a failure (0)")
    job.add_argument("--grace", metavar="SECONDS", help="how long ranks may run on after SIGTERM or SIGUSR1 (120)")
    job.add_argument("--log-dir", metavar="FOLDER", help="also append each rank's output to FOLDER/rank-N.log")

    verify = add_for_script("verify", "check that a script trains the same model with these settings as on one process")
    verify.add_argument("--steps", type=int, default=10, metavar="N", help="how many optimizer steps to compare (10)")
    verify.add_argument("--json", action="store_true", help="print JSON")

    plan = add_for_script("plan", "find the layouts in which a script fits, without any of the devices")
    plan.add_argument("--nodes", type=int, default=1, metavar="N", help="how many machines there would be (1)")
    plan.add_argument("--memory", metavar="SIZE", help="the memory of one device, such as 80GB")
    plan.add_argument("--json", action="store_true", help="print JSON")

    profile = add_for_script("profile", "time each rank's steps, and say what holds them up")
    profile.add_argument("--steps", type=int, default=10, metavar="N", help="how many optimizer steps to time (10)")
    profile.add_argument("--trace", metavar="FOLDER", help="also write each rank's trace, for Perfetto")
    profile.add_argument("--json", action="store_true", help="print JSON")
    _add_machines(profile)

    check = add("check", "compare the chosen plugins with plain PyTorch, on this machine's devices")
    check.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(check)

    scaffold = add("new-plugin", "write a plugin that installs and passes `core check`")
    scaffold.add_argument("name", metavar="NAME", help="the name that it offers, and the folder to make")
    kinds = ("accelerator", "strategy", "environment", "precision")
    scaffold.add_argument(
        "--kind", choices=kinds, default=kinds[0], type=str.lower, help="what it offers (accelerator)"
    )

    export = add("export", "write a checkpoint's weights for plain PyTorch, or in the hub's layout")
    export.add_argument("checkpoint", metavar="CHECKPOINT", help="the folder or URL that rt.save wrote")
    export.add_argument("file", metavar="FILE", help="the .pt or .safetensors file to write, or a folder")
    export.add_argument("--name", help="which model, if it holds several")
    export.add_argument("--force", action="store_true", help="replace FILE if it exists")
    export.add_argument("--back", type=int, default=0, metavar="N", help="0 is the newest version, 1 the one before")
    export.add_argument("--shard-size", default="5GB", metavar="SIZE", help="the most in one file of a folder (5GB)")

    inspect = add("inspect", "list a checkpoint's versions, with their entries and sizes")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", help="the folder or URL that rt.save wrote")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--verify", action="store_true", help="read everything, and compare it with its checksums")
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        match = nearest(unknown[0].partition("=")[0], map(flag, [*FLAG_SETTINGS, *vars(arguments)]), cutoff=0.7)
        cure = f"Did you mean {match}?" if match else f"See `core {arguments.command or ''} --help`.".replace("  ", " ")
        raise UsageError(f"There is no option {unknown[0]}. {cure}")
    if not arguments.command and not arguments.version:
        raise UsageError(f"Give a command.\n\n{parser.format_help()}")
    given = {name: getattr(arguments, name, None) for name in FLAG_SETTINGS}
    arguments.flags = parse_settings(given, flag)
    return arguments


def _open_closed_streams() -> None:
    """Reopen a stream that was closed, as by `<&-`. The next file that is opened would otherwise become that stream."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main(words: Sequence[str] | None = None) -> int:
    _open_closed_streams()
    try:
        arguments = _parse(sys.argv[1:] if words is None else words)
        if arguments.version:
            print("core", core_version())
            return 0
        code: int = import_module(f"core._cli.{arguments.command.replace('-', '_')}").main(arguments)
        sys.stdout.flush()
        return code
    except CoreError as error:
        if not (isinstance(error, RankError) and error.exit_code == 128 + signal.SIGPIPE):  # its reader has gone
            print(f"core: {error}", file=sys.stderr)
        if isinstance(error, RankError):
            return error.exit_code if error.exit_code >= 0 else 128 - error.exit_code
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `core list-plugins | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE if arguments.command == "run" else 1
