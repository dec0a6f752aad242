"""A checkpoint's folder: its manifest, and the order of steps that makes a save atomic."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from attrs import frozen

from core._contracts.errors import CoreError, describe

FORMAT, VERSION = "core-checkpoint", 2
MANIFEST = "manifest.json"
DATA = re.compile(r"data-[0-9a-f]{16}")


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def read_manifest(path: Path) -> dict[str, Any]:
    """Its content, with the `version` of its format."""
    file = path / MANIFEST
    if not path.is_dir():
        raise CoreError(f"There is no checkpoint at {path}. Give the folder that rt.save wrote.")
    if not file.exists():
        inside = sorted(each.parent.name for each in path.glob(f"*/{MANIFEST}"))
        cure = f"Did you mean {path / inside[-1]}?" if inside else "Give a folder that rt.save has finished writing."
        raise CoreError(f"{path} is not a checkpoint: it has no {MANIFEST}. {cure}")
    try:
        manifest = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CoreError(f"{file} is damaged ({describe(error)}). Restore it from a copy.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CoreError(f"{file} was not written by rt.save. Convert its weights to one .pt or .safetensors file.")
    version, content = manifest.get("version"), manifest.get("content")
    if type(version) is int and version > VERSION:
        raise CoreError(f"{file} has format {version}, and this core reads up to {VERSION}. Install a newer core.")
    intact = type(version) is int and version >= 1 and manifest.get("sha256") == _checksum(content)
    if not intact or not isinstance(content, dict) or not DATA.fullmatch(str(content.get("folder"))):
        raise CoreError(f"{file} is damaged or was edited: its checksum does not match. Restore it from a copy.")
    return content | {"version": version}


@frozen
class Draft:
    """A save under way. Data goes into a new folder, and counts from the moment that the manifest names it.

    Attributes:
        path: The checkpoint.
        token: Makes this save's names unique.
        is_first: There is no folder yet. It is built beside its place, so that none appears before it is whole.
    """

    path: Path
    token: str
    is_first: bool

    @classmethod
    def begin(cls, path: Path) -> Draft:
        if path.exists() and not path.is_dir():
            raise CoreError(f"{path} is a file, and a checkpoint is a folder. Choose another path, or remove the file.")
        if (path / MANIFEST).exists() and not _is_ours(path):
            raise CoreError(f"{path / MANIFEST} was not written by rt.save, and is left alone. Choose another folder.")
        draft = cls(path, os.urandom(8).hex(), not path.exists())
        draft._sweep_leftovers()
        draft.data.mkdir(parents=True)
        return draft

    @property
    def _root(self) -> Path:
        return self.path.with_name(f".{self.path.name}.data-{self.token}") if self.is_first else self.path

    @property
    def data(self) -> Path:
        return self._root / f"data-{self.token}"

    def commit(self, content: dict[str, Any]) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        content = {"folder": self.data.name, "number": self._last_number() + 1, "time": now, **content}
        manifest = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), "content": content}
        (written := self.data / MANIFEST).write_text(json.dumps(manifest, allow_nan=False))
        for path in (written, self.data, self._root):
            sync(path)
        os.replace(written, self._root / MANIFEST)
        sync(self._root)
        if self.is_first:
            os.rename(self._root, self.path)
            sync(self.path.parent)
        self._sweep(keep=self.data.name)

    def _last_number(self) -> int:
        try:
            return int(read_manifest(self.path).get("number", 1))
        except (CoreError, OSError):  # there is none, or it is damaged
            return 0

    def abandon(self) -> None:
        if self.is_first:
            shutil.rmtree(self._root, ignore_errors=True)
        else:
            self._sweep_leftovers()

    def _sweep_leftovers(self) -> None:
        """Make room: a save that was killed may have filled the disk."""
        try:
            self._sweep(keep=read_manifest(self.path)["folder"] if (self.path / MANIFEST).exists() else None)
        except (CoreError, OSError):  # which data a damaged or newer manifest needs is unknown
            return

    def _sweep(self, keep: str | None) -> None:
        for folder, prefix in ((self.path, ""), (self.path.parent, f".{self.path.name}.")):
            for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
                if name.startswith(prefix) and DATA.fullmatch(name.removeprefix(prefix)) and name != keep:
                    shutil.rmtree(folder / name, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    return any(map(DATA.fullmatch, os.listdir(path))) or FORMAT.encode() in (path / MANIFEST).read_bytes()[:100]
