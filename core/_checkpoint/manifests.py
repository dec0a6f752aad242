"""The manifests under a checkpoint's path, and the versions that they describe.

Each data folder holds its own manifest once it is complete. The one at the top is a copy of the newest.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from core._checkpoint.stores import Store
from core._contracts.errors import CoreError, describe

FORMAT, VERSION = "core-checkpoint", 2
MANIFEST = "manifest.json"
DATA = re.compile(r"data-[0-9a-f]{16}")
Content = dict[str, Any]


class Damaged(CoreError):
    """A file of a checkpoint is missing, or is not as it was written."""


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def sealed(content: Content) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), "content": content}
    return json.dumps(manifest, allow_nan=False).encode()


def read_manifest(store: Store, folder: str = "") -> Content | None:
    """Return a manifest's content with the `version` of its format, or `None` if there is no manifest."""
    name = f"{folder}/{MANIFEST}".lstrip("/")
    with store.explaining():
        try:
            data = store.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
    file = store.shown(name)
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{file} is damaged ({describe(error)}). Restore it from a copy.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CoreError(f"{file} was not written by rt.save. Convert its weights to one .pt or .safetensors file.")
    version, content = manifest.get("version"), manifest.get("content")
    if type(version) is int and version > VERSION:
        raise CoreError(f"{file} has format {version}, and this core reads up to {VERSION}. Install a newer core.")
    intact = type(version) is int and version >= 1 and manifest.get("sha256") == _checksum(content)
    if not intact or not isinstance(content, dict) or not DATA.fullmatch(str(content.get("folder"))):
        raise Damaged(f"{file} is damaged or was edited: its checksum does not match. Restore it from a copy.")
    return {"number": 1, **content, "version": version}


def order_of(content: Content) -> tuple[int, str]:
    """Return the key that sorts versions. The folder breaks the tie where two jobs gave their saves one number."""
    return content["number"], content["folder"]


def survey(store: Store) -> tuple[list[Content], list[str]]:
    """Return the complete data folders, newest first, and the names of the others."""
    complete, others = [], []
    with store.explaining():
        folders = [name for name, size in store.listing().items() if size is None and DATA.fullmatch(name)]
    for folder in folders:
        try:
            content = read_manifest(store, folder)
        except Damaged:
            content = {"number": 0, "folder": folder, "is_damaged": True}
        complete.append(content) if content and content["folder"] == folder else others.append(folder)
    return sorted(complete, key=order_of, reverse=True), others


def newest(store: Store) -> Content | None:
    top = read_manifest(store)
    with store.explaining():
        if top is not None and MANIFEST in store.listing(top["folder"]):
            return top
    # Of two jobs that save at once, the one whose version has been removed may have been the last to name it.
    later = [each for each in survey(store)[0] if top is None or order_of(each) > order_of(top)]
    return next((each for each in later if "is_damaged" not in each), top)


def versions(store: Store) -> list[Content]:
    """Newest first. `back` counts in this list."""
    if (first := newest(store)) is None:
        return []
    older = (each for each in survey(store)[0] if order_of(each) < order_of(first))
    return [first, *(each for each in older if "is_damaged" not in each)]


def choose(store: Store, back: Any = 0, missing_ok: bool = False) -> Content | None:
    if type(back) is not int or back < 0:
        raise CoreError(f"back={back!r} is not valid. Give 0 for the newest version, 1 for the one before, and so on.")
    found = versions(store) if back else list(filter(None, [newest(store)]))
    if back < len(found):
        return found[back]
    if found:
        raise CoreError(f"{store} holds {len(found)} version(s), so back={back} is too far. Save with keep={back + 1}.")
    with store.explaining():
        store.check_reachable()
        if missing_ok:
            return None
        names = store.listing()
        inside = sorted(name for name in list(names)[-100:] if names[name] is None and MANIFEST in store.listing(name))
    if not names:
        raise CoreError(f"There is no checkpoint at {store}. Give the path that rt.save wrote.")
    cure = "Give a folder that rt.save has finished writing."
    cure = f"Did you mean {store.shown(inside[-1]).removeprefix('./')}?" if inside else cure
    raise CoreError(f"{store} is not a checkpoint: it has no {MANIFEST}. {cure}")
