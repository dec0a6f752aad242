"""The rule for attention. Ranks that hold different positions swap them for different heads, and back afterwards.

Each then runs torch's own kernel on the whole sequence, so any mask works and no rank holds all scores.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from builtin_plugins.splits import cuts
from builtin_plugins.splits.calls import Call, Unfit, rule
from builtin_plugins.splits.cuts import Cut
from builtin_plugins.splits.split import Split, conform, cuts_of, wrap

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@rule("scaled_dot_product_attention")
def _attend(call: Call) -> Any:
    options = dict(zip(_ARGUMENTS, call.args, strict=False)) | call.kwargs
    inputs = [options.pop(name) for name in _ARGUMENTS[:3]]
    mask, count = options.pop("attn_mask", None), inputs[0].dim()
    own = list({cut.axis: cut for tensor in reversed(inputs) for cut in cuts_of(tensor)}.values())
    if not own or any(each.dim() != count for each in inputs) or type(mask) not in (Tensor, Split, type(None)):
        raise Unfit
    if options.get("dropout_p") and own[0].axis.strategy.config.exact:
        raise Unfit  # a mask follows from each element's place in the whole
    _check_cuts(own, inputs)
    rows = next((cut for cut in own if cut.dim == count - 2), None)
    leading, axes = [cut for cut in own if cut is not rows], [cut.axis for cut in own]
    if options.get("enable_gqa") and count > 2:
        inputs[1:] = [_with_enough_heads(each, inputs[0].size(-3), own) for each in inputs[1:]]
    parts = [conform(each, _fitted(leading, each) + _positions(each, rows), axes) for each in inputs]
    mask = None if mask is None else conform(mask, _fitted(leading, mask, count), axes)
    with cuts.drawing_apart(own) if options.get("dropout_p") else nullcontext():
        if rows is None:
            output = call.function(*parts, mask, **options)
        else:
            positions = [next(iter(_positions(each, rows)), None) for each in inputs]
            output = _across_positions(call, parts, positions, rows, mask, options)
    return wrap(output, own)


def _check_cuts(own: list[Cut], inputs: list[Tensor]) -> None:
    query = inputs[0]
    for at, cut in enumerate(own):
        is_clear = cut.dim < query.dim() - 1 and cut.size == query.size(cut.dim)
        if not is_clear or any(cut.dim == other.dim for other in own[:at]):
            raise Unfit(cut.axis)


def _positions(tensor: Tensor, rows: Cut | None) -> list[Cut]:
    return [cut for cut in cuts_of(tensor) if rows and (cut.axis, cut.dim) == (rows.axis, rows.dim)]


def _with_enough_heads(tensor: Tensor, heads: int, own: list[Cut]) -> Tensor:
    """Repeat the heads of grouped keys or values, unless each rank's queries have whole groups."""
    group = heads // tensor.size(-3)
    for cut in own:
        if cut.dim == tensor.dim() - 3 and any(bound % group for bound in cut.bounds):
            return tensor.unsqueeze(-3).expand(*tensor.shape[:-2], group, -1, -1).flatten(-4, -3)
    return tensor


def _fitted(wanted: list[Cut], tensor: Tensor, count: int | None = None) -> list[Cut]:
    """Find the queries' cuts in another operand, which may broadcast, or have one head for each group of theirs."""
    found = []
    for cut in wanted:
        dim = cut.dim + tensor.dim() - (count or tensor.dim())
        if dim >= 0 and (size := tensor.size(dim)) > 1:
            group = cut.size // size
            if cut.size % size or any(bound % group for bound in cut.bounds):
                raise Unfit(cut.axis)
            found.append(cut.moved(dim, tuple(bound // group for bound in cut.bounds)))
    return found


def _across_positions(
    call: Call,
    parts: list[Tensor],
    positions: list[Cut | None],
    rows: Cut,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Attend where the ranks hold different positions. An operand without `positions` is whole and shared."""
    axis, (query, *others) = rows.axis, parts
    if query.dim() < 3 or query.size(-3) < axis.size:
        return _with_gathered_keys(call, parts, positions, rows, mask, options)
    count = query.size(-3)
    if any(each.size(-3) % axis.size for each in others):
        # The fewest heads that give each rank whole groups of its own.
        fewest = next((each for each in range(axis.size, count, axis.size) if _fits(each, count, others)), count)
        parts = [query, *(_repeated(each, fewest) for each in others)]
    swapped = []
    for part, old in zip(parts, positions, strict=True):
        heads = Cut.even(axis, part.dim() - 3, part.size(-3))
        swapped.append(cuts.swap(part, old, heads) if old else heads.own(part))
    if mask is not None and mask.dim() > 2 and mask.size(-3) > 1:
        mask = Cut.even(axis, mask.dim() - 3, count).own(mask)
    return cuts.swap(call.function(*swapped, mask, **options), Cut.even(axis, query.dim() - 3, count), rows)


def _fits(heads: int, of_queries: int, others: list[Tensor]) -> bool:
    return of_queries % heads == 0 and all(heads % each.size(-3) == 0 for each in others)


def _repeated(part: Tensor, heads: int) -> Tensor:
    return part if part.size(-3) == heads else part.repeat_interleave(heads // part.size(-3), -3)


def _with_gathered_keys(
    call: Call,
    parts: list[Tensor],
    positions: list[Cut | None],
    rows: Cut,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """With fewer heads than ranks, each rank's queries attend to all keys."""
    query = parts[0] if positions[0] else rows.own(parts[0])
    key, value = (
        cuts.share(cuts.gather(part, old), rows.axis, False) if old else part
        for part, old in zip(parts[1:], positions[1:], strict=True)
    )
    if mask is not None and mask.dim() > 1 and mask.size(-2) > 1:
        mask = rows.moved(mask.dim() - 2).own(mask)
    if options.pop("is_causal", False):
        places = rows.moved(0).own(torch.arange(rows.size, device=query.device))
        allowed = places[:, None] >= torch.arange(key.size(-2), device=query.device)
        mask = (
            allowed if mask is None else mask.masked_fill(~allowed, False if mask.dtype == torch.bool else -torch.inf)
        )
    output: Tensor = call.function(query, key, value, mask, **options)
    return output


@rule("multi_head_attention_forward")
def _step_inside(call: Call) -> Any:
    """Run torch's own Python code, so that its projections and its attention meet their rules."""
    return torch.overrides.redispatch_function(call.function, (Split,), call.args, call.kwargs)
