"""Match a `backward`, a `mean` or a `gather_samples` to the batch that it is about.

That matters only if a batch is split unevenly. Each call of a model is tied to the batch that was current then. Where
that may be the wrong one, the ranks compare how many rows they gave the model. If a doubt is left, the job stops.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from attrs import define, frozen
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._model.context import Context
from core._utils import compat
from core._utils.checksums import checksum
from core._utils.graphs import nodes_of, scalar_nodes_of
from core._utils.trees import tensor_leaves

Shapes = list[tuple[int, ...]]
_MARK = "core.use"  # the key under which the autograd nodes of a model's outputs hold its call


@frozen(cache_hash=True)
class Split:
    """How many samples of one global batch each data rank has. A rank with 0 holds a filler."""

    sizes: tuple[int, ...]
    replicated: bool = False

    def weight(self, rank: int, among: Sequence[int]) -> float:
        """Return what makes the plain mean over the ranks `among` equal the mean over their samples."""
        total = sum(self.sizes[each] for each in among) if self.shares else 0
        return self.sizes[rank] * len(among) / total if total else float(not self.shares)

    @cached_property
    def fillers(self) -> tuple[int, ...]:
        return tuple(rank for rank, size in enumerate(self.sizes) if not size)

    @cached_property
    def shares(self) -> tuple[float, ...]:
        """Each rank's part of the samples, or nothing if those are equal."""
        return tuple(size / sum(self.sizes) for size in self.sizes) if len(set(self.sizes)) > 1 else ()

    def fits(self, rows: Iterable[int]) -> bool:
        """Tell whether the ranks would have tensors with these numbers of rows. A filler may have any."""
        return all(size in (0, count) for size, count in zip(self.sizes, rows, strict=True))


@define(eq=False)
class Pass:
    """One iteration over a prepared loader."""

    last: Split  # of the batch that it has handed out last
    ending: Split  # of its final batch, as far as that is known beforehand
    order: int | None = None  # a digest of what it reads, until the ranks have compared it
    rows: tuple[int, int] | None = None  # of a batch that has fewer than its samples, and the number of those
    unused: int = 0  # batches handed out since the last training call, backward, mean or gather
    unaveraged: float = 0  # batches handed out, until a `mean` has come
    is_open: bool = True
    is_ahead: bool = False  # the script has fetched two batches before using either, so any of them may be meant
    is_untrained: bool = False  # its last batch was fetched with gradients on, and has had no backward
    is_trained: bool = False  # its last batch has had a backward
    is_gathered: bool = False  # `gather_samples` has been called for one of its batches


@frozen(eq=False)
class _Use:
    """Something that may have been computed from a batch: a model's call, a term of a loss, or gathered outputs.

    Attributes:
        current: The splits of the batches that the order of fetching points to.
        is_sure: No other batch can be meant.
        shapes: Those of this rank's tensors.
        first: A call's first input.
        number: Its place in the order of all uses.
    """

    current: set[Split]
    is_sure: bool
    shapes: Shapes
    first: Tensor | None
    number: int


