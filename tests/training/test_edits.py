"""After a backward, `.grad` holds what one process would hold, so the script may do with it what it would do there."""

import cProfile
import pstats

import pytest
import torch
from support import Ranks, assert_same, loss_scale, mlp, plain_loss, regression, whole
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

import core

ranks = Ranks(2)


def own(rt, tensors):
    return [each.chunk(rt.world_size)[rt.global_rank] for each in tensors]


def copy_back(model, optimizer):
    copies = [each.grad.clone() for each in model.parameters()]
    optimizer.zero_grad()
    for parameter, gradient in zip(model.parameters(), copies, strict=True):
        parameter.grad = gradient


def add_shared_noise(model, optimizer):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.grad += torch.randn(parameter.shape, generator=generator)


EDITS = {
    "norm": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.05),
    "copy": copy_back,
    "noise": add_shared_noise,
}


@ranks.case(
    sizes=[1, 2],
    each=[{"edit": edit} for edit in EDITS] + [{"edit": edit, "strategy": "fsdp"} for edit in ("norm", "copy")],
    precision="16-mixed",  # autocast leaves float64 alone, so only the loss scale is at work
)
def test_an_edit_under_a_loss_scale_gives_the_result_of_one_process(rt, edit):
    model, reference = mlp(), mlp()
    (model, ours), theirs = rt.prepare(model, SGD(model.parameters(), 0.1)), SGD(reference.parameters(), 0.1)
    for step in range(3):
        for call in range(2):
            batch = regression(4, 2 * step + call).tensors
            with rt.no_sync(model, enabled=call == 0):
                rt.backward(plain_loss(model, *own(rt, batch)))
            plain_loss(reference, *batch).backward()
        EDITS[edit](model, ours), EDITS[edit](reference, theirs)
        assert not rt.optimizer_step(ours).skipped
        theirs.step(), ours.zero_grad(), theirs.zero_grad()
    assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case(sizes=[1], precision="16-mixed")
def test_two_gradients_in_one_tensor_are_unscaled_once(rt):
    first, second = rt.prepare(nn.ParameterList(torch.ones(2, 2) for _ in range(2)))
    rt.backward(((first.view(4) + second.view(4)) * torch.arange(4)).sum() / 8)
    assert_same([first.grad, second.grad], [torch.arange(4).view(2, 2) / 8] * 2)


@ranks.case(sizes=[1], precision="16-mixed")
def test_the_gradient_of_an_input_is_unscaled_too(rt):
    (x, y), model = regression(2).tensors, rt.prepare(mlp())
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    for _ in range(2):
        rt.backward(plain_loss(model, ours, y))
        plain_loss(mlp(), theirs, y).backward()
    assert_same(ours.grad, theirs.grad)


@ranks.case(sizes=[1, 2], each=[{"then": "clamp"}, {"then": "drop"}], precision="16-mixed")
def test_an_overflow_lowers_the_scale_though_the_script_hides_it(rt, then):
    model, optimizer = rt.prepare(model := mlp(), SGD(model.parameters(), 0.1))
    rt.backward(model[2].bias.sum() * torch.inf)
    if then == "clamp":
        nn.utils.clip_grad_value_(model.parameters(), 1)
        assert rt.optimizer_step(optimizer).skipped
    optimizer.zero_grad()
    assert loss_scale(rt) == 2**15


@ranks.case(each=[{"how": "in place"}, {"how": "assigned"}, {"how": "before another backward"}])
def test_noise_that_each_rank_draws_for_itself_is_a_stop(rt, how):
    model, optimizer = rt.prepare(model := mlp(), SGD(model.parameters(), 0.1))
    batch, weight = own(rt, regression(4).tensors), model[0].weight
    rt.backward(plain_loss(model, *batch))
    noise = torch.randn(8, 4, generator=torch.Generator().manual_seed(rt.global_rank))
    weight.grad = weight.grad + noise if how == "assigned" else weight.grad.add_(noise)
    if how == "before another backward":
        rt.backward(plain_loss(model, *batch))
    with pytest.raises(core.CoreError, match=r"adding noise.*seeded alike"):
        rt.optimizer_step(optimizer)
    assert_same(model.state_dict(), mlp().state_dict(), atol=0)


@ranks.case(each=[{"count": None}, {"count": 2}])
def test_an_edit_of_gradients_that_no_sync_has_kept_apart_is_a_stop(rt, count):
    model, optimizer = rt.prepare(model := mlp(), SGD(model.parameters(), 0.1))
    with rt.no_sync(model):
        rt.backward(plain_loss(model, *own(rt, regression(4).tensors)), count)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(core.CoreError, match="before they were averaged"):
        rt.optimizer_step(optimizer)


@ranks.case
def test_gradients_that_are_assigned_on_an_uneven_loader_need_a_mean(rt):
    def assign(model, loss, mean=lambda gradients: gradients):
        gradients = mean(torch.autograd.grad(loss, list(model.parameters())))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient

    model, optimizer, loader = rt.prepare(model := mlp(), SGD(model.parameters(), 0.1), DataLoader(regression(7), 2))
    theirs = SGD((reference := mlp()).parameters(), 0.1)
    for batch, all_ in zip(loader, DataLoader(regression(7), 4), strict=True):
        assign(model, plain_loss(model, *batch), rt.mean)
        assign(reference, plain_loss(reference, *all_))
        rt.optimizer_step(optimizer), theirs.step()
    assert_same(model.state_dict(), reference.state_dict())
    assign(model, plain_loss(model, *next(iter(loader))))
    with pytest.raises(core.CoreError, match=r"Average them with rt.mean"):
        rt.optimizer_step(optimizer)


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_one_rank_alone_may_add_a_gradient_to_a_whole_model_inside_no_sync(rt):
    model, optimizer = rt.prepare(model := mlp(), SGD(model.parameters(), 0), plan="whole")
    rt.prepare(mlp(1))
    batch, reference = regression(4).tensors, mlp()
    rt.backward(plain_loss(model, *own(rt, batch)))
    if rt.is_global_zero:
        with rt.no_sync(model):
            rt.backward(model(batch[0]).mean())
    rt.optimizer_step(optimizer)
    (plain_loss(reference, *batch) + reference(batch[0]).mean() / 2).backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])


@ranks.case(sizes=[1, 2], each=[{"at_once": True}, {"at_once": False}])
def test_preparing_an_optimizer_for_each_parameter_takes_linear_time(rt, at_once):
    def calls(count):
        model = rt.prepare(nn.ParameterList(torch.ones(1) for _ in range(count)))
        optimizers = [SGD([each]) for each in model.parameters()]
        with cProfile.Profile() as profile:
            rt.prepare(*optimizers) if at_once else list(map(rt.prepare, optimizers))
        return pstats.Stats(profile).total_calls

    assert calls(300) < 3.3 * calls(100)


@ranks.case
def test_a_gradient_that_one_rank_has_assigned_and_zeroed_is_zero_on_all(rt):
    model, reference = mlp(), mlp()
    model, ours = rt.prepare(model, SGD(model.parameters(), 0.1, weight_decay=0.5))
    for each, optimizer in ((model, ours), (reference, SGD(reference.parameters(), 0.1, weight_decay=0.5))):
        if each is reference or rt.is_global_zero:
            each[0].bias.grad = torch.ones_like(each[0].bias)
        optimizer.zero_grad(set_to_none=False)
        rt.optimizer_step(optimizer) if each is model else optimizer.step()
    assert_same(model.state_dict(), reference.state_dict())
