"""The rules for pointwise functions, for those that work along a dimension, and for products."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from builtin_plugins.splits.calls import RULES, Call, Labels, Unfit, by_labels, from_the_end, rule
from builtin_plugins.splits.cuts import drawing_apart
from builtin_plugins.splits.split import cuts_of


@functools.cache
def is_pointwise(name: str) -> bool:
    overloads: list[str] = getattr(operator := getattr(torch.ops.aten, name, None), "overloads", list)()
    tags = {tag for each in overloads for tag in getattr(operator, each).tags}
    odd = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    return torch.Tag.pointwise in tags and tags.isdisjoint(odd)


@rule("""
    to to_copy type type_as float double half bfloat16 long int bool clone detach alias copy fill zero
    zeros_like ones_like empty_like full_like masked_fill gelu silu relu relu6 leaky_relu elu selu celu mish softplus
    softsign hardtanh hardswish hardsigmoid logsigmoid log_sigmoid isclose isfinite multiply divide subtract negative
    radd rsub rmul truediv rtruediv rdiv floordiv mod rpow invert and or xor iadd isub imul itruediv idiv ipow iand ior
""")
def pointwise(call: Call) -> Any:
    return by_labels(call, list(map(from_the_end, call.tensors)), from_the_end)


@rule("where")
def _where(call: Call) -> Any:
    if len(call.args) + len(call.kwargs) == 1:  # it lists the indices
        raise Unfit
    return pointwise(call)


@rule("dropout rand_like randn_like uniform normal bernoulli exponential")
def _draw(call: Call) -> Any:
    own = cuts_of(call.tensors[0])
    is_idle = call.name == "dropout" and not (call.get(1, "p") and call.get(2, "training", "train"))
    # Under `exact`, a number follows from its element's place in the whole tensor.
    if not is_idle and (not own or own[0].axis.strategy.config.exact or call.kwargs.get("generator") is not None):
        raise Unfit
    with nullcontext() if is_idle else drawing_apart(own):
        return pointwise(call)


def along(call: Call, dims: Sequence[int]) -> Any:
    """Run a function that keeps the number of dimensions, and works along some. Other operands line up at the end."""
    count = call.tensors[0].dim()
    return by_labels(call, list(map(from_the_end, call.tensors)), from_the_end, [dim - count for dim in dims])


def _along_argument(position: int, default: int | None, call: Call) -> Any:
    return along(call, call.dims(position, default))


# Each function's argument `dim`: its position, and its default.
_DIMS = {"cumsum": (1, None), "cumprod": (1, None), "sort": (1, -1), "argsort": (1, -1), "glu": (1, -1)}
_DIMS |= {"topk": (2, -1), "normalize": (2, 1), "roll": (2, None), "take_along_dim": (2, None)}
RULES.update({name: functools.partial(_along_argument, *where) for name, where in _DIMS.items()})


@rule("flip")
def _flip(call: Call) -> Any:
    if len(call.args) > 2:  # the dimensions are given one by one
        raise Unfit
    return along(call, call.dims(1))


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> Any:
    if len(call.tensors) > 1 or call.get(2, "dim") is None:
        raise Unfit
    return along(call, call.dims(2))


@rule("scatter scatter_add")
def _scatter(call: Call) -> Any:
    require_equal_sizes(call)
    return along(call, call.dims(1))


def require_equal_sizes(call: Call) -> None:
    """Refuse a function that does not broadcast, where an operand is shorter in another one's split dimension."""
    for cut in (cut for tensor in call.tensors for cut in cuts_of(tensor)):
        if any(cut.dim >= each.dim() or each.size(cut.dim) != cut.size for each in call.tensors):
            raise Unfit(cut.axis)


@rule("tril triu")
def _triangle(call: Call) -> Any:
    count = call.tensors[0].dim()
    return along(call, [count - 2, count - 1])


@rule("layer_norm rms_norm")
def _norm(call: Call) -> Any:
    count, shape = call.tensors[0].dim(), call.get(1, "normalized_shape")
    return along(call, range(count - (1 if isinstance(shape, int) else len(shape)), count))


