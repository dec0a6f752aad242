"""The script's side: it gets a `Runtime` that shows a `Watcher` what it does, and writes no checkpoint."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

import core
from core._checkpoint.parts import Parts
from core._data.loader import Loader
from core._launch.script import Script
from core._runtime import Runtime
from core._utils.seeds import derive
from core._watch.files import Diversion
from core._watch.process import request_in


class Watcher:
    """Watches one rank. It outlives a Runtime, since a script may make several.

    Attributes:
        saves: The script's checkpoints go to `folder`. Otherwise they are not written at all.
    """

    parts: Parts
    saves = False

    def __init__(self, folder: Path) -> None:
        self.folder, self.request = folder, request_in(folder)
        self.saved: dict[str, str] = {}  # where each path's checkpoint has gone

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that the Runtime gets in place of the script's."""
        return dict(given)

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        """Start, once the Runtime exists. `hooks` is closed with it."""
        self.parts = parts

    def prepared(self, models: Sequence[nn.Module], loaders: Sequence[Loader]) -> None:
        """Take note of what a call of `prepare` has returned."""

    def finish(self) -> None:
        """End, before the script closes its Runtime in good order."""


class Watched(Runtime):
    make_watcher: ClassVar[Callable[[], Watcher]]
    diversion: ClassVar[Diversion]
    _of_thread = threading.local()  # ranks may be threads

    def __init__(self, **settings: Any) -> None:
        self._watcher: Any = vars(self._of_thread).get("watcher") or type(self).make_watcher()
        self._of_thread.watcher, self._hooks = self._watcher, ExitStack()
        super().__init__(**self._watcher.settings(settings))
        self._watcher.attach(self._parts, self._hooks)

    def prepare(self, *objects: Any, **options: Any) -> Any:
        result = super().prepare(*objects, **options)
        made = result if len(objects) > 1 else [result]
        if models := [each for each in made if isinstance(each, nn.Module)]:
            self.diversion.cover(models, self.strategy)
        self._watcher.prepared(models, [each for each in made if isinstance(each, Loader)])
        return result

    def save(self, path: Any, state: Any, **options: Any) -> Any:
        watcher = self._watcher
        folder = watcher.folder / f"{type(watcher).__name__}-{derive(os.fspath(path))}"
        watcher.saved[os.fspath(path)] = instead = self.broadcast(str(folder))
        self.diversion.pretend(path)
        if watcher.saves:
            return super().save(instead, state, **options)
        (done := Future[None]()).set_result(None)
        return None if options.get("wait", True) else done

    def load(self, path: Any, state: Any, **options: Any) -> bool:
        if os.fspath(path) in self._watcher.saved and not self._watcher.saves:
            return True
        return super().load(self._watcher.saved.get(os.fspath(path), path), state, **options)

    def _close(self, clean: bool) -> None:
        try:
            if clean and not self._closed and self._process == os.getpid():
                self._watcher.finish()
        finally:
            self._hooks.close()
            super()._close(clean)


def run_script(folder: Path, runtime: type[Watched], make_watcher: Callable[[], Watcher], diversion: Diversion) -> None:
    """Run the requested script, with `runtime` in place of `core.Runtime`."""
    made = threading.local()

    class Own(runtime):  # type: ignore[valid-type,misc]
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            made.latest = self

    def launch(function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> list[Any]:
        with Own(**settings) as rt:  # as under torchrun, the ranks exist already
            return [function(rt, *arguments)]

    Own.make_watcher, Own.diversion = staticmethod(make_watcher), diversion
    diversion.install()
    vars(core).update(Runtime=Own, launch=launch)
    target, arguments, is_module = request_in(folder)["script"]
    del sys.path[0]  # the script puts its own folder there
    Script(target, tuple(arguments), is_module)()
    if latest := vars(made).get("latest"):  # a script need not close its Runtime
        latest.close()
