"""Match a `backward`, a `mean` or a `gather_samples` to the batch that it is about."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from attrs import define, field, frozen

from core._contracts.errors import CoreError, warn
from core._distributed.communicator import Communicator
from core._distributed.layout import Groups

_CURE = "Use each batch before you fetch the next, from one loader at a time, or set drop_last=True."


@frozen(cache_hash=True)
class Split:
    """How many samples of one global batch each data rank has. A rank with 0 holds a filler."""

    sizes: tuple[int, ...]
    replicated: bool = False

    def weight(self, rank: int, among: Sequence[int]) -> float:
        """What makes the plain mean over the ranks `among` equal the mean over their samples."""
        total = sum(self.sizes) if len(among) == len(self.sizes) else sum(self.sizes[each] for each in among)
        return self.sizes[rank] * len(among) / total if total else float(not any(self.sizes))

    @property
    def fillers(self) -> tuple[int, ...]:
        return tuple(rank for rank, size in enumerate(self.sizes) if not size)

    @property
    def shape(self) -> tuple[float, ...]:
        return tuple(size / total for size in self.sizes) if (total := sum(self.sizes)) else ()


@define(eq=False)
class Pass:
    """One iteration over a prepared loader."""

    order: int | None = None  # a digest of what it reads, until the ranks have compared it
    cure: str = ""  # if that differs
    rows: tuple[int, int] | None = None  # of a batch that has fewer than its samples, and the number of those
    open: bool = True
    last: Split | None = None
    seen: set[Split] = field(factory=set)
    untrained: int = 0  # batches handed out since the last backward
    unused: int = 0  # since the last backward or gather
    trains_ahead: bool = False
    reads_ahead: bool = False
    evaluates: bool = False


class BatchTracker:
    """What the prepared loaders have handed out.

    Usually one batch was handed out since the last call, and that is the current batch. Once a script has fetched
    two from one loader before using either, any batch of that pass may be meant. The choice only matters if the
    candidates are split differently; then nothing is guessed, and the user is told once.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups, self._comm = groups, groups.data
        self._passes: list[Pass] = []
        self._trained: list[Pass] = []
        self._weight = 1.0
        self._latest: Split | None = None
        self._unaveraged = 0  # batches handed out since the last `mean`
        self._told: set[str] = set()

    @property
    def has_seen_batch(self) -> bool:
        return self._latest is not None

    def hand_out(self, current: Pass, split: Split) -> None:
        if not self._passes or self._passes[-1] is not current:
            self._passes = [each for each in self._passes if each.open and each is not current] + [current]
        current.last = self._latest = split
        self._unaveraged += 1
        current.seen.add(split)
        current.untrained += 1
        current.unused += 1
        current.trains_ahead |= current.untrained > 1
        current.reads_ahead |= current.unused > 1
        current.evaluates = not torch.is_grad_enabled()

    def finish(self, current: Pass, exhausted: bool) -> None:
        current.open = False
        if exhausted and not current.unused and not current.reads_ahead and current in self._passes:
            self._passes.remove(current)  # its last batch has been used, so a later call is about something else
        if exhausted and current in self._trained and not current.trains_ahead:
            self._trained, self._weight = [], 1.0

    def weight(self, check_order: bool, counted: bool) -> float:
        """This rank's weight for a `backward`. For a `counted` one it only matters whether that is 0."""
        fresh = [each for each in self._passes if each.untrained and (each.open or not each.evaluates)]
        if fresh:
            candidates = {split for each in fresh for split in _candidates(each, each.trains_ahead)}
            self._weight = self._weigh("backward", candidates, self._groups.parts, counted)
            self._trained = fresh
            for each in fresh:
                each.untrained = each.unused = 0
                if not counted:
                    self._tell_of_rows(each)
        if check_order:
            self._check_order(self._trained, self._groups.model)
        return self._weight

    def weight_in_mean(self, counted: bool) -> float:
        """The same for a `mean`, which may come before a backward, after it, or without one."""
        unaveraged, self._unaveraged = self._unaveraged, 0
        last = self._latest if unaveraged else None
        if not self._passes:
            if last and (last.fillers if counted else len(set(last.sizes)) > 1):
                self._tell(
                    "late mean",
                    "rt.mean comes after a pass whose last batch was split unevenly among the ranks, and cannot tell "
                    "whether it is about that batch. The result may differ from one process's. Call it inside the "
                    "loop, for each batch, and add up what it returns.",
                )
            return 1.0
        if counted and unaveraged > 1 and last and last.fillers:
            self._tell(
                "running mean",
                "rt.mean leaves out the ranks that have no samples in this batch, whatever their count. If the value "
                "also covers earlier batches, the result differs from one process's. Call it for each batch, and add "
                "up what it returns.",
            )
        latest = self._passes[-1]
        passes = [each for each in self._passes if each is latest or (each.unused and each.open)] + self._around(latest)
        passes += self._trained if not latest.untrained and latest in self._trained else []
        self._check_order(passes, self._groups.world)
        candidates = {split for each in passes for split in _candidates(each, each.reads_ahead)}
        for each in passes:
            each.unused = 0
            if not counted:
                self._tell_of_rows(each)
        return self._weigh("mean", candidates, range(self._comm.world_size), counted)

    def _around(self, latest: Pass) -> list[Pass]:
        """After an inner loop was left by `break`, a call may be about its batch, or about the outer loop's."""
        return [] if latest.open or latest.unused else [each for each in self._passes if each.open][-1:]

    def _weigh(self, call: str, candidates: set[Split], among: Sequence[int], counted: bool) -> float:
        if len(candidates) == 1 or len({split.fillers if counted else split.shape for split in candidates}) == 1:
            return candidates.pop().weight(self._comm.rank, among)
        effect = "a filler may be counted" if counted else "the ranks weigh equally"
        self._tell_of_several(call, f"so {effect} and the result may differ from one process's")
        return 1.0

    def unweighted(self, unless_trained: bool = False) -> None:
        """A gradient came from `loss.backward()` or was assigned, and neither knows of an uneven batch."""
        if not self._passes or (unless_trained and not self._passes[-1].untrained):
            return
        self._tell_of_rows(current := self._passes[-1])
        if current.last and len(set(current.last.sizes)) > 1 and "plain" not in self._told:
            self._told.add("plain")
            warn(
                "loss.backward() weighs the ranks equally, as does a gradient that you assign, but this batch is split "
                "unevenly. Use rt.backward(loss), or drop_last=True."
            )

    def match_outputs(self, lengths: Callable[[], Sequence[int]]) -> Split | None:
        """The batch that per-sample outputs belong to. `lengths` asks every rank how many it has."""
        if not self._passes:
            return None
        latest = self._passes[-1]
        if latest.last and latest.last.replicated:
            latest.unused = 0
            return latest.last
        passes = [each for each in self._passes if each.unused or each is latest] + self._around(latest)
        self._check_order(passes, self._groups.world)
        candidates = {split for each in passes for split in _candidates(each, each.reads_ahead)}
        latest.unused, latest.evaluates = 0, True
        if len({split.fillers for split in candidates}) > 1:
            found = tuple(lengths())
            fitting = {split for split in candidates if tuple(size or 1 for size in split.sizes) == found}
            candidates = fitting or candidates
        if len({split.fillers for split in candidates}) == 1:
            return next((split for split in candidates if not split.replicated), None)
        self._tell_of_several("gather_samples", "so a filler may be counted as a sample")
        return None

    def _check_order(self, passes: Sequence[Pass], comm: Communicator) -> None:
        """Once for each pass, at a call that is a collective anyway: a loader itself may be used by one rank alone."""
        for each in passes:
            if each.open and each.order is not None:
                order, each.order = each.order, None
                if any(row != [order] for row in comm.gather_integers([order])):
                    raise CoreError(
                        "The ranks read a prepared loader in different orders, so samples would be lost and repeated. "
                        "Either some ranks have made more passes over it than others (each `iter(loader)` starts an "
                        "epoch), or its sampler has a generator of its own that is not seeded alike on all ranks."
                        + each.cure
                    )

    def _tell_of_rows(self, current: Pass) -> None:
        if current.rows and "rows" not in self._told:
            self._told.add("rows")
            rows, dealt = current.rows
            warn(
                f"Rank {self._groups.world.rank}'s batch has {rows} row(s) for its {dealt} samples, as if "
                "collate_fn had dropped some, so its loss weighs too much. Say what the loss is the mean of: "
                "rt.backward(loss, count=len(x))."
            )

    def _tell_of_several(self, call: str, effect: str) -> None:
        self._tell(
            call,
            f"Several batches were fetched before this {call}, and they are not split alike among the ranks. "
            f"It cannot tell which one is meant, {effect}. {_CURE}",
        )

    def _tell(self, cause: str, message: str) -> None:
        if cause not in self._told and self._comm.is_global_zero:
            self._told.add(cause)
            warn(message)


def _candidates(current: Pass, ahead: bool) -> set[Split]:
    return current.seen if ahead or current.last is None else {current.last}
