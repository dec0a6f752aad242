"""Which part of a tensor each rank holds, and the exchanges that change that, each with its gradient."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from attrs import field, frozen
from torch import Tensor

import core
from builtin_plugins.splits import SplittingAxis

# How many nodes of autograd's graph may lie between a tensor and the weights that it is known to come from.
_NEAR_WEIGHTS = 12


@frozen
class Cut:
    """How the ranks along `axis` divide dimension `dim`.

    Attributes:
        bounds: Rank r holds the indices from `bounds[r]` up to `bounds[r + 1]`.
        outer: The dimension is that many runs, each of which is divided so, as when batch and sequence are flattened.
        origin: The path of the layer whose output was split first, and that output's number of elements.
    """

    axis: SplittingAxis
    dim: int
    bounds: tuple[int, ...]
    outer: int = 1
    origin: tuple[str, int] = field(default=("", 0), eq=False)

    @classmethod
    def even(cls, axis: SplittingAxis, dim: int, size: int, origin: tuple[str, int] = ("", 0)) -> Cut:
        return cls(axis, dim, tuple(size * rank // axis.size for rank in range(axis.size + 1)), 1, origin)

    def moved(self, dim: int, bounds: tuple[int, ...] | None = None, outer: int | None = None) -> Cut:
        return Cut(self.axis, dim, bounds or self.bounds, outer or self.outer, self.origin)

    @property
    def size(self) -> int:
        return self.outer * self.bounds[-1]

    @property
    def start(self) -> int:
        return self.bounds[self.axis.rank]

    @property
    def lengths(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self.bounds)]

    @property
    def length(self) -> int:
        return self.bounds[self.axis.rank + 1] - self.start

    def parts(self, whole: Tensor) -> Sequence[Tensor]:
        """Return each rank's part, with the runs in a dimension of their own."""
        runs = torch.unflatten(whole, self.dim, (self.outer, self.bounds[-1]))
        return runs.split_with_sizes(self.lengths, self.dim + 1)

    def own(self, whole: Tensor) -> Tensor:
        runs = torch.unflatten(whole, self.dim, (self.outer, self.bounds[-1]))
        return runs.narrow(self.dim + 1, self.start, self.length).flatten(self.dim, self.dim + 1)


Cuts = tuple[Cut, ...]


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


