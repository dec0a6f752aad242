"""A dispatch mode that gives large operators results of the right shape, and computes nothing.

Small operators really run, so a script can read its loss, and count its tokens. A large result lies in memory that
is never touched, and so takes none.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from core._exact.axes import tensors_in
from core._plan.ledger import Ledger
from core._utils import compat

# The most bytes in a tensor of an operator that runs. Integers steer a script, as labels, masks and routes do.
_SMALL_FLOATS, _SMALL_INTEGERS = 2**18, 2**26
# These take no time, or have to run for torch itself to go on.
_ALWAYS_RUN = {"_unsafe_view", "set_", "resize_", "_local_scalar_dense", "lift_fresh", "is_same_size", "record_stream"}
_ALWAYS_RUN |= {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, by which a mapping may exceed the machine's memory


@frozen
class _Blank:
    """Describes a tensor that an operator makes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def make(self) -> Tensor:
        if self.nbytes <= _SMALL_FLOATS:  # ones keep a quotient or a logarithm finite, and zeros are valid indices
            blank = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
            return blank.fill_(self.dtype.is_floating_point)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = mmap.mmap(-1, span * self.dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, 0, self.shape, self.strides)


@frozen
class _Outcome:
    """What an operator does for one set of shapes. A number in `result` stands for the operand at that position."""

    result: Any
    is_skipped: bool
    flops: int


class Skipping(compat.TorchDispatchMode):
    """Runs or skips each operator, and tells the ledger of it.

    Attributes:
        flops: The floating-point operations of all matrix products, convolutions and attention so far.
        balances: Choices among a tensor's last dimension are spread evenly, as a trained router's are.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger, self._outcomes = ledger, dict[Any, _Outcome | None]()
        self.flops, self.balances = 0, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_faking():
            return operator(*args, **kwargs)
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass, whose operators on plain tensors come back here
        if operator.is_view or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        name, operands = compat.operator_name(operator), tensors_in([*args, *kwargs.values()])
        if compat.is_collective(operator) and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            with self:  # it copies its operand first
                return compat.run_composite(operator, *args, **kwargs)
        is_plain = all(each.is_cpu and each.layout is torch.strided and not each.is_nested for each in operands)
        if not is_plain or str(kwargs.get("device") or "cpu") != "cpu":
            return operator(*args, **kwargs)
        result = self._run(operator, name, operands, args, kwargs)
        if self.balances and name in ("topk", "argmax", "max") and operands[0].is_floating_point():
            _spread(name, operands[0], result, dict(zip(compat.argument_names(operator), args, strict=False)) | kwargs)
        self._ledger.note(name, operands, tensors_in([result]))
        return result

    def _run(self, operator: Any, name: str, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ALWAYS_RUN or torch.Tag.inplace_view in operator.tags or compat.is_collective(operator):
            return operator(*args, **kwargs)
        if compat.returns_nothing(operator):
            return None if _are_large(operands) else operator(*args, **kwargs)
        if name == "index" and any(each.dtype == torch.bool for each in operands[1:]):
            args = args[0], [part for index in args[1] for part in _as_positions(index)]
            operands = tensors_in(args)
        if (key := (operator, _described(args), _described(tuple(kwargs.items())))) not in self._outcomes:
            self._outcomes[key] = _foresee(operator, operands, args, kwargs)
        if (outcome := self._outcomes[key]) is None:  # the shape of its result depends on the numbers
            return operator(*args, **kwargs)
        self.flops += outcome.flops
        return _built(outcome.result, operands) if outcome.is_skipped else operator(*args, **kwargs)


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


def _are_large(tensors: Sequence[Tensor]) -> bool:
    has_floats = any(each.is_floating_point() or each.is_complex() for each in tensors)
    return any(each.nbytes > (_SMALL_FLOATS if has_floats else _SMALL_INTEGERS) for each in tensors)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _foresee(operator: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> _Outcome | None:
    """Run an operator on the meta device."""
    twins: list[Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            twins.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))
            return twins[-1]
        return type(value)(map(on_meta, value)) if isinstance(value, list | tuple) else value

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            at = next((at for at, twin in enumerate(twins) if twin is value), None)
            return _Blank(tuple(value.shape), value.stride(), value.dtype) if at is None else at
        return type(value)(map(outline, value)) if isinstance(value, list | tuple) else value

    given, named = on_meta(args), {name: on_meta(value) for name, value in kwargs.items() if name != "generator"}
    if "device" in compat.argument_names(operator)[len(args) :]:
        named["device"] = torch.device("meta")
    try:
        result = _grouped_product(*given) if "grouped_mm" in operator.__name__ else operator(*given, **named)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return None
    if not (outputs := tensors_in([result])):
        return None
    return _Outcome(outline(result), _are_large([*operands, *outputs]), _flops(operator, given, named, result))


def _grouped_product(left: Tensor, right: Tensor, *others: Any) -> Tensor:
    """Give the shape of a product by groups, whose meta kernel takes only the dtypes of a GPU."""
    groups = [len(others[0])] if left.dim() == right.dim() == 2 else left.shape[:-2] if right.dim() == 3 else []
    return left.new_empty(*groups, left.size(-2), right.size(-1))


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if formula := flop_registry.get(operator.overloadpacket):
        return int(formula(*args, **kwargs, out_val=result))
    if "grouped_mm" in (name := operator.__name__):
        return int(2 * args[0].numel() * args[1].size(-1))
    if "attention_for_cpu" in name:  # two products, and five in the backward
        query, key = args[1:3] if "backward" in name else args[:2]
        return int((10 if "backward" in name else 4) * query.numel() * key.size(-2))
    return 0


def _built(result: Any, operands: list[Tensor]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_built(each, operands) for each in result)
    return result.make() if isinstance(result, _Blank) else operands[result] if type(result) is int else result


def _spread(name: str, scores: Tensor, result: Any, arguments: dict[str, Any]) -> None:
    dim = arguments.get("dim", -1 if name == "topk" else None)
    if dim is not None and scores.dim() > 1 and dim % scores.dim() == scores.dim() - 1:
        chosen = result if name == "argmax" else result[1]
        chosen.copy_(torch.arange(chosen.numel(), device="cpu").remainder(scores.size(-1)).view(chosen.shape))
