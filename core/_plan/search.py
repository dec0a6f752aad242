"""Choose the layouts to try. Estimates only say which are worth a trial: each figure that users see is a trial's."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

Found = Mapping[str, Any]  # what a trial has written

MOST_TRIALS, AT_ONCE = 12, 2
# A byte between machines counts as this many within one.
_BETWEEN_MACHINES = 10
# A layout is tried if its estimate exceeds the memory by no more than this factor.
_DOUBT = 1.15


@frozen
class Layout:
    """`sizes` has the axes that are above 1."""

    sizes: tuple[tuple[str, int], ...]
    recompute: bool

    @classmethod
    def of(cls, mesh: Mapping[str, int], recompute: bool) -> Layout:
        return cls(tuple((name, size) for name, size in mesh.items() if size > 1), recompute)

    def __getitem__(self, axis: str) -> int:
        return dict(self.sizes).get(axis, 1)


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def ranked(candidates: Sequence[Found], memory: int | None, global_batch: int) -> list[dict[str, Any]]:
    """Put first what fits, then what keeps the global batch, then what exchanges least for each sample."""

    def order(found: Found) -> tuple[Any, ...]:
        if not found["fits"]:
            return 1, found["peak_bytes"]
        cost = found["exchanged_bytes"] + (_BETWEEN_MACHINES - 1) * found["exchanged_between_machines"]
        return 0, found["global_batch"] != global_batch, cost / max(found["global_batch"], 1), found["recompute"]

    return sorted(({**each, "fits": each["peak_bytes"] <= (memory or math.inf)} for each in candidates), key=order)


class Search:
    """Starts with all weights sharded, which any model allows and which shows what the other axes could do.

    `run` tries some layouts at once. It returns what each has found, or `None` if the script failed on it.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Layout]], Sequence[Found | None]],
        nodes: int,
        devices: int,
        memory: int | None,
        recomputes: Sequence[bool],
    ) -> None:
        self._run, self._ranks, self._devices = run, nodes * devices, devices
        self._memory, self._recomputes = memory or math.inf, recomputes
        self._tried: dict[Layout, Found | None] = {}

    def candidates(self) -> list[Found]:
        """Return what the trials have found, the first one's first. That is nothing if the first has failed."""
        self._try([Layout.of({"shard": self._ranks}, each) for each in self._recomputes])
        if (first := next(iter(self._tried.values()))) is None:
            return []
        self._axes, self._weights, self._batch = first["axes"], max(first["weights"], 1), first["global_batch"]
        layouts = sorted(self._layouts(), key=self._preference)
        while len(self._tried) < MOST_TRIALS and (chosen := self._next(layouts)):
            self._try(chosen)
        return [each for each in self._tried.values() if each]

    def _try(self, layouts: Sequence[Layout]) -> None:
        self._tried.update(zip(layouts, self._run(layouts), strict=True))

    def _layouts(self) -> Iterator[Layout]:
        for sizes in itertools.product(*([1, *facts["sizes"]] for facts in self._axes.values())):
            rest, remainder = divmod(self._ranks, math.prod(sizes))
            for shard, recompute in itertools.product(() if remainder else divisors(rest), self._recomputes):
                mesh = {"replicate": rest // shard, "shard": shard, **dict(zip(self._axes, sizes, strict=True))}
                yield Layout.of(mesh, recompute)

    def _next(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Take turns among the sets of axes. Of each, take the most promising layout that may fit."""
        failed = {self._family(layout) for layout, found in self._tried.items() if not found}
        fitting = [layout for layout, found in self._tried.items() if found and found["peak_bytes"] <= self._memory]
        untried = [each for each in layouts if each not in self._tried and self._family(each) not in failed - {()}]
        estimates = {each: self._estimate(each) for each in untried}
        hopeful = [each for each in untried if estimates[each] <= _DOUBT * self._memory]
        if not hopeful:  # the smallest one shows what is too large
            least = min(found["peak_bytes"] for found in self._tried.values() if found)
            smallest = [] if fitting else sorted(untried, key=estimates.__getitem__)[:1]
            return [each for each in smallest if estimates[each] < least / _DOUBT]
        turns, chosen = Counter(map(self._family, self._tried)), list[Layout]()
        turns[()] -= 3  # the two first trials say little about which layout of this family is best
        while len(chosen) < AT_ONCE:
            hopeful = [each for each in hopeful if not self._is_needless(each, fitting, chosen)]
            if not hopeful:
                break
            chosen.append(min(hopeful, key=lambda each: turns[self._family(each)] + len(self._family(each))))
            turns[self._family(chosen[-1])] += 1
        return chosen

    def _is_needless(self, layout: Layout, fitting: Sequence[Layout], chosen: Sequence[Layout]) -> bool:
        """Say whether a layout waits for its twin's trial, or cannot beat two of its family that fit."""
        if any(each.sizes == layout.sizes and each.recompute <= layout.recompute for each in (*fitting, *chosen)):
            return True
        rivals = [each for each in fitting if self._family(each) == self._family(layout)]
        return sum(self._preference(each) < self._preference(layout) for each in rivals) >= 2

    def _family(self, layout: Layout) -> tuple[str, ...]:
        return tuple(name for name in self._axes if layout[name] > 1)

    def _product(self, layout: Layout, fact: str) -> int:
        return math.prod(layout[name] for name, facts in self._axes.items() if facts[fact])

    def _unsplit(self, layout: Layout, names: Sequence[str]) -> float:
        """Return the share of the weights that these axes leave to a rank."""
        shares = [min(self._axes[name]["split"] / self._weights, 1) for name in names]
        return math.prod(1 - share + share / layout[name] for name, share in zip(names, shares, strict=True))

    def _preference(self, layout: Layout) -> tuple[Any, ...]:
        """Prefer many replicas, then exchanges in every layer that stay on a machine, then few bytes of weights."""
        sharded, inner = (
            layout["shard"] * self._product(layout, "shards_weights"),
            math.prod(map(layout.__getitem__, self._axes)),
        )
        spans = (layout["shard"] * inner > self._devices, self._ranks > self._devices)
        gathers, reduces = (_BETWEEN_MACHINES if each else 1 for each in spans)
        cost = 3 * (1 - 1 / sharded) * gathers + 2 * (1 - 1 / layout["replicate"]) / sharded * reduces
        cost *= self._unsplit(layout, list(self._axes))
        return self._product(layout, "same_data"), inner > self._devices, round(cost, 9), layout.recompute

    def _estimate(self, layout: Layout) -> float:
        """Scale the peak of the most similar trial."""

        def distance(other: Layout) -> tuple[bool, float, float]:
            ratios = [abs(math.log(other[name] / layout[name])) for name in (*self._axes, "shard")]
            return other.recompute != layout.recompute, sum(ratios[:-1]), ratios[-1]

        def resident(each: Layout) -> float:
            unfolded = [name for name, facts in self._axes.items() if not facts["shards_weights"]]
            return self._unsplit(each, unfolded) / each["shard"] / self._product(each, "shards_weights")

        trials = {each: found for each, found in self._tried.items() if found}
        found = trials[near := min(trials, key=distance)]
        rest = found["peak_bytes"] - found["resident"]
        activations = min(rest, found["peak_parts"]["activations"] + found["peak_parts"]["logits"])
        # A script may give a replica a larger batch when there are fewer.
        grows = any(
            self._product(each, "same_data") > 1 and trials[each]["global_batch"] == self._batch for each in trials
        )
        shrinking = 1 if grows else self._product(near, "same_data") / self._product(layout, "same_data")
        gathered = self._unsplit(layout, list(self._axes)) / self._unsplit(near, list(self._axes))
        is_whole = layout["shard"] * self._product(layout, "shards_weights") == 1
        state = found["resident"] * resident(layout) / resident(near)
        return float(state + activations * shrinking + (0 if is_whole else (rest - activations) * gathered))
