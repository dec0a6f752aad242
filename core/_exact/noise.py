"""Random bits that are a function of a key and of each element's place, and so the same on any rank and any device.

Each index of each dimension gets a random word, on the host. An element's bits are the words of its indices, combined
and scrambled on the device. So a rank computes only its own elements, and padding at a dimension's end changes none.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy
import numpy.typing
import torch
from attrs import frozen
from torch import Tensor

Indices = numpy.typing.NDArray[numpy.uint64]
_WORD = numpy.uint64


@frozen
class Samples:
    """Along `dim`, a tensor holds `outer` runs of the `rows` samples that are numbered from `first` on.

    With a `stride` of 0 they all have one number, and so get the same bits.
    """

    dim: int
    outer: int
    rows: int
    first: int
    stride: int = 1


def _mixed(words: Indices) -> Indices:
    """Scramble words by the output function of SplitMix64."""
    words = (words ^ words >> _WORD(30)) * _WORD(0xBF58476D1CE4E5B9)
    words = (words ^ words >> _WORD(27)) * _WORD(0x94D049BB133111EB)
    return words ^ words >> _WORD(31)


def _words(start: numpy.uint64, indices: Indices) -> Indices:
    return _mixed(start + indices * _WORD(0x9E3779B97F4A7C15))


def bits(key: int, shape: Sequence[int], samples: Samples | None, to_device: Callable[[Tensor], Tensor]) -> Tensor:
    """Return uniform int32 numbers of this shape."""
    sizes, tables = list(shape) or [1], []
    of_samples, *starts = _words(_WORD(key), numpy.arange(len(sizes) + 1, dtype=_WORD))
    for dim, size in enumerate(sizes):
        indices, own = numpy.arange(size, dtype=_WORD), numpy.zeros(1, _WORD)
        if samples and dim == samples.dim and size:
            inner = size // (samples.outer * samples.rows)
            run, row, rest = numpy.indices((samples.outer, samples.rows, inner), dtype=_WORD).reshape(3, -1)
            numbers = row * _WORD(samples.stride) + _WORD(samples.first)
            indices, own = run * _WORD(inner) + rest, _words(of_samples, numbers)
        tables.append(_words(starts[dim], indices) ^ own)
    words = to_device(torch.from_numpy((numpy.concatenate(tables) >> _WORD(32)).astype(numpy.int32)))
    columns = (each.reshape(len(each), *[1] * (len(sizes) - 1 - dim)) for dim, each in enumerate(words.split(sizes)))
    result: Tensor = functools.reduce(operator.xor, columns)
    result *= 0x2C1B3C6D
    result ^= (result & 0x7FFF8000) >> 15  # devices disagree on the shift of a negative number
    result *= 0x297A2D39
    return result.reshape(shape)


def bernoulli(bits: Tensor, p: float) -> Tensor:
    return bits < round(p * 2**32) - 2**31 if p < 1 - 2**-32 else bits == bits


def centred(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uniform numbers strictly between -1 and 1. They have 24 bits, so float32 and float64 get the same."""
    return (bits & -128 | 128).to(torch.float64 if dtype == torch.float64 else torch.float32) * 2.0**-31


def uniform(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uniform numbers from 0 to below 1, also once they are rounded to `dtype`."""
    return (centred(bits, dtype) * 0.5 + 0.5).clamp(max=1 - torch.finfo(dtype).eps / 2)


def normal(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return centred(bits, dtype).erfinv() * 2**0.5


def exponential(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return -(centred(bits, dtype) * -0.5 + 0.5).clamp(max=1 - 2.0**-24).log()


def integers(bits: Tensor, low: int, high: int) -> Tensor:
    return ((bits.long() + 2**31) * (high - low) >> 32) + low
