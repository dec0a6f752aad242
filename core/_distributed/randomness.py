"""The random generators: one stream for all ranks during set-up, and one for each rank afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from core._contracts.errors import warn
from core._contracts.strategy import Strategy
from core._utils.seeds import derive, host_state, seed_host, set_host_state


def shared_by_threads(strategy: Strategy) -> str:
    """The cause and the cure, for whatever depends on the host's generators where ranks are threads."""
    return (
        f"the ranks of {strategy.name} are threads here, and share Python's, NumPy's and torch's generators. "
        f"Use {strategy.instead_of_threads}"
    )


class Randomness:
    def __init__(self, seed: int | None, strategy: Strategy) -> None:
        self._seed, self._strategy = seed, strategy
        # Rank 0 keeps its stream, so that one process draws what it would after torch.manual_seed(seed).
        self.shared = seed is not None and strategy.environment.global_rank > 0
        if seed is not None:
            if strategy.ranks_share_process and strategy.environment.global_rank == 0:
                warn(
                    f"The seed fixes the loaders' order and the devices' draws, but not those on the host: "
                    f"{shared_by_threads(strategy)}, or pass a seeded generator to whatever has to agree or repeat."
                )
            seed_host(seed)
            strategy.accelerator.manual_seed(strategy.device, seed)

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
        strategy, rank = self._strategy, self._strategy.environment.global_rank
        seed = derive(state["torch"].numpy().tobytes(), rank)
        self.shared = own and state["shared"]
        if own and not (strategy.ranks_share_process and rank):
            version, words, gauss = state["python"]
            set_host_state(((version, tuple(words.tolist()), gauss), state["numpy"], state["torch"]))
        elif not strategy.ranks_share_process:
            seed_host(seed)
        if own and state["device"] is not None and state["accelerator"] == strategy.accelerator.name:
            strategy.accelerator.set_rng_state(strategy.device, state["device"])
        else:
            strategy.accelerator.manual_seed(strategy.device, seed)

    def part(self) -> None:
        """Training starts: from here on this rank draws its own numbers."""
        if self.shared:
            self.shared = False
            seed = derive(self._seed, "rank", self._strategy.environment.global_rank)
            if not self._strategy.ranks_share_process:
                seed_host(seed)
            self._strategy.accelerator.manual_seed(self._strategy.device, seed)
