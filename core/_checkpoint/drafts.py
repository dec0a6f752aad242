"""The order of steps that makes a save atomic, also beside another job and on a store that cannot rename or lock.

A save cannot tell what a killed one has left from the work of a live one, so it empties every earlier folder that is
not finished. It marks that folder first, and then looks again whether it is finished. The folder's owner finishes it
first, and then looks for the mark. So one of the two always sees the other. A version is only ever removed by a save
that has committed a later one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from datetime import datetime, timezone
from functools import partial

from attrs import define, field

from core._checkpoint.formats import damage_of
from core._checkpoint.holders import folder_digests
from core._checkpoint.manifests import MANIFEST, Content, sealed
from core._checkpoint.stores import Store
from core._checkpoint.versions import (
    REMOVED,
    UNDER_WAY,
    Version,
    data_folders,
    number_in,
    order_of,
    survey,
    top_manifest,
)
from core._contracts.errors import CoreError, warn

FAILED = "failed"  # holds the reason why rank 0 has given a background save up
TAKEN = "Another job is saving to this path, and has removed this save's files. Give each job a path of its own."
# How a message begins if the store has failed at the step that decides. It must not say that nothing was saved.
UNCONFIRMED = "It is unknown whether this save or the one before it is the newest at"
# A version whose files have changed since its save is read again up to this size. A larger one does not count as whole.
_MOST_CHECKED_BYTES = 2**30


def begin(store: Store) -> tuple[str, bool]:
    """Make the data folder of a new save, on rank 0. Returns its name, and whether the path itself is new."""
    with store.explaining():
        if store.is_file():
            raise CoreError(f"{store} is a file, and a checkpoint is a folder. Choose another path, or remove it.")
        if not (names := store.listing()):
            store.check_reachable()
        numbers = [number_in(folder) or 0 for folder in data_folders(names)]
        top = top_manifest(store, names)
        if MANIFEST in names and not top and not numbers:
            raise CoreError(
                f"{store.shown(MANIFEST)} was not written by rt.save, and is left alone. Choose another folder."
            )
        folder = f"data-{max([top['number'] if top else 0, *numbers]) + 1:06}-{os.urandom(4).hex()}"
        draft = Draft(store, folder, store.make_folder(folder))
    try:
        with draft.writing():
            store.write(f"{folder}/{UNDER_WAY}", [])
    except CoreError:
        draft.abandon()
        raise
    return folder, draft.is_first


@define
class Draft:
    """A save under way. Its data goes into a new folder, which is a version once it is finished.

    Attributes:
        is_first: This save has made the path itself.
        may_count: The folder may be finished, so it has to stay.
    """

    store: Store
    folder: str
    is_first: bool = False
    may_count: bool = False
    _versions: list[Version] = field(factory=list)  # the earlier ones, newest first
    _emptied: list[str] = field(factory=list)

    def look(self, name: str) -> bytes | None:
        """Read a file of the folder, if it is there."""
        with self.store.explaining(), contextlib.suppress(FileNotFoundError):
            return self.store.read(f"{self.folder}/{name}")
        return None

    def check_seen(self) -> None:
        """Stop if this rank does not see the folder that rank 0 has made."""
        if self.look(UNDER_WAY) is None:
            raise CoreError(
                f"It does not see the folder {self.store.shown(self.folder)} that rank 0 has made. Save to a URL or a "
                "folder that all machines share, and to which no other job is saving."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explain the errors of writing into the data folder. If that has vanished, another job has removed it."""
        with self.store.explaining():
            try:
                yield
            except FileNotFoundError as error:
                raise CoreError(TAKEN) from error

    def make_room(self) -> None:
        """Read the earlier versions, and empty the folders of killed saves, which may have filled the disk."""
        with self.store.explaining():
            self.store.wait_for(self._make_room)

    def _make_room(self) -> None:
        for each in survey(self.store, self.store.listing()):
            if order_of(each.folder) >= order_of(self.folder):
                continue
            if each.is_finished:
                self._versions.append(each)
                self._mend_manifest(each)
            elif self.store.is_link(each.folder) or not each.files or self._empty(each.folder, is_version=False):
                self._emptied.append(each.folder)

    def _mend_manifest(self, version: Version) -> None:
        """Copy the top manifest into its folder before it is replaced. Format 1 has none there."""
        if version.damage and version.content and version.files and not self.store.is_link(version.folder):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                if version.folder.encode() in (data := self.store.read(MANIFEST))[:200]:
                    self.store.remove([f"{version.folder}/{MANIFEST}"])
                    self.store.write(f"{version.folder}/{MANIFEST}", [data])

    def _empty(self, folder: str, is_version: bool) -> bool:
        """Remove all but a folder's marks, and return whether that was done. One that has just been finished stays."""
        store = self.store
        try:
            store.write(f"{folder}/{REMOVED}", [], is_synced=False)
        except OSError as error:  # on a full disk no live save would get through either, but a version needs the mark
            if is_version and not isinstance(error, FileExistsError | FileNotFoundError):
                raise
        names = store.listing(folder)
        if not is_version and UNDER_WAY not in names and MANIFEST in names:
            return False
        store.remove([f"{folder}/{MANIFEST}"])
        store.remove(f"{folder}/{name}" for name in names if names[name] and name not in (MANIFEST, UNDER_WAY, REMOVED))
        return True

    def _remove(self, folder: str, is_version: bool) -> None:
        if self.store.is_link(folder):
            self.store.remove([folder])
        elif not self.store.listing(folder) or self._empty(folder, is_version):
            self.store.remove([f"{folder}/{UNDER_WAY}"])
            self.store.remove([f"{folder}/{REMOVED}"])
            self.store.remove_folder(folder)

    def commit(self, content: Content, keep: int | None, doubted: Collection[str]) -> None:
        """Finish the folder, and remove the versions beyond `keep`. The `doubted` ones may be damaged."""
        store, readable = self.store, [each.content for each in self._versions if each.content]
        _check_finite(content, readable)
        keep = keep or (readable[0].get("keep", len(readable)) if readable else 1)
        with self.writing():
            sizes, stamps = folder_digests(names := store.listing(self.folder))
            if REMOVED in names or UNDER_WAY not in names:
                raise CoreError(TAKEN)
            if sizes != content["sizes"]:
                raise CoreError(
                    f"It does not see the files in {store.shown(self.folder)} as the ranks wrote them. Save to storage "
                    "that all machines share, and to which no other job is saving."
                )
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            about = {"folder": self.folder, "number": number_in(self.folder), "time": now, "keep": keep}
            store.write(f"{self.folder}/{MANIFEST}", [manifest := sealed(about | content | {"stamps": stamps})])
            store.remove(f"{self.folder}/{name}" for name in names if name.startswith("receipt-"))
            # A job that marks the folder later removes the manifest before any data, so no reader finds it alone.
            if self.look(REMOVED) is not None:
                raise CoreError(TAKEN)
        self._finish()
        try:
            with store.explaining():
                store.wait_for(partial(self._replace_earlier, manifest, keep, doubted))
        except CoreError as error:
            warn(f"The checkpoint at {store} is whole, but what is older there could not be replaced. {error}")

    def _finish(self) -> None:
        """Make the folder a version. A store may have done a request though it reports a failure, so look again."""
        store, failure, self.may_count = self.store, CoreError(TAKEN), True
        try:
            with store.explaining():
                store.remove([f"{self.folder}/{UNDER_WAY}"])
                store.sync(self.folder)
        except CoreError as error:
            failure = error
        try:
            with store.explaining():
                names = store.listing(self.folder)
        except CoreError as error:
            raise CoreError(f"{UNCONFIRMED} {store}. {error}") from error.__cause__
        if UNDER_WAY in names or REMOVED in names or folder_digests(names)[0] == 0 or MANIFEST not in names:
            self.may_count = False
            raise failure

    def _replace_earlier(self, manifest: bytes, keep: int, doubted: Collection[str]) -> None:
        """Remove what lies behind `keep` whole versions. One without a manifest may be anything, and so it stays."""
        with contextlib.suppress(FileExistsError):  # another job was quicker
            self.store.remove([MANIFEST])
            self.store.write(MANIFEST, [manifest], is_synced=False)
        kept = 1
        for version in (each for each in self._versions if each.content):
            if kept >= keep:
                self._remove(version.folder, is_version=True)
            else:
                kept += self._is_whole(version, version.folder in doubted)
        for folder in self._emptied:
            self._remove(folder, is_version=False)

    def _is_whole(self, version: Version, is_doubted: bool) -> bool:
        stamps = (version.content or {}).get("stamps")  # earlier formats have none
        has_changed = is_doubted or stamps not in (None, folder_digests(version.files)[1])
        is_small = sum(each.size for each in version.files.values() if each) <= _MOST_CHECKED_BYTES
        if has_changed and not is_small:
            return False
        return damage_of(self.store, version, fully=is_small and (has_changed or not stamps)) is None

    def abandon(self, reason: str | None = None) -> None:
        """Remove what this save has written. A `reason` is left for the ranks that watch the folder."""
        with contextlib.suppress(Exception):  # the store may be what has failed
            if reason:
                self._empty(self.folder, is_version=False) if not self.may_count else None
                self.store.write(f"{self.folder}/{FAILED}", [reason.encode(errors="replace")], is_synced=False)
            elif not self.may_count:
                self._remove(self.folder, is_version=self.look(UNDER_WAY) is None)
                self.store.remove_folder("") if self.is_first else None


def _check_finite(content: Content, earlier: list[Content]) -> None:
    """Refuse numbers that have broken since the newest version, which this one would push out sooner or later."""
    if earlier and (broken := sorted(set(content["not_finite"]) - set(earlier[0].get("not_finite", ())))):
        others = f" and {len(broken) - 1} more" * (len(broken) > 1)
        raise CoreError(
            f"There are NaN or infinite numbers in {broken[0]}{others}, and this save would replace a version that has "
            "none there. Resume from that one. To keep this state for a closer look, save it to a new path."
        )
