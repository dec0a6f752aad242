"""Runs the user's script for `core plan`: `python -m core._plan FOLDER`.

The script runs once up to its `Runtime`. There the process forks for each layout, so that imports and data serve all.
"""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from core._checkpoint.parts import Parts
from core._contracts.config import Config, parse_settings
from core._contracts.mesh import fixed_size, written
from core._model.view import unwrap
from core._plan.ledger import Ledger
from core._plan.search import Found, Layout, Search, divisors, ranked
from core._plan.skipping import Skipping
from core._plan.trial import Trial
from core._utils import checksums
from core._utils.processes import die_with_parent
from core._watch.files import Diversion
from core._watch.runtime import Watched, Watcher, run_script

_DRY = "dry"  # the plugin that pretends the devices


class _Forked(BaseException):
    """Takes a new process out of the search, and back into the script."""

    def __init__(self, layout: Layout | None, number: int) -> None:
        self.layout, self.number = layout, number


class Planner(Watcher):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.ledger = Ledger()
        self.skipping = Skipping(self.ledger)
        self.trial: Trial | None = None
        self.sizes: list[int] = []  # those that the first trial asks the axes about
        self._own: dict[str, Any] = {}
        self._started, self._failures = 0, list[dict[str, Any]]()

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        settings = {**self.request["settings"], **parse_settings(given)}
        if self.trial is None:
            self._own = self._fork(Config(**settings))
        options = {**settings.get("options", {}), _DRY: {"nodes": self.request["nodes"]}}
        return settings | self._own | {"accelerator": _DRY, "environment": _DRY, "options": options}

    def _fork(self, config: Config) -> dict[str, Any]:
        """Return a layout's settings in a new process. This one reports, and ends."""
        nodes, mesh = self.request["nodes"], config.mesh
        is_fixed = mesh is not None and -1 not in mesh.values()
        devices = config.device_count or (
            math.ceil(fixed_size(mesh) / nodes) if mesh and is_fixed else self.request["devices"]
        )
        try:
            if mesh or config.strategy:
                found = [each for each in self._run([None]) if each]
            else:
                recomputes = [True] if config.recompute else [False, True]
                found = Search(self._run, nodes, devices, self.request["memory"], recomputes).candidates()
        except _Forked as forked:
            self.trial = Trial(self.folder / f"trial-{forked.number}", self.ledger, self.skipping)
            if forked.layout is None:
                return {"devices": devices}
            self.sizes = divisors(nodes * devices)[1:] * (forked.number == 0)
            return {"devices": devices, "mesh": dict(forked.layout.sizes) or None, "recompute": forked.layout.recompute}
        self._report(found, devices)

    def _run(self, layouts: Sequence[Layout | None]) -> list[Found | None]:
        numbers, children = range(self._started, self._started + len(layouts)), []
        self._started += len(layouts)
        for number, layout in zip(numbers, layouts, strict=True):
            sys.stdout.flush()
            if not (child := os.fork()):
                die_with_parent()
                log = os.open(self.folder / f"log-{number}", os.O_WRONLY | os.O_CREAT)
                for stream in (1, 2):
                    os.dup2(log, stream)
                raise _Forked(layout, number)
            children.append(child)
        results: list[Found | None] = []
        for number, layout, child in zip(numbers, layouts, children, strict=True):
            code, path = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), self.folder / f"trial-{number}"
            results.append(json.loads(path.read_text()) if path.exists() else None)
            if not results[-1]:
                name = written(dict(layout.sizes)) + " --recompute" * layout.recompute if layout else None
                self._failures.append({"layout": name, "log": f"log-{number}", "code": code})
        return results

    def _report(self, found: Sequence[Found], devices: int) -> NoReturn:
        batch = found[0]["global_batch"] if found else 0
        report = {"candidates": ranked(found, self.request["memory"], batch), "global_batch": batch}
        (self.folder / "report").write_text(json.dumps(report | {"devices": devices, "failures": self._failures}))
        os._exit(0)

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        super().attach(parts, hooks)
        assert self.trial is not None
        self.trial.attach(parts, hooks)

    def finish(self) -> None:
        if self.trial:
            self.trial.end()


class Planned(Watched):
    def prepare(self, *objects: Any, **options: Any) -> Any:
        new = [unwrap(each) for each in objects if isinstance(each, nn.Module) and each not in self._parts.models]
        if new:
            self._watcher.trial.survey(new, options.get("plan"), self._watcher.sizes)
        return super().prepare(*objects, **options)

    def backward(self, loss: torch.Tensor, count: Any = None, **kwargs: Any) -> None:
        self._watcher.ledger.is_in_call_of_backward = True
        try:
            super().backward(loss, count, **kwargs)
        finally:
            self._watcher.ledger.is_in_call_of_backward = False

    def load(self, path: Any, state: Any, **options: Any) -> bool:
        """Read nothing. A model from the meta device may be waiting for its values."""
        if options.get("missing_ok"):
            return False
        for model in (each for each in state.values() if isinstance(each, nn.Module)):
            for part in self._parts.models.shards.local(model.state_dict().values()):
                part.copy_(part.nan_to_num(0.01)) if part.is_floating_point() else part.zero_()
        return True


def main(folder: Path) -> None:
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    torch.compiler.set_stance("force_eager")
    checksums.LONGEST = 1024
    planner = Planner(folder)
    planner.ledger.follow_resizing()
    diversion = Diversion(folder, "files", writes=False)
    diversion.has_begun = True  # nothing that a dry run has computed may reach a file
    with planner.skipping:
        run_script(folder, Planned, lambda: planner, diversion)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
