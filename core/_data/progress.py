"""How far a loader has got."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


class Progress:
    """The epoch of the next pass. It outlives a prepared loader, so that preparing one again repeats no order."""

    def __init__(self) -> None:
        self.epoch = 0
        self._heard: list[object] = [0] * 4

    def listen(self, loader: DataLoader[Any]) -> None:
        """Take over an epoch that the user has given to the sampler or the dataset since `note`."""
        for before, now in zip(self._heard, _epochs(loader), strict=True):
            if now != before and isinstance(now, int):
                self.epoch = now

    def note(self, loader: DataLoader[Any]) -> None:
        self._heard = _epochs(loader)


def _epochs(loader: DataLoader[Any]) -> list[object]:
    parts = loader.dataset, loader.sampler, getattr(loader.batch_sampler, "sampler", None), loader.batch_sampler
    epochs = [getattr(part, "epoch", 0) if hasattr(part, "set_epoch") else 0 for part in parts]
    return [epoch if isinstance(epoch, int) else None for epoch in epochs]
