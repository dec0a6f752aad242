"""A folder of this machine, which may be a network's or a mounted bucket."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from core._checkpoint.stores.base import File, Listing, Store, bounded
from core._checkpoint.transfers import Bytes

T = TypeVar("T")


class Folder(Store):
    def __init__(self, path: str | Path, written: str, timeout: float | None = None) -> None:
        super().__init__(written, timeout)
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._mapped: dict[str, Bytes] = {}

    def _afresh(self, name: str, look: Callable[[Path], T]) -> T:
        """Look twice for what is missing. NFS remembers a missing name, until the folder that lacked it is opened."""
        try:
            return look(self.path / name)
        except FileNotFoundError:
            for folder in reversed((self.path / name).parents):
                with contextlib.suppress(OSError):
                    os.scandir(folder).close()
        return look(self.path / name)

    @bounded
    def is_file(self) -> bool:
        return self.path.is_file()

    @bounded
    def is_link(self, name: str) -> bool:
        return (self.path / name).is_symlink()

    @bounded
    def size(self, name: str) -> int:
        return self._afresh(name, os.stat).st_size

    @bounded
    def listing(self, folder: str = "") -> Listing:
        found: Listing = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._afresh(folder, os.scandir) as entries:
            for each in entries:
                with contextlib.suppress(FileNotFoundError):
                    about = each.stat()
                    found[each.name] = None if each.is_dir() else File(about.st_size, str(about.st_mtime_ns))
        return found

    @bounded
    def read(self, name: str) -> bytes:
        return self._afresh(name, Path.read_bytes)

    def read_range(self, name: str, offset: int, size: int) -> Bytes:
        if (whole := self._mapped.get(name)) is None:
            whole = self._mapped[name] = self.wait_for(functools.partial(self._afresh, name, _mapped))
        return whole[offset : offset + size]

    @bounded
    def make_folder(self, name: str) -> bool:
        is_new = not self.path.exists()
        (self.path / name).mkdir(parents=True, exist_ok=True)
        _sync_folder(self.path.parent if is_new else self.path)
        return is_new

    def forget(self) -> None:
        self._mapped.clear()

    @contextlib.contextmanager
    def creating(self, name: str, is_synced: bool = True) -> Iterator[Any]:
        with (self.path / name).open("xb") as file:
            yield file
            if is_synced:
                file.flush()
                os.fsync(file.fileno())
        if is_synced:
            _sync_folder((self.path / name).parent)

    @bounded
    def sync(self, folder: str) -> None:
        _sync_folder(self.path / folder)

    def move(self, name: str, target: str) -> None:
        try:
            os.replace(self.path / name, self.path / target)
        except OSError:  # a mounted bucket may rename nothing
            self.remove([target])
            shutil.copyfile(self.path / name, self.path / target)
            self.remove([name])

    @bounded
    def _remove_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    @bounded
    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).rmdir()

    def cure(self, error: Exception) -> str:
        return "Choose a folder that can be read and written to."


def _mapped(path: Path) -> Bytes:
    """Map a file with torch. Python's mmap keeps a descriptor open, and thousands of ranks may each have a file."""
    import torch

    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return torch.from_file(f"/dev/fd/{file.fileno()}", False, size, dtype=torch.uint8, device="cpu").numpy()


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # some network file systems cannot
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        os.fsync(descriptor)
