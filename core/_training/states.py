"""Where each parameter's gradient stands, and which parameters are stepped together."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from weakref import ref

import attrs
from attrs import define
from torch import Tensor

from core._distributed.shards import Shards, gradients_of
from core._training.counts import Count
from core._utils.references import TensorMap


class Stage(Enum):
    """Where a gradient stands. It never carries the loss scale."""

    EMPTY = auto()  # It is zeros or None. This begins with `zero_grad`.
    LOCAL = auto()  # It is this rank's own. This begins with a backward inside `no_sync`, or when the script sets it.
    REDUCED = auto()  # It is what one process would hold. This begins with any other backward.
    USED = auto()  # A step has used it, and nothing has been added since.


@define(eq=False)
class GradientSet:
    """The parameters that the same optimizers hold, so that their gradients are stepped and zeroed together.

    Attributes:
        optimizers: The numbers of those optimizers.
        count: What `backward(count=)` has put into the gradients since their last step, if anything.
        overflow: Whether a backward since then has overflowed. It stays on the device.
    """

    optimizers: frozenset[int] = frozenset()
    count: Count | None = None
    overflow: Tensor | None = None

    @property
    def has_history(self) -> bool:
        return bool(self.count) or self.overflow is not None

    def close_count(self) -> None:
        self.count = self.count and attrs.evolve(self.count, is_closed=True)


Members = dict[GradientSet, list[Tensor]]


class States:
    """Keeps each gradient's stage, with the identity and the version that show whether the script has changed it.

    Attributes:
        reached: The ids of the parameters that a backward has reached on this rank since their last step or zeroing.
    """

    def __init__(self, shards: Shards) -> None:
        self._version_of = shards.version_of
        self._stamps: dict[int, tuple[Stage, Callable[[], Tensor | None], int]] = {}
        self._unowned = GradientSet()
        self._sets: dict[frozenset[int], GradientSet] = {}
        self.set_of, self.reached = TensorMap[GradientSet](), set[int]()

    def stage(self, parameter: Tensor) -> Stage:
        return self._stamps.get(id(parameter), (Stage.EMPTY,))[0]

    def at(self, parameters: Iterable[Tensor], *stages: Stage) -> list[Tensor]:
        """Return those parameters whose gradients are at one of the stages."""
        return [each for each in parameters if self.stage(each) in stages]

    def stamp(self, parameters: Iterable[Tensor], stage: Stage | None = None) -> None:
        """Note the gradients as they are now. Without `stage`, each keeps its own."""
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                self._stamps.pop(id(parameter), None)
            else:
                # torch may have to swap a subclass, which it refuses if that has a weak reference.
                reference = ref(grad) if type(grad) is Tensor else _holding(grad)
                self._stamps[id(parameter)] = stage or self.stage(parameter), reference, self._version_of(grad)

    def has_changed(self, parameter: Tensor) -> bool:
        """Tell whether something else has set, removed or written to the gradient since its stamp."""
        grad, stamp = parameter.grad, self._stamps.get(id(parameter))
        if grad is None or stamp is None:
            return grad is not None or stamp is not None
        return stamp[1]() is not grad or stamp[2] != self._version_of(grad)

    def is_assigned(self, parameter: Tensor) -> bool:
        """Tell whether the gradient is another tensor than the one that was stamped."""
        stamp = self._stamps.get(id(parameter))
        return parameter.grad is not None and (stamp is None or stamp[1]() is not parameter.grad)

    def grouped(self, parameters: Iterable[Tensor]) -> Members:
        found: Members = {}
        for parameter in parameters:
            found.setdefault(self.set_of.by_id.get(id(parameter), self._unowned), []).append(parameter)
        return found

    def is_stepped(self, gradient_set: GradientSet) -> bool:
        """Tell whether an optimizer holds the set, or may, since none is known yet."""
        return bool(gradient_set.optimizers) or not self._sets

    def add_optimizer(self, number: int, parameters: Iterable[Tensor]) -> None:
        """Move an optimizer's parameters to its sets. A new set goes on from the one that they leave."""
        sets = self.grouped(parameters)
        for old, members in sets.items():
            optimizers, earlier = old.optimizers | {number}, old
            if not old.optimizers and not gradients_of(members):  # they have no history, and join the optimizer's
                earlier = next((each for each in sets if each.optimizers), GradientSet())
            new = self._sets.setdefault(optimizers, attrs.evolve(earlier, optimizers=optimizers))
            for parameter in members:
                self.set_of[parameter] = new

    def clear(self) -> None:
        self._stamps.clear()
        self.set_of.clear()


def _holding(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor
