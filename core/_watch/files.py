"""Keep a watched script from harming the results of its real runs.

A file that was there before the command is never replaced, renamed or removed, and no file of weights is written. What
the script writes in their place goes to the command's folder, where it can read it again.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from core._contracts.errors import CoreError
from core._contracts.strategy import Strategy
from core._utils import compat
from core._utils.seeds import derive

Function = Callable[..., Any]

_OF_THE_KERNEL = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")
_MOST_REMOVALS = 1000


class Diversion:
    """Wraps the functions by which Python changes files.

    Attributes:
        has_begun: New files of weights are diverted too. Until then a script can fill its caches with `torch.save`.
    """

    def __init__(self, command: Path, name: str, writes: bool) -> None:
        """`command` is the command's folder. Without `writes`, saved objects stay in memory."""
        self._command, self._folder, self._writes = command, command / name, writes
        self._started, self.has_begun = (command / "request").stat().st_ctime_ns, False
        self._kept: dict[Path, Any] = {}
        self._appended, self._removed = set[str](), Counter[str]()

    def install(self) -> None:
        """Wrap them all, before the script can import one by name."""
        self._folder.mkdir(exist_ok=True)
        wrappers: list[tuple[Any, str, Function]] = [
            ([builtins, io, *compat.PATHLIB_COPIES], "open", self._open),
            ([os, *compat.PATHLIB_COPIES], "remove unlink rmdir", self._remove),
            ([os, *compat.PATHLIB_COPIES], "rename replace", self._rename),
            ([os, *compat.PATHLIB_COPIES], "mkdir symlink", self._make),
            ([shutil], "rmtree", self._remove),
            ([shutil], "copy copy2 copyfile", self._copy),
            ([shutil], "copytree", self._copy_folder),
            ([torch], "save", self._save),
            ([torch], "load", self._load),
        ]
        if find_spec("safetensors"):  # it writes from compiled code
            import safetensors.torch

            wrappers += [([safetensors.torch], "save_file", self._save), ([safetensors.torch], "load_file", self._load)]
        for owners, names, wrapper in wrappers:
            for owner, name in ((owner, name) for owner in owners for name in names.split() if hasattr(owner, name)):
                original = getattr(owner, name)
                setattr(
                    owner, name, wrapped := functools.update_wrapper(functools.partial(wrapper, original), original)
                )
                if original in os.supports_dir_fd:
                    os.supports_dir_fd.add(wrapped)

    def cover(self, models: Sequence[nn.Module], strategy: Strategy) -> None:
        """Begin, and turn off the methods by which the models' libraries save them."""
        self.has_begun = True
        for module in (module for model in models for module in model.modules()):
            for name in getattr(strategy.describe_model(module), "saving_methods", ()):
                for kind in (kind for kind in type(module).__mro__ if name in vars(kind)):
                    setattr(kind, name, lambda *args, **kwargs: None)

    def pretend(self, path: Any) -> None:
        """Let the script rename or remove a checkpoint that has not been written there."""
        if place := self._place(path):
            place.touch()

    def _place(self, file: Any) -> Path | None:
        """Return where a path would be diverted to. One of the command's own is not."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = _absolute(file)
        return None if path.startswith((f"{self._command}/", *_OF_THE_KERNEL)) else self._folder / str(derive(path))

    def _is_old(self, file: Any) -> bool:
        """Say whether a file or a link was there before the command, or a folder holds such a one."""
        try:
            found = os.lstat(file)
            if stat.S_ISDIR(found.st_mode):
                return any(self._is_old(os.path.join(file, name)) for name in os.listdir(file))
        except OSError:
            return False
        is_kept = stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)
        return is_kept and (found.st_ctime_ns < self._started or _absolute(file) in self._appended)

    def _open(self, open_: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not (place := self._place(file)) or kwargs.get("opener"):
            return open_(file, mode, *args, **kwargs)
        if set(mode) & set("wxa+") and not os.path.lexists(place) and self._is_old(real := os.path.realpath(file)):
            if "a" in mode:  # it loses nothing
                self._appended.add(real)
            elif "r" in mode:
                shutil.copyfile(real, place)
            elif "w" in mode or _absolute(file) in self._removed:
                return open_(place, mode, *args, **kwargs)
        return open_(place if os.path.lexists(place) else file, mode, *args, **kwargs)

    def _remove(self, remove: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        place = None if kwargs.get("dir_fd") is not None else self._place(path)
        if not place or not (self._is_old(path) or os.path.lexists(place)):
            return remove(path, *args, **kwargs)  # type: ignore[no-any-return]
        self._forget(place)
        if os.path.lexists(path) and not self._is_old(path):
            return remove(path, *args, **kwargs)  # type: ignore[no-any-return]
        self._removed[_absolute(path)] += 1
        if self._removed[_absolute(path)] > _MOST_REMOVALS:
            raise CoreError(
                f"The script keeps trying to remove {path}, and this command leaves earlier files as they are. Give "
                "the script an empty folder for its results."
            )
        return None

    def _forget(self, place: Path) -> None:
        self._kept.pop(place, None)
        place.unlink(missing_ok=True)

    def _make(self, make: Function, *args: Any, **kwargs: Any) -> None:
        """Make a folder or a link. What the script takes to have been removed may still be in the way."""
        try:
            make(*args, **kwargs)
        except FileExistsError as error:
            if _absolute(error.filename2 or error.filename) not in self._removed:
                raise

    def _rename(self, rename: Function, src: Any, dst: Any, **options: Any) -> None:
        old, new = self._place(src), self._place(dst)
        if not (old and new) or any(each is not None for each in options.values()):
            rename(src, dst, **options)
        elif os.path.lexists(old):
            self._hand_on(old, new)
            self._forget(old)
            if os.path.isfile(src) and not self._is_old(src):  # the script has made a draft, to get a name
                os.unlink(src)
        elif self._is_old(src):
            self._forget(new)
            self._removed[_absolute(src)] += 1
        elif self._is_old(dst) or os.path.lexists(new):
            self._forget(new)
            if os.path.isfile(src) and not os.path.islink(src):
                shutil.copyfile(src, new)
            shutil.rmtree(src) if os.path.isdir(src) and not os.path.islink(src) else os.unlink(src)
        else:
            rename(src, dst)

    def _hand_on(self, old: Path, new: Path) -> None:
        if old != new:
            self._forget(new)
            shutil.copyfile(old, new)
            self._kept.update({new: self._kept[old]} if old in self._kept else {})

    def _copy(self, copy: Function, src: Any, dst: Any, **options: Any) -> Any:
        target = os.path.join(dst, os.path.basename(src)) if os.path.isdir(dst) else dst
        old, new = self._place(src), self._place(target)
        if old and new and os.path.lexists(old):
            self._hand_on(old, new)
        else:
            copy(src, new if new and (self._is_old(target) or os.path.lexists(new)) else dst, **options)
        return target

    def _copy_folder(self, copy: Function, src: Any, dst: Any, *args: Any, **options: Any) -> Any:
        if self._is_old(dst) or ((old := self._place(src)) and os.path.lexists(old)):
            self.pretend(dst)
            return dst
        return copy(src, dst, *args, **options)

    def _save(self, save: Function, *args: Any, **kwargs: Any) -> None:
        """Divert `torch.save(obj, f)` or `save_file(tensors, filename)`."""
        obj, file, *rest = *args, *(kwargs.pop(each) for each in ("obj", "tensors", "f", "filename") if each in kwargs)
        place = self._place_of(file)
        if not place or not (self.has_begun or os.path.lexists(place) or self._is_old(os.path.realpath(_name(file)))):
            save(obj, file, *rest, **kwargs)
            return
        if self._writes:
            save(obj, place, *rest, **kwargs)
        else:
            self._kept[place] = obj
            place.touch()
        if type(file) is io.BufferedWriter and self._place(file.name) and not self._is_old(file.name):
            with contextlib.suppress(FileNotFoundError):  # a later run would try to resume from the empty file
                _UNLINK(file.name)

    def _load(self, load: Function, *args: Any, **kwargs: Any) -> Any:
        file, *rest = *args, *(kwargs.pop(each) for each in ("f", "filename") if each in kwargs)
        if (place := self._place_of(file)) in self._kept:
            return self._kept[place]
        return load(place if place and os.path.lexists(place) else file, *rest, **kwargs)

    def _place_of(self, file: Any) -> Path | None:
        """Return the place for a path, or for an open file, which may have been opened there."""
        name = _name(file)
        return Path(name) if isinstance(name, str | Path) and Path(name).parent == self._folder else self._place(name)


_UNLINK = os.unlink


def _name(file: Any) -> Any:
    return file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)


def _absolute(file: Any) -> str:
    return os.path.abspath(os.fsdecode(file))
