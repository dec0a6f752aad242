"""Sets of parameters, and the state of each set's gradients. Only `Gradients` changes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from weakref import ref

import attrs
from attrs import define, field
from torch import Tensor

from core._distributed.shards import Shards, gradients_of
from core._training.counts import Count
from core._utils.references import TensorMap

Stamps = dict[int, tuple[Callable[[], Tensor | None], int]]


def _holding(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def stamps_of(parameters: Iterable[Tensor], shards: Shards) -> Stamps:
    stamps: Stamps = {}
    version = shards.version_of
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            # torch may have to swap a subclass, which it refuses if that has a weak reference.
            stamps[id(parameter)] = ref(grad) if type(grad) is Tensor else _holding(grad), version(grad)
    return stamps


class Stage(Enum):
    """Where a set's gradients stand."""

    EMPTY = auto()  # nothing has been added since its last step or `zero_grad`
    LOCAL = auto()  # they are this rank's own, and their mean over the ranks is what one process would hold
    REDUCED = auto()  # equal on all ranks that hold a copy, and still scaled under 16-mixed
    READY = auto()  # unscaled too, so they may be clipped or stepped


@define(eq=False)
class GradientSet:
    """Parameters that every optimizer so far has held all of, or none of. So they share one history.

    Attributes:
        size: How many it was made with; 0 for the set of those that no optimizer is known to hold.
        optimizers: The numbers of those that have held them.
        scale: The loss scale that the gradients carry.
        dropped_scale: The scale that they carried when they were zeroed, until the next backward, clipping or step.
        count: What `backward(count=)` has put into them, if anything.
        zeroed: They are known to be zeros or `None`.
        uneven: They were zeroed while they were local, so a rank may have a zero where another has `None`.
        overflow: On the device: whether they had overflowed before they were clipped.
        stamps: By the id of the parameter, each gradient and its version as the runtime left them.
    """

    size: int = 0
    optimizers: frozenset[int] = frozenset()
    stage: Stage = Stage.EMPTY
    scale: float = 1.0
    dropped_scale: float = 1.0
    count: Count | None = None
    zeroed: bool = False
    uneven: bool = False
    overflow: Tensor | None = None
    stamps: Stamps = field(factory=dict)

    def empty(self, zeroed: bool) -> None:
        self.uneven |= self.stage is Stage.LOCAL
        self.dropped_scale *= self.scale
        self.stage, self.scale, self.count, self.overflow, self.zeroed = Stage.EMPTY, 1.0, None, None, zeroed

    def stamp(self, parameters: Iterable[Tensor], shards: Shards) -> None:
        self.stamps = stamps_of(parameters, shards)

    def changed(self, parameters: Iterable[Tensor], shards: Shards) -> list[Tensor]:
        """The parameters whose gradients something else has set, removed or written to since `stamp`."""
        found = []
        for parameter in parameters:
            grad, stamp = parameter.grad, self.stamps.get(id(parameter))
            if grad is None or stamp is None:
                is_same = grad is None and stamp is None
            else:
                is_same = stamp[0]() is grad and stamp[1] == shards.version_of(grad)
            if not is_same:
                found.append(parameter)
        return found


Members = dict[GradientSet, list[Tensor]]


class Sets:
    """Which set each parameter is in. Sets are only ever split, when an optimizer holds a part of one."""

    def __init__(self) -> None:
        self.rest = GradientSet()
        self._set_of = TensorMap[GradientSet]()
        self.by_parameter = self._set_of.by_id
        self.splits = 0

    def grouped(self, parameters: Iterable[Tensor]) -> Members:
        found: Members = {}
        for parameter in parameters:
            found.setdefault(self.by_parameter.get(id(parameter), self.rest), []).append(parameter)
        return found

    def clear(self) -> None:
        for one in (self.rest, *self.by_parameter.values()):
            one.stamps = {}
        self._set_of.clear()

    def has_several(self) -> bool:
        """There are sets that may be stepped at different times."""
        return len(set(self.by_parameter.values())) > 1

    def is_stepped(self, one: GradientSet) -> bool:
        """An optimizer holds it, or may, since none is known yet."""
        return bool(one.size) or not self.by_parameter

    def cut_out(self, parameters: list[Tensor], optimizer: int | None = None) -> Members:
        """Split the sets so that some hold exactly these parameters, which belong to the optimizer with that number."""
        found = self.grouped(parameters)
        for old, members in list(found.items()):
            if len(members) != old.size:
                found[self._split(old, members, found)] = found.pop(old)
        for one in found:
            if optimizer is not None and optimizer not in one.optimizers:
                one.optimizers |= {optimizer}
        return found

    def _split(self, old: GradientSet, members: list[Tensor], siblings: Iterable[GradientSet]) -> GradientSet:
        self.splits += 1
        new = attrs.evolve(old, size=len(members), count=old.count and old.count.copy())
        if old.size:
            old.size -= len(members)
        elif not gradients_of(members):  # they have no history, and join that of the optimizer's other parameters
            count = next((one.count for one in siblings if one.size and one.count), None)
            new.count = count and attrs.evolve(count, base={})
        for parameter in members:
            self._set_of[parameter] = new
        return new
