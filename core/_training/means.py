"""torch's weighted means, such as `cross_entropy` with ignored labels, as means over the global batch.

Such a loss divides by a number that depends on the batch, and autograd has saved what gives that number. The ranks add
theirs up, and each weighs the term by its share. Where that cannot be done, they compare the numbers before the step
instead, and stop unless the ranks' shares of the samples were the right weights anyway.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards
from core._utils import compat
from core._utils.graphs import scalar_nodes_of
from core._utils.trees import flatten

_NLL, _DIVISION = "nll_loss", "division"  # the two kinds of mean
_MEAN, _SUM = 1, 2  # torch's numbers for reduction=


@frozen
class _Mean:
    """A term of a loss. `nodes` made its sums, and the first of those has `size` summands."""

    kind: str
    denominator: Tensor
    nodes: list[Any]
    size: int = 0


class WeightedMeans:
    """`unchecked` holds the denominators that could not be used, each divided by the weight that its loss got."""

    def __init__(self, comm: Communicator, shards: Shards) -> None:
        self._comm, self._shards = comm, shards
        self.unchecked: list[Tensor] = []

    @contextmanager
    def weighing(self, loss: Tensor, weight: float, may_exchange: bool) -> Iterator[Tensor | None]:
        """Run around the backward of `loss` times `weight`. Yields the weight that its mean gets instead, if any."""
        nodes = scalar_nodes_of(loss)[0]
        found = self._find(nodes, weight)
        # Several means of one kind may be one for each sample, which must not be weighed by its length.
        is_unclear = len({each.kind for each in found}) < len(found) or any(nodes[each.nodes[0]] for each in found)
        if is_unclear or not may_exchange:
            for mean in found:
                self._note(mean.denominator, weight)
            found = []
        weights = self._shares(found if weight else [], weight, loss) if may_exchange else {}
        with ExitStack() as hooks:
            for mean in found if weight else ():
                for node in mean.nodes:
                    hooks.enter_context(node.register_prehook(partial(_weigh, weights[mean.kind] / weight)))
            yield weights[found[0].kind] if found else None

    def _shares(self, found: list[_Mean], weight: float, loss: Tensor) -> dict[str, Tensor]:
        """Every rank takes part, also one whose loss has no such mean, as when it has no labels."""
        zero = torch.zeros((), dtype=torch.promote_types(loss.dtype, torch.float32), device=self._comm.device)
        denominators = {each.kind: each.denominator.reshape(()).to(zero) for each in found}
        size = sum(each.size for each in found) if weight else torch.nan
        ours = torch.stack([denominators.get(_NLL, zero), denominators.get(_DIVISION, zero), zero + size])
        rows = self._comm.gather(ours, None)
        labels, division = (ours * self._comm.world_size / rows.sum(0))[:2].nan_to_num(0)
        # Where all ranks but the fillers divide equally many summands by the same number, that is a constant.
        is_constant = ((rows[:, 1:] == ours[1:]).all(1) | rows[:, 2].isnan()).all()
        return {_NLL: labels, _DIVISION: torch.where(is_constant, weight, division)}

    def _find(self, nodes: Mapping[Any, bool], weight: float) -> list[_Mean]:
        """Find the means whose denominators can be read now, and arrange for the hidden ones to be noted."""
        with compat.without_modes() if any(node.name() == "DivBackward0" for node in nodes) else nullcontext():
            found = _divided_sums(nodes)
        for node in nodes:
            if (name := node.name()).startswith("NllLoss") and compat.reduction_of(node) == _MEAN:
                if (labels := compat.saved_by(node, "target")) is None:  # in a checkpoint, only the gradient shows it
                    node.register_hook(lambda made, given: self._note(given[0] / made[0].abs().max(), weight))
                else:
                    found.insert(0, _Mean(_NLL, _total_weight(node, self._shards.local([labels])[0]), [node]))
            elif name == "CompiledFunctionBackward":
                for saved in node.saved_tensors:
                    if type(saved) is Tensor and not saved.dim() and saved.is_floating_point():
                        self._note(saved, weight)
            elif name == "CheckpointFunctionBackward":
                node.run_function = partial(self._recompute, node.run_function, weight)
        return found

    def _recompute(self, function: Callable[..., Any], weight: float, *inputs: Any) -> Any:
        """Look into the graph that a reentrant checkpoint builds during the backward."""
        outputs = function(*inputs)
        for output in (each for each in flatten(outputs) if isinstance(each, Tensor)):
            for mean in self._find(scalar_nodes_of(output)[0], weight):
                self._note(mean.denominator, weight)
        return outputs

    def _note(self, denominator: Tensor, weight: float) -> None:
        # A filler's is NaN, which differs from nothing.
        value = denominator.detach().reshape(()).to(self._comm.device, torch.float32) / (weight or torch.nan)
        rounding = torch.finfo(torch.result_type(denominator, 1.0)).eps
        self.unchecked.append(torch.stack([value.abs() * (1 + sign * (1e-6 + rounding)) for sign in (-1, 1)]))

    def check(self, is_comparable: bool) -> None:
        """Compare the unchecked denominators, if all ranks have equally many. It is a collective."""
        bounds, self.unchecked = self.unchecked, []
        if bounds and is_comparable:
            rows = self._comm.gather(torch.cat(bounds), None)
            if (rows[:, ::2].nan_to_num(0).amax(0) > rows[:, 1::2].nan_to_num(torch.inf).amin(0)).any():
                raise CoreError(
                    "A loss is a mean over another number of labels or weights on each rank, as cross_entropy with "
                    "ignored labels is. That number cannot be used inside no_sync, a checkpoint or a compiled graph, "
                    "for one of several such means, or for one with a factor that trains. Say what the loss is the "
                    "mean of, as in rt.backward(loss, count=(labels != -100).sum()), or count=len(x) for samples. With "
                    "class weights, or terms over different labels, give count=len(x) and multiply each term by "
                    "share / rt.mean(share), where share is the term's denominator divided by len(x)."
                )


def _divided_sums(nodes: Mapping[Any, bool]) -> list[_Mean]:
    """Find the sums that are divided by a tensor. The denominator is the product of all divisors on their way."""
    found: dict[Any, _Mean] = {}  # by the node of that division
    ways: dict[Any, tuple[Any, list[Tensor]]] = {}
    for node in nodes:
        (division, divisors), name = ways.get(node, (None, [])), node.name()
        if name == "DivBackward0" and node.next_functions[1][0] is None:
            if (divisor := compat.saved_by(node, "other")) is not None:
                division, divisors = node if _is_counted(divisor) else division, [*divisors, divisor.reshape(())]
        elif division and (name.startswith("SumBackward") or compat.reduction_of(node) == _SUM):
            if node.next_functions[0][0]:
                size = math.prod(compat.shape_of_result(*node.next_functions[0]))
                mean = _Mean(_DIVISION, math.prod(divisors[1:], start=divisors[0]), [], size)
                found.setdefault(division, mean).nodes.append(node)
            continue
        ways.update((source, (division, divisors)) for source, _ in node.next_functions)
    return list(found.values())


def _total_weight(node: Any, labels: Tensor) -> Tensor:
    """Compute the denominator of `nll_loss`. It saves that too, but XLA's kernel leaves a 1 there."""
    is_kept = labels != ctypes.c_int64(compat.saved_by(node, "ignore_index")).value  # which comes without its sign
    weights = compat.saved_by(node, "weight")
    total: Tensor = (is_kept if weights is None else weights[labels * is_kept] * is_kept).sum()
    return total


def _is_counted(divisor: Tensor) -> bool:
    """Tell whether the script gave a tensor. torch saves a Python number as a tensor that decides no dtype."""
    narrow = torch.float16 if divisor.is_floating_point() else torch.int8
    like = torch.zeros((), dtype=narrow, device="cpu")
    return torch.result_type(divisor, like) == divisor.dtype


def _weigh(factor: Tensor, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    first, factor = gradients[0], factor.to(gradients[0].device)
    return torch.where(factor == 0, 0, first * factor).to(first.dtype), *gradients[1:]
