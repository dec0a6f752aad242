"""Seeds, and the host's random generators: Python's, NumPy's and torch's."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch

T = TypeVar("T")


def derive(*parts: object) -> int:
    """A seed of 63 bits that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)


def host_state() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


def set_host_state(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])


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
