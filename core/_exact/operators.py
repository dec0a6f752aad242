"""torch's random operators, computed from given bits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from core._exact import noise

Arguments = Mapping[str, Any]  # by their names in the operator's schema, without those left at their defaults
_MOST_INTEGERS = 2**24  # 32 bits spread over more would favour some


def _bernoulli(bits: Tensor, dtype: torch.dtype, given: Arguments) -> Tensor:
    p = given["p"]
    return (
        noise.uniform(bits, torch.promote_types(p.dtype, torch.float32)) < p
        if isinstance(p, Tensor)
        else noise.bernoulli(bits, p)
    )


def _uniform(bits: Tensor, dtype: torch.dtype, given: Arguments) -> Tensor:
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    values: Tensor = noise.uniform(bits, dtype) * (high - low) + low
    return values


def _normal(bits: Tensor, dtype: torch.dtype, given: Arguments) -> Tensor:
    values: Tensor = noise.normal(bits, dtype) * given.get("std", 1.0) + given.get("mean", 0.0)
    return values


def _exponential(bits: Tensor, dtype: torch.dtype, given: Arguments) -> Tensor:
    values: Tensor = noise.exponential(bits, dtype) / given.get("lambd", 1.0)
    return values


def _integers(bits: Tensor, dtype: torch.dtype, given: Arguments) -> Tensor:
    return noise.integers(bits, *_range_of(given))


def _range_of(given: Arguments) -> tuple[Any, Any]:
    return given.get("low", given.get("from", 0)), given.get("high", given.get("to"))


_ELEMENTWISE: dict[str, Callable[[Tensor, torch.dtype, Arguments], Tensor]] = {
    "bernoulli": _bernoulli,
    **dict.fromkeys(("uniform", "rand"), _uniform),
    **dict.fromkeys(("normal", "normal_functional", "randn"), _normal),
    "exponential": _exponential,
    **dict.fromkeys(("randint", "random"), _integers),
}


def family_of(name: str) -> str:
    return name.removesuffix("_").removesuffix("_like")


def is_idle(given: Arguments) -> bool:
    """Whether the operator draws nothing, as attention and recurrent layers do without dropout."""
    return given.get("train", given.get("training")) is False or not given.get("dropout_p", given.get("dropout", 1))


def is_known(name: str, given: Arguments) -> bool:
    family = family_of(name)
    dtypes = [each.dtype for each in given.values() if isinstance(each, Tensor)] + [given.get("dtype") or torch.float32]
    if any(each.is_complex for each in dtypes):
        return False
    if family == "multinomial":
        return given["num_samples"] == 1 or not given.get("replacement")
    if _ELEMENTWISE.get(family) is _integers:
        low, high = _range_of(given)
        return isinstance(high, int) and 0 < high - low <= _MOST_INTEGERS
    return family in _ELEMENTWISE or family == "native_dropout"


def blank_for(name: str, given: Arguments) -> Tensor:
    """Return a tensor with an element for each number that is drawn. Most operators fill it and return it."""
    if name.endswith("_") or name in ("native_dropout", "multinomial"):
        return given["self" if "self" in given else "input"]  # type: ignore[no-any-return]
    made = {key: given[key] for key in ("dtype", "layout", "device", "pin_memory", "memory_format") if key in given}
    if "self" in given:
        return torch.empty_like(given["self"], **made)
    if "size" in given:
        return torch.empty(
            given["size"], **{"device": "cpu", **({"dtype": torch.int64} if name == "randint" else {}), **made}
        )
    return torch.empty_like(given["mean"] + given.get("std", 1.0))


def draw(name: str, given: Arguments, blank: Tensor, bits: Tensor, fill: Callable[[Tensor, Tensor], Tensor]) -> Any:
    family = family_of(name)
    if family == "native_dropout":
        mask = noise.bernoulli(bits, keep := 1 - given["p"])
        return blank * mask * (1 / keep if keep else 0.0), mask
    if family == "multinomial":  # the largest of the probabilities over exponential noise, as torch does it
        if not bool(((blank >= 0).all() & blank.isfinite().all() & (blank.sum(-1) > 0).all()).item()):
            raise RuntimeError("multinomial needs finite probabilities of 0 or more, with a sum above 0")
        return (blank / noise.exponential(bits, blank.dtype)).topk(given["num_samples"]).indices
    if family == "bernoulli" and "p" not in given:
        given = {"p": given["self"] if name == "bernoulli" else 0.5}
    return fill(blank, _ELEMENTWISE[family](bits, blank.dtype, given))
