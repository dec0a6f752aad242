"""Read a stream in chunks of one global batch, and take it back to where a checkpoint has left it.

A worker's *place* says how to come back. `until` is the number of samples that have been used, and `marks` has digests
of some of the last ones. A dataset with `state_dict` also gives its `state` from before the last chunk, when it had
`read` fewer, with a `seed` for the global generators.

A resume tries that state, and uses it only if the same samples come again: it may lack the rows of a shuffle buffer.
Otherwise the stream is read again from its start. If that gives other samples too, the job stops.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from attrs import Factory, define
from torch.utils import data

from core._contracts.errors import log
from core._data.order import Share
from core._utils.checksums import digest
from core._utils.seeds import derive, drawn_apart, host_state, seed_host, set_host_state

Place = dict[str, Any]
_MARKS = 16


@define(kw_only=True)
class Chunker:
    """Turns one global batch of samples into this rank's batches, in the worker that read them."""

    users: Callable[[Any], Any]
    users_start: Callable[[int], None] | None
    share: Share
    batch_size: int | None
    drop_last: bool
    is_own: bool  # the stream splits itself
    seed: int
    compared: int  # how many first batches the ranks compare; 0 if the user has said what kind of stream it is
    dataset: Any
    first_state: Any  # the dataset's, before it was read
    places: list[Place]  # each worker's, to go on from
    _start: Place = Factory(dict)  # of the next chunk
    _marks: list[tuple[int, int]] = Factory(list)
    _read: int = 0
    _calls: int = 0

    def start(self, worker: int) -> None:
        """Take the dataset to its place before the first sample, in the process that will read it."""
        if info := data.get_worker_info():
            self.dataset = info.dataset
            self.users_start(worker) if self.users_start else None
        place = self.places[worker]
        self._marks = list(place.get("marks", ()))
        if "state" not in place or not has_state(self.dataset):
            return
        generators = host_state()
        if self._repeats(place):
            self._go_to(place)
            self._start, self._read = {key: place[key] for key in ("state", "read", "seed")}, place["read"]
        else:
            log("The state of %s does not give the same samples, so it is read again", type(self.dataset).__name__)
            self.dataset.load_state_dict(copy.deepcopy(self.first_state)) if self.first_state is not None else None
            set_host_state(generators)

    def _go_to(self, place: Place) -> None:
        self.dataset.load_state_dict(copy.deepcopy(place["state"]))
        seed_host(place["seed"])

    def _repeats(self, place: Place) -> bool:
        """Tell whether a place's state leads to the samples that followed it. Earlier formats have no marks."""
        if not (marks := {at: mark for at, mark in self._marks if at >= place["read"]}):
            return True
        with contextlib.suppress(Exception):  # if the fault is not the state's, it comes again when all is read anew
            self._go_to(place)
            samples = enumerate(itertools.islice(self.dataset, max(marks) + 1 - place["read"]), place["read"])
            return {at: digest(sample)[0] for at, sample in samples if at in marks} == marks
        return False

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        worker = info.id if (info := data.get_worker_info()) else 0
        first, known, until = self._read, dict(self._marks), self.places[worker].get("until", 0)
        self._read, self._calls = first + len(samples), self._calls + 1
        ends = {first, self._read - 1}
        marks = {at: digest(each)[0] for at, each in enumerate(samples, first) if at in ends or at in known}
        self._marks = sorted((known | marks).items())[-_MARKS:]
        used = min(max(until - first, 0), len(samples))
        chunk: dict[str, Any] = {
            "worker": worker,
            "first": first,
            "used": used,
            "differs": any(known.get(at, mark) != mark for at, mark in marks.items() if at < until),
            "place": self._start | {"until": self._read, "marks": self._marks},
        }
        if has_state(self.dataset):  # the global generators start anew here, so that a seed stands for their state
            seed_host(seed := int(torch.randint(2**62, (), device="cpu")))
            self._start = {"state": copy.deepcopy(self.dataset.state_dict()), "read": self._read, "seed": seed}
        if (
            self.compared
            and used < len(samples)
            and (self._calls <= self.compared or self._calls & (self._calls - 1) == 0)
        ):
            chunk["digest"] = digest(samples)
        made = self._all(samples) if self.is_own else self._part(samples[used:], len(samples))
        chunk["batches"] = self._made(made, worker) if used < len(samples) else []
        return chunk | {"is_replayed": used == len(samples)}

    def _made(self, batches: Iterator[Any], worker: int) -> list[Any]:
        if self.users in (data.default_collate, data.default_convert):
            return list(batches)
        # It may be random, and would then shift the stream's own draws differently on each rank.
        return list(drawn_apart(batches, derive(self.seed, worker, self._read)))

    def _collated(self, samples: list[Any]) -> Any:
        return self.users(samples if self.batch_size else samples[0])

    def _part(self, samples: list[Any], read: int) -> Iterator[tuple[Any, tuple[int, ...]]]:
        if samples and not (self.drop_last and read < (self.batch_size or 1) * self.share.ranks):
            part, sizes = self.share.cut(len(samples))
            yield self._collated(samples[part]), sizes

    def _all(self, samples: list[Any]) -> Iterator[tuple[Any, int]]:
        size = self.batch_size or 1
        for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
            if len(batch) == size or not self.drop_last:
                yield self._collated(batch), len(batch)


def has_state(dataset: Any) -> bool:
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def places_in(position: Mapping[str, Any], workers: int, batch_size: int) -> list[Place]:
    """Read the workers' places from a position. In formats 1 and 2 a state is from after the last whole chunk."""
    if "places" in position:
        return list(position["places"])
    places = [dict(each or {}) for each in position.get("states", [None] * workers)]
    for at, place in enumerate(places):
        used = position.get("used", 0) * batch_size * (at == position.get("next"))
        place["until"] = position["read"][at] if "read" in position else place.get("read", 0) + used
        place["until"] = sys.maxsize if place.get("has_ended") else place["until"]
    return places


def in_turns(chunks: Iterable[Any], workers: int, first: int) -> Iterator[Any]:
    """Leave out the replayed chunks, and let the workers take turns from number `first` on, as before the save."""
    queues, ended, due, turn = [deque[Any]() for _ in range(workers)], set[int](), 0, first
    for chunk in itertools.chain(chunks, [None]):
        if chunk is None:
            ended = set(range(workers))
        else:  # torch asks the workers in turn too, and passes over those that have ended
            ended.update((due + at) % workers for at in range((chunk["worker"] - due) % workers))
            due = (chunk["worker"] + 1) % workers
            queues[chunk["worker"]] += [] if chunk["is_replayed"] else [chunk]
        while any(queues) and (queues[turn] or turn in ended):
            yield from [queues[turn].popleft()] if queues[turn] else []
            turn = (turn + 1) % workers
