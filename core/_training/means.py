"""torch's weighted means, such as `cross_entropy` with ignored labels, as means over the global batch.

Such a loss divides by a number that depends on the batch, and autograd has saved what gives that number. The ranks add
theirs up, and each weighs the term by its share. Where that cannot be done, they compare the numbers before the step
instead, and stop unless the ranks' shares of the samples were the right weights anyway.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards
from core._utils import compat
from core._utils.graphs import scalar_nodes_of
from core._utils.trees import flatten

_NLL, _DIVISION = "nll_loss", "division"  # the two kinds of mean
_MEAN = 1  # torch's number for reduction="mean"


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
        if not may_exchange or len({kind for kind, _ in found.values()}) < len(found) or any(map(nodes.get, found)):
            for _, denominator in found.values():
                self._note(denominator, weight)
            found = {}
        with ExitStack() as hooks:
            weights = self._shares(dict(found.values()) if weight else {}, loss) if may_exchange else {}
            for node, (kind, _) in found.items() if weight else ():
                # A division by 0 makes its NaN inside the node, so that is weighed on its way out.
                register = node.register_prehook if kind == _NLL else node.register_hook
                hooks.enter_context(register(partial(_weigh, weights[kind] / weight)))
            yield next((weights[kind] for kind, _ in found.values()), None)

    def _shares(self, denominators: Mapping[str, Tensor], loss: Tensor) -> dict[str, Tensor]:
        """Every rank takes part, also one whose loss has no such mean, as when it has no labels."""
        zero = torch.zeros((), dtype=torch.promote_types(loss.dtype, torch.float32), device=self._comm.device)
        ours = torch.stack([denominators.get(kind, zero).reshape(()).to(zero) for kind in (_NLL, _DIVISION)])
        totals = self._comm.reduce(ours.clone(), "sum", None)
        return dict(zip((_NLL, _DIVISION), (ours * self._comm.world_size / totals).nan_to_num(0), strict=True))

    def _find(self, nodes: Mapping[Any, bool], weight: float) -> dict[Any, tuple[str, Tensor]]:
        """Find the means whose denominators can be read now, and arrange for the hidden ones to be noted."""
        found = {}
        for node in nodes:
            name, sources = node.name(), [source and source.name() for source, _ in node.next_functions]
            if name.startswith("NllLoss") and compat.saved_by(node, "reduction") == _MEAN:
                if (labels := compat.saved_by(node, "target")) is None:  # in a checkpoint, only the gradient shows it
                    node.register_hook(lambda made, given: self._note(given[0] / made[0].abs().max(), weight))
                else:
                    found[node] = _NLL, _total_weight(node, self._shards.local([labels])[0])
            elif name == "DivBackward0" and sources == ["SumBackward0", None]:
                if _is_counted(divisor := compat.saved_by(node, "other")):
                    found[node] = _DIVISION, divisor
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
            for _, denominator in self._find(scalar_nodes_of(output)[0], weight).values():
                self._note(denominator, weight)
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
                    "or for one of several such means. Say what the loss is the mean of, as in "
                    "rt.backward(loss, count=(labels != -100).sum()). If it is a mean over samples, give count=len(x)."
                )


def _total_weight(node: Any, labels: Tensor) -> Tensor:
    """Compute the denominator of `nll_loss`. It saves that too, but XLA's kernel leaves a 1 there."""
    is_kept = labels != ctypes.c_int64(compat.saved_by(node, "ignore_index")).value  # which comes without its sign
    weights = compat.saved_by(node, "weight")
    total: Tensor = (is_kept if weights is None else weights[labels * is_kept] * is_kept).sum()
    return total


def _is_counted(divisor: Tensor | None) -> bool:
    """Tell whether the script gave a tensor. torch saves a Python number as a tensor that decides no dtype."""
    narrow = torch.float16 if divisor is not None and divisor.is_floating_point() else torch.int8
    like = torch.zeros((), dtype=narrow, device="cpu")
    return divisor is not None and torch.result_type(divisor, like) == divisor.dtype


def _weigh(factor: Tensor, gradients: tuple[Any, ...], *_: Any) -> tuple[Any, ...]:
    first, factor = gradients[0], factor.to(gradients[0].device)
    return torch.where(factor == 0, 0, first * factor).to(first.dtype), *gradients[1:]
