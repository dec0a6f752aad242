"""Stop ranks that would begin different collectives, without an exchange before each one.

`fully_shard` pairs the ranks' collectives by their order. A wrong pair mixes up weights, aborts the process or hangs.
So every rank predicts its next collective from the ones before, and all predict alike, since they share that history.
A rank that is about to do as predicted goes ahead without a word. Any other first compares its collective with those of
all ranks. If they all depart in one way, as in the first step or in an evaluation, they learn that and go on. If some
have gone ahead, their watchdogs answer for them, and the rank that departed raises before it has sent anything.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

import core

# Two events besides the gathers and reductions of blocks, which are known by their hashes.
OTHER_COLLECTIVE, END_OF_BACKWARD = 0, 1
_GONE_AHEAD = 2**62  # larger than any rank's digest
BLOCKS_DIFFER = (
    "The ranks run different blocks of a sharded model, or call it a different number of times, so they cannot gather "
    "its weights together. With the fsdp option blocks=, choose modules that every rank runs, and give all ranks the "
    "same number of batches. Otherwise prepare the model with plan='whole', or make such calls inside rt.unsharded."
)
USES_DIFFER = (
    "Only some ranks use an output of the model that the mesh's context or tensor axis has split, such as its logits. "
    "Reading it is a collective. Compute with it on every rank, and print or save the result on one. For the tensor "
    "itself, call .full_tensor() on every rank first."
)


class Order:
    """Follows the events of one rank.

    `group` is a gloo group of the ranks that have to keep in step, which nothing else may use. `name` is the same on
    all of them. `message` explains a difference. With `joins_others`, a run of other collectives counts as one, so that
    a metric which is reduced now and then surprises nobody.
    """

    def __init__(self, group: dist.ProcessGroup, name: str, message: str, joins_others: bool = True) -> None:
        self._joins_others = joins_others
        self._group, self._key, self._message, self._is_broken = group, f"fsdp/waiting/{name}", message, False
        self._passed = self._compared = 0  # how many events lie behind, and the number of the last one compared
        self._previous = OTHER_COLLECTIVE
        self._history = (0, 0)  # hashes of the events of the last step, and of this one so far
        self._successors: dict[int, int] = {}  # what followed each event the first time
        self._exceptions: dict[int, int] = {}  # where that rule has failed, by a short hash of the history

    def announce(self, event: int) -> None:
        """Return if it is safe to begin this collective, and raise if the ranks have parted."""
        if self._is_broken or not (self._joins_others and event == self._previous == OTHER_COLLECTIVE):
            context = hash(self._history) % 2**20
            if self._is_broken or event != self._exceptions.get(context, self._successors.get(self._previous)):
                self._compare(event)
                self._successors.setdefault(self._previous, event)
                self._exceptions[context] = event
            last_step, this_step = self._history
            is_step = (self._previous, event) == (END_OF_BACKWARD, OTHER_COLLECTIVE)
            self._history = (this_step, 0) if is_step else (last_step, hash((this_step, event)))
            self._previous = event
        self._passed += 1

    def _compare(self, event: int) -> None:
        self._compared = self._passed + 1
        digest = hash((self._compared, self._history, event)) % _GONE_AHEAD
        if self._is_broken or self._largest(digest) != [digest, -digest]:
            raise core.CoreError(self._message)

    def announce_next(self) -> None:
        """Announce a collective that is known only by the event before it."""
        self.announce(hash((self._previous,)))

    def _largest(self, digest: int) -> list[int]:
        """Return the largest digest of all ranks, and the largest negated one."""
        dist.all_reduce(both := torch.tensor([digest, -digest], device="cpu"), dist.ReduceOp.MAX, self._group)
        self._is_broken = int(both[0]) == _GONE_AHEAD  # such a rank is stuck, and takes part in no further comparison
        return both.tolist()

    def watch(self, store: dist.Store) -> None:
        """Say where this rank waits, or answer one that waits where this one has gone ahead. The watchdog calls it."""
        if (compared := self._compared) > self._passed:
            store.set(self._key, str(compared))
        elif self._passed >= store.add(self._key, 0) > self._compared and not self._is_broken:
            self._largest(_GONE_AHEAD)
