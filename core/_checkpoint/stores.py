"""Where a checkpoint lies: in a folder of this machine, or at any URL that fsspec has a driver for."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import reprlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import numpy.typing

from core._checkpoint.transfers import in_threads
from core._contracts.errors import CoreError, describe

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)(://|::)")
Bytes = numpy.typing.NDArray[numpy.uint8]
Listing = dict[str, int | None]  # the size of each file in a folder, and `None` for each folder


def open_store(path: Any) -> Store:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CoreError(f"{reprlib.repr(path)} is no path. Give the checkpoint's path first, and then the state.")
    text = os.fsdecode(path)
    if found := _URL.match(text.strip()):
        scheme, rest = found[1].lower(), text.strip()[found.end(1) :]
        return Folder(rest[3:], text) if scheme in ("file", "local") else _Remote(scheme + rest.rstrip("/"))
    if not isinstance(path, str) and (found := re.match(r"([a-z][a-z0-9]+):/", text)):
        raise CoreError(f"pathlib has turned a URL into {text!r}. Give it as a string: '{found[1]}://...'.")
    return Folder(text, text)


class Store:
    """Names are relative to its path. What is not there raises `FileNotFoundError`, or has an empty listing."""

    file_bytes = 256 * 2**20  # the size of a data file
    threads = 4

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written

    def shown(self, name: str) -> str:
        return f"{self._written.rstrip('/')}/{name}".rstrip("/")

    def is_file(self) -> bool:
        raise NotImplementedError

    def size(self) -> int:
        """Return the size of the store's own path, if that is a file."""
        raise NotImplementedError

    def listing(self, folder: str = "") -> Listing:
        raise NotImplementedError

    def read(self, name: str) -> bytes:
        raise NotImplementedError

    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        raise NotImplementedError

    def make_folder(self, name: str) -> None:
        raise NotImplementedError

    def make_parent(self) -> None:
        """Make the folder above the store's own path, which is to be a file."""

    def creating(self, name: str, is_synced: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Open a file to write to. It appears whole, or stays as it was. If it `is_synced`, it outlasts a power cut."""
        raise NotImplementedError

    def write(self, name: str, chunks: Iterable[Any], is_synced: bool = True) -> None:
        with self.creating(name, is_synced) as file:
            for chunk in chunks:
                file.write(chunk)

    def forget(self) -> None:
        """Let go of what reading has mapped."""

    def remove(self, names: Iterable[str]) -> None:
        """Files, and folders with all that is in them. What has gone already is no error."""
        raise NotImplementedError

    def check_reachable(self) -> None:
        """Stop if the store cannot be reached, so that an empty path is not taken for a missing checkpoint."""

    def cure(self, error: Exception) -> str:
        raise NotImplementedError

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the driver's errors into ours, with a cure. Use it around calls of this store, and nothing else."""
        try:
            yield
        except CoreError:
            raise
        except Exception as error:
            raise CoreError(f"{describe(error).rstrip('.')}. {self.cure(error)}") from error


class Folder(Store):
    def __init__(self, path: str | Path, written: str) -> None:
        super().__init__(written)
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._mapped: dict[str, Bytes] = {}

    def is_file(self) -> bool:
        return self.path.is_file()

    def size(self) -> int:
        return self.path.stat().st_size

    def listing(self, folder: str = "") -> Listing:
        found: Listing = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path / folder) as entries:
            for each in entries:
                with contextlib.suppress(FileNotFoundError):
                    found[each.name] = None if each.is_dir() else each.stat().st_size
        return found

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        """Map the file with torch.

        Python's mmap keeps a descriptor open, and thousands of ranks may each have a file.
        """
        import torch

        if name not in self._mapped:
            with (self.path / name).open("rb") as file:
                path, whole = f"/dev/fd/{file.fileno()}", os.fstat(file.fileno()).st_size
                self._mapped[name] = torch.from_file(path, False, whole, dtype=torch.uint8, device="cpu").numpy()
        return self._mapped[name][offset : offset + size]

    def make_folder(self, name: str) -> None:
        (self.path / name).mkdir(parents=True, exist_ok=True)

    def make_parent(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def forget(self) -> None:
        self._mapped.clear()

    @contextlib.contextmanager
    def creating(self, name: str, is_synced: bool = True) -> Iterator[Any]:
        target = self.path / name
        draft = target.with_name(f".{target.name}.{os.urandom(8).hex()}.part")
        try:
            with draft.open("xb") as file:
                yield file
                if is_synced:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        if is_synced:
            sync_folder(target.parent)

    def remove(self, names: Iterable[str]) -> None:
        for path in (self.path / name for name in names):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def cure(self, error: Exception) -> str:
        if "No space" in str(error) or "quota" in str(error):
            return "A save needs room for the old and the new checkpoint."
        return "Choose a folder that can be read and written to."


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


class _Remote(Store):
    file_bytes = 32 * 2**20  # one request writes it, so a killed save leaves no upload that a listing would not show
    threads = 8

    def __init__(self, url: str) -> None:
        import fsspec

        super().__init__(url)
        try:
            self._fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise CoreError(
                f"{url} has no driver here ({str(error).rstrip('.')}). Check the URL, and install fsspec's driver for "
                "it; in a clone of core, `pip install '.[s3]'` or '.[gcs]' does that."
            ) from error
        except Exception as error:
            raise CoreError(f"{url} cannot be opened: {describe(error).rstrip('.')}. {self.cure(error)}") from error
        self._has_buckets = hasattr(self._fs, "split_path")

    def _at(self, name: str) -> str:
        """Return a name's full path, and drop the driver's cache, since another rank or job may have changed it."""
        self._fs.invalidate_cache()
        return f"{self._root.rstrip('/')}/{name}".rstrip("/")

    def is_file(self) -> bool:
        try:
            return bool(self._fs.info(self._at(""))["type"] == "file")
        except FileNotFoundError:
            return False

    def size(self) -> int:
        return int(self._fs.size(self._at("")))

    def listing(self, folder: str = "") -> Listing:
        try:
            entries = self._fs.ls(path := self._at(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {
            each["name"].rstrip("/").rpartition("/")[2]: each["size"] if each["type"] == "file" else None
            for each in entries
            if each["name"].strip("/") != path.strip("/")
        }

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._at(name)))

    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        data = self._fs.cat_file(self._at(name), start=offset, end=offset + size) if size else b""
        return numpy.frombuffer(bytearray(data), numpy.uint8)

    def make_folder(self, name: str) -> None:
        """Make a folder, except in a store of buckets, which has none and whose driver would make the bucket."""
        if not self._has_buckets:
            self._fs.makedirs(self._at(name), exist_ok=True)

    @contextlib.contextmanager
    def creating(self, name: str, is_synced: bool = True) -> Iterator[Any]:
        with self._fs.open(self._at(name), "wb", autocommit=False) as file:
            try:
                yield file
            except BaseException:
                file.discard()
                raise
        file.commit()

    def write(self, name: str, chunks: Iterable[Any], is_synced: bool = True) -> None:
        rest, start, size = iter(chunks), list[Any](), 0
        while self._has_buckets and size <= self.file_bytes:
            if (chunk := next(rest, None)) is None:
                self._fs.pipe_file(self._at(name), b"".join(start))
                return
            start.append(chunk)
            size += len(chunk)
        super().write(name, itertools.chain(start, rest))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            inside = self.listing(name)
            self.remove(f"{name}/{each}" for each, size in inside.items() if size is None)
            files = [self._at(f"{name}/{each}") for each, size in inside.items() if size is not None]
            with contextlib.suppress(FileNotFoundError):
                in_threads(self._remove_file, files, self.threads)
                if not self._has_buckets and self._fs.isdir(self._at(name)):
                    self._fs.rmdir(self._at(name))
                else:  # some servers go on listing a folder that has been emptied
                    self._remove_file(self._at(name))

    def _remove_file(self, path: str) -> None:
        """Remove one file by its exact name. The drivers' `rm` would take a `*` or a `[` in it for a pattern."""
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def check_reachable(self) -> None:
        if self._has_buckets:
            try:
                self._fs.ls(bucket := self._fs.split_path(self._at(""))[0])
            except FileNotFoundError:
                raise CoreError(
                    f"There is no bucket {bucket!r}. Check its name and the endpoint, or make it."
                ) from None

    def cure(self, error: Exception) -> str:
        if isinstance(error, PermissionError) or "credential" in describe(error).lower():
            return "Give the store's library credentials that may list, read, write and delete at this path."
        return "Check that the store is up, and that its library is given the right endpoint."
