"""What a script does to its gradients by hand, and what a step costs in reads and exchanges."""

import gc
import sys
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import Ranks, adamw, assert_same, loss_scale, mlp, plain_loss, regression, whole
from torch import nn
from torch.optim import SGD
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import core

ranks = Ranks(2)
OVERLAP = {"options": {"ddp": {"bucket_cap_mb": 0.0001}}}


def batches(rt, steps=3, dtype=torch.float64):
    """For each step, this rank's batch and the global one."""
    for step in range(steps):
        all_ = regression(2 * rt.world_size, step, dtype).tensors
        yield [each.chunk(rt.world_size)[rt.global_rank] for each in all_], all_


def assign(model, loss):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient


@ranks.case
def test_each_optimizers_assigned_gradients_are_averaged(rt):
    ours, theirs = rt.prepare(mlp(0), mlp(1)), (mlp(0), mlp(1))
    optimizers = {model: adamw(model.parameters()) for model in (*ours, *theirs)}
    rt.prepare(*(optimizers[model] for model in ours))
    for part, all_ in batches(rt):
        for model, reference in zip(ours, theirs, strict=True):
            assign(model, plain_loss(model, *part))
            assign(reference, plain_loss(reference, *all_))
            rt.optimizer_step(optimizers[model])
            optimizers[reference].step()
    assert_same([each.state_dict() for each in ours], [each.state_dict() for each in theirs])


@ranks.case
def test_assigned_gradients_are_averaged_before_they_are_clipped(rt):
    model, reference = rt.prepare(mlp()), mlp()
    ours, theirs = rt.prepare(SGD(model.parameters(), 0.1)), SGD(reference.parameters(), 0.1)
    for part, all_ in batches(rt):
        assign(model, plain_loss(model, *part))
        assign(reference, plain_loss(reference, *all_))
        assert_same(rt.clip_grad_norm(model, 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        rt.optimizer_step(ours), theirs.step()
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(sizes=[1, 2], each=[{"set_to_none": True}, {"set_to_none": False}])
def test_optimizers_that_step_in_turn_get_their_own_counts_however_they_zero(rt, set_to_none):
    ours, theirs = rt.prepare(mlp(0), mlp(1)), (mlp(0), mlp(1))
    optimizers = {model: SGD(model.parameters(), 0.1) for model in (*ours, *theirs)}
    rt.prepare(*(optimizers[model] for model in ours))
    for part, all_ in batches(rt):
        for model, reference in zip(ours, theirs, strict=True):
            rt.backward(plain_loss(model, *part), count=2)
            plain_loss(reference, *all_).backward()
            rt.optimizer_step(optimizers[model]), optimizers[reference].step()
            optimizers[model].zero_grad(set_to_none), optimizers[reference].zero_grad()
    assert_same([each.state_dict() for each in ours], [each.state_dict() for each in theirs])


@ranks.case(sizes=[1, 2], each=[{"bare": True, "empty_call": False}, {"bare": False, "empty_call": True}])
def test_a_first_count_inside_a_closure_is_not_left_to_another_optimizer(rt, bare, empty_call):
    first, second = rt.prepare(mlp(0), mlp(1))
    optimizer, _ = rt.prepare(SGD(first.parameters(), 0.1), SGD(second.parameters(), 0.1))
    reference, (part, all_) = mlp(1), next(iter(batches(rt)))

    def closure():
        rt.backward(loss := plain_loss(first, *part), count=2)
        if empty_call:
            rt.backward(plain_loss(second, *part), count=0)
        return loss

    optimizer.step(closure) if bare else rt.optimizer_step(optimizer, closure)
    rt.backward(plain_loss(second, *part), count=2)
    plain_loss(reference, *all_).backward()
    assert_same(*([each.grad for each in model.parameters()] for model in (second, reference)))


@ranks.case(sizes=[1, 2], precision="16-mixed")
def test_a_layer_that_no_optimizer_steps_leaves_the_loss_scale_alone(rt):
    model = rt.prepare(mlp(dtype=torch.float32))
    optimizer = rt.prepare(SGD(model[2].parameters(), 0))
    for step, (part, _) in enumerate(batches(rt, 60, torch.float32)):
        rt.backward(plain_loss(model, *part) / 100 + model[0].bias.sum() * (torch.inf if step == 3 else 0))
        assert not rt.optimizer_step(optimizer).skipped
        optimizer.zero_grad()
    assert loss_scale(rt) == 2**16


@contextmanager
def exchanges(rt):
    """The sizes of what is reduced on the device."""
    sizes, reduce = [], rt.strategy.all_reduce
    with mock.patch.object(
        rt.strategy, "all_reduce", lambda flat, *rest: sizes.append(len(flat)) or reduce(flat, *rest)
    ):
        yield sizes


@ranks.case
def test_a_plain_backward_through_reentrant_checkpoints_reduces_once(rt):
    def loss(model, x, y):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=True)
        return (x - y).square().mean()

    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))).double()
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))).double()
    model.load_state_dict(reference.state_dict())
    model = rt.prepare(model)
    [((x, y), all_)] = batches(rt, 1)
    with exchanges(rt) as sizes:
        loss(model, x.clone().requires_grad_(), y).backward()
    loss(reference, all_[0].requires_grad_(), all_[1]).backward()
    assert len(sizes) == 1
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])


