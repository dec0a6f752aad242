"""Runs the user's script with a `core.Runtime` that is watched: `python -m core._verify ROLE FOLDER`."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import core
from core._launch.script import Script
from core._utils.seeds import seed_host
from core._verify.channel import Channel
from core._verify.reference import Reference
from core._verify.subject import Subject
from core._verify.watched import watched_runtime


def main(role: str, folder: str) -> None:
    plan, channel = json.loads(Path(folder, "plan").read_text()), Channel(Path(folder))
    runtime = watched_runtime(lambda: (Reference if role == "reference" else Subject)(channel, plan["steps"]))

    def launch(function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> list[Any]:
        with runtime(**settings) as rt:  # as under torchrun, the ranks exist already
            return [function(rt, *arguments)]

    vars(core).update(Runtime=runtime, launch=launch)
    seed_host(plan["seed"])  # for what the script draws before it makes its Runtime
    del sys.path[0]  # the script puts its own folder there
    Script(plan["target"], tuple(plan["arguments"]), plan["is_module"])()


if __name__ == "__main__":
    main(*sys.argv[1:])
