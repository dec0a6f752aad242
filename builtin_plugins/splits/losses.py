"""The rules for sums, softmax and losses, which reach across the ranks' parts without gathering them.

The runtime reads from autograd's graph what a loss is the mean of. So the last step to a single number is made by the
operators that torch itself would use, on tensors of the whole shape.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from builtin_plugins.splits import cuts
from builtin_plugins.splits.calls import Call, Unfit, by_labels, rule
from builtin_plugins.splits.cuts import Cut
from builtin_plugins.splits.rules import along, pointwise, reduce_along, require_equal_sizes
from builtin_plugins.splits.split import conform, cuts_of, recut, wrap

_IGNORED = -100


def _cut_in(tensor: Tensor, dims: list[int]) -> Cut | None:
    return next((cut for cut in cuts_of(tensor) if cut.dim in dims), None)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _dtype_of_result(call: Call) -> torch.dtype:
    """Ask the function itself, on one number, since that depends on autocast and on the device."""
    first = call.tensors[0]
    dtype: torch.dtype = call.run([torch.ones([1] * first.dim(), dtype=first.dtype, device=first.device)]).dtype
    return dtype


@rule("sum mean")
def _sum(call: Call) -> Any:
    source, dims = call.tensors[0], call.dims(1)
    if not _cut_in(source, dims):
        return reduce_along(call, dims)
    names, keeps, dtype = range(source.dim()), call.get(2, "keepdim", "keepdims"), _dtype_of_result(call)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    labels = [("one" if dim in dims else dim) for dim in names if keeps or dim not in dims]
    total = by_labels(Call(torch.sum, (source, dims, bool(keeps)), {"dtype": wide}), [names], labels, adds_up=True)
    if total.requires_grad and total.numel() == 1:
        total = _zeros_that_lead_to(total, source.shape).sum(dims, bool(keeps)) + total.detach()
    return (total / math.prod(source.size(dim) for dim in dims) if call.name == "mean" else total).to(dtype)


def _zeros_that_lead_to(total: Tensor, shape: torch.Size) -> Tensor:
    """Return zeros that take no memory, and that hand the gradient of their sum on to `total`."""
    first, own = (0,) * len(shape), total.shape
    return cuts.with_gradient(
        total, lambda each: each.new_zeros(()).expand(shape), lambda each: each[first].expand(own)
    )


def _shifted(source: Tensor, cut: Cut) -> tuple[Tensor, Tensor]:
    """Return the tensor less its largest number along the cut dimension, and that number."""
    own = cuts_of(source)
    largest = cuts.reduced(_widened(conform(source, own).detach().amax(cut.dim, True)), cut.axis, "max")
    shift = wrap(largest.nan_to_num(torch.nan, 0, 0), [each for each in own if each is not cut])
    return source - shift, shift


@rule("softmax log_softmax")
def _softmax(call: Call) -> Any:
    source, dims = call.tensors[0], call.dims(1)
    if len(dims) > 1 or len(call.tensors) > 1:
        raise Unfit
    if not (cut := _cut_in(source, dims)):
        return along(call, dims)
    shifted = _shifted(source.to(dtype := _dtype_of_result(call)), cut)[0]
    total = (powers := shifted.exp()).sum(dims, True)
    return (powers / total if call.name == "softmax" else shifted - total.log()).to(dtype)


@rule("logsumexp")
def _logsumexp(call: Call) -> Any:
    source, dims = call.tensors[0], call.dims(1)
    if len(dims) > 1 or not (cut := _cut_in(source, dims)):
        return reduce_along(call, dims)
    shifted, shift = _shifted(source, cut)
    result = (shifted.exp_().sum(dims, True).log() + shift).to(_dtype_of_result(call))
    return result if call.get(2, "keepdim") else result.squeeze(dims[0])


@rule("argmax")
def _argmax(call: Call) -> Any:
    source, dims = call.tensors[0], call.dims(1)
    if len(dims) > 1 or not (cut := _cut_in(source, dims)) or cut.outer > 1:
        return reduce_along(call, dims)
    best, one_each = (
        conform(source.detach(), cuts_of(source)).max(cut.dim, True),
        Cut.even(cut.axis, cut.dim, cut.axis.size),
    )
    values, places = cuts.gather(best.values, one_each), cuts.gather(best.indices + cut.start, one_each)
    result = wrap(
        places.gather(cut.dim, values.argmax(cut.dim, True)), [each for each in cuts_of(source) if each is not cut]
    )
    return result if call.get(2, "keepdim") else result.squeeze(cut.dim)


@rule("gather")
def _gather(call: Call) -> Any:
    source, [dim] = call.tensors[0], call.dims(1)
    if not (cut := _cut_in(source, [dim])):
        require_equal_sizes(call)
        return along(call, [dim])
    others, index = [each for each in cuts_of(source) if each is not cut], call.tensors[1]
    if cut.outer > 1 or index.dim() != source.dim() or any(index.size(each.dim) != each.size for each in others):
        raise Unfit(cut.axis)
    part, index = conform(source, cuts_of(source)), conform(index, others)
    torch.empty(cut.size, device=index.device).index_select(0, index.flatten())  # an index that no rank holds raises
    is_elsewhere = (index < cut.start) | (index >= cut.start + cut.length)
    picked = part.gather(dim, (index - cut.start).masked_fill(is_elsewhere, 0)).masked_fill(is_elsewhere, 0)
    return wrap(cuts.add_up(picked, cut.axis), others)


@rule("cross_entropy nll_loss")
def _cross_entropy(call: Call) -> Any:
    """Compute each position's loss on the parts. Only those are gathered."""
    if call.function not in (F.cross_entropy, F.nll_loss) or _has_old_options(call) or call.args[0].dim() < 2:
        raise Unfit
    (scores, labels), options = call.args, call.kwargs
    weight, reduction, smoothing = options["weight"], options["reduction"], options.get("label_smoothing", 0)
    is_cast = torch.is_autocast_enabled(scores.device.type) and scores.dtype != torch.float64
    dtype, classes = torch.float32 if is_cast else scores.dtype, scores.size(1)
    is_soft = labels.is_floating_point()
    if labels.shape != (scores.shape if is_soft else (len(scores), *scores.shape[2:])) or reduction not in _REDUCTIONS:
        raise Unfit
    logs, offset = _widened(scores), None
    if call.name == "cross_entropy" and _cut_in(scores, [1]) and not (is_soft or smoothing):
        offset = logs.logsumexp(1, True)  # it takes less memory than all the logarithms
    elif call.name == "cross_entropy":
        logs = logs.log_softmax(1)
    weighed = logs * weight.view(-1, *[1] * (logs.dim() - 2)) if weight is not None and (is_soft or smoothing) else logs
    if is_soft:
        losses = -(weighed * (labels * (1 - smoothing) + smoothing / classes)).sum(1)
        return _REDUCTIONS[reduction](recut(losses, ())).to(dtype)
    labels = recut(labels, ())
    is_ignored = labels == options["ignore_index"]
    known = labels.masked_fill(is_ignored, 0).long()
    picked = logs.gather(1, known.unsqueeze(1))
    picked = recut(picked if offset is None else picked - offset, ())
    weights = ~is_ignored if weight is None else weight[known] * ~is_ignored
    if weight is None:
        loss = F.nll_loss(picked, torch.where(is_ignored, _IGNORED, 0), reduction=reduction)
    elif reduction == "mean":  # one class that has all the weight gives the same denominator
        total, terms = weights.sum().to(picked.dtype), (picked.squeeze(1) * weights).masked_fill(is_ignored, 0)
        loss = F.nll_loss(
            (terms / total.masked_fill(total == 0, 1)).view(1, -1).sum(1, True), known.new_zeros(1), total.view(1)
        )
    else:
        loss = _REDUCTIONS[reduction](-(picked.squeeze(1) * weights).masked_fill(is_ignored, 0))
    if smoothing:
        spread = -recut(weighed.sum(1), ()).masked_fill(is_ignored, 0)
        spread = spread.sum() / weights.sum() if reduction == "mean" else _REDUCTIONS[reduction](spread)
        loss = (1 - smoothing) * loss + spread * (smoothing / classes)
    return loss.to(dtype)


_REDUCTIONS: dict[str, Any] = {"none": lambda each: each, "sum": torch.sum, "mean": torch.mean}


def _has_old_options(call: Call) -> bool:
    return call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None


@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits")
def _elementwise_loss(call: Call) -> Any:
    reduction = call.kwargs.get("reduction")
    is_weighted_mean = call.kwargs.get("weight") is not None and not call.name.startswith("binary")
    if _has_old_options(call) or is_weighted_mean or reduction not in (*_REDUCTIONS, "batchmean"):
        raise Unfit
    if call.args[0].shape != call.args[1].shape:
        raise Unfit
    losses = pointwise(Call(call.function, call.args, {**call.kwargs, "reduction": "none"}))
    return losses.sum() / len(losses) if reduction == "batchmean" else _REDUCTIONS[reduction](losses)
