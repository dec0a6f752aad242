"""Send each token to the rank that holds its expert, run the module's own forward there, and bring the result back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import core
from builtin_plugins import compat
from builtin_plugins.axes.expert.choices import Choices
from builtin_plugins.dry_runs import is_dry_run
from builtin_plugins.splits.calls import Call
from builtin_plugins.splits.cuts import scaled, traced, with_gradient
from builtin_plugins.splits.split import recut

if TYPE_CHECKING:
    from builtin_plugins.axes.expert import ExpertAxis

_FORM = (
    "Its forward has to take the tokens (..., width), the experts that were chosen for each (..., k), and perhaps a "
    "weight for each choice. It has to return the sum over the choices (..., width), or each (..., k, width)."
)


class Experts:
    """Splits the weights of one module, and runs its calls."""

    def __init__(self, axis: ExpertAxis, module: nn.Module, path: str, is_trusted: bool) -> None:
        self._axis, self._module, self._path, self._is_checked = axis, module, path, is_trusted
        self._slots = [(owner, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False)]
        self._count = len(getattr(*self._slots[0]))
        self._own = self._count // axis.size
        # The attributes that get other values while the module runs, since they count experts or choices.
        self._counters = dict.fromkeys(
            (name for name in self._equal_to(self._count) if _counts_experts(name)), self._own
        )
        self._weighs = True  # its result is proportional to the router's weights, so those need not travel
        for owner, name in self._slots:
            whole = getattr(owner, name)
            split = distribute_tensor(whole.detach(), axis.mesh, [Shard(0)], src_data_rank=None)
            setattr(owner, name, nn.Parameter(split, whole.requires_grad))

    def _equal_to(self, number: int) -> list[str]:
        return [name for name, value in vars(self._module).items() if type(value) is int and value == number]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        call = Call(forward, args, kwargs)
        if (choices := Choices.of(call.on(recut(each, ()) for each in call.tensors))) is None:
            shapes = ", ".join(str(tuple(each.shape)) for each in call.tensors)
            raise self._refusal(f"it is called with tensors of the shapes {shapes}")
        weights = [each.to_local() if isinstance(each := getattr(*slot), DTensor) else each for slot in self._slots]
        rows = choices.rows()
        order = rows[choices.at].argsort(stable=True)
        sent, received, numbers = self._count_tokens(rows[choices.at])
        if not self._is_checked and all(choices.leading):
            self._check(choices, weights)
        known = {choices.at: numbers}
        if self._weighs and (at := choices.weights_at()) is not None:
            known[at] = rows[at].new_ones(len(numbers))
        # The experts get the sum of all ranks' gradients, and have to hold the mean.
        rows = [
            known[at] if at in known else self._send(each.index_select(0, order), sent, received, self._axis.size)
            for at, each in enumerate(rows)
        ]
        # The backward has to come here on every rank, so idle experts run on a row that is dropped.
        if not sum(received):
            rows = [torch.cat([each, each.new_full((1, *each.shape[1:]), each.is_floating_point())]) for each in rows]
        before = self._kept()
        with self._holding(weights, self._counters):
            output = choices.run(rows)[: sum(received)]
        if changed := [name for name, value in self._kept().items() if before.get(name) is not value]:
            raise self._refusal(
                f"it keeps a result in its attribute {changed[0]}, which would be about other tokens than this rank's. "
                "Compute that in the router, or from what the module returns"
            )
        output = self._send(output, received, sent, 1 / self._axis.size)
        result = choices.combine(output.index_select(0, order.argsort()), self._weighs)
        tokens = next(each for each in choices.call.tensors if each.is_floating_point())
        # Exact mode follows the samples through operators, and has lost them on the way.
        if self._axis.strategy.config.exact and result.dim() == tokens.dim():
            result = torch.zeros_like(tokens[..., :1], dtype=result.dtype) + result
        return result

    def _kept(self) -> dict[str, Any]:
        """Collect what a forward may have left in the module's attributes, or last put into a list there."""
        values = {name: value for module in self._module.modules() for name, value in vars(module).items()}
        values = {name: value[-1] if isinstance(value, list) and value else value for name, value in values.items()}
        return {name: value for name, value in values.items() if isinstance(value, Tensor | float)}

    def _count_tokens(self, chosen: Tensor) -> tuple[list[int], list[int], Tensor]:
        """Return how many rows go to each rank and come from each, and the local expert of each that comes."""
        axis, bins = self._axis, torch.zeros(self._count + 1, dtype=torch.int64, device=chosen.device)
        is_known = (chosen >= 0) & (chosen < self._count)
        bins.index_add_(0, torch.where(is_known, chosen, self._count), torch.ones_like(chosen, dtype=torch.int64))
        arrived = axis.strategy.all_to_all(bins[:-1].clone(), axis.group)
        *totals, unknown = torch.cat([torch.cat([bins[:-1], arrived]).view(-1, self._own).sum(1), bins[-1:]]).tolist()
        if unknown:
            raise self._refusal(
                f"it is given experts outside 0 to {self._count - 1}. To drop a choice, weigh it with 0"
            )
        sent, received = totals[: axis.size], totals[axis.size :]
        local = torch.arange(self._own, device=chosen.device, dtype=chosen.dtype).repeat(axis.size)
        return sent, received, local.repeat_interleave(arrived, output_size=sum(received))

    def _send(self, rows: Tensor, sent: list[int], received: list[int], gradient_factor: float) -> Tensor:
        strategy, group, shape = self._axis.strategy, self._axis.group, rows.shape[1:]

        def exchange(tensor: Tensor, out: list[int], back: list[int]) -> Tensor:
            sizes = ([count * shape.numel() for count in counts] for counts in (out, back))
            flat = strategy.all_to_all_uneven(tensor.contiguous().view(-1), *sizes, group)  # type: ignore[call-arg,arg-type]
            return traced(flat.view(sum(back), *shape), tensor, strategy)

        return with_gradient(
            rows,
            lambda tensor: exchange(tensor, sent, received),
            lambda gradient: exchange(scaled(gradient, gradient_factor), received, sent),
        )

    @contextmanager
    def _holding(self, weights: Sequence[Tensor], counters: Mapping[str, int]) -> Iterator[None]:
        """Show the module these weights, as if it had no more experts than they count."""
        with ExitStack() as undo:
            for (owner, name), weight in zip(self._slots, weights, strict=True):
                undo.enter_context(_replacing(compat.own_parameters(owner), {name: weight}))
            undo.enter_context(_replacing(vars(self._module), counters))
            yield

    @torch.no_grad()
    def _check(self, choices: Choices, weights: Sequence[Tensor]) -> None:
        """Find out, with no exchange, whether routing changes what the module computes.

        With the same made-up weights for every expert, the call as it was made has to equal that on this rank's rows.
        The rows go in two halves, since a rank will see other tokens together than the call has.
        """
        rows, problem = choices.rows(), ""
        rows[choices.at] = rows[choices.at].clamp(0, self._count - 1) % self._own
        unweighed = [torch.ones_like(each) if at == choices.weights_at() else each for at, each in enumerate(rows)]
        weights = list(map(_made_up, weights))
        with ExitStack() as stack:
            for module in self._module.modules():
                stack.enter_context(_replacing(vars(module), {"training": False}))
            with self._holding([each.expand(self._count, *each.shape[1:]) for each in weights], {}):
                expected = choices.call.run(choices.call.tensors)
            for counters, weighs in itertools.product(self._guesses(choices), (True, False)):
                halves = zip(*(each.chunk(2) for each in (unweighed if weighs else rows)), strict=True)
                try:
                    with self._holding([each.expand(self._own, *each.shape[1:]) for each in weights], counters):
                        found = choices.combine(torch.cat(list(map(choices.run, halves))), weighs)
                except (IndexError, RuntimeError, TypeError, ValueError) as error:
                    problem = problem or f"it fails on a part of its weights: {error}"
                    continue
                if found.shape == expected.shape and (is_dry_run() or _are_close(found, expected)):
                    self._counters, self._weighs, self._is_checked = counters, weighs, True
                    return
                problem = "it gives another result when it gets each choice alone, and its experts have other numbers"
        raise self._refusal(problem)

    def _guesses(self, choices: Choices) -> Iterator[dict[str, int]]:
        """Yield the ways in which attributes may count the experts and a token's choices, the likeliest first."""
        counts = self._equal_to(self._count)
        ks = [name for k in choices.each for name in self._equal_to(k) if not _counts_experts(name)]
        for own_ks in ([], *([name] for name in ks)):
            for names in (self._counters, counts, *([name] for name in counts)):
                yield dict.fromkeys(names, self._own) | dict.fromkeys(own_ks, 1)

    def _refusal(self, problem: str) -> core.CoreError:
        return core.CoreError(
            f"The expert axis cannot route tokens to {self._path}, since {problem.rstrip('.')}. {_FORM} It is run on "
            "this rank's experts with k = 1. So it has to treat each token and each choice alone, and to take the "
            "number of experts and k from its tensors, or from attributes such as num_experts and top_k. "
            f"{self._axis.other_mesh()}"
        )


@contextmanager
def _replacing(entries: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: entries[name] for name in changes}
    entries.update(changes)
    try:
        yield
    finally:
        entries.update(before)


def _counts_experts(name: str) -> bool:
    return name.lower().endswith("experts")


def _made_up(weight: Tensor) -> Tensor:
    """Return the weights of one expert, without a random draw. The real ones may be zeros, which would show nothing."""
    shape = (1, *weight.shape[1:])
    numbers = torch.arange(weight[0].numel(), device="cpu").remainder(1009).square().float().sin()
    return (numbers / max(shape) ** 0.5).view(shape).to(weight) if weight.is_floating_point() else weight[:1]


def _are_close(found: Tensor, expected: Tensor) -> bool:
    is_rounded = torch.is_autocast_enabled(found.device.type) or found.element_size() < 4
    error = (found.float() - expected.float()).norm()
    return not error > (0.05 if is_rounded else 1e-3) * expected.float().norm()
