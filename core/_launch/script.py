"""Run the user's script or module in a rank, as `python` itself would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import sys
import types
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

from attrs import frozen

from core._contracts.errors import UsageError, nearest


def shadow_in(folder: str) -> str | None:
    """Return a message if the user has a module named `core` in `folder`, which hides this library."""
    spec = PathFinder.find_spec("core", [folder])
    if (
        spec is None
        or spec.origin is None
        or os.path.exists(os.path.join(folder, "core", "_contracts", "hookspecs.py"))
    ):
        return None  # nothing, or a clone of the library itself
    path = os.path.dirname(spec.origin) + os.sep if spec.submodule_search_locations else spec.origin
    return f"{path} shadows the core library: a script beside it gets that from `import core`. Rename it."


@frozen
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool

    @property
    def _folder(self) -> str:
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))

    def check(self) -> None:
        """Refuse what cannot start, once, and without running any of the user's code."""
        if self.is_module:
            top = self.target.partition(".")[0]
            if not top or not (PathFinder.find_spec(top, [self._folder]) or find_spec(top)):
                raise UsageError(
                    f"There is no module {self.target!r} here. Install it, or run from the folder above it."
                )
        elif os.path.isdir(self.target):
            raise UsageError(f"{self.target} is a folder. Give a script, or a package with `core run -m PACKAGE`.")
        elif not os.access(self.target, os.R_OK):
            folder, name = os.path.split(self.target)
            match = nearest(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
            cure = f"Did you mean {os.path.join(folder, match)}?" if match not in (None, name) else "Check the path."
            raise UsageError(f"The script {self.target} does not exist in {os.getcwd()}, or cannot be read. {cure}")
        if message := shadow_in(self._folder):
            raise UsageError(message)

    def __call__(self) -> None:
        if self._folder not in sys.path[:1]:
            sys.path.insert(0, self._folder)
        main = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if self.is_module:
            spec = self._module_spec()
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
            vars(main).update(__file__=spec.origin, __spec__=spec, __package__=spec.parent, __loader__=spec.loader)
        else:
            main.__file__ = os.path.abspath(self.target)
            with open(main.__file__, "rb") as file:
                code = pkgutil.read_code(file)
                file.seek(0)
                code = code or compile(file.read(), main.__file__, "exec", dont_inherit=True)
        # Not runpy: that puts the launcher's `__main__` back before the script's exit handlers and threads have run.
        sys.argv = [str(main.__file__) if self.is_module else self.target, *self.arguments]
        sys.modules["__main__"] = main
        exec(code, vars(main))

    def _module_spec(self) -> ModuleSpec:
        spec = find_spec(self.target)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{self.target}.__main__")
        if spec is None:
            raise UsageError(
                f"There is no module {self.target!r} to run. Check its name; a package needs a __main__.py."
            )
        return spec
