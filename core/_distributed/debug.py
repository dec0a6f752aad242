"""With `debug`, the ranks compare each collective call before they make it."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from core._contracts.errors import PACKAGE_FOLDER, CoreError
from core._contracts.values import Group
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._utils.trees import map_tree


def outline(tree: Any, free_dim: int | None = None) -> str:
    """Describe a tree's structure, dtypes and shapes, without the length of a dimension that may differ."""

    def leaf(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _Word("number" if isinstance(value, numbers.Number) else type(value).__name__)
        sizes = list(map(str, value.shape))
        if free_dim is not None and -len(sizes) <= free_dim < len(sizes):
            sizes[free_dim] = "*"
        return _Word(f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}]")

    def ordered(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: ordered(part[key]) for key in sorted(part, key=repr)}
        return list(map(ordered, part)) if isinstance(part, list | tuple) else part

    return repr(ordered(map_tree(leaf, tree)))


class _Word(str):
    def __repr__(self) -> str:
        return str(self)


class CheckedCommunicator(Communicator):
    """Also checks the runtime's own exchanges, so that whatever a rank sends first is a check."""

    def __init__(self, plain: Communicator) -> None:
        super().__init__(plain.strategy, plain.group)
        self._plain = plain

    def among(self, group: Group) -> Communicator:
        return CheckedCommunicator(self._plain.among(group))

    def announce(
        self, call: str, group: Group | None = None, tree: Any = None, free_dim: int | None = None, /, **options: Any
    ) -> None:
        words = [outline(tree, free_dim)] * (tree is not None) + [
            f"{key}={'' if each is ... else repr(each)}" for key, each in options.items()
        ]
        self._agree(f"{call}({', '.join(words)})", group)

    def _agree(self, call: str, group: Group | None = None) -> None:
        if isinstance(group, Group) and self.rank not in group.ranks:
            return
        group = group if isinstance(group, Group) else None
        rows = gather_objects(self._plain, (call, users_line()), group)
        if len({each for each, _ in rows}) > 1:
            ranks_of: dict[tuple[str, str], list[int]] = {}
            members = group or self.group
            for rank, row in zip(members.ranks if members else range(self.world_size), rows, strict=True):
                ranks_of.setdefault(row, []).append(rank)
            labels = [
                f"rank {', '.join(map(str, ranks[:4]))}{', ...' * (len(ranks) > 4)}" for ranks in ranks_of.values()
            ]
            widths = max(map(len, labels)), max(len(each) for each, _ in ranks_of)
            lines = [
                f"  {label:{widths[0]}}  {each:{widths[1]}}  at {line}"
                for label, (each, line) in zip(labels, ranks_of, strict=True)
            ]
            cure = "Every rank has to make the same calls in the same order, with the same shapes and dtypes."
            raise CoreError("\n".join(["The ranks make different collective calls:", *lines, cure]))

    def gather(self, flat: Tensor, group: Group | None) -> Tensor:
        self._agree(f"an exchange of {outline(flat)}", group)
        return super().gather(flat, group)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        self._agree(f"an exchange of {len(data)} bytes")
        return super().gather_bytes(data)

    def reduce(self, flat: Tensor, op: str, group: Group | None) -> Tensor:
        self._agree(f"a {op} of {outline(flat)}", group)
        return super().reduce(flat, op, group)

    def broadcast(self, flat: Tensor, src: int, group: Group | None) -> Tensor:
        self._agree(f"a copy of rank {src}'s {outline(flat)}", group)
        return super().broadcast(flat, src, group)


def users_frames() -> Iterator[FrameType]:
    """Yield the running frames that are neither ours nor torch's, the innermost first."""
    frame: FrameType | None = sys._getframe()
    libraries = (PACKAGE_FOLDER, *sys.modules["torch"].__path__, sys.modules["contextlib"].__file__ or "<", "<")
    while frame:
        if not frame.f_code.co_filename.startswith(libraries):
            yield frame
        frame = frame.f_back


def users_line() -> str:
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in users_frames()), "the script's end")
