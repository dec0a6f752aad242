"""A checkpoint's manifests and indexes: JSON files that carry their own checksum."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from core._checkpoint.stores import Store
from core._contracts.errors import CoreError, describe

FORMAT, VERSION = "core-checkpoint", 3
MANIFEST = "manifest.json"
Content = dict[str, Any]


class Damaged(CoreError):
    """A file of a checkpoint is missing, or is not as it was written."""


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def sealed(content: Content) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), "content": content}
    return json.dumps(manifest, allow_nan=False, separators=(",", ":")).encode()


def read_sealed(store: Store, name: str) -> Content:
    """Return a file's content, with the `version` of its format."""
    file = store.shown(name)
    with store.explaining():
        try:
            data = store.read(name)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing. Restore it from a copy.") from None
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{file} is damaged ({describe(error)}). Restore it from a copy.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{file} was not written by rt.save. Convert its weights to one .pt or .safetensors file.")
    version, content = manifest.get("version"), manifest.get("content")
    if type(version) is int and version > VERSION:
        raise CoreError(f"{file} has format {version}, and this core reads up to {VERSION}. Install a newer core.")
    intact = type(version) is int and version >= 1 and manifest.get("sha256") == _checksum(content)
    if not intact or not isinstance(content, dict) or not isinstance(content.get("folder"), str):
        raise Damaged(f"{file} is damaged or was edited: its checksum does not match. Restore it from a copy.")
    return {"number": 1, **content, "version": version}
