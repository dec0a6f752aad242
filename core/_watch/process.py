"""The command's side: leave a request in a folder, and start the processes that run the script."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from core._contracts.config import FLAG_SETTINGS, Launch, flag, resolve
from core._launch.function import has_ranks
from core._launch.jobs import job_folder
from core._launch.script import Script
from core._plugins.selection import Selection
from core._utils.processes import die_with_parent


@contextmanager
def requesting(script: Script, **request: Any) -> Iterator[Path]:
    """Yield a folder that holds the request. The watchers leave their results there."""
    with job_folder() as folder:
        Path(folder, "request").write_text(json.dumps({"script": attrs.astuple(script), **request}))
        yield Path(folder)


def request_in(folder: Path) -> dict[str, Any]:
    request: dict[str, Any] = json.loads((folder / "request").read_text())
    return request


@contextmanager
def _running(words: Sequence[str], **keywords: Any) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen([sys.executable, "-m", *words], preexec_fn=die_with_parent, **keywords)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def on_ranks(module: Sequence[str], flags: Mapping[str, Any], job: Sequence[str] = ()) -> Any:
    """Start a module through `core run`, unless a launcher has started this command once for each rank.

    `job` has the flags of `core run` that are no settings. What the script prints goes to standard error.
    """
    words = {name: shlex.split(flag(name, value)) for name, value in flags.items()}
    selection = Selection(resolve(flags, os.environ), os.environ)
    selection.joins_machines = "--nodes" in job
    if has_ranks(selection.choose(launching=True)) and "devices" not in flags and not job:
        variables = {f"CORE_{name.upper()}": [*each, "1"][1] for name, each in words.items()}
        return _running(module, stdout=2, env=os.environ | variables)
    return _running(["core", "run", *(word for each in words.values() for word in each), *job, "-m", *module], stdout=2)


def alone(module: Sequence[str], **streams: Any) -> Any:
    """Start a module as one process, without the settings of this command's own variables."""
    unset = {Launch.VARIABLE, *(f"CORE_{name.upper()}" for name in FLAG_SETTINGS)}
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    return _running(module, env=environ, stdin=subprocess.DEVNULL, **streams)