class TwoPasses(torch.optim.Optimizer):
    """Sharpness-aware minimization, as its usual wrapper has it: methods of its own step an inner optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = SGD(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["start"] = parameter.clone()
            parameter.add_(parameter.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["start"])
        self.inner.step()
        self.zero_grad()

    def train(self, backward, model, batch):
        for then in (self.climb, self.descend):
            backward(plain_loss(model, *batch))
            then()


@ranks.case
def test_a_wrapper_that_steps_an_inner_optimizer_matches_one_process(rt):
    model, reference = rt.prepare(mlp()), mlp()
    ours, theirs = rt.prepare(TwoPasses(model.parameters())), TwoPasses(reference.parameters())
    for part, all_ in batches(rt):
        ours.train(rt.backward, model, part)
        theirs.train(torch.Tensor.backward, reference, all_)
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(sizes=[1, 2], precision="16-mixed")
def test_an_inner_optimizer_cannot_step_with_scaled_gradients(rt):
    model = rt.prepare(mlp(dtype=torch.float32))
    optimizer = rt.prepare(TwoPasses(model.parameters()))
    with pytest.raises(core.CoreError, match=r"SGD.step\(\) cannot skip an overflow of 16-mixed.*closure"):
        optimizer.train(lambda loss: rt.backward(loss * 1e-6), model, regression(2, dtype=torch.float32).tensors)
    assert_same(model.state_dict(), mlp(dtype=torch.float32).state_dict(), atol=0)


@ranks.case(sizes=[1, 2])
def test_what_the_script_has_dropped_is_freed(rt):
    model, dropped = rt.prepare(mlp()), []
    for part, _ in batches(rt, 4):
        trial = rt.prepare(mlp())
        optimizer = rt.prepare(adamw([*model.parameters(), *trial.parameters()]))
        rt.backward(plain_loss(model, *part) + plain_loss(trial, *part))
        rt.optimizer_step(optimizer)
        dropped.append([weakref.ref(each) for each in (optimizer, rt.unwrap(trial), trial[0].weight)])
        gc.collect()
    assert [[each() is None for each in trial] for trial in dropped[:2]] == [[True] * 3] * 2
    assert dropped[2][0]() is None


@ranks.case(sizes=[1, 2])
def test_clipping_takes_several_models_and_parameters(rt):
    ours, theirs = rt.prepare(mlp(0), mlp(1)), (mlp(0), mlp(1))
    [(part, all_)] = batches(rt, 1)
    rt.backward(sum(plain_loss(model, *part) for model in ours))
    sum(plain_loss(model, *all_) for model in theirs).backward()
    expected = nn.utils.clip_grad_norm_([each for model in theirs for each in model.parameters()], 0.1)
    assert_same(rt.clip_grad_norm([*ours, ours[0][0].weight], 0.1), expected)
    assert_same(ours[1][0].weight.grad, theirs[1][0].weight.grad)
    with pytest.raises(core.CoreError, match="flat list of models and parameters, not list"):
        rt.clip_grad_norm([list(ours)], 1)


@ranks.case(sizes=[1, 2])
def test_a_tree_that_contains_itself_is_refused(rt):
    tree = {"loss": torch.ones(1)}
    tree["all"] = [tree]
    for call in (rt.to_device, rt.all_reduce, rt.all_gather):
        with pytest.raises(core.CoreError, match="contains itself"):
            call(tree)


class Reads(TorchFunctionMode):
    """Notes the calls that would wait for a device. Bytes that the hosts exchange do not come from one."""

    NAMES = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal")

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_on_host = sys._getframe(1).f_code.co_name == "_is_finite"  # a loss is read at once only on the CPU
        if function.__name__ in self.NAMES and args[0].dtype != torch.uint8 and not is_on_host:
            self.found.append(function.__name__)
        return function(*args, **(kwargs or {}))


@ranks.case(
    sizes=[1, 2],
    each=[
        {"precision": precision, "quiet": quiet, **way}
        for precision in ("32", "16-mixed")
        for quiet, way in [(True, {}), (False, {}), (True, OVERLAP), (False, {"strategy": "fsdp"})]
    ],
)
def test_a_steady_step_reads_nothing_from_the_device_but_an_overflow(rt, quiet):
    model = rt.prepare(mlp(dtype=torch.float32))
    optimizer = rt.prepare(SGD(model.parameters(), 0.01))
    for step, (part, _) in enumerate(batches(rt, 7, torch.float32), 1):
        with Reads() as reads:
            for is_last in (False, False, True):
                with rt.no_sync(model, quiet and not is_last):
                    rt.backward(plain_loss(model, *part) / 100, count=torch.tensor(step))
            rt.clip_grad_norm(model, 0.5)
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
        if step == 1:
            assert reads.found  # the first counts are checked at once, which shows that a read would be seen
    assert len(reads.found) == (rt.precision == "16-mixed")


@ranks.case(sizes=[1, 2], each=[{"then": "save"}, {"then": "close"}])
def test_a_bad_count_on_the_device_is_reported_later(rt, then):
    model = rt.prepare(mlp())
    optimizer = rt.prepare(SGD(model.parameters(), 0.01))
    for count, (part, _) in zip((2, -1), batches(rt, 2), strict=True):
        rt.backward(plain_loss(model, *part), count=torch.tensor(count))
        rt.optimizer_step(optimizer)
    with pytest.raises(core.CoreError, match="count= of one of the last steps was negative"):
        rt.save("never written", {}) if then == "save" else rt.close()


@ranks.case(each=[{"idle": "average"}, {"idle": "teacher"}], **OVERLAP)
def test_gradients_are_reduced_during_the_backward_beside_an_idle_model(rt, idle):
    model, other, reference = rt.prepare(mlp()), rt.prepare(mlp(1)), mlp()
    optimizer = rt.prepare(SGD(model.parameters(), 0))
    for part, all_ in batches(rt):
        optimizer.zero_grad(), reference.zero_grad()
        with torch.no_grad():
            other(part[0]) if idle == "teacher" else other[0].weight.lerp_(model[0].weight, 0.1)
        with exchanges(rt) as sizes:
            rt.backward(plain_loss(model, *part))
        plain_loss(reference, *all_).backward()
        assert_same(model[0].weight.grad, reference[0].weight.grad)
        assert sum(sizes) <= 3  # so it was DDP that averaged them
        rt.optimizer_step(optimizer)
    assert other[0].weight.grad is None


@ranks.case(each=[{"precision": "32"}, {"precision": "16-mixed"}])
def test_a_step_leaves_no_tensor_to_the_garbage_collector(rt):
    """On a lazy device each would be an output of the step's graph, which would change whenever the collector ran."""
    model = mlp(dtype=torch.float32)
    model, optimizer, loader = rt.prepare(
        model, adamw(model.parameters()), DataLoader(regression(24, dtype=torch.float32), 2)
    )
    try:
        for number, (x, y) in enumerate(loader):
            if number == 2:
                gc.collect()
                gc.set_debug(gc.DEBUG_SAVEALL)
            rt.backward(plain_loss(model, x, y), count=torch.tensor(len(x)))
            rt.clip_grad_norm(model, 1.0)
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@ranks.case(each=[{"when": when, "strategy": name} for when in ("before", "after") for name in ("ddp", "fsdp")])
def test_a_hook_that_masks_a_weights_gradient_is_run(rt, when):
    def masked(model):
        model[0].weight.register_hook(lambda gradient: gradient * torch.arange(8)[:, None])
        return model

    model, reference = rt.prepare(masked(mlp())) if when == "before" else masked(rt.prepare(mlp())), masked(mlp())
    for ours, all_ in batches(rt, 2):
        rt.backward(plain_loss(model, *ours))
        plain_loss(reference, *all_).backward()
    assert_same(whole({0: model[0].weight.grad}), {0: reference[0].weight.grad})


