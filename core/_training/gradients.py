"""The one owner of the gradients' state. Backward, clipping, the step and checkpoints all go through it.

When a backward outside `no_sync` returns, `.grad` holds what one process would hold: reduced and unscaled. So the
script may read it and edit it with torch's own functions. docs/architecture.md has the table of the stages.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from core._contracts.errors import CoreError
from core._data.tracker import BatchTracker
from core._distributed.shards import gradients_of
from core._model.context import Context
from core._model.precision import HALVES
from core._training.changes import Changes
from core._training.counts import Counter, only_finite
from core._training.health import Health
from core._training.means import WeightedMeans
from core._training.reducer import GradientReducer
from core._training.scaling import LossScale
from core._training.states import GradientSet, Members, Stage, States

_CLOSED = (
    "Since the last step, clipping, an edit or a backward without count= has come between two calls that have a "
    "count. So their mean cannot be kept exact. Make that change before the first counted "
    "call, or after the last. If it was zero_grad, pass the optimizer to prepare."
)


class Gradients:
    """Moves the gradients through their stages. Each operation first surveys what the script has done to them.

    Attributes:
        is_idle: There is one rank, no loss scale and no count so far, so the gradients are torch's business alone.
    """

    def __init__(self, context: Context, tracker: BatchTracker) -> None:
        groups, models, first_scale = context.groups, context.models, context.precision.loss_scale
        self._groups, self._comm, self._models, self._shards = groups, groups.model, models, models.shards
        self._tracker, self._lazy = tracker, groups.world.strategy.accelerator.lazy
        self.states, self.counter = States(models.shards), Counter(groups.gradients, models.shards)
        self.changes = Changes(context, tracker, self.states, self.counter)
        self.loss_scale = LossScale(first_scale, context, self.states) if first_scale else None
        self.reducer = GradientReducer(groups.gradients, models, self.states, self._after_plain_backward)
        self._means = WeightedMeans(groups.gradients, models.shards)
        self.is_idle, self.health = groups.world.world_size == 1 and not first_scale, Health(context)
        self._has_reweighed = False  # a counted call since the last step has changed the weight of earlier ones

    def take_in(self, parameters: list[Tensor]) -> None:
        """Add parameters that may be in no prepared model, and may have gradients already."""
        new = [each for each in parameters if each.grad is not None and each not in self.states.set_of]
        known = set(map(id, self._models.parameters())) if new else set()
        if (new := [each for each in new if id(each) not in known]) and self._has_reweighed:
            raise CoreError(
                "A parameter that is in no prepared model got gradients from calls with count= before its optimizer "
                "was known, so they are not weighed as the others are. Pass the optimizer to prepare."
            )
        self.states.stamp(new, Stage.LOCAL)
        self._models.add_parameters(parameters)

    def backward(self, loss: Tensor, count: int | Tensor | None, kwargs: Mapping[str, Any]) -> float | Tensor:
        """Add a loss's gradients. Returns this rank's weight in the loss's mean over the ranks, or its count."""
        if may_exchange := self._comm.world_size > 1 and not self.reducer.pauses:
            self._comm.announce("backward", **({} if count is None else {"count": Ellipsis}))
        weight = self._tracker.weight_in_backward(loss, count, may_exchange)
        self.is_idle, sets = False, self.changes.survey()
        with ExitStack() as stack:
            if count is None:
                factor: float | Tensor = weight
                reported = self._weigh_uncounted(loss, weight, sets, stack)
            else:
                reported = count if weight else 0
                factor = self._weigh_counted(reported, sets, stack)
            stack.enter_context(only_finite(loss, weight if count is None else reported))
            if self.loss_scale:
                self.judge_dropped_step()
                factor = factor * stack.enter_context(self.loss_scale.applied(loss))
            if isinstance(factor, Tensor) or factor != 1:
                loss = loss.float() if loss.dtype in HALVES else loss
                loss = loss * (factor.to(loss.device) if isinstance(factor, Tensor) else factor)
            if self._comm.world_size > 1:
                self.reducer.backward(loss, kwargs)
            else:
                loss.backward(**kwargs)
        self._after_backward(sets, is_reduced=not self.reducer.pauses)
        return reported

    def _weigh_uncounted(self, loss: Tensor, weight: float, sets: Members, stack: ExitStack) -> float | Tensor:
        self.counter.share(sets)
        for gradient_set in sets:
            gradient_set.close_count()
        if not self.reducer.has_peers:
            return weight
        if (own := stack.enter_context(self._means.weighing(loss, weight, not self.reducer.pauses))) is None:
            self._tracker.check_rows()
        return weight if own is None else own

    def _weigh_counted(self, count: int | Tensor, sets: Members, stack: ExitStack) -> float | Tensor:
        # Gradients that flow between the ranks during the backward need the weights of all of them before it.
        self.counter.is_local = bool(self.reducer.pauses) and not (
            self._groups.mixes_gradients or any(map(self._shards.is_sharded, self._models.parameters()))
        )
        earlier = [each.count for each in sets if each.count and self.states.is_stepped(each)]
        if any(each.is_closed for each in earlier):
            raise CoreError(_CLOSED)
        self._has_reweighed |= self.counter.is_local or bool(earlier)
        for each, members in sets.items():
            each.count = each.count or self.counter.open(
                self.states.at(members, Stage.LOCAL, Stage.REDUCED, Stage.USED)
            )
        weight, excess = self.counter.add(sets, count) if sets else (1.0, {})
        for each, factor in excess.items():
            stack.enter_context(self._shards.dividing(sets[each], factor))
        return weight

    def _after_plain_backward(self) -> None:
        """End `loss.backward()` with a reduction, as DDP does."""
        parameters = list(self._models.parameters())
        if not any(each.grad is not None and self.states.has_changed(each) for each in parameters):
            return  # `autograd.grad` has passed through a sharded block
        self._tracker.check_unweighted()
        if self.counter.is_local:
            raise CoreError("loss.backward() cannot follow a counted backward under no_sync. Use rt.backward.")
        if is_reduced := not self.reducer.pauses and not self._lazy:
            self.reducer.reduce([each for each in parameters if each.requires_grad])
        sets = self.states.grouped(parameters)
        for gradient_set in sets:
            gradient_set.close_count()
        self._after_backward(sets, is_reduced)

    def _after_backward(self, sets: Members, is_reduced: bool) -> None:
        for gradient_set, members in sets.items():
            # The reducer passes over a parameter that has been frozen since it got its gradient.
            local = (
                self.states.at((each for each in members if not each.requires_grad), Stage.LOCAL)
                if is_reduced
                else members
            )
            self.mark(gradient_set, members, [each for each in local if not self._shards.is_sharded(each)])

    def mark(self, gradient_set: GradientSet, members: list[Tensor], local: Sequence[Tensor] = ()) -> None:
        """Stamp a set as reduced, but for its `local` members. Note an overflow now, since an edit could hide it."""
        self.states.stamp(members, Stage.REDUCED)
        self.states.stamp(local, Stage.LOCAL)
        if self.loss_scale and not self.reducer.pauses and self.states.is_stepped(gradient_set):
            now, earlier = self._shards.overflow(gradients_of(members)), gradient_set.overflow
            gradient_set.overflow = now if earlier is None else now | earlier

    def agree(self, sets: Members, may_wait: bool, is_clip: bool = False, own: Iterable[GradientSet] = ()) -> Members:
        """Exchange what the ranks have seen, and return the sets that are local on any of them.

        Before a step of the sets `own`, it also restarts the counts of the optimizers that no call has reached.
        """
        waiting = [each for each in sets if own and each.count and each not in own]
        reached = [
            each in waiting and bool(gradients_of(sets[each])) and self.changes.has_numbers(sets[each]) for each in sets
        ]
        local = [bool(self.states.at(members, Stage.LOCAL)) for members in sets.values()]
        # A lazy device would have to run its graph for this. Its ranks have to record the same operations anyway.
        if may_wait or not self._lazy:
            ours = [is_clip, self.counter.is_local, len(self._means.unchecked), *local, *reached]
            if may_wait:
                self.health.read_losses(leaves_this_step=self._lazy)
            health = self.health.numbers(is_step=not is_clip)
            rows = self._comm.gather_integers([*health, *self.changes.norms.values(), *ours])
            self.health.hear([row[: len(health)] for row in rows])
            columns = list(zip(*rows, strict=True))[len(health) :]
            edited, assigned, clips, counted_apart, unchecked, *flags = map(set, columns)
            if len(clips) > 1:
                raise CoreError(
                    "Only some ranks have changed their gradients by hand before clip_grad_norm. Assign a gradient on "
                    "every rank, be it zeros."
                )
            self.changes.check_norms([edited, assigned])
            self._means.check(is_comparable=len(unchecked) == 1)
            self.counter.is_local = any(counted_apart)
            local, reached = list(map(any, flags[: len(sets)])), list(map(any, flags[len(sets) :]))
        going_on = {number for each, flag in zip(sets, reached, strict=True) if flag for number in each.optimizers}
        for each, flag in zip(sets, reached, strict=True):
            if each in waiting and not flag and going_on.isdisjoint(each.optimizers):
                self.changes.zeroed(sets[each])
        return {each: sets[each] for each, flag in zip(sets, local, strict=True) if flag}

    def reduce(self, sets: Members, local: Members) -> None:
        """Complete the mean over all counts, and average the sets that `agree` has returned."""
        self.counter.share(sets)
        self.reducer.reduce([each for members in local.values() for each in members])
        for gradient_set, members in sets.items():
            self.mark(gradient_set, members) if gradient_set in local else self.states.stamp(members)

    def clip(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        if self.is_idle or set(map(id, self._models.parameters())).isdisjoint(map(id, parameters)):
            return self._shards.clip(parameters, max_norm)
        self.take_in(parameters)
        sets = self.changes.survey()
        # Gradients that have been reduced need no exchange, so one rank alone may ask for their norm.
        if (
            self.counter.is_local
            or self.states.at(parameters, Stage.LOCAL)
            or not self.states.at(parameters, Stage.REDUCED)
        ):
            self.reduce(sets, self.agree(sets, may_wait=False, is_clip=True))
        norm = self._shards.clip(parameters, max_norm)
        for gradient_set in self.states.grouped(parameters):
            gradient_set.close_count()
        self.states.stamp(self.states.at(parameters, Stage.USED), Stage.REDUCED)  # in use again, so a save keeps them
        self.states.stamp(parameters)
        return norm

    def settle(self, parameters: list[Tensor], may_wait: bool) -> bool:
        """Make the gradients what one process would hold, for a step. Returns whether these have overflowed."""
        sets, own = self.changes.survey(), self.states.grouped(parameters)
        self.reduce(sets, self.agree(sets, may_wait, own=own))
        flags = [each.overflow for each in own if each.overflow is not None]
        if self.loss_scale is None:
            return False
        return self.loss_scale.judge([self._shards.overflow(gradients_of(parameters)), *flags], is_step=True)

    def judge_dropped_step(self) -> None:
        """Lower the loss scale also where the script has seen an overflow by itself, and has not stepped."""
        if self.loss_scale and self.changes.dropped and not self.reducer.pauses:
            self.loss_scale.judge(self.changes.dropped, is_step=False)
            self.changes.dropped.clear()

    def stepped(self, parameters: list[Tensor]) -> None:
        self.changes.forget(parameters, Stage.USED)
        self._has_reweighed = False
        for gradient_set in () if self.is_idle else self.states.grouped(parameters):
            gradient_set.count = gradient_set.overflow = None
