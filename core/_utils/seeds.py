"""Seeds, and the host's random generators: Python's, NumPy's and torch's."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch

T = TypeVar("T")


def derive(*parts: object) -> int:
    """A seed of 63 bits that depends on every part, and is the same in every process."""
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
# `seeded_since` follows a generator for this many rounds of 624 draws.
_ROUNDS = 2000


def seed_host(seed: int) -> None:
    for seed_one in GENERATORS.values():
        seed_one(seed)


def host_state() -> tuple[Any, ...]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


def set_host_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])


def _keys(state: tuple[Any, ...]) -> dict[str, Any]:
    """Python's and NumPy's generators are Mersenne Twisters, whose 624 words change once in 624 draws."""
    return {"python": numpy.array(state[0][1][:-1], numpy.uint32), "numpy": state[1][1]}


def fingerprints() -> dict[str, int]:
    """They are equal where generators were seeded alike. Python's and NumPy's also tell how far those have got."""
    python, (_, keys, position, *_), _ = host_state()
    return {"python": derive(python), "numpy": derive(keys.tobytes(), position), "torch": derive(torch.initial_seed())}


def seeded_since(state: tuple[Any, ...]) -> set[str]:
    """Which of Python's and NumPy's generators have not simply drawn on from `state`. Neither remembers its seed."""
    now, seeded = _keys(host_state()), set()
    for name, keys in _keys(state).items():
        twister: Any = numpy.random.MT19937()
        twister.state = {"bit_generator": "MT19937", "state": {"key": keys, "pos": 624}}
        for _ in range(_ROUNDS):
            if numpy.array_equal(twister.state["state"]["key"], now[name]):
                break
            twister.random_raw(624)
        else:
            seeded.add(name)
    return seeded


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
    """It has a state, and is none of the global ones, as scikit-learn's `check_random_state(None)` returns."""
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
    """A number for each of the host's generators, which changes with every draw."""
    python, (_, keys, position, *_), cpu = host_state()
    return hash(python), hash((keys.tobytes(), position)), hash(cpu.numpy().tobytes())