@ranks.case
def test_a_closure_over_uneven_batches_needs_counts(rt):
    def closure(counts):
        losses = [(plain_loss(model, x, y), len(x), rt.backward(plain_loss(model, x, y), counts(x))) for x, y in loader]
        return sum(loss * size for loss, size, _ in losses) / sum(size for _, size, _ in losses)

    model, data = mlp(), regression(7)
    model, optimizer, loader = rt.prepare(model, SGD(model.parameters(), 0), DataLoader(data, 2))
    with pytest.raises(core.CoreError, match=r"Give each rt.backward a count="):
        rt.optimizer_step(optimizer, lambda: closure(lambda _: None))
    optimizer.zero_grad()
    assert_same(rt.optimizer_step(optimizer, lambda: closure(len)).loss, plain_loss(model, *data.tensors))


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_zeros_from_before_the_first_count_are_no_gradients(rt):
    def run(set_to_none):
        first, second = rt.prepare(mlp(0), mlp(1))
        optimizers = rt.prepare(*(SGD(each.parameters(), 0.1) for each in (first, second)))
        [(batch, _)] = batches(rt, 1)
        for model, optimizer in zip((first, second), optimizers, strict=True):
            rt.backward(plain_loss(model, *batch))
            optimizer.zero_grad(set_to_none)
        for model, optimizer in zip((second, first), reversed(optimizers), strict=True):
            rt.backward(plain_loss(model, *batch), count=2)
            rt.optimizer_step(optimizer)
            optimizer.zero_grad(set_to_none)
        return whole(first.state_dict())

    assert_same(run(False), run(True))