@rule("pad")
def _pad(call: Call) -> Any:
    count, pads = call.tensors[0].dim(), call.get(1, "pad")
    return along(call, [count - 1 - at // 2 for at, amount in enumerate(pads) if amount])


@rule("index_select")
def _index_select(call: Call) -> Any:
    names, [dim] = range(call.tensors[0].dim()), call.dims(1)
    return by_labels(call, [names, [dim] * call.tensors[1].dim()], names, [dim])


@rule("one_hot")
def _one_hot(call: Call) -> Any:
    if call.get(1, "num_classes", default=-1) < 0:
        raise Unfit
    return by_labels(call, [range(count := call.tensors[0].dim())], range(count + 1))


@rule("view_as_complex view_as_real")
def _complex(call: Call) -> Any:
    count, is_real = call.tensors[0].dim(), call.name == "view_as_complex"
    return by_labels(call, [range(count)], range(count - 1 if is_real else count + 1))


@rule("cat concat concatenate")
def _cat(call: Call) -> Any:
    count, dim = max(each.dim() for each in call.tensors), call.get(1, "dim", "axis", default=0)
    # A cache starts with a tensor that has no positions, or with an empty vector, which torch passes over.
    kept = [each for each in call.tensors if each.shape != (0,) and (each.dim() != count or each.size(dim))]
    if len(kept) == 1:
        return kept[0].to(functools.reduce(torch.promote_types, (each.dtype for each in call.tensors)), copy=True)
    labels: list[Labels] = [["empty"] if each.shape == (0,) else range(each.dim()) for each in call.tensors]
    return by_labels(call, labels, range(count), [dim % count])


@rule("stack")
def _stack(call: Call) -> Any:
    names: list[Any] = list(range(call.tensors[0].dim()))
    dim = call.get(1, "dim", "axis", default=0) % (len(names) + 1)
    return by_labels(call, [names] * len(call.tensors), [*names[:dim], "new", *names[dim:]])


def reduce_along(call: Call, dims: Sequence[int]) -> Any:
    """Run a reduction over dimensions that are not split."""
    names = range(call.tensors[0].dim())
    kept = [dim for dim in names if dim not in dims]
    return by_labels(call, [names], lambda part: names if part.dim() == len(names) else kept, dims)


@rule("amax amin argmin any all prod var std var_mean std_mean max min norm linalg_vector_norm")
def _reduction(call: Call) -> Any:
    if call.name in ("max", "min") and len(call.tensors) == 2:
        return pointwise(call)
    return reduce_along(call, call.dims(2 if call.name.endswith("norm") else 1))


@rule("unbind")
def _unbind(call: Call) -> Any:
    return reduce_along(call, call.dims(1, 0))


@rule("embedding")
def _embedding(call: Call) -> Any:
    if call.kwargs.get("max_norm") is not None or call.kwargs.get("scale_grad_by_freq") or call.kwargs.get("sparse"):
        raise Unfit
    if call.function is not torch.nn.functional.embedding:
        raise Unfit
    names = range(call.tensors[0].dim())
    return by_labels(call, [names, ["word", "width"]], [*names, "width"], ["word"])


@rule("linear")
def _linear(call: Call) -> Any:
    if len(call.args) < 2:
        raise Unfit
    names, has_bias = range(call.tensors[0].dim() - 1), len(call.tensors) > 2
    labels: list[Labels] = [[*names, "in"], ["out", "in"], ["out"]]
    return by_labels(call, labels[: len(call.tensors)], [*names, "out"], adds_up=not has_bias)


@rule("matmul mm bmm addmm baddbmm")
def _matmul(call: Call) -> Any:
    named = [name for name, each in call.kwargs.items() if isinstance(each, Tensor)]
    if named not in ([], ["other"], ["mat2"], ["batch2"], ["mat1", "mat2"], ["batch1", "batch2"]):
        raise Unfit
    if min(each.dim() for each in call.tensors[-2:]) < 2:
        raise Unfit
    *added, left, right = call.tensors
    labels: list[Labels] = [*map(from_the_end, added), [*from_the_end(left)[:-1], "inner"]]
    labels.append([*from_the_end(right)[:-2], "inner", -1])
    return by_labels(call, labels, range(-max(left.dim(), right.dim()), 0), adds_up=not added)


@rule("einsum")
def _einsum(call: Call) -> Any:
    if not isinstance(equation := call.args[0], str) or "->" not in equation:
        raise Unfit
    inputs, output = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    spans = [tensor.dim() - len(term.replace("...", "")) for term, tensor in zip(terms, call.tensors, strict=False)]
    if len(terms) != len(call.tensors) or not set(inputs + output) <= {*string.ascii_letters, ".", ","}:
        raise Unfit

    def labelled(term: str, span: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *(range(-span, 0) if dots else ()), *after]

    return by_labels(call, list(map(labelled, terms, spans)), labelled(output, max(spans)), adds_up=True)


def stand_in(tensor: Tensor) -> Tensor:
    """Return a plain tensor with the same shape, dtype and device, which holds one number."""
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
