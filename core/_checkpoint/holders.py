"""Which ranks have written which boxes, in a form whose size does not grow with ranks times tensors.

A rank sorts the boxes that it writes into groups: tensors of one shape, of which it writes the same box. A model has
few shapes, so there are few groups, and other ranks have the same ones. A rank's receipt names each by a digest of its
keys. Rank 0 reads a group's keys once, from the index of any rank that has it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from core._checkpoint.manifests import Content
from core._checkpoint.stores import Listing
from core._checkpoint.tensors import Extent, is_whole, overlap
from core._contracts.errors import CoreError
from core._utils.seeds import derive

RANK_FILE = re.compile(r"rank-\d+(-\d+\.(bin|safetensors)|\.json)")
# Equal boxes that follow each other in the first dimension: the first's rank, the step between the ranks, the number of
# boxes, and the first's start and shape.
Run = list[Any]


def index_name(rank: int) -> str:
    return f"rank-{rank}.json"


def group_name(keys: Sequence[str]) -> str:
    return f"{derive(sorted(keys)):x}"


def sizes_digest(sizes: Iterable[tuple[str, int]]) -> int:
    """Sum up files' names and sizes, so that the ranks' digests add up to that of the whole folder."""
    return sum(derive(*each) % 2**32 for each in sizes)


def folder_digests(files: Listing) -> tuple[int, str]:
    """Return the digest of the sizes of a data folder's files, and one that changes when any is written again."""
    found = {name: file for name, file in files.items() if file and RANK_FILE.fullmatch(name)}
    return sizes_digest((name, file.size) for name, file in found.items()), f"{derive(sorted(found.items())):x}"


def merge(receipts: Sequence[Content], indexes: Callable[[list[int]], Iterable[Content]]) -> Content:
    """Join the receipts of all ranks into the manifest's tables. `indexes` reads those of some ranks."""
    boxes: dict[str, list[tuple[int, list[int], list[int]]]] = {}
    first_with: dict[str, int] = {}
    for rank, receipt in enumerate(receipts):
        for group, start, shape in receipt["boxes"]:
            boxes.setdefault(group, []).append((rank, start, shape))
            first_with.setdefault(group, rank)
    suspect = {receipt["not_finite"]: rank for rank, receipt in enumerate(receipts)}
    tensors: dict[str, Content] = {}
    keys_of: dict[str, list[str]] = {}
    for index in indexes(sorted({0, *first_with.values(), *suspect.values()})):
        keys_of |= index["groups"]
        for key, record in index["tensors"].items():
            if not record.get("is_own") and key not in tensors:
                tensors[key] = {name: value for name, value in record.items() if name != "parts"} | {"groups": []}
    for number, group in enumerate(boxes):
        for key in keys_of[group]:
            tensors[key]["groups"].append(number)
    holders = [list(_runs(each)) for each in boxes.values()]
    _check_whole(tensors, holders)
    return {
        "tensors": tensors,
        "holders": holders,
        "not_finite": sorted({key for group in suspect for key in keys_of[group]}),
        "bytes": sum(receipt["bytes"] for receipt in receipts),
        "sizes": sum(receipt["sizes"] for receipt in receipts),
    }


def _runs(boxes: list[tuple[int, list[int], list[int]]]) -> Iterator[Run]:
    run: Run = []
    for rank, start, shape in sorted(boxes, key=lambda each: each[1][::-1]):
        follows = run and start and [start, shape] == [[run[3][0] + run[2] * shape[0], *run[3][1:]], run[4]]
        if follows and (run[2] == 1 or rank == run[0] + run[1] * run[2]):
            run[1:3] = (rank - run[0]) // run[2], run[2] + 1
        else:
            yield from [run] if run else []
            run = [rank, 0, 1, start, shape]
    yield run


def _extent(run: Run) -> Extent:
    _, _, count, start, shape = run
    return start, [size * count if dim == 0 else size for dim, size in enumerate(shape)]


def _check_whole(tensors: Mapping[str, Content], holders: Sequence[Sequence[Run]]) -> None:
    kinds = {(tuple(record["shape"]), tuple(record["groups"])): key for key, record in reversed(list(tensors.items()))}
    for (shape, groups), key in kinds.items():
        extents = [_extent(run) for group in groups for run in holders[group]]
        if not is_whole({"shape": shape, "parts": [{"start": start, "shape": size} for start, size in extents]}):
            raise CoreError(f"The ranks' parts of {key} do not make a whole. Every rank has to save the same objects.")


def ranks_with(runs: Iterable[Run], wanted: Sequence[Extent]) -> set[int]:
    """Find the ranks that have written a part of any of the `wanted` boxes."""
    found: set[int] = set()
    for run in runs:
        rank, step, _, start, shape = run
        for first, size in filter(None, (overlap(_extent(run), each) for each in wanted)):
            ends = (first[0] - start[0], first[0] + size[0] - 1 - start[0]) if start else (0, 0)
            low, high = (each // (shape or [1])[0] for each in ends)
            found.update(rank + step * at for at in range(low, high + 1))
    return found
