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
from core._utils.seeds import GENERATORS, derive, host_state, positions, seed_host, seed_keys, set_host_state

T = TypeVar("T")


def shared_by_threads(strategy: Strategy) -> str:
    """Word the cause and the cure for whatever depends on the host's generators where ranks are threads."""
    return (
        f"the ranks of {strategy.name} are threads here, and share Python's, NumPy's and torch's generators. "
        f"Use {strategy.instead_of_threads}"
    )


class Randomness:
    """Splits the ranks' streams when training starts. A generator that the script seeds by rank is left alone.

    Attributes:
        shared: There is a seed, and the streams have not been split yet.
    """

    def __init__(self, seed: int | None, groups: Groups) -> None:
        comm = groups.world
        self._comm, self._strategy, self._groups, self._data_rank = comm, comm.strategy, groups, groups.data.rank
        if seed is not None:
            if self._strategy.ranks_share_process and comm.rank == 0:
                warn(
                    f"The seed fixes the loaders' order and the devices' draws, but not those on the host: "
                    f"{shared_by_threads(self._strategy)}, or pass a seeded generator to whatever has to agree or "
                    "repeat."
                )
            seed_host(seed)
            self._strategy.accelerator.manual_seed(comm.device, seed)
        self._share(seed is not None)
        self.align()

    def _share(self, is_shared: bool) -> None:
        self.shared = is_shared and self._groups.data.world_size > 1
        self._unsplit = set(GENERATORS) if self.shared else set()
        # The generators that are seeded as another rank's, and torch's seed when that was found.
        self._alike, self._seed = set(GENERATORS), torch.initial_seed()

    def split_streams(self) -> None:
        """Start training: from here on each rank draws its own numbers."""
        if self.shared:
            self.shared = False
            log("The ranks' random streams are split")
            self._reseed()

    def _reseed(self) -> None:
        """Give each rank a stream of its own.

        Rank 0 keeps the one of `torch.manual_seed(seed)`, as one process does.
        """
        threads = self._strategy.ranks_share_process
        if not self._data_rank or (torch.initial_seed() != self._seed and not threads):
            return  # the script has seeded again, perhaps by rank, which only `compare_seeds` can tell
        keys = dict.fromkeys(GENERATORS, self._strategy.config.seed) if threads else seed_keys()
        for name in self._unsplit & self._alike:
            seed = derive(keys[name], "rank", self._data_rank)
            if not threads:
                GENERATORS[name](seed)
            if name == "torch":
                self._strategy.accelerator.manual_seed(self._comm.device, seed)
        self._unsplit.clear()

    def compare_seeds(self) -> None:
        """Find the generators that the script has seeded alike on several ranks. It is a collective."""
        self.align()
        if self._strategy.config.seed is not None and not self._strategy.ranks_share_process:
            ours, self._seed = seed_keys(), torch.initial_seed()
            columns = zip(*self._groups.data.gather_integers(list(ours.values())), strict=True)
            self._alike = {name for name, keys in zip(ours, columns, strict=True) if keys.count(ours[name]) > 1}
        if not self.shared:
            self._reseed()

    def draw_as_rank_zero(self, work: Callable[[], T]) -> tuple[T, bool]:
        """Run `work` on rank 0's streams. Also returns whether it drew. It is a collective."""
        own, comm = self._snapshot(), self._groups.model
        self._go_back(broadcast_object(comm, own))
        try:
            before = self.positions()
            return work(), self.positions() != before
        finally:
            if comm.rank:
                self._go_back(own)

    def positions(self) -> list[int]:
        """Return a number for each of the host's generators and the device's, which changes with every draw."""
        accelerator = self._strategy.accelerator
        state = None if accelerator.lazy else accelerator.get_rng_state(self._comm.device)
        return [*positions(), 0 if state is None else zlib.crc32(state.numpy().tobytes())]

    def align(self) -> bool:
        """Give the ranks that read the same data the first one's streams. Returns whether they had differed."""
        comm = self._groups.same_data
        if comm.world_size == 1 or self._strategy.ranks_share_process:
            return False
        ours = self.positions()
        if all(row == ours for row in comm.gather_integers(ours)):
            return False
        log("The ranks that read the same data go on from the random streams of their first")
        streams, self._alike, self._seed = broadcast_object(comm, (self._snapshot(), self._alike, self._seed))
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
        self._share(own and state["shared"])
