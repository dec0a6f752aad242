"""Give each call of a prepared model its seed and its samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core._contracts.errors import CoreError
from core._distributed.layout import Groups
from core._distributed.objects import broadcast_object
from core._distributed.randomness import Randomness
from core._distributed.shards import Shards
from core._exact.call import BY_SAMPLE, Call, Rows
from core._utils import compat
from core._utils.checksums import is_due
from core._utils.events import Event, Events, FetchedBatch
from core._utils.graphs import nodes_of
from core._utils.seeds import derive, positions
from core._utils.trees import flatten, tensor_leaves

_MOST_REMEMBERED = 1024


@attrs.frozen
class _Earlier:
    """A call that has drawn, which the script may repeat by putting its generator back."""

    seed: int
    rows: Rows
    state: Tensor  # of the script's generator, after the call


class Exact:
    """Runs the calls of prepared models under `exact`.

    A call's seed follows from the run's, the step, the loader's pass, and the calls that have drawn for its batch.

    Attributes:
        has_begun: There has been a batch or a call, so a method that takes no tensor is no longer a part of the set-up.
        is_alone: A rank may call a model by itself.
        refusals: If this is a list, what would stop the job is added to it instead. `core verify` reports from it.
        calling: Gets the input tensors of each outermost call, also on one rank.
        allows_loop_draws: The loop may draw with torch, since `core verify` gives its reference the same numbers.
    """

    def __init__(
        self,
        groups: Groups,
        shards: Shards,
        modules: Callable[[], Iterator[nn.Module]],
        events: Events,
        randomness: Randomness,
    ) -> None:
        """Listen to `events`. `modules` yields all modules of the prepared models."""
        self._modules, self._counters, self._positions = modules, dict[int, int](), randomness.positions
        self._groups, self._shards, self._strategy = groups, shards, groups.world.strategy
        self._seed, self._steps = self._strategy.config.seed, 0
        self._threads = self._strategy.ranks_share_process
        self._watches = groups.data.world_size > 1 and not self._threads
        self.refusals: list[str] | None = None
        self.calling: Event[[list[Tensor]]] = Event()
        self._draws = 0  # a digest of which training calls have drawn, which has to be equal on all ranks
        self._batches: dict[object, Rows] = {}  # the current one of each pass, the latest last
        self._left: object = None  # a pass that was left before its end
        self._unknown = Rows()
        self._earlier: dict[int, _Earlier] = {}  # by where the script's generator stood before the call
        self._running: Call | None = None
        self._mark: list[int] | None = None  # where the generators stood when the script last had no reason to draw
        self.is_alone = self.has_begun = self.allows_loop_draws = False
        self.call = torch.compiler.disable(self._call)
        events.batch_fetched.append(self._hand_out)
        events.pass_ended.append(self._end_pass)
        events.placing.append(self._stop_watching)  # a new layer has drawn its weights, and gets rank 0's
        events.backward.append(self._before_backward)
        events.stepped.append(lambda optimizer, is_due: self.stepped())

    def refuse(self, fact: str, cure: str) -> None:
        """Stop at something that exact mode cannot cover, unless one rank reads the whole batch."""
        if self._groups.data.world_size > 1:
            message = f"{fact}, so despite exact=True the result would depend on the number of ranks. {cure}"
            if self.refusals is None:
                raise CoreError(message)
            self.refusals[:] = self.refusals or [message]

    def ignore_order(self) -> None:
        """Give all samples that no loader has numbered the same draws, in each backward of a step.

        Those are then equal however the script shares its samples out. That serves to compare runs, and not to train.
        """
        self._unknown.stride = 0

    def _before_backward(self, loss: Tensor) -> None:
        self.look_for_outside_draws()
        if not self._unknown.stride:
            self._unknown.calls = self._steps, 0

    def agree_on_seed(self) -> None:
        """Take rank 0's seed if the script has given none. It is a collective."""
        if self._seed is None:
            self._seed = broadcast_object(self._groups.world, torch.initial_seed())

    def _hand_out(self, batch: FetchedBatch) -> None:
        sizes, is_split = batch.sizes, len(batch.sizes) > 1
        rank = self._groups.data.rank if is_split else 0
        for each in (batch.of_pass, self._left):
            self._batches.pop(each, None)
        self._batches[batch.of_pass] = Rows(
            batch.source, batch.start, batch.start + sum(sizes[:rank]), sizes[rank] or 1, not sizes[rank], is_split
        )
        self.has_begun = True
        self.watch()

    def _end_pass(self, of_pass: object, exhausted: bool) -> None:
        """Forget a pass's batch. That of the last one to be left early stays, as for `next(iter(loader))`."""
        self._batches.pop(of_pass if exhausted else self._left, None)
        self._left, self._mark = self._left if exhausted else of_pass, None

    def stepped(self) -> None:
        """Move on to the next step's seeds, and now and then compare the ranks' draws. It is a collective."""
        self._steps += 1
        self._earlier.clear()
        compares = is_due(self._steps) or self._strategy.config.debug
        if compares and not self._groups.gradients.are_equal(self._draws):
            self.refuse(
                "The ranks have made different random draws in their calls of a model",
                "Let every rank call it equally often, on a batch of a prepared loader or on equally many samples, "
                "and keep random layers out of branches that depend on the data.",
            )
        self.watch()

    def state(self) -> dict[str, Any]:
        return {"seed": self._seed, "steps": self._steps, "calls": self._unknown.calls}

    def restore(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self._seed, self._steps, self._unknown.calls = state["seed"], state["steps"], state["calls"]
        self._earlier.clear()
        self._stop_watching()

    def _stop_watching(self, *_: object) -> None:
        self._mark = None

    def watch(self) -> None:
        """Note the generators and the batch norms, which only a model's call may use from here to the backward."""
        self._mark = self._positions() if self._watches else None
        self._counters = self._norm_counters()

    def _norm_counters(self) -> dict[int, int]:
        """Return the version of each batch norm's counter, which changes whenever it runs in training mode."""
        modules = self._modules() if self._watches else ()
        local = (each for each in modules if each.training and not isinstance(each, nn.SyncBatchNorm))
        counters = (compat.own_buffers(each).get("num_batches_tracked") for each in local)
        return {id(each): compat.version_of(each) for each in counters if each is not None and not each.is_inference()}

    def look_for_outside_draws(self) -> None:
        """Stop if the script has drawn, or has run a batch norm, since `watch`."""
        if self._mark and any(self._counters.get(key, now) != now for key, now in self._norm_counters().items()):
            self.refuse(
                "A batch-norm layer has run outside the model's call, on this rank's samples alone",
                "Call that part from a method of the prepared model, or prepare it as a model of its own.",
            )
        watched = slice(2 if self.allows_loop_draws else None)  # Python's and NumPy's come first
        if self._mark and self._mark[watched] != self._positions()[watched]:
            self.refuse(
                "The training loop draws random numbers outside the model's call",
                "Draw with torch in the forward or another method of a prepared model, or in the dataset. For a number "
                "that all ranks share, use a seeded generator of your own.",
            )

    def _call(self, model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running and (self._threads or torch.initial_seed() == self._running.seed):
            return function(*args, **kwargs)
        self.has_begun = True
        if torch.is_grad_enabled() and not _is_in_backward():
            self.look_for_outside_draws()
        inputs = tensor_leaves((args, kwargs))
        self.calling(inputs)
        batch, host, state = self._batch_of(inputs), positions(), torch.get_rng_state()
        calls = batch.calls[1] if batch.calls[0] == self._steps else 0
        # A script that has put the generator back, as for a second pass with the same masks, gets the same draws.
        earlier = found if (found := self._earlier.get(host[2])) and _fits(found.rows, inputs) else None
        seed = earlier.seed if earlier else derive(self._seed, self._steps, batch.source, calls)
        rows = earlier.rows if earlier else self._rows_of(batch, inputs)
        others = self._groups.gradients.world_size > 1 and rows.is_split and not self.is_alone
        comm = self._groups.gradients if others else None
        call = Call(model, seed, rows, self._shards, self._groups.world, comm, self.refuse)
        call.find_samples(inputs)
        try:
            if not self._threads:
                torch.default_generator.manual_seed(seed)
            with self._running_in(call):
                result = function(*args, **kwargs)
        finally:
            if not self._threads:
                torch.set_rng_state(earlier.state if earlier else state)
        if call.drawn and not earlier:
            batch.calls = self._steps, calls + 1
            self._remember(host[2], call)
        self._finish(call, host, (calls, rows.count if batch.count is None and batch.stride else None))
        if call.is_repeated:
            self._cover_backward(call, inputs, result)
        return result

    def _remember(self, position: int, call: Call) -> None:
        """Remember a call that has drawn, and move the script's generator on, as it would without `exact`."""
        if not self._threads:
            torch.rand((), device="cpu")
            if len(self._earlier) >= _MOST_REMEMBERED:
                del self._earlier[next(iter(self._earlier))]
            self._earlier[position] = _Earlier(call.seed, call.rows, torch.get_rng_state())

    def _batch_of(self, inputs: Sequence[Tensor]) -> Rows:
        batches = list(reversed(self._batches.values()))
        return next((each for each in batches if _fits(each, inputs)), batches[0] if batches else self._unknown)

    def _rows_of(self, batch: Rows, inputs: Sequence[Tensor]) -> Rows:
        if batch.count is not None:
            return batch
        count, rank = next((len(each) for each in inputs if each.dim()), 0), self._groups.data.rank
        return attrs.evolve(batch, first=rank * (count or 1) * batch.stride, count=count)

    def _finish(self, call: Call, host: tuple[int, ...], alike: object) -> None:
        """Check what a call has done. `alike` describes it in a way that has to be equal on all ranks."""
        assert call.axes is not None
        for module in call.axes.refuted:
            call.refuse_in(
                "draws in a shape that only happens to have the batch's size",
                "Choose another batch size.",
                module,
            )
        if call.axes.has_loop and any(samples is None for _, samples in call.drawn.values()):
            call.refuse_in("loops over its samples, and draws numbers that belong to none", BY_SAMPLE, call.model)
        call.axes = None
        if self._watches and host[:2] != positions()[:2]:
            call.refuse_in("draws from Python's or NumPy's generator", "Draw with torch.", call.model)
        if call.drawn and call.needs_gradients and call.comm:
            kinds = [samples is None for _, samples in call.drawn.values()]
            self._draws = derive(self._draws, alike, kinds)
        self._groups.mixes_gradients |= call.has_normalized and call.needs_gradients
        if _is_in_backward():
            self._counters = {}
        elif self._mark:
            self.watch()

    @contextmanager
    def _running_in(self, call: Call) -> Iterator[None]:
        """Make `call` the innermost one. Checkpointing around a model calls it anew, inside its first backward."""
        outer, self._running = self._running, call
        try:
            with call.intercepting(lambda: self._running is call):
                yield
        finally:
            self._running = outer

    def _cover_backward(self, call: Call, inputs: Sequence[Tensor], result: Any) -> None:
        """Enter the call's modes again around each node of its backward, since any of them may recompute."""
        entered = ExitStack()

        def enter(*_: Any) -> None:
            self._counters = {}  # batch norm may run again
            entered.enter_context(self._running_in(call))

        outputs = [each for each in flatten(result) if isinstance(each, Tensor)]
        for node in nodes_of(*outputs, until=[each.grad_fn for each in inputs]):
            if node.next_functions:  # the others belong to the parameters, and outlive this graph
                node.register_prehook(enter)
                node.register_hook(lambda *_: entered.close())


def _is_in_backward() -> bool:
    """Whether a backward is running, where checkpointing repeats a call with the generators put back."""
    return compat.current_backward() >= 0


def _fits(rows: Rows, inputs: Sequence[Tensor]) -> bool:
    return not inputs or any(rows.count in each.shape for each in inputs)
