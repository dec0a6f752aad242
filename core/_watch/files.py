"""Keep a watched script from replacing its own files of weights, which it may write without `rt.save`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from core._contracts.strategy import Strategy
from core._utils.seeds import derive


class Diversion:
    """Sends what `torch.save` writes to `folder`, and lets `torch.load` and a rename find it there.

    Without `writes` the objects stay in memory. It begins at the first `prepare`, so that a script can fill its caches.
    """

    def __init__(self, folder: Path, writes: bool) -> None:
        self._folder, self._writes, self._has_begun = folder, writes, False
        self._kept: dict[Path, Any] = {}

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._folder.mkdir(exist_ok=True)
            for owner, name, wrapper in (
                (torch, "save", self._save),
                (torch, "load", self._load),
                (os, "replace", self._rename),
                (os, "rename", self._rename),
            ):
                original = getattr(owner, name)
                setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, original), original))

    def cover(self, models: Sequence[nn.Module], strategy: Strategy) -> None:
        """Begin, and turn off the methods by which the models' libraries save them."""
        self.begin()
        for module in (module for model in models for module in model.modules()):
            for name in getattr(strategy.describe_model(module), "saving_methods", ()):
                for kind in (kind for kind in type(module).__mro__ if name in vars(kind)):
                    setattr(kind, name, lambda *args, **kwargs: None)

    def _place(self, file: Any) -> Path | None:
        """Return where a path is diverted to. An open file is not, and neither is one of the command's own."""
        if not isinstance(file, str | os.PathLike) or Path(os.path.abspath(file)).is_relative_to(self._folder.parent):
            return None
        return self._folder / str(derive(os.path.abspath(file)))

    def _save(self, save: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if (place := self._place(f)) and not self._writes:
            self._kept[place] = obj
        else:
            save(obj, place or f, *args, **kwargs)

    def _load(self, load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        if (place := self._place(f)) in self._kept:
            return self._kept[place]
        return load(place if place and place.exists() else f, *args, **kwargs)

    def _rename(self, rename: Callable[..., Any], src: Any, dst: Any, **options: Any) -> None:
        old, new = (self._place(each) if isinstance(each, str | os.PathLike) else None for each in (src, dst))
        if not (old and new and (old in self._kept or old.exists())):
            return rename(src, dst, **options)  # type: ignore[no-any-return]
        if old in self._kept:
            self._kept[new] = self._kept.pop(old)
        else:
            rename(old, new)
        with contextlib.suppress(FileNotFoundError):  # the script may have made an empty draft, to get a name
            if not os.path.getsize(src):
                os.unlink(src)
        return None
