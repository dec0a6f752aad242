"""The rules for views: reshaping, transposing, expanding and slicing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from builtin_plugins.splits.calls import Call, Unfit, by_labels, rule
from builtin_plugins.splits.cuts import Cut
from builtin_plugins.splits.rules import along, stand_in
from builtin_plugins.splits.split import Split, conform, wrap


def _first(call: Call) -> Split:
    if not isinstance(first := call.tensors[0], Split) or any(isinstance(each, Split) for each in call.tensors[1:]):
        raise Unfit
    return first


def _blank(like: Tensor) -> Tensor:
    """Return a tensor without memory, on which a function shows the shape and the strides of its result."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _foreseen(call: Call, blank: Tensor) -> Tensor:
    result: Tensor = call.run([blank, *call.tensors[1:]])
    if result.dtype != blank.dtype:
        raise Unfit
    return result


def _local_shape(shape: Sequence[int], cuts: Sequence[Cut]) -> list[int]:
    local = list(shape)
    for cut in cuts:
        local[cut.dim] = cut.outer * cut.length
    return local


def _viewed(source: Split, part: Tensor, cuts: Sequence[Cut], foreseen: Tensor) -> Tensor:
    source.note_view(view := wrap(part, cuts, foreseen.stride()))
    return view


@rule("contiguous")
def _contiguous(call: Call) -> Any:
    source, layout = _first(call), call.get(1, "memory_format", default=torch.contiguous_format)
    return source if source.is_contiguous(memory_format=layout) else source.clone(memory_format=layout)


