"""The one owner of the gradients' state. Backward, clipping, the step and checkpoints all go through it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from core._contracts.errors import CoreError, warn
from core._data.tracker import BatchTracker
from core._distributed.layout import Groups
from core._distributed.shards import clip_factor, gradients_of
from core._model.models import Models
from core._model.precision import HALVES
from core._training.counts import Count, Counter, only_finite
from core._training.reducer import GradientReducer, Owners
from core._training.scaling import LossScale
from core._training.sets import GradientSet, Members, Sets, Stage, stamps_of
from core._utils.checksums import is_due
from core._utils.graphs import nodes_of

_EMPTY = Stage.EMPTY  # looking up an enum's member takes as long as a call


class Gradients:
    """Moves each set through its stages.

    Every operation first looks at what the script has done to the gradients since the last one. What a rank sees there
    is its own, so the ranks compare it before it leads to a collective.
    """

    def __init__(self, groups: Groups, models: Models, tracker: BatchTracker, first_scale: float | None) -> None:
        self._groups, comm = groups, groups.model
        self._comm, self._models, self._tracker, self._shards = comm, models, tracker, models.shards
        self._lazy = comm.strategy.accelerator.lazy
        self.loss_scale = LossScale(first_scale) if first_scale else None
        self.reducer = (
            GradientReducer(groups.gradients, models, self._after_plain_backward) if comm.world_size > 1 else None
        )
        self.counter = Counter(groups.gradients, models.shards)
        self.counts = False  # the script uses `count=`
        self.unshared = False  # the ranks' gradients are means over different counts
        self.sets = Sets()
        self._overflowed = False  # a step has been skipped since the latest backward
        self._clipped: Tensor | None = None  # on the device: whether clipping has seen an overflow since then
        self._has_seen_edits = False
        self._may_weigh_shards, self._weighed = self._shards.in_use and groups.gradients.world_size > 1, 0
        self._told: set[str] = set()

    @property
    def _last_scale(self) -> float:
        return (self.loss_scale and self.loss_scale.used) or 1.0

    def take_in(self, parameters: list[Tensor]) -> None:
        """Parameters of which we hear only now, when they may have their gradients."""
        known = set(map(id, self._models.parameters()))
        new = [each for each in parameters if id(each) not in known and each.grad is not None]
        if self.counts or self.loss_scale:
            self.survey()  # a new set takes over the history of others, which has to be up to date
        if new and (self.counts or self.loss_scale):
            rest, count = self.sets.rest, self.sets.rest.count
            self._shards.multiply(gradients_of(new), rest.scale / self._last_scale)
            rest.stamps = rest.stamps | stamps_of(new, self._shards)
            rest.stage = Stage.LOCAL
            was_reweighed = count and (count.calls > 1 or count.closed or self.unshared)
            if was_reweighed or (self.loss_scale and self._has_seen_edits):
                self._tell(
                    "A parameter that is in no prepared model got its gradient before its optimizer was known, so at "
                    "this step it is not weighed or unscaled as the others are. Pass the optimizer to prepare."
                )
        self._models.add_parameters(parameters)

    def survey(self, owners: Owners | None = None, may_wait: bool = False) -> Members:
        """All sets with their members, in an order that the ranks share, once the script's changes have been seen."""
        owners = self._models.by_owner() if owners is None else owners
        sets = {self.sets.rest: [], **self.sets.grouped(each for parameters in owners.values() for each in parameters)}
        for one, members in sets.items():
            if changed := one.changed(members, self._shards):
                self._notice(one, members, changed, may_wait)
        return sets

    def _notice(self, one: GradientSet, members: list[Tensor], changed: list[Tensor], may_wait: bool) -> None:
        """The script has assigned, edited or removed gradients, or run a backward of its own."""
        assigned = [each for each in changed if id(each) not in one.stamps]
        edited = gradients_of(each for each in changed if id(each) in one.stamps)
        # Only the numbers tell `grad.zero_()` from other edits. They are read where the difference matters.
        is_scaled = one.scale * one.dropped_scale != 1 or one.overflow is not None
        matters = may_wait or one.count or is_scaled or (self.counts and self.sets.has_several())
        is_edited = bool(edited) and (not matters or bool(self._shards.largest(edited)))
        if matters and any(map(self._shards.is_sharded, edited)):  # this rank's boxes may be empty, or zero by chance
            [is_edited] = self._comm.on_any_rank([is_edited])
        if not assigned and not is_edited and not gradients_of(set(members) - set(changed)):
            one.empty(zeroed=True)
        else:
            one.stage, one.zeroed, self._has_seen_edits = Stage.LOCAL, False, True
            self._shards.multiply(gradients_of(assigned), one.scale)
            # What replaces scaled gradients before a step is taken to be made from them, as with torch's GradScaler.
            replaces_scaled = one.dropped_scale != 1
            one.scale, one.dropped_scale = one.scale * one.dropped_scale, 1.0
            if assigned and self.reducer:
                self._tracker.unweighted(unless_trained=True)
            if replaces_scaled or (is_edited and one.scale != 1):
                self._tell(
                    "The gradients were changed while they carried the loss scale of 16-mixed, as by torch's own "
                    "clipping or backward. Use rt.clip_grad_norm, which unscales them first, and rt.backward."
                )
            if one.count:
                one.count.edited |= len(assigned) < len(changed)
                self.counter.keep_apart(one.count, assigned)
        one.stamp(members, self._shards)

    def zeroed(self, parameters: Iterable[Tensor]) -> None:
        """`zero_grad` was called. A rank may do that alone, so it splits no set."""
        for one, members in self.sets.grouped(parameters).items():
            if len(members) == (one.size or len(self.sets.grouped(self._models.parameters()).get(one, ()))):
                one.empty(zeroed=True)
                one.stamp(members, self._shards)

    def backward(self, loss: Tensor, count: int | Tensor | None, kwargs: Mapping[str, Any]) -> float | Tensor:
        """Add a loss's gradients. Returns this rank's weight in the loss's mean over the ranks."""
        reducer, owners = self.reducer, self._models.by_owner()
        is_silent = not reducer or reducer.is_silent(owners)
        if not is_silent:
            self._comm.announce("backward", **({} if count is None else {"count": Ellipsis}))
        weight = self._tracker.weight(bool(reducer and not reducer.is_paused), count is not None)
        is_first_count = count is not None and not self.counts
        self.counts |= is_first_count
        sets = self.survey(owners)
        if is_first_count and self.sets.has_several():
            self._find_zeros(sets)
        self._scale(sets)
        if count is None:
            self._share(sets)
            for one in sets:
                if one.count:
                    one.count.closed = True
            self._run(loss, weight, kwargs, owners, sets)
        else:
            count = count if weight else 0
            self._open_counts(sets)
            number = count if isinstance(count, Tensor) else self.counter.number(count)
            counted, stepped = [(one.count, sets[one]) for one in sets], [at for at, one in enumerate(sets) if one.size]
            self.unshared = is_silent and reducer is not None and not self._groups.mixes_gradients
            with self.counter.adding(counted, stepped, number, not self.unshared) as share, only_finite(loss, count):
                self._run(loss, share, kwargs, owners, sets)
        self._mark(sets, is_local=bool(reducer and reducer.is_paused))
        return weight if count is None else count

    def _find_zeros(self, sets: Members) -> None:
        """Until counts are used, nothing follows which of the zeroed sets a backward reaches."""
        filled = [bool(self._shards.largest(gradients_of(members))) for members in sets.values()]
        for one, is_filled in zip(sets, self._comm.on_any_rank(filled) if self._shards.in_use else filled, strict=True):
            one.zeroed = not is_filled

    def _mark(self, sets: Members, is_local: bool) -> None:
        for one, members in sets.items():
            # The reducer passes over a parameter that has been frozen since it got its gradient.
            missed = one.stage is Stage.LOCAL and gradients_of(each for each in members if not each.requires_grad)
            one.stage = Stage.LOCAL if is_local or missed else Stage.REDUCED
            one.stamp(members, self._shards)

    def _run(
        self, loss: Tensor, weight: float | Tensor, kwargs: Mapping[str, Any], owners: Owners, sets: Members
    ) -> None:
        if self._may_weigh_shards and (isinstance(weight, Tensor) or weight != 1):
            self._look_for_shards(loss, sets)
        factor = weight * self._last_scale
        if isinstance(factor, Tensor) or factor != 1:
            loss = loss.float() if loss.dtype in HALVES else loss
            loss = loss * (factor.to(loss.device) if isinstance(factor, Tensor) else factor)
        with self._zeros_aside(sets), nullcontext() if isinstance(weight, Tensor) else only_finite(loss, weight):
            if self.reducer:
                self.reducer.backward(loss, kwargs, owners, self.sets.by_parameter)
            else:
                loss.backward(**kwargs)

    def _look_for_shards(self, loss: Tensor, sets: Members) -> None:
        """What a loss computes from this rank's shards gets this rank's weight, and no mean over the ranks follows."""
        self._weighed += 1
        if is_due(self._weighed):
            shards = {id(each) for members in sets.values() for each in members if self._shards.is_sharded(each)}
            if any(id(getattr(node, "variable", None)) in shards for node in nodes_of(loss)):
                self._tell(
                    "This loss has a term that is computed from the shards of a weight, such as a penalty on its size. "
                    "Where the ranks have different numbers of samples, that term is weighed wrongly. Use the "
                    "optimizer's weight decay, compute it in the layer's forward, or prepare it with plan='whole'."
                )

    @contextmanager
    def _zeros_aside(self, sets: Members) -> Iterator[None]:
        """Find out which of the zeroed sets get gradients, whether `zero_grad` left them zeros or `None`."""
        zeroed = [one for one in sets if one.zeroed]
        matters = self.counts and self.sets.has_several()
        aside = [(each, each.grad) for one in zeroed if matters for each in sets[one] if each.grad is not None]
        for parameter, _ in aside:
            parameter.grad = None
        try:
            yield
        finally:
            for one in zeroed:
                one.zeroed = not gradients_of(sets[one])
            for parameter, zeros in aside:
                if parameter.grad is None:
                    parameter.grad = zeros.zero_()  # it may be a view of a buffer that the strategy has used since

    def _counts_that_matter(self, sets: Members) -> list[Count]:
        """The gradients that no optimizer holds are never stepped, so their count never ends."""
        return [one.count for one in sets if one.count and sets[one] and self.sets.is_stepped(one)]

    def _open_counts(self, sets: Members) -> None:
        if any(count.closed for count in self._counts_that_matter(sets)):
            raise CoreError(
                "Since the last step, a backward without count= has come between two that have one, so the mean cannot "
                "be kept exact. Add that loss to a counted one, or make its call the first or the last before the step."
            )
        self._tell_of_edits(sets)
        for one, members in sets.items():
            one.count = one.count or self.counter.open([] if one.zeroed else members)

    def _share(self, sets: Members) -> None:
        if self.unshared:
            self.unshared = False
            self._tell_of_edits(sets)
            self.counter.share([(one.count, members) for one, members in sets.items()])

    def _tell_of_edits(self, sets: Members) -> None:
        if any(count.edited for count in self._counts_that_matter(sets)):
            self._tell(
                "The gradients were changed by hand, or by loss.backward(), before their mean over count= was "
                "complete, so the change is weighed along with them. Make it before the first counted call, or after "
                "a last one that is outside no_sync. If it was zero_grad, pass the optimizer to prepare."
            )

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def _after_plain_backward(self) -> None:
        """`loss.backward()` ends with a reduction, as under DDP, so that torch's own clipping sees the mean."""
        assert self.reducer is not None
        sets = self.survey(owners := self._models.by_owner())
        if self.unshared and not self.reducer.is_paused and self._counts_that_matter(sets):
            raise CoreError("loss.backward() cannot follow a counted backward under no_sync. Use rt.backward.")
        if any(one.stage is Stage.LOCAL for one in sets):
            self._tracker.unweighted()
        if not self.reducer.is_paused and not self._lazy:
            with self._zeros_aside(sets):
                self.reducer.reduce_all(owners)
            self._mark(sets, is_local=False)

    def _scale(self, sets: Members) -> None:
        """A backward adds to what is there, so that has to carry its scale."""
        if not self.loss_scale:
            return
        self.judge_dropped_step()
        overflowed, self._overflowed = self._overflowed, False
        if overflowed and not self.sets.is_stepped(
            self.sets.rest
        ):  # nothing zeroes these, so they would spoil each norm
            for gradient in self._shards.local(gradients_of(sets[self.sets.rest])):
                gradient.nan_to_num_(0, 0, 0)
        self.loss_scale.begin_round()
        for one, members in sets.items():
            one.overflow = None
            self.rescale(one, members, self._last_scale)

    def rescale(self, one: GradientSet, members: list[Tensor], scale: float) -> None:
        if not one.zeroed:
            bases = one.count.base.values() if one.count else ()
            self._shards.multiply([*gradients_of(members), *bases], scale / one.scale)
        one.scale, one.dropped_scale = scale, 1.0

    def judge_dropped_step(self) -> None:
        """A script that sees an infinite norm may not step. The scale still has to fall."""
        if self.loss_scale and not self.loss_scale.is_judged and self._clipped is not None:
            self._judge([self._clipped])
        self._clipped = None

    def _judge(self, overflows: list[Tensor]) -> bool:
        assert self.loss_scale is not None
        overflowed = bool(torch.stack(overflows).any())
        overflowed = self._comm.on_any_rank([overflowed])[0] if self._shards.in_use else overflowed
        self.loss_scale.judge(overflowed)
        self._overflowed |= overflowed
        return overflowed

    def agree(self, call: str, sets: Members, own: Iterable[GradientSet] = ()) -> list[GradientSet]:
        """The sets that have to be reduced, on all ranks alike. `own` are those that the call is about."""
        own = set(own)
        flags = [
            one.stage is Stage.LOCAL
            or (one.stage is Stage.EMPTY and one in own)
            or (one.uneven and (one in own or call == "save"))
            for one in sets
        ]
        # A lazy device would have to run its graph for this. Its ranks have to record the same operations anyway.
        if not self._lazy or call == "save":
            *flags, self.unshared, clips, others = self._comm.on_any_rank(
                [*flags, self.unshared, call == "clip", call != "clip"]
            )
            if clips and others:
                raise CoreError(
                    "Only some ranks have changed their gradients by hand before clip_grad_norm. Assign a gradient on "
                    "every rank, be it zeros."
                )
        return [one for one, flag in zip(sets, flags, strict=True) if flag]

    def agree_on_edits(self, sets: Members) -> None:
        """Before a save, so that a run which resumes on any ranks hears of an edit as this one would."""
        if self.counts:
            edited = self._comm.on_any_rank([bool(one.count and one.count.edited) for one in sets])
            for one, is_edited in zip(sets, edited, strict=True):
                if one.count:
                    one.count.edited = is_edited
        if self.unshared:  # a load on other ranks completes the mean
            self._tell_of_edits(sets)

    def reduce(self, sets: Members, due: list[GradientSet], own: Iterable[GradientSet] = ()) -> None:
        assert self.reducer is not None
        self._share(sets)
        for one in own:
            one.zeroed = one.uneven = False
        if due:
            whole = [each for one in due for each in sets[one] if not self._shards.is_sharded(each)]
            ask = not self._lazy or len(self._models.by_owner()) > 2
            with self._zeros_aside({one: sets[one] for one in due}):
                self.reducer.reduce(whole if ask else [each for each in whole if each.requires_grad], ask)
        for one in due:
            one.stage = Stage.REDUCED

    def _unscale(self, sets: Members) -> None:
        for one, members in sets.items():
            self.rescale(one, members, 1.0)
            if one.stage is Stage.REDUCED:
                one.stage = Stage.READY

    def clip(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        known = set(map(id, self._models.parameters()))
        if known.isdisjoint(map(id, parameters)) and self._last_scale == 1:  # they are no business of ours
            return self._shards.clip(parameters, max_norm)
        if not known.issuperset(map(id, parameters)):
            self.take_in(parameters)
        sets, own = self.survey(), self.sets.grouped(parameters)
        # Gradients that have been reduced need no exchange, so one rank alone may ask for their norm.
        if self.reducer and (self.unshared or any(one.stage in (Stage.EMPTY, Stage.LOCAL) for one in own)):
            self.reduce(sets, self.agree("clip", sets, own))
        scaled = [one for one in own if one.scale != 1]
        self._unscale(sets)
        for one in scaled:
            one.overflow = self._shards.overflow(gradients_of(sets[one]))
        if overflows := [one.overflow for one in scaled if one.overflow is not None and self.sets.is_stepped(one)]:
            self._clipped = torch.stack([*overflows, *([] if self._clipped is None else [self._clipped])]).any()
        norm = self._shards.clip(parameters, max_norm)
        for one, members in own.items():
            if one.stage is Stage.EMPTY:  # what an earlier step has used is in use again, so a save keeps it
                one.stage = Stage.READY
            if one.count and (bases := [one.count.base[id(each)] for each in members if id(each) in one.count.base]):
                self._shards.multiply(bases, clip_factor(norm, max_norm))
        for one, members in sets.items():
            one.stamp(members, self._shards)
        return norm

    def settle(self, own: Members) -> bool:
        """Make the gradients what one process would hold, for a step of `own`. Returns whether those overflowed."""
        sets = self.survey()
        if self.reducer:
            self.reduce(sets, self.agree("step", sets, own), own)
        self._unscale(sets)
        holding = [one for one, members in sets.items() if one in own or (not one.zeroed and gradients_of(members))]
        reached = {optimizer for one in holding if one not in own for optimizer in one.optimizers}
        for one, members in sets.items():
            if one not in holding and reached.isdisjoint(one.optimizers):
                one.count = None  # no counted call has reached its optimizer, so those calls were for this step
            one.stamp(members, self._shards)
        if not self.loss_scale:
            return False
        now = self._shards.overflow(gradients_of(each for members in own.values() for each in members))
        return self._judge([now, *(one.overflow for one in own if one.overflow is not None)])

    def stepped(self, own: Members) -> None:
        for one, members in own.items():
            one.stage, one.count, one.overflow, one.zeroed = _EMPTY, None, None, False
            one.stamps = stamps_of(members, self._shards)