@ranks.case
def test_a_layer_that_is_added_after_a_zeroing_by_hand_does_not_count_the_dropped_call(rt):
    model, reference, [(ours, all_)] = mlp(), mlp(), batches(rt, 1)
    model, optimizer = rt.prepare(model, SGD(model.parameters(), 0.1))
    rt.backward(plain_loss(model, *ours), count=2)
    for parameter in model.parameters():
        parameter.grad = None
    model[2], reference[2] = mlp(1)[2], mlp(1)[2]
    optimizer.add_param_group({"params": model[2].parameters()})
    rt.backward(plain_loss(model, *ours), count=2)
    plain_loss(reference, *all_).backward()
    assert_same(model[2].weight.grad, reference[2].weight.grad)


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_overflow_that_was_clipped_and_then_zeroed_skips_no_step(by_hand):
    with core.Runtime(accelerator="cpu", precision="16-mixed") as rt:
        model, optimizer = rt.prepare(model := mlp(), adamw(model.parameters()))
        rt.backward(model(torch.ones(4).double()) * torch.inf)
        assert not rt.clip_grad_norm(model, 1).isfinite()
        [each.grad.zero_() for each in model.parameters()] if by_hand else optimizer.zero_grad(set_to_none=False)
        assert not rt.optimizer_step(optimizer).skipped