@rule("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
def _reshape(call: Call) -> Any:
    if call.written is not None:
        raise Unfit
    blank = _blank(source := _first(call))
    try:
        result = _foreseen(call, blank)
    except RuntimeError:  # in one process a kernel may have laid out its output so that `view` works
        result = _foreseen(call, blank := blank.contiguous())
    cuts = [_reshaped(cut, source.shape, result.shape) for cut in source.cuts]
    if len({cut.dim for cut in cuts}) < len(cuts):
        raise Unfit(cuts[-1].axis)
    part, shape = conform(source, source.cuts), _local_shape(result.shape, cuts)
    if result.untyped_storage() is blank.untyped_storage():
        return _viewed(source, part.reshape(shape), cuts, result)
    return wrap(part.clone(memory_format=torch.contiguous_format).view(shape), cuts)


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut:
    """Find a cut after a reshape. In row-major order, a tensor is a number of runs that are each divided alike."""
    runs, inner = math.prod(old[: cut.dim]) * cut.outer, math.prod(old[cut.dim + 1 :])
    for dim, size in enumerate(new if runs * inner else ()):
        if runs % size == 0:
            runs //= size
            continue
        unit = math.prod(new[dim + 1 :])
        if size % runs == 0 and not any(bound * inner % unit for bound in cut.bounds):
            return cut.moved(dim, tuple(bound * inner // unit for bound in cut.bounds), runs)
        break
    raise Unfit(cut.axis)


@rule("transpose permute movedim moveaxis swapaxes swapdims t")
def _permute(call: Call) -> Any:
    if call.written is not None:
        raise Unfit
    names = range(_first(call).dim())
    return by_labels(call, [names], _foreseen(call, torch.empty(tuple(names), device="meta")).shape)


@rule("expand expand_as broadcast_to")
def _expand(call: Call) -> Any:
    result = _foreseen(call, _blank(source := _first(call)))
    cuts = [cut.moved(cut.dim + result.dim() - source.dim()) for cut in source.cuts]
    return _viewed(source, conform(source, source.cuts).expand(_local_shape(result.shape, cuts)), cuts, result)


@rule("repeat tile")
def _repeat(call: Call) -> Any:
    shape = _foreseen(call, _blank(source := _first(call))).shape
    added = len(shape) - source.dim()
    return along(call, [dim for dim, size in enumerate(source.shape) if shape[dim + added] != size])


@rule("getitem")
def _getitem(call: Call) -> Any:
    source, index = _first(call), call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if source is not call.args[0] or isinstance(call.args[1], list):
        raise Unfit
    if not all(each is None or each is ... or type(each) in (int, slice) for each in index):
        return _select_leading(call, source, index)
    spare = [slice(None)] * (source.dim() - sum(each is not None and each is not ... for each in index))
    items = [item for each in index for item in (spare if each is ... else [each])] + spare * (... not in index)
    positions, cuts = [at for at, each in enumerate(items) if each is not None], []
    for cut in source.cuts:
        at = positions[cut.dim]
        if isinstance(item := items[at], int) and -cut.size <= item < cut.size and cut.outer == 1:
            # Only that one index is gathered, by the rule for what follows.
            items[at] = slice(item % cut.size, item % cut.size + 1)
            return source[tuple(items)].squeeze(sum(not isinstance(each, int) for each in items[:at]))
    for cut in source.cuts:
        at = positions[cut.dim]
        if not isinstance(item := items[at], slice):
            raise Unfit(cut.axis)
        start, stop, step = item.indices(cut.size)
        dim = sum(not isinstance(each, int) for each in items[:at])
        if (start, stop, step) == (0, cut.size, 1):
            items[at] = slice(None)
            cuts.append(cut.moved(dim))
        elif cut.outer == 1 and step > 0:
            taken = range(start, stop, step)
            bounds = tuple(len(range(start, min(stop, bound), step)) for bound in cut.bounds)
            own = taken[bounds[cut.axis.rank] : bounds[cut.axis.rank + 1]]
            items[at] = slice(own[0] - cut.start, own[-1] - cut.start + 1, step) if own else slice(0)
            cuts.append(cut.moved(dim, bounds))
        else:
            raise Unfit(cut.axis)
    return _viewed(source, conform(source, source.cuts)[tuple(items)], cuts, _blank(source)[index])


@rule("setitem")
def _setitem(call: Call) -> Any:
    """Write to slices of the other dimensions through a view."""
    target, index, value = call.args
    if not isinstance(target, Split) or len(call.tensors) > 1 + isinstance(value, Tensor):
        raise Unfit
    if not all(each is ... or type(each) is slice for each in (index if isinstance(index, tuple) else (index,))):
        raise Unfit
    if (view := target[index]).cuts != target.cuts or getattr(value, "ndim", 0) > view.dim():  # type: ignore[attr-defined]
        raise Unfit
    view.copy_(value) if isinstance(value, Tensor) else view.fill_(value)


@rule("new_empty new_zeros")
def _new(call: Call) -> Any:
    """Split a buffer that is as long as its model, since parts are likely to be written to it."""
    source = _first(call)
    blank = call.function(torch.empty(0, dtype=source.dtype, device="meta"), *call.args[1:], **call.kwargs)
    is_alike = blank.dim() == source.dim() and all(blank.size(cut.dim) == cut.size for cut in source.cuts)
    if not (blank.is_meta and is_alike) or blank.requires_grad:
        return call.run([stand_in(source)])
    part = getattr(source.to_local(), call.name)(_local_shape(blank.shape, source.cuts), dtype=blank.dtype)
    return wrap(part, source.cuts)


def _select_leading(call: Call, source: Split, index: tuple[Any, ...]) -> Any:
    """Index with tensors or lists, such as a mask. That leaves the dimensions after those that they cover alone."""
    if any(each is ... or isinstance(each, bool) for each in index):
        raise Unfit
    masks = [torch.as_tensor(each) for each in index if not (each is None or isinstance(each, int | slice))]
    covered = len(index) + sum(each.dim() - 1 for each in masks if each.dtype in (torch.bool, torch.uint8))
    covered -= sum(each is None for each in index)
    labels = [range(-source.dim(), 0), *(["index"] * each.dim() for each in call.tensors[1:])]
    return by_labels(call, labels, lambda part: range(-part.dim(), 0), labels[0][:covered])


def _sliced(source: Tensor, dim: int, item: int | slice) -> Tensor:
    return source[(*[slice(None)] * dim, item)]


@rule("select")
def _select(call: Call) -> Any:
    return _sliced(_first(call), call.dims(1)[0], call.get(2, "index"))


@rule("narrow")
def _narrow(call: Call) -> Any:
    [dim], source = call.dims(1), _first(call)
    start, length = int(call.get(2, "start")), _foreseen(call, _blank(source)).size(dim)
    start += source.size(dim) * (start < 0)
    return _sliced(source, dim, slice(start, start + length))


@rule("chunk split split_with_sizes tensor_split")
def _split(call: Call) -> Any:
    [dim], source = call.dims(2, 0), _first(call)
    if all(cut.dim != dim for cut in source.cuts) or len(call.tensors) > 1:
        return along(call, [dim])
    sizes = [each.size(dim) for each in call.run([_blank(source)])]
    if sum(sizes) != source.size(dim):
        raise Unfit
    return tuple(_sliced(source, dim, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)]))