class _Linear(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        context.on_gradient = backward
        return forward(tensor).detach()  # a view could not be written to

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        return context.on_gradient(gradient), None, None


def with_gradient(tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = _Linear.apply(tensor, forward, backward)  # type: ignore[no-untyped-call]
    return result


def refuse_double_backward(*gradients: Any) -> None:
    """Raise from a backward that records a graph, which neither freed weights nor our exchanges allow."""
    if torch.is_grad_enabled():
        raise core.CoreError(
            "A backward with create_graph=True, as for a gradient penalty, cannot pass through sharded or split "
            "layers. Prepare this model with plan='whole'."
        )


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def gather(local: Tensor, cut: Cut) -> Tensor:
    """Join the ranks' parts. All then have the same tensor and the same gradient, so the backward sends nothing."""

    def backward(gradient: Tensor) -> Tensor:
        _begin(cut.axis, "backward")
        return scaled(cut.own(gradient), cut.axis.gradient_scale)

    return with_gradient(local, functools.partial(_joined, cut), backward)


def take(whole: Tensor, cut: Cut, of_weights: bool) -> Tensor:
    """Keep this rank's part of a tensor that all have."""
    if not whole.requires_grad or (of_weights and cut.axis.shards_weights):
        return cut.own(whole)
    return with_gradient(
        whole,
        lambda tensor: cut.own(tensor).clone(),
        lambda gradient: _joined(cut, scaled(gradient, 1 / cut.axis.gradient_scale)),
    )


def share(whole: Tensor, axis: SplittingAxis, of_weights: bool) -> Tensor:
    """Mark a tensor that each rank uses on its own part, so that the backward adds up their gradients."""
    if not (whole.requires_grad and torch.is_grad_enabled()) or (of_weights and axis.shards_weights):
        return whole
    return with_gradient(
        whole, Tensor.detach, lambda gradient: reduced(scaled(gradient, 1 / axis.gradient_scale), axis, "sum")
    )


def add_up(partial: Tensor, axis: SplittingAxis) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        _begin(axis, "backward")
        return scaled(gradient, axis.gradient_scale)

    return with_gradient(partial, lambda tensor: reduced(tensor, axis, "sum"), backward)


def swap(local: Tensor, old: Cut, new: Cut) -> Tensor:
    """Divide another dimension among the same ranks. No rank holds the whole on the way."""
    return with_gradient(local, functools.partial(_swapped, old, new), functools.partial(_swapped, new, old))


def comes_from_weights(tensor: Tensor, strategy: core.Strategy) -> bool:
    """Say whether a tensor's gradient goes straight to weights that the strategy averages, through no exchange."""
    if (first := tensor.grad_fn) is None:
        return strategy.is_averaged(tensor)
    nodes: list[Any] = [first]
    for node in nodes:
        if len(nodes) > _NEAR_WEIGHTS or isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        if hasattr(node, "variable") and not strategy.is_averaged(node.variable):
            return False
        nodes += [source for source, _ in node.next_functions if source is not None]
    return True


def _begin(axis: SplittingAxis, kind: str) -> None:
    if not any(each.depth for each in axis.strategy.mesh_axes if isinstance(each, SplittingAxis)):
        axis.strategy.check_together(zlib.crc32(f"{axis.name} {kind}".encode()))


def reduced(tensor: Tensor, axis: SplittingAxis, op: str) -> Tensor:
    _begin(axis, f"{op} {tensor.dim()} {tensor.dtype}")
    strategy, flat = axis.strategy, tensor.to(axis.strategy.device, memory_format=torch.contiguous_format, copy=True)
    total = strategy.all_reduce(flat.view(-1), op, axis.group) if flat.numel() else flat
    return traced(total.view(tensor.shape).to(tensor.device), tensor, strategy)


def _joined(cut: Cut, local: Tensor) -> Tensor:
    runs = local.unflatten(cut.dim, (cut.outer, cut.length))
    return _exchanged(cut, [runs] * cut.axis.size, runs).flatten(cut.dim, cut.dim + 1)


def _swapped(old: Cut, new: Cut, local: Tensor) -> Tensor:
    flat = (part.flatten(new.dim, new.dim + 1) for part in new.parts(local))
    parts = [part.unflatten(old.dim, (old.outer, old.length)) for part in flat]
    return _exchanged(old, parts, parts[old.axis.rank]).flatten(old.dim, old.dim + 1)


def _exchanged(cut: Cut, parts: Sequence[Tensor], own: Tensor) -> Tensor:
    """Send each rank its one of `parts`, and join what arrives along `cut`. `own` is what this rank keeps."""
    axis, strategy = cut.axis, cut.axis.strategy
    _begin(axis, f"gather {own.dim()} {cut.dim} {own.dtype}")
    shapes = [resized(own.shape, cut.dim + 1, length) for length in cut.lengths]
    counts = list(map(math.prod, shapes))
    if all(part is own for part in parts) and min(counts) == max(counts) > 0:
        flat = strategy.all_gather(own.to(strategy.device).contiguous().view(-1), axis.group).view(-1)
    else:
        sent = [part.numel() for part in parts]
        flat = torch.empty(sum(sent), dtype=own.dtype, device=strategy.device)
        for room, part in zip(flat.split_with_sizes(sent), parts, strict=True):
            room.view(part.shape).copy_(part)
        flat = strategy.all_to_all_uneven(flat, sent, counts, axis.group)
    arrived = [part.view(shape) for part, shape in zip(flat.split_with_sizes(counts), shapes, strict=True)]
    return traced(torch.cat(arrived, cut.dim + 1).to(own.device), own, strategy)


def traced(result: Tensor, source: Tensor, strategy: core.Strategy) -> Tensor:
    """Under `exact`, make `result` an operator's output for `source`, since the samples are followed through those."""
    if not strategy.config.exact or not source.dim():
        return result
    growth = [each for old, new in zip(source.shape, result.shape, strict=True) for each in (new - old, 0)]
    return F.pad(source.detach(), growth[::-1]).contiguous().copy_(result)


@contextmanager
def drawing_apart(cuts: Sequence[Cut]) -> Iterator[None]:
    """Give each part its own random numbers for a while. The ranks share their stream, which goes on alike."""
    strategy, place = cuts[0].axis.strategy, 0
    for cut in cuts:
        place = place * cut.axis.size + cut.axis.rank
    accelerator, device = strategy.accelerator, strategy.device
    seed = int(torch.randint(2**62, (), device="cpu")) + place
    on_host, on_device = torch.get_rng_state(), accelerator.get_rng_state(device)
    torch.default_generator.manual_seed(seed)
    accelerator.manual_seed(device, seed)
    try:
        yield
    finally:
        torch.set_rng_state(on_host)
        if on_device is not None:
            accelerator.set_rng_state(device, on_device)


def version_witness(tensor: Tensor) -> Tensor:
    """Return a tensor that counts the writes to this one, without keeping its memory."""
    witness = tensor.detach()
    if not witness.is_inference():
        witness.data = tensor.new_empty(0)
    return witness
