"""The data folders under a checkpoint's path: which are versions, in what order, and which is to be loaded.

A folder is a version once its save has removed the file `saving`. The manifest at the top is a copy of the newest
one's. It stands in if that is damaged, and shows when a copy of the path lacks the newest folder.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from core._checkpoint.manifests import MANIFEST, Content, Damaged, read_sealed
from core._checkpoint.stores import Listing, Store
from core._contracts.errors import CoreError

# The name has the save's number, so that a folder's place is known without its manifest. Formats 1 and 2 have none.
DATA = re.compile(r"data-(?:([0-9]{6,18})-[0-9a-f]{8}|[0-9a-f]{16})")
UNDER_WAY, REMOVED = "saving", "removed"


@frozen
class Version:
    """A data folder.

    Attributes:
        content: Its manifest, if that or the copy at the top can be read.
        damage: What is wrong with its own manifest, if anything.
        is_finished: It is a version, be it damaged. Otherwise it is being written or removed, or was when its job died.
    """

    folder: str
    files: Listing
    content: Content | None
    damage: str | None
    is_finished: bool


def number_in(folder: str) -> int | None:
    return int(found[1]) if (found := DATA.fullmatch(folder)) and found[1] else None


def order_of(folder: str) -> tuple[int, str]:
    """Return the key that sorts folders with numbers. The name breaks the tie where two jobs have taken the same."""
    return number_in(folder) or 0, folder


def data_folders(names: Listing) -> set[str]:
    return {name for name, file in names.items() if file is None and DATA.fullmatch(name)}


def top_manifest(store: Store, names: Listing) -> Content | None:
    with contextlib.suppress(Damaged):
        if MANIFEST in names and DATA.fullmatch((top := read_sealed(store, MANIFEST))["folder"]):
            if top["folder"] not in names and not {"rank-0.json", "rank-0-0.bin"}.isdisjoint(names):
                raise CoreError(
                    f"{store} is the folder of one version. Give the path above it, and choose a version with back=. "
                    f"A copy has to lie in a folder of its own, under the name {top['folder']}."
                )
            return top
    return None


def survey(store: Store, names: Listing) -> Iterator[Version]:
    """Yield the data folders of a path that lists these `names`, newest first. Each is read when it is asked for."""
    top, has_version = top_manifest(store, names), False
    folders = data_folders(names) | ({top["folder"]} if top else set())

    def age(version: Version) -> float:
        """Place a folder without a number. If neither its manifest nor the top one tells, it may be the newest."""
        return version.content["number"] if version.content else 0 if top else math.inf

    for folder in sorted(filter(number_in, folders), key=order_of, reverse=True):
        version = _read(store, folder, None if has_version and folder not in names else top)
        if not has_version and top and top["folder"] in names and version.content:
            _check_one_run(store, top, version.content)
        has_version |= version.is_finished
        yield version
    older = [
        _read(store, each, None if has_version and each not in names else top)
        for each in folders
        if not number_in(each)
    ]
    yield from sorted(older, key=lambda each: (age(each), each.folder), reverse=True)


def _check_one_run(store: Store, top: Content, newest: Content) -> None:
    """Stop if the top manifest is later than the version with the highest number, which no save leads to."""
    if top["number"] < newest["number"] and top.get("time", "") > newest["time"]:
        raise CoreError(
            f"{store} holds versions of two runs, as after one was copied over the other: {top['folder']} was saved "
            f"after {newest['folder']}. Move one run's folders away, and remove {store.shown(MANIFEST)}."
        )


def _read(store: Store, folder: str, top: Content | None) -> Version:
    with store.explaining():
        files = store.listing(folder)
    if UNDER_WAY in files and number_in(folder):
        return Version(folder, files, None, None, is_finished=False)
    try:
        if (content := read_sealed(store, f"{folder}/{MANIFEST}"))["folder"] == folder:
            return Version(folder, files, content, None, is_finished=True)
        damage = f"{store.shown(folder)} was written as {content['folder']}. Give it that name again."
    except Damaged as error:
        damage = str(error)
    copy = top if top and top["folder"] == folder else None
    is_leftover = REMOVED in files or (not copy and (UNDER_WAY in files or not files))
    return Version(folder, files, copy, damage, is_finished=not is_leftover)


def versions(store: Store) -> Iterator[Version]:
    """Yield the versions, newest first. `back` counts these."""
    with store.explaining():
        names = store.listing()
    return (each for each in survey(store, names) if each.is_finished)


def choose(store: Store, back: Any = 0, missing_ok: bool = False) -> Version | None:
    """Find the version to load, or say why there is none."""
    if type(back) is not int or back < 0:
        raise CoreError(f"back={back!r} is not valid. Give 0 for the newest version, 1 for the one before, and so on.")
    with store.explaining():
        names, earlier = store.listing(), None
        while names != earlier:  # another job may have replaced a version while we were looking
            found = []
            for version in (each for each in survey(store, names) if each.is_finished):
                found.append(version)
                if len(found) == back + 1 and version.content:
                    return version
            names, earlier = store.listing(), names
    if back < len(found):
        raise Damaged(found[back].damage)
    if found:
        raise CoreError(f"{store} holds {len(found)} version(s), so back={back} is too far. Save with keep={back + 1}.")
    if MANIFEST in names:
        read_sealed(store, MANIFEST)  # it says what is wrong with it
    with store.explaining():
        store.check_reachable() if not names else None
        if missing_ok:
            return None
        if len(names) == len(data_folders(names)):
            raise CoreError(f"There is no checkpoint at {store}. Give the path that rt.save wrote, or missing_ok=True.")
        inside = [name for name in sorted(names)[-100:] if names[name] is None and _holds_weights(store.listing(name))]
    cure = "Give a folder that rt.save has finished writing, or one with a model's weights."
    cure = f"Did you mean {store.shown(inside[-1]).removeprefix('./')}?" if inside else cure
    raise CoreError(f"{store} is not a checkpoint: it has no {MANIFEST}. {cure}")


def _holds_weights(names: Listing) -> bool:
    return any(name == MANIFEST or name.endswith(".safetensors") for name in names)
