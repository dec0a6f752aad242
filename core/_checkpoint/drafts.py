"""The order of steps that makes a save atomic, also beside another job and on a store that cannot rename or lock.

A save cannot tell what a killed one has left from the work of a live one, so it removes any incomplete folder. It marks
that folder first, and then looks again for its manifest. The folder's owner writes the manifest first, and then looks
for the mark and for its files. So one of the two always sees the other. A complete version is only ever removed by a
save that has committed a later one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone

from attrs import define

from core._checkpoint.manifests import DATA, FORMAT, MANIFEST, Content, order_of, read_manifest, sealed, survey
from core._checkpoint.stores import Folder, Store, sync_folder
from core._contracts.errors import CoreError, warn

_MARK = "removed"
# It is in a data folder until the commit. It is empty, or holds the reason why rank 0 has given the save up.
UNDER_WAY = "saving"
_UNFINISHED = re.compile(rf"\.{re.escape(MANIFEST)}\.[0-9a-f]{{16}}\.part")
TAKEN = "Another job is saving to this path, and has removed this save's files. Give each job a path of its own."


@define
class Draft:
    """A save under way. Its data goes into a new folder, and counts once a manifest names it.

    Attributes:
        is_first: There is no folder yet on this machine. It is built beside its place, so that it appears whole.
        may_count: The top manifest has been sent. A store may have taken it though it reports a failure.
    """

    target: Store
    folder: str
    is_first: bool
    may_count: bool = False
    _knows_top: bool = False

    @classmethod
    def begin(cls, target: Store) -> Draft:
        with target.explaining():
            if target.is_file():
                raise CoreError(f"{target} is a file, and a checkpoint is a folder. Choose another path, or remove it.")
            if not (names := target.listing()):
                target.check_reachable()
            if (
                MANIFEST in names
                and not any(map(DATA.fullmatch, names))
                and FORMAT not in str(target.read(MANIFEST)[:99])
            ):
                raise CoreError(
                    f"{target.shown(MANIFEST)} was not written by rt.save, and is left alone. Choose another folder."
                )
            draft = cls(target, f"data-{os.urandom(8).hex()}", isinstance(target, Folder) and not target.path.exists())
            draft.store.make_folder(draft.folder)
        with draft.writing():
            draft.store.write(f"{draft.folder}/{UNDER_WAY}", [], is_synced=False)
        return draft

    def check_seen(self) -> None:
        """Stop if this rank does not see the folder that rank 0 has made."""
        with self.store.explaining():
            if UNDER_WAY not in self.store.listing(self.folder):
                raise CoreError(
                    f"It does not see the folder {self.store.shown(self.folder)} that rank 0 has made. Save to a URL "
                    "or a folder that all machines share, and to which no other job is saving."
                )

    def is_newest(self) -> bool:
        top = read_manifest(self.target)
        return top is not None and top["folder"] == self.folder

    @property
    def store(self) -> Store:
        """Where its folder lies."""
        if not (self.is_first and isinstance(self.target, Folder)):
            return self.target
        beside = self.target.path.with_name(f".{self.target.path.name}.{self.folder}")
        return Folder(beside, str(beside))

    def make_room(self) -> None:
        """Remove what killed saves have left, which may have filled the disk."""
        self._sweep_beside()
        with contextlib.suppress(CoreError):  # which data a damaged or newer manifest needs is unknown
            top = read_manifest(self.target)
            with self.target.explaining():
                if top and (names := self.target.listing(top["folder"])) and MANIFEST not in names:
                    self._adopt(top)
                self.target.remove([name for name in self.target.listing() if _UNFINISHED.fullmatch(name)])
            self._sweep_incomplete(top and top["folder"])
            self._knows_top = True

    def _adopt(self, top: Content) -> None:
        """Copy the top manifest into its data folder, which in format 1 has none.

        Skip a version that is being removed.
        """
        if not any(order_of(each) > order_of(top) for each in survey(self.target)[0]):
            data = self.target.read(MANIFEST)
            if top["folder"].encode() in data[:200]:
                self.target.write(f"{top['folder']}/{MANIFEST}", [data])

    def _sweep_incomplete(self, spared: object) -> None:
        store = self.target
        for folder in set(survey(store)[1]) - {self.folder, spared}:
            with store.explaining(), contextlib.suppress(FileNotFoundError):
                with contextlib.suppress(OSError):  # the disk may be full, which no live save would get through either
                    store.write(f"{folder}/{_MARK}", [])
                if MANIFEST not in (names := store.listing(folder)):
                    store.remove([*(f"{folder}/{name}" for name in names if name != _MARK), f"{folder}/{_MARK}"])
                    store.remove([] if store.listing(folder) else [folder])

    def _sweep_beside(self) -> None:
        if isinstance(self.target, Folder) and os.access(parent := self.target.path.parent, os.R_OK):
            prefix, outer = f".{self.target.path.name}.", Folder(parent, str(parent))
            for name in os.listdir(parent):
                if (
                    name.startswith(prefix)
                    and DATA.fullmatch(folder := name.removeprefix(prefix))
                    and folder != self.folder
                ):
                    with contextlib.suppress(OSError):  # once it has another name, its owner cannot put it in place
                        os.rename(parent / name, parent / (gone := f"{prefix}data-{os.urandom(8).hex()}"))
                        outer.remove([gone])

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explain the errors of writing into the data folder. If that has vanished, another job has removed it."""
        with self.store.explaining():
            try:
                yield
            except FileNotFoundError as error:
                raise CoreError(TAKEN) from error

    def commit(self, content: Content, keep: int) -> None:
        store, now = self.store, datetime.now(timezone.utc).isoformat(timespec="seconds")
        content = {"folder": self.folder, "number": self._last_number() + 1, "time": now, **content}
        with self.writing():
            store.write(f"{self.folder}/{MANIFEST}", [manifest := sealed(content)])
            if _MARK in store.listing(self.folder):
                raise CoreError(TAKEN)
            names = store.listing(self.folder)
            for name, record in content["files"].items():
                if names.get(name) != record["bytes"]:
                    raise CoreError(
                        f"It does not see {store.shown(f'{self.folder}/{name}')} as a rank wrote it. Save to storage "
                        "that all machines share, and to which no other job is saving."
                    )
            self.may_count = True
            store.write(MANIFEST, [manifest])
            self._put_in_place()
        try:
            with self.target.explaining():
                self.target.remove([f"{self.folder}/{name}" for name in names.keys() - {MANIFEST, *content["files"]}])
            self._sweep_older(content, keep)
            if not self._knows_top:
                self._sweep_incomplete(None)
        except CoreError as error:
            warn(f"The checkpoint at {self.target} is whole, but older data there could not be removed. {error}")

    def _last_number(self) -> int:
        numbers = [each["number"] for each in survey(self.target)[0]]
        with contextlib.suppress(CoreError):
            numbers.append((read_manifest(self.target) or {"number": 0})["number"])
        return int(max(numbers, default=0))

    def _put_in_place(self) -> None:
        if self.is_first and isinstance(self.target, Folder) and isinstance(store := self.store, Folder):
            try:
                os.rename(store.path, self.target.path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
                raise CoreError(TAKEN) from None
            sync_folder(self.target.path.parent)

    def _sweep_older(self, content: Content, keep: int) -> None:
        older = [each for each in survey(self.target)[0] if order_of(each) < order_of(content)]
        with self.target.explaining():
            for each in older[keep - 1 :]:
                self.target.remove([f"{each['folder']}/{MANIFEST}", each["folder"]])

    def abandon(self, reason: str | None = None) -> None:
        """Remove what this save has written.

        A `reason` is left for the ranks that watch the folder, until the next save.
        """
        store, folder = self.store, self.folder
        with contextlib.suppress(Exception):  # the store may be what has failed
            if reason is None and self.is_first:
                store.remove([""])
            elif not self.may_count:
                # A rank whose unfinished file went away would blame another job.
                data = [f"{folder}/{name}" for name in store.listing(folder) if name.endswith(".bin")]
                store.remove([f"{folder}/{MANIFEST}", *(data if reason else [folder])])
        with contextlib.suppress(Exception):
            if reason:
                store.write(f"{folder}/{UNDER_WAY}", [reason.encode(errors="replace")], is_synced=False)
