"""Any URL that fsspec has a driver for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy

from core._checkpoint.stores.base import File, Listing, Store, bounded
from core._checkpoint.transfers import Bytes
from core._contracts.errors import CoreError, describe

_REFUSAL = re.compile(r"permission|forbidden|denied|credential|unauthori[sz]ed", re.IGNORECASE)


class Remote(Store):
    file_bytes = 32 * 2**20  # one request writes it, so a killed save leaves no upload that a listing would not show
    threads = 8

    def __init__(self, url: str, timeout: float | None) -> None:
        import fsspec

        super().__init__(url, timeout)
        with self.explaining():
            try:
                self._fs, self._root = fsspec.url_to_fs(url)
            except (ImportError, ValueError) as error:
                raise CoreError(
                    f"{url} has no driver here ({str(error).rstrip('.')}). Check the URL, and install fsspec's driver "
                    "for it; in a clone of core, `pip install '.[s3]'` or '.[gcs]' does that."
                ) from error
        self._has_buckets = hasattr(self._fs, "split_path")

    def _at(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}".rstrip("/")

    def _uncached(self, name: str) -> str:
        """Return a full path, and have the driver forget what it knew of it, which another job may have changed."""
        self._fs.invalidate_cache(self._at(name))
        return self._at(name)

    @bounded
    def is_file(self) -> bool:
        try:
            return bool(self._fs.info(self._uncached(""))["type"] == "file")
        except OSError as error:  # rights to what is under a prefix do not cover the prefix's own name
            if isinstance(error, FileNotFoundError) or _REFUSAL.search(describe(error)):
                return False
            raise

    @bounded
    def size(self, name: str) -> int:
        return int(self._fs.size(self._at(name)))

    @bounded
    def listing(self, folder: str = "") -> Listing:
        try:
            entries = self._fs.ls(path := self._uncached(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {
            each["name"].rstrip("/").rpartition("/")[2]: _file(each) if each["type"] == "file" else None
            for each in entries
            if each["name"].strip("/") != path.strip("/")
        }

    @bounded
    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._uncached(name)))

    @bounded
    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        data = self._fs.cat_file(self._at(name), start=offset, end=offset + size) if size else b""
        return numpy.frombuffer(bytearray(data), numpy.uint8)

    @bounded
    def make_folder(self, name: str) -> bool:
        """Make a folder, except in a store of buckets, which needs none and whose driver would make the bucket."""
        if not self._has_buckets:
            self._fs.makedirs(self._at(name), exist_ok=True)
        return False

    def creating(self, name: str, is_synced: bool = True) -> contextlib.AbstractContextManager[Any]:
        file: contextlib.AbstractContextManager[Any] = self._fs.open(self._at(name), "wb")
        return file

    def write(self, name: str, chunks: Iterable[Any], is_synced: bool = True) -> None:
        rest, start, size = iter(chunks), list[Any](), 0
        while self._has_buckets and size <= self.file_bytes:
            if (chunk := next(rest, None)) is None:
                self.wait_for(functools.partial(self._fs.pipe_file, self._at(name), b"".join(start)))
                return
            start.append(chunk)
            size += len(chunk)
        super().write(name, itertools.chain(start, rest))

    def move(self, name: str, target: str) -> None:
        self._fs.cp_file(self._uncached(name), self._uncached(target))
        self.remove([name])

    @bounded
    def _remove_file(self, name: str) -> None:
        """Remove one file by its exact name. The drivers' `rm` would take a `*` or a `[` in it for a pattern."""
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def remove_folder(self, name: str) -> None:
        """Ask in both ways. Some servers keep an object for a folder, some a real one, and most nothing."""
        for remove in (self._fs.rm_file, self._fs.rmdir) if self._has_buckets else (self._fs.rmdir,):
            with contextlib.suppress(Exception):
                self.wait_for(functools.partial(remove, self._at(name)))

    @bounded
    def check_reachable(self) -> None:
        """Ask for the bucket. Rights that are limited to a prefix get a refusal, which shows that it exists."""
        try:
            self._fs.info(bucket := self._fs.split_path(self._at(""))[0]) if self._has_buckets else None
        except FileNotFoundError:
            raise CoreError(f"There is no bucket {bucket!r}. Check its name and the endpoint, or make it.") from None
        except OSError as error:
            if not _REFUSAL.search(describe(error)):
                raise

    def cure(self, error: Exception) -> str:
        if _REFUSAL.search(describe(error)):
            return "Give the store's library credentials that may list, read, write and delete at this path."
        return "Check that the store is up, and that its library is given the right endpoint."


def _file(about: dict[str, Any]) -> File:
    stamps = (about.get(key) for key in ("ETag", "etag", "generation", "mtime", "created"))
    return File(about["size"], str(next(filter(None, stamps), "")))
