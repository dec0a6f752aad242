"""How far a loader has got."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import Factory, define
from torch.utils.data import DataLoader, IterableDataset

from core._contracts.errors import CoreError, warn
from core._utils.seeds import is_own_generator, set_state_of, state_of


@define(eq=False)
class Reading:
    """A pass that has begun and not ended."""

    epoch: int
    position: Any  # the reader's; None before the first batch
    generators: Mapping[str, Any]  # as they were when it began
    counters: Mapping[str, int]  # the same
    batches: int = 0  # that have been handed out
    opening: list[int] = Factory(list)  # digests of the first entries of a sampler of the user's
    is_strict: bool = True  # a stream or a sampler that is read again has to give the same samples
    overtaken: bool = False  # by a `load`

    def refuse_replay(self, source: object, cure: str) -> None:
        """Stop at a stream or a sampler that does not repeat what it gave before the save, unless that is allowed."""
        fact = f"{type(source).__name__} yields other samples than it did before the save"
        if self.is_strict:
            raise CoreError(f"{fact}, so going on from there would lose some and repeat others. {cure}")
        warn(f"{fact}, and the epoch goes on from the same position all the same.")


class Progress:
    """It outlives a prepared loader, so that preparing one again repeats no order."""

    def __init__(self, number: int, loader: DataLoader[Any]) -> None:
        self.number = number  # among the loaders that would otherwise share their order
        self.epoch = 0  # of the next pass
        self.seed: int | None = None  # from a checkpoint
        self.reading: Reading | None = None
        self._resumes = False
        self._heard: list[object] = [0] * 4
        self._first_counters = _counters(loader)

    def begin(self, loader: DataLoader[Any]) -> Reading:
        """Start a pass: the one that was under way at `save`, or a new one."""
        self._listen(loader)
        if not (self._resumes and self.reading and self.reading.epoch == self.epoch):
            self.reading = self._new_reading(loader)
        self._resumes = False
        self.epoch += 1
        return self.reading

    def _new_reading(self, loader: DataLoader[Any]) -> Reading:
        return Reading(self.epoch, None, generator_states(loader), _counters(loader))

    def batches(self, loader: DataLoader[Any]) -> int:
        """Count the batches of the pass under way. A stored pass has ended once the script asks for another epoch."""
        if self._resumes:
            self._listen(loader)
        return self.reading.batches if self.reading and (not self._resumes or self.reading.epoch == self.epoch) else 0

    def state(self, loader: DataLoader[Any]) -> dict[str, Any]:
        reading, now = self.reading or self._new_reading(loader), _counters(loader)
        # A number that has never changed is a setting, which the resumed script may choose anew.
        moved = [
            key for key, first in self._first_counters.items() if {now.get(key), reading.counters.get(key)} != {first}
        ]
        return {
            "epoch": reading.epoch,
            "position": reading.position,
            "generators": reading.generators,
            "counters": {key: reading.counters[key] for key in moved if key in reading.counters},
            "batches": reading.batches,
            "opening": list(reading.opening),
        }

    def restore(self, loader: DataLoader[Any], state: Mapping[str, Any], batches: int) -> None:
        if self.reading:
            self.reading.overtaken = True
        if "counters" in state:  # formats 1 and 2 have none
            _set_counters(loader, {**(self._first_counters if self.epoch else {}), **state["counters"]})
        self.seed, self.epoch, self._resumes = state["seed"], state["epoch"], True
        self.reading = Reading(self.epoch, state["position"], state["generators"], _counters(loader), batches)
        self.reading.opening, self.reading.is_strict = list(state.get("opening", ())), state.get("is_strict", True)
        set_generator_states(loader, state["generators"])
        self.note(loader)

    def _listen(self, loader: DataLoader[Any]) -> None:
        """Take over an epoch that the user has given to the sampler or the dataset since `note`."""
        for before, now in zip(self._heard, _epochs(loader), strict=True):
            if now != before and isinstance(now, int):
                self.epoch = now

    def note(self, loader: DataLoader[Any]) -> None:
        self._heard = _epochs(loader)


def _parts(loader: DataLoader[Any]) -> dict[str, Any]:
    inner = getattr(loader.batch_sampler, "sampler", None)
    return {"dataset": loader.dataset, "sampler": loader.sampler, "inner": inner, "batches": loader.batch_sampler}


def _epochs(loader: DataLoader[Any]) -> list[object]:
    epochs = [getattr(part, "epoch", 0) if hasattr(part, "set_epoch") else 0 for part in _parts(loader).values()]
    return [epoch if isinstance(epoch, int) else None for epoch in epochs]


def _attributes(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the user's samplers and streams, which go on from one epoch to the next."""
    for role, part in _parts(loader).items():
        if (role != "dataset" or isinstance(part, IterableDataset)) and not type(part).__module__.startswith("torch."):
            yield from ((f"{role}.{name}", value) for name, value in getattr(part, "__dict__", {}).items())


def _counters(loader: DataLoader[Any]) -> dict[str, int]:
    return {key: value for key, value in _attributes(loader) if type(value) is int}


def _set_counters(loader: DataLoader[Any], counters: Mapping[str, int]) -> None:
    for key in counters.keys() & _counters(loader).keys():
        role, _, name = key.partition(".")
        vars(_parts(loader)[role])[name] = counters[key]


def _generators(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in _attributes(loader) if is_own_generator(value))


def generator_states(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in _generators(loader)}


def set_generator_states(loader: DataLoader[Any], states: Mapping[str, Any]) -> None:
    for name, generator in _generators(loader):
        if name in states:
            set_state_of(generator, states[name])