class BatchTracker:
    """Knows what the prepared loaders have handed out. Whether it exchanges depends only on what all ranks know."""

    def __init__(self, context: Context) -> None:
        self._groups, self._comm = context.groups, context.groups.data
        self.even, self._numbers = Split((1,) * self._comm.world_size), itertools.count()
        self._passes: list[Pass] = []  # the latest is last
        self._seen: dict[Split, bool] = {}  # with whether it has been fetched with gradients on
        self._kept = WeakValueDictionary[Split, Tensor]()  # a tensor of each uneven batch that the script still holds
        self._usual_rows: set[int] = set()  # of the inputs at even batches, which a batch of fillers could not have
        self._count: Any = None  # of the latest backward
        self._latest: _Use | None = None  # the latest call, since the last batch or the end of a pass
        self._unaveraged = self.even  # the split of the last batch, unless a `mean` has come since
        # The splits that means with gradients have used since the last backward, and before it.
        self._averaged, self._averaged_before = set[Split](), set[Split]()
        context.events.called.append(self._note_call)

    def hand_out(self, current: Pass, split: Split, content: Any) -> None:
        self._passes = [each for each in self._passes if each.is_open and each is not current] + [current]
        current.last, self._unaveraged, self._latest = split, split, None
        current.unused, current.unaveraged = current.unused + 1, current.unaveraged + 1
        current.is_ahead, current.is_untrained = current.is_ahead or current.unused > 1, torch.is_grad_enabled()
        current.is_trained = False
        # A pass that is read ahead may have to stop at its ending, so let it do that at once.
        for each in (split, current.ending) if current.is_ahead and current.ending.shares else (split,):
            self._seen[each] = self._seen.get(each) or current.is_untrained
        if split.shares and current.is_untrained:
            self._kept.update((split, tensor) for tensor in tensor_leaves(content)[:1])

    def finish(self, current: Pass) -> None:
        current.is_open, self._latest = False, None

    def _current(self, trains: bool) -> list[Pass]:
        """Return the passes whose last batch waits to be used, or else those under way that may still be meant."""
        passes = [each for each in self._passes if each.is_open or each.unused or (each.is_ahead and not trains)]
        waiting = [each for each in passes if (each.is_untrained if trains else each.unused or each.is_ahead)]
        latest = [each for each in passes if each.is_open][-1:]
        if latest and latest[0].is_trained and not trains:  # a metric may be about any batch of the step
            latest = [each for each in passes if each.is_open and each.is_trained]
        return waiting or latest

    def _use(self, passes: list[Pass], shapes: Shapes, first: Tensor | None = None) -> _Use:
        is_sure = bool(passes) and not any(each.is_ahead for each in passes)
        return _Use({each.last for each in passes}, is_sure, shapes, first, next(self._numbers))

    def _note_call(self, inputs: Any, result: Any) -> None:
        if self._seen and (tensors := [each for each in tensor_leaves(inputs) if each.dim()]):
            passes = self._current(torch.is_grad_enabled())
            self._latest = self._use(passes, [tuple(each.shape) for each in tensors], tensors[0].detach())
            if passes and not passes[-1].last.shares and passes[-1].last.sizes[0] > 1:
                self._usual_rows.add(len(tensors[0]))
            for node in filter(None, (each.grad_fn for each in tensor_leaves(result))):
                node.metadata[_MARK] = self._latest  # type: ignore[index]
                for each in passes:
                    each.unused *= not each.is_open

    def weight_in_backward(self, loss: Tensor, count: Any, may_exchange: bool) -> float:
        """Return this rank's weight. For a loss with a `count`, it only matters whether that is 0."""
        passes, split, self._count = self._current(trains=True), self.even, count
        self._averaged_before, self._averaged = self._averaged or self._averaged_before, set()
        self._check_order(passes if may_exchange else (), self._groups.model)
        if any(each.shares for each in self._seen):
            nodes = nodes_of(loss, is_last=lambda node: _MARK in node.metadata)
            calls = {node.metadata[_MARK] for node in nodes if _MARK in node.metadata}
            uses = sorted(calls, key=lambda each: each.number) or [self._use(passes, scalar_nodes_of(loss)[1])]
            split = self._choose("backward", uses, count is not None, may_exchange)
        for each in passes:
            each.unused, each.is_untrained, each.is_trained = 0, False, True
        return split.weight(self._comm.rank, self._groups.parts)

    def weight_in_mean(self, count: Any) -> float:
        """Return the same for a `mean`, which may come before a backward, after it, or without one."""
        passes, last, self._unaveraged = self._current(trains=False), self._unaveraged, self.even
        is_counted, is_first = count is not None, any(each.unaveraged > 1 and not each.is_ahead for each in passes)
        is_running = is_counted and is_first and last.fillers and count != self._count
        if (is_running or not (passes or self._latest)) and (last.fillers if is_counted else last.shares):
            raise CoreError(
                "rt.mean is about one batch, but this call may cover several, of which the last was split unevenly "
                "among the ranks. Call it inside the loop, for each batch, and add up what it returns. For a value "
                "that is no mean over samples, use rt.all_reduce(value, 'mean')."
            )
        self._check_order(passes, self._groups.world)
        use = self._use(passes, [])
        split = self._choose("mean", [use if use.is_sure else self._latest or use], is_counted, may_exchange=True)
        if not is_counted:
            self.check_rows()
        for each in passes:
            each.unused, each.unaveraged = 0, -torch.inf
        return split.weight(self._comm.rank, range(self._comm.world_size))

    def weight_in_forward(self, is_counted: bool) -> float:
        """Return the same for a `mean` within a loss. It may run inside a model, so it leaves the batch unused.

        A checkpoint repeats it in the backward, where it has to get the same answer.
        """
        passes = self._current(torch.is_grad_enabled())
        found = {each.last for each in passes} or {self.even, *self._kept}
        if any(each.is_ahead for each in passes):
            found |= {split for split, trains in self._seen.items() if trains or not torch.is_grad_enabled()}
        if compat.current_backward() >= 0:
            found = self._averaged or self._averaged_before or found
        elif torch.is_grad_enabled():
            self._averaged |= found
        if len({each.fillers if is_counted else each.shares for each in found}) > 1:
            raise CoreError(
                "rt.mean(sync_grads=True) may be about several batches, and those are not split alike among the ranks. "
                "Set drop_last=True on the loaders. Or use each batch by itself, before you fetch the next."
            )
        if not is_counted:
            self.check_rows()
        return next(iter(found)).weight(self._comm.rank, range(self._comm.world_size))

    def match_outputs(self, length: int) -> Split | None:
        """Return the split of the batch that this many per-sample outputs belong to, if they belong to one."""
        for each in self._passes[-1:]:
            is_batch = any(length in (1, *split.sizes) for split in self._seen)
            if each.last.fillers and not (each.is_open or each.is_gathered or is_batch):
                raise CoreError(
                    "gather_samples is about one batch, but this call may cover a whole pass, whose last batch left a "
                    "rank only a filler. Call it inside the loop, for each batch, and join what it returns. For "
                    "values that are no loader's samples, use rt.all_gather."
                )
        if not (passes := self._current(trains=False)):
            return None
        if not (split := passes[-1].last).replicated:
            self._check_order(passes, self._groups.world)
            split = self._choose("gather_samples", [self._use(passes, [(length,)])], True, may_exchange=True)
        passes[-1].unused, passes[-1].is_gathered = 0, True
        return split

    def _choose(self, name: str, uses: list[_Use], is_counted: bool, may_exchange: bool) -> Split:
        """Find the one split that all `uses` point to."""

        def effects(splits: Iterable[Split]) -> set[tuple[float, ...]]:
            return {each.fillers if is_counted else each.shares for each in splits}

        found = {split for use in uses for split in (use.current if use.is_sure else self._seen)}
        if effects(found) <= {()}:
            return next(iter(uses[-1].current), self.even)
        if not may_exchange:
            found = {split for use in uses for split in self._candidates_alone(use)}
        else:
            ours = [(use.shapes, len(uses) > 1 and use.first is not None and int(checksum(use.first))) for use in uses]
            rows = gather_objects(self._comm, ours)
            if all(len(row) == len(ours) for row in rows):
                # A call that is the same on all ranks, as on the names of the classes, belongs to no batch.
                varying = [at for at, each in enumerate(ours) if any(row[at] != each for row in rows)] or range(
                    len(ours)
                )
                found = {each for at in varying for each in self._candidates(uses[at], [row[at][0] for row in rows])}
        if len(effects(found)) > 1:
            raise CoreError(
                f"This {name} may be about several batches, or about other data too, and those are not split alike "
                "among the ranks, so it cannot be weighed as one process would weigh it. Set drop_last=True on the "
                "loaders. Or use each batch by itself, before you fetch the next."
            )
        return found.pop()

    def _candidates(self, use: _Use, shapes: list[Shapes]) -> set[Split]:
        """Return the splits that a use allows, given the shapes on all ranks."""
        tensors = list(zip(*shapes, strict=False))
        rows, columns = ([[(*each, 0)[dim] for each in tensor] for tensor in tensors[:1]] for dim in (0, 1))
        # An evaluation's filler would fit any later data of one row.
        seen = (split for split, trains in self._seen.items() if trains or use.current or not split.fillers)
        fitting = {split for split in (use.current if use.is_sure else seen) if any(map(split.fits, rows))}
        if use.is_sure:
            if fitting or not tensors or any(each != shapes[0] for each in shapes):
                return fitting or use.current
            # Equal shapes belong to other data, if the ranks' numbers of samples would have shown in them.
            return {each for each in use.current if each.fillers and rows[0][0] not in self._usual_rows} or {self.even}
        fitting |= {
            split for split in self._seen if not split.fillers and split.shares and any(map(split.fits, columns))
        }
        is_level = len(set(map(len, shapes))) == 1 and all(len(set(each)) == 1 for each in rows)
        if is_level and (not use.current or (tensors and not any(split.fillers for split in fitting))):
            return {self.even, *fitting}
        return fitting or {self.even, *(self._seen if use.current else self._kept)}

    def _candidates_alone(self, use: _Use) -> set[Split]:
        """Return the splits that a use allows inside `no_sync`, where a rank knows only its own shapes."""
        if use.current:
            return use.current if use.is_sure else set(self._seen)
        rows = [shape[0] for shape in use.shapes[:1]]
        return {self.even, *(split for split in self._kept if [split.sizes[self._comm.rank] or 1] == rows)}

    @property
    def expects_uneven(self) -> bool:
        """Whether the batch in use, or the final one of its loader, is split unevenly."""
        return any(each.last.shares or each.ending.shares for each in self._current(trains=True))

    def fillers(self) -> tuple[int, ...] | None:
        """Return the data ranks whose batch in use is a filler, or `None` if every rank has that whole batch."""
        passes = self._current(torch.is_grad_enabled())
        found = {each.last.fillers for each in passes} or {(), *(split.fillers for split in self._kept)}
        if len(found) > 1 or (any(found) and any(each.is_ahead for each in passes)):
            raise CoreError(
                "A balancing loss or a SyncBatchNorm may be running on any of several batches, of which one leaves a "
                "rank only a filler. Set drop_last=True on the loaders. Or use each batch by itself, before you fetch "
                "the next."
            )
        return None if passes and all(each.last.replicated for each in passes) else found.pop()

    def check_no_fillers(self) -> None:
        """Stop a collective with gradients as soon as it is known that a filler would be among its samples."""
        if any(each.last.fillers or each.ending.fillers for each in self._current(trains=True)):
            raise CoreError(
                "This loader's last batch has too few samples for all ranks, and a call with sync_grads=True would "
                "take the fillers that the others get for samples. Set drop_last=True on the loader."
            )

    def check_unweighted(self) -> None:
        """Stop a plain backward as soon as it is known that the ranks will have to weigh differently."""
        self.check_rows()
        if self.expects_uneven:
            raise CoreError(
                "loss.backward() weighs the ranks equally, but this loader splits a batch unevenly among them. Use "
                "rt.backward(loss), or set drop_last=True."
            )

    def check_rows(self) -> None:
        """Stop if a loss or a mean is weighed by a number of samples that the batch no longer has."""
        if self._passes and (rows := self._passes[-1].rows) and (self._passes[-1].is_open or self._latest):
            raise CoreError(
                f"Rank {self._groups.world.rank}'s batch has {rows[0]} row(s) for its {rows[1]} samples, as if "
                "collate_fn had dropped some, so a mean over it would weigh too much. Say what it is the mean of: "
                "rt.backward(loss, count=len(x)), and the same for rt.mean."
            )

    def _check_order(self, passes: Sequence[Pass], comm: Communicator) -> None:
        """Compare each pass once, at a call that is a collective anyway: one rank alone may look into a loader."""
        for each in (each for each in passes if each.is_open and each.order is not None):
            order, each.order = each.order or 0, None
            if not comm.are_equal(order):
                raise CoreError(
                    "The ranks read a prepared loader in different orders, so samples would be lost and repeated. "
                    "Either some ranks have made more passes over it than others (each `iter(loader)` starts an "
                    "epoch), or its sampler has a generator of its own that is not seeded alike on all ranks."
                )
