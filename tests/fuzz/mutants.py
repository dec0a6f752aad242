"""Faults to put into the runtime. The drawn programs have to find each by a result that differs."""

from contextlib import nullcontext

from core._data.tracker import BatchTracker
from core._distributed.shards import Shards
from core._model.preparation import Preparation
from core._training.changes import Changes
from core._training.counts import Counter
from core._training.gradients import Gradients
from core._training.means import WeightedMeans
from core._training.replicas import Replicas
from core._training.states import States


def assigned_gradients_are_not_seen(patch):
    patch.setattr(States, "has_changed", lambda *_: False)


def clipping_does_not_reduce(patch):
    agree = Gradients.agree

    def skip_for_clipping(self, sets, may_wait, is_clip=False, own=()):
        return {} if is_clip else agree(self, sets, may_wait, own=own)

    patch.setattr(Gradients, "agree", skip_for_clipping)


def new_layers_are_not_prepared(patch):
    patch.setattr(Preparation, "_start_alike", lambda *_: None)


def no_sync_is_forgotten(patch):
    after = Gradients._after_backward
    patch.setattr(Gradients, "_after_backward", lambda self, sets, is_reduced: after(self, sets, True))


def a_dropped_step_is_still_counted(patch):
    patch.setattr(Changes, "zeroed", lambda self, parameters: self._states.stamp(parameters))


def an_empty_batch_adds_its_nan(patch):
    patch.setattr("core._training.gradients.only_finite", lambda *_: nullcontext())


def earlier_gradients_shrink_with_the_mean(patch):
    open_count = Counter.open
    patch.setattr(Counter, "open", lambda self, leftovers: open_count(self, []))


def gradients_keep_the_loss_scale(patch):
    patch.setattr(Shards, "dividing", lambda *_: nullcontext())


def denominators_are_ignored(patch):
    patch.setattr(WeightedMeans, "_find", lambda *_: {})


def the_batch_that_was_fetched_last_decides(patch):
    patch.setattr(BatchTracker, "_choose", lambda self, *_: self._passes[-1].last)


MUTANTS = {
    each.__name__: each
    for each in (
        assigned_gradients_are_not_seen,
        clipping_does_not_reduce,
        new_layers_are_not_prepared,
        no_sync_is_forgotten,
        a_dropped_step_is_still_counted,
        an_empty_batch_adds_its_nan,
        earlier_gradients_shrink_with_the_mean,
        gradients_keep_the_loss_scale,
        denominators_are_ignored,
        the_batch_that_was_fetched_last_decides,
    )
}


def apply(name, patch):
    if name:
        patch.setattr(Replicas, "compare_weights", lambda *_, **__: None)  # its stop would hide the difference
        MUTANTS[name](patch)
