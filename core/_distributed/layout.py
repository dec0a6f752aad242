"""The groups of ranks that follow from a strategy's `Layout`. Each part of the runtime talks within one of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from core._contracts.errors import CoreError
from core._contracts.values import Group, Layout
from core._distributed.communicator import Communicator


class Groups:
    """Every rank has to make this at the same time.

    Attributes:
        world: All ranks.
        data: This rank, and one for each other part of the global batch. A member's rank there is its data rank.
        same_data: The ranks that read this rank's part, which form its replica.
        model: The ranks that train one set of weights with this one, whether they hold copies or shards of it.
        gradients: Those of `data` that are in `model`. Gradients are averaged over them.
        parts: The data ranks of `gradients`.
        mixes_gradients: A backward has gradients flow between the ranks, so all of them need one unit for their losses.
    """

    def __init__(self, world: Communicator) -> None:
        self.world, self.layout = world, _checked(world)
        self.mixes_gradients = False
        data, model = self.layout.data, self.layout.model
        places = _places(data)
        self._made: dict[tuple[int, ...], Group] = {}
        self.data, self.same_data, self.model = self._among(places), self._among(data), self._among(model)
        self.gradients = self._among(list(zip(model, places, strict=True)))
        self.parts = tuple(sorted({part for part, each in zip(data, model, strict=True) if each == model[world.rank]}))

    def _among(self, labels: Sequence[Hashable]) -> Communicator:
        """Return the communicator of the ranks that have this one's label."""
        members: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            members.setdefault(label, []).append(rank)
        if len(members) == 1:
            return self.world
        for ranks in map(tuple, members.values()):
            if ranks not in self._made:
                self._made[ranks] = Group(ranks, self.world.strategy.new_group(ranks) if len(ranks) > 1 else None)
        return self.world.among(self._made[tuple(members[labels[self.world.rank]])])


def _places(data: Sequence[int]) -> list[int]:
    """Count, for each rank, how many before it read the same data."""
    seen: Counter[int] = Counter()
    places = []
    for part in data:
        places.append(seen[part])
        seen[part] += 1
    return places


def _checked(world: Communicator) -> Layout:
    layout, size = world.strategy.layout(), world.world_size
    if not isinstance(layout, Layout) or not len(layout.data) == len(layout.model) == size:
        problem = f"It has to be a core.Layout with a number in data and in model for each of the {size} ranks"
    else:
        parts = len(set(layout.data))
        by_place = [part for _, _, part in sorted(zip(_places(layout.data), range(size), layout.data, strict=True))]
        if by_place != list(range(parts)) * (size // parts):
            problem = "The parts of the data have to count up from 0 with the ranks, and have equally many ranks each"
        elif len(set(zip(layout.data, layout.model, strict=True))) > parts:
            problem = "Ranks that read the same data have to train the same model"
        else:
            return layout
    raise CoreError(f"The layout of strategy {world.strategy.name!r} is not valid: {layout!r}. {problem}.")
