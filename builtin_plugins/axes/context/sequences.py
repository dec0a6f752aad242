"""Split a module's output along the sequence. From there on, the tensor's own rules keep it split."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from builtin_plugins import compat
from builtin_plugins.splits import SplittingAxis, dispatch  # noqa: F401
from builtin_plugins.splits.calls import Call, Unfit, by_labels
from builtin_plugins.splits.cuts import Cut, drawing_apart
from builtin_plugins.splits.split import Split, conform, cuts_of, wrap


def apply(axis: SplittingAxis, model: nn.Module, plan: Mapping[str, Any], module: nn.Module) -> None:
    style = plan.get("" if module is model else axis.paths[module])
    if style == "sequence":
        axis.wrap_forward(module, functools.partial(_begin_sequence, axis, axis.paths[module], type(module)))
    elif style == "experts":
        axis.wrap_forward(module, functools.partial(_on_own_tokens, axis, module))
    if module is model and "sequence" in plan.values():
        axis.wrap_forward(module, functools.partial(_run_model, axis))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_model(axis: SplittingAxis, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the model uncompiled, also where its blocks have been compiled one by one."""
    with axis.together():
        return forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_sequence(
    axis: SplittingAxis, path: str, kind: type, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if issubclass(kind, nn.Embedding) and args and type(words := args[0]) is Tensor and words.dim():
        # Each rank looks up only its own words.
        args = _split(axis, path, words, min(words.dim() - 1, 1)), *args[1:]
    output = forward(*args, **kwargs)
    leaves, structure = compat.tree_flatten(output)
    at = next((at for at, each in enumerate(leaves) if isinstance(each, Tensor) and each.dim() > 1), None)
    if at is None:
        return output
    leaves[at] = _split(axis, path, leaves[at], min(leaves[at].dim() - 2, 1))
    return compat.tree_unflatten(leaves, structure)


def _split(axis: SplittingAxis, path: str, tensor: Tensor, dim: int) -> Tensor:
    """Split a dimension, unless it is too short, as in a step of generation."""
    held, origin = cuts_of(tensor), (path, tensor.numel())
    if isinstance(tensor, Split) and any(cut.axis is axis for cut in held):
        # Where the words were split, the size to remember is that of their embeddings.
        tensor.cuts = tuple(attrs.evolve(cut, origin=origin) if cut.origin[0] == path else cut for cut in held)
        return tensor
    if tensor.size(dim) < axis.size or not tensor.numel() or any(cut.dim == dim for cut in held):
        return tensor
    wanted = [*held, Cut.even(axis, dim, tensor.size(dim), origin)]
    return wrap(conform(tensor, wanted).clone(), wanted)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_own_tokens(
    axis: SplittingAxis, experts: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run experts on plain parts. They treat each token alone, but sort and select in ways that have no rule."""
    call = Call(forward, args, kwargs)
    own = [cut for tensor in call.tensors for cut in cuts_of(tensor)]
    if own and all(axis.strategy.is_averaged(each) for each in experts.parameters() if each.requires_grad):
        tokens = range(min(max(each.dim() for each in call.tensors) - 1, *(each.dim() for each in call.tensors)))
        labels = [[*tokens, *["feature"] * (each.dim() - len(tokens))] for each in call.tensors]
        if not any(0 in cut.lengths or cut.axis is not axis for cut in own):
            try:
                with nullcontext() if axis.strategy.config.exact else drawing_apart(own[:1]):
                    return by_labels(call, labels, lambda part: range(part.dim()), ["feature"])
            except Unfit:
                pass
    return forward(*args, **kwargs)
