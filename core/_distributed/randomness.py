"""The random generators: one stream for all ranks during set-up, and one for each data rank afterwards."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from core._contracts.errors import log, warn
from core._contracts.strategy import Strategy
from core._distributed.layout import Groups
from core._distributed.objects import broadcast_object
from core._utils.seeds import GENERATORS, derive, fingerprints, host_state, seed_host, seeded_since, set_host_state

T = TypeVar("T")


def shared_by_threads(strategy: Strategy) -> str:
    """The cause and the cure, for whatever depends on the host's generators where ranks are threads."""
    return (
        f"the ranks of {strategy.name} are threads here, and share Python's, NumPy's and torch's generators. "
        f"Use {strategy.instead_of_threads}"
    )


class Randomness:
    """A generator that the script has seeded itself is left alone, unless the ranks find that they seeded it alike."""

    def __init__(self, seed: int | None, groups: Groups) -> None:
        comm = groups.world
        self._comm, self._strategy, self._groups, self._data_rank = comm, comm.strategy, groups, groups.data.rank
        self.shared = seed is not None and groups.data.world_size > 1
        self._unparted = set(GENERATORS) if self.shared else set()
        if seed is not None:
            if self._strategy.ranks_share_process and comm.rank == 0:
                warn(
                    f"The seed fixes the loaders' order and the devices' draws, but not those on the host: "
                    f"{shared_by_threads(self._strategy)}, or pass a seeded generator to whatever has to agree or "
                    "repeat."
                )
            seed_host(seed)
            self._strategy.accelerator.manual_seed(comm.device, seed)
        self._seeded = host_state()
        self._seeds = dict.fromkeys(GENERATORS, seed)  # what all ranks are known to have seeded each generator with
        self.align()

    def part(self) -> bool:
        """Training starts: from here on each rank draws its own numbers. Returns whether this one's have changed."""
        if not self.shared:
            return False
        self.shared = False
        log("The ranks' random streams part")
        self._reseed()
        return self._data_rank > 0

    def _reseed(self) -> None:
        """Rank 0 keeps its streams, so that one process draws what it would after torch.manual_seed(seed)."""
        for name in self._unparted - self._users_own() if self._data_rank else ():
            seed = derive(self._seeds[name], "rank", self._data_rank)
            self._unparted.remove(name)
            if not self._strategy.ranks_share_process:
                GENERATORS[name](seed)
            if name == "torch":
                self._strategy.accelerator.manual_seed(self._comm.device, seed)

    def _users_own(self) -> set[str]:
        if self._strategy.ranks_share_process:
            return set()
        return seeded_since(self._seeded) | ({"torch"} if torch.initial_seed() != self._seeds["torch"] else set())

    def compare_seeds(self) -> None:
        """Find the generators that the script has seeded alike on all ranks. It is a collective."""
        self.align()
        ours = fingerprints()
        first = dict(zip(ours, self._comm.gather_integers(list(ours.values()))[0], strict=True))
        if self._data_rank and self._unparted:
            alike = {name for name in self._unparted & self._users_own() if ours[name] == first[name]}
            self._seeds |= {name: torch.initial_seed() if name == "torch" else ours[name] for name in alike}
            states = zip(GENERATORS, host_state(), self._seeded, strict=True)
            self._seeded = tuple(now if name in alike else then for name, now, then in states)
            if not self.shared:
                self._reseed()
                self._unparted.clear()

    def draw_as_rank_zero(self, work: Callable[[], T]) -> tuple[T, bool]:
        """Run `work` on rank 0's streams. Also returns whether it drew on any rank. It is a collective."""
        own, comm = self._snapshot(), self._groups.model
        self._go_back(lent := broadcast_object(comm, own))
        try:
            result = work()
            drew = derive(_plain(self._snapshot())) != derive(_plain(lent))
        finally:
            if comm.rank:
                self._go_back(own)
        return result, comm.on_any_rank([drew])[0]

    def align(self) -> bool:
        """Give the ranks that read the same data the first one's streams. Returns whether they had differed."""
        comm = self._groups.same_data
        if comm.world_size == 1 or self._strategy.ranks_share_process:
            return False
        states = torch.get_rng_state(), self._strategy.accelerator.get_rng_state(comm.device)
        ours = [*fingerprints().values(), *(zlib.crc32(each.numpy().tobytes()) for each in states if each is not None)]
        if all(row == ours for row in comm.gather_integers(ours)):
            return False
        log("The ranks of a tensor group go on from the random streams of its first")
        streams, self._seeded, self._seeds, self._unparted = broadcast_object(
            comm, (self._snapshot(), self._seeded, self._seeds, self._unparted)
        )
        self._go_back(streams)
        return True

    def _snapshot(self) -> tuple[Any, ...]:
        return host_state(), self._strategy.accelerator.get_rng_state(self._comm.device)

    def _go_back(self, snapshot: tuple[Any, ...]) -> None:
        set_host_state(snapshot[0])
        if snapshot[1] is not None:
            self._strategy.accelerator.set_rng_state(self._comm.device, snapshot[1])

    def state(self) -> dict[str, Any]:
        (version, words, gauss), (name, keys, *rest), cpu = host_state()
        accelerator = self._strategy.accelerator
        return {
            "python": (version, torch.tensor(words, device="cpu"), gauss),
            "numpy": (name, keys, *rest),
            "torch": cpu,
            "accelerator": accelerator.name,
            "device": accelerator.get_rng_state(self._strategy.device),
            "shared": self.shared,
        }

    def restore(self, state: Mapping[str, Any], own: bool) -> None:
        """Go on from `state`. If that is another rank's, or another accelerator's, start a stream from it."""
        strategy, rank = self._strategy, self._data_rank
        seed = derive(state["torch"].numpy().tobytes(), rank)
        if own and not (strategy.ranks_share_process and rank):
            version, words, gauss = state["python"]
            set_host_state(((version, tuple(words.tolist()), gauss), state["numpy"], state["torch"]))
        elif not strategy.ranks_share_process:
            seed_host(seed)
        if own and state["device"] is not None and state["accelerator"] == strategy.accelerator.name:
            strategy.accelerator.set_rng_state(strategy.device, state["device"])
        else:
            strategy.accelerator.manual_seed(strategy.device, seed)
        self.shared = own and state["shared"] and self._groups.data.world_size > 1
        self._unparted = set(GENERATORS) if self.shared else set()
        self._seeded, self._seeds = host_state(), dict.fromkeys(GENERATORS, torch.initial_seed())


def _plain(tree: Any) -> Any:
    return list(map(_plain, tree)) if isinstance(tree, tuple) else tree.tolist() if hasattr(tree, "tolist") else tree
