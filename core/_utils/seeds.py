"""Seeds, and the host's random generators: Python's, NumPy's and torch's."""

from __future__ import annotations

import hashlib
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch

T = TypeVar("T")


def derive(*parts: object) -> int:
    """Derive a seed of 63 bits that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


# How each is seeded, in the order of `host_state`.
GENERATORS: dict[str, Callable[[int], object]] = {
    "python": random.seed,
    "numpy": lambda seed: numpy.random.seed(seed if seed < 2**32 else divmod(seed, 2**32)),
    "torch": torch.default_generator.manual_seed,
}
# Those that a script may hold itself.
GENERATOR_TYPES = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_GLOBAL = (
    torch.default_generator,
    *(getattr(draw, "__self__", None) for draw in (random.random, numpy.random.rand)),
)


def seed_host(seed: int) -> None:
    for seed_one in GENERATORS.values():
        seed_one(seed)


def host_state() -> tuple[Any, ...]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


def set_host_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])


def seed_keys() -> dict[str, int]:
    """Return a number for each generator that changes when it is seeded.

    torch's is its seed. Python's and NumPy's do not remember theirs, so their numbers also change once in 624 draws.
    """
    python, (_, words, *_), _ = host_state()
    return {"python": derive(python[1][:-1]), "numpy": derive(words.tobytes()), "torch": torch.initial_seed() % 2**63}


def drawn_apart(items: Iterable[T], seed: int) -> Iterator[T]:
    """Yield items that may draw from the global generators, from a stream of their own. The caller's is untouched."""
    outer, iterator = host_state(), None
    seed_host(seed)
    while True:
        try:
            iterator = iter(items) if iterator is None else iterator
            item = next(iterator)
        except StopIteration:
            return
        finally:
            inner = host_state()
            set_host_state(outer)
        yield item
        outer = host_state()
        set_host_state(inner)


def is_own_generator(value: Any) -> bool:
    """Tell whether a value is a generator with a state, and none of the global ones, which scikit-learn hands out."""
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom) and value not in _GLOBAL


def state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def positions() -> tuple[int, ...]:
    """Return a number for each of the host's generators. It changes with every draw, and is alike in all processes."""
    python, (_, words, position, *_), cpu = host_state()
    return (
        hash(python[1]),
        zlib.crc32(words.tobytes(), position),
        derive(zlib.crc32(cpu.numpy().tobytes()), torch.initial_seed()),
    )
