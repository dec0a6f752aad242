"""Faults to put into the runtime, each of which the drawn programs have to find."""

from contextlib import nullcontext

from core._training.sets import GradientSet, Stage

from core._distributed.shards import gradients_of
from core._model.preparation import Preparation
from core._training.gradients import Gradients


def idle_layers_decide_the_scale(patch):
    judge = Gradients._judge

    def judge_all(self, overflows):
        self.loss_scale.judge(bool(self._shards.overflow(gradients_of(self._models.parameters()))))
        result, self._overflowed = judge(self, overflows), False
        return result

    patch.setattr(Gradients, "_judge", judge_all)


def assigned_gradients_are_not_seen(patch):
    patch.setattr(GradientSet, "changed", lambda *_: [])


def clipping_does_not_reduce(patch):
    agree = Gradients.agree
    patch.setattr(Gradients, "agree", lambda self, call, *rest: [] if call == "clip" else agree(self, call, *rest))


def zeros_are_taken_for_gradients(patch):
    def fill_all(self, sets):
        for one, members in sets.items():
            one.zeroed &= not gradients_of(members)
        return aside(self, sets)

    aside = Gradients._zeros_aside
    patch.setattr(Gradients, "_zeros_aside", fill_all)


def new_layers_are_not_prepared(patch):
    patch.setattr(Preparation, "_start_alike", lambda *_: None)


def no_sync_is_forgotten(patch):
    mark = Gradients._mark
    patch.setattr(Gradients, "_mark", lambda self, sets, is_local: mark(self, sets, False))


def a_dropped_step_is_still_counted(patch):
    def empty(self, zeroed):
        self.stage, self.scale, self.zeroed = Stage.EMPTY, 1.0, zeroed

    patch.setattr(GradientSet, "empty", empty)


def an_empty_batch_adds_its_nan(patch):
    patch.setattr("core._training.gradients.only_finite", lambda *_: nullcontext())


MUTANTS = {
    each.__name__: each
    for each in (
        idle_layers_decide_the_scale,
        assigned_gradients_are_not_seen,
        clipping_does_not_reduce,
        zeros_are_taken_for_gradients,
        new_layers_are_not_prepared,
        no_sync_is_forgotten,
        a_dropped_step_is_still_counted,
        an_empty_batch_adds_its_nan,
    )
}


def apply(name, patch):
    if name:
        MUTANTS[name](patch)
