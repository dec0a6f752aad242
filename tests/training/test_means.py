"""torch's weighted means need no `count=`: each is the mean over the global batch, or the job stops."""

import pytest
import torch
import torch.nn.functional as F
from support import Ranks, adamw, assert_parity, assert_same, whole
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import core

ranks = Ranks(2)
CLASS_WEIGHTS = torch.tensor([0.2, 1, 3], dtype=torch.float64)


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def tagged(samples, ignores=True):
    """Each sample has three tokens. The labels of the third and the fourth are all ignored."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(samples, 3, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (samples, 3), generator=generator)
    if ignores:
        y[:, 1:][torch.rand(samples, 2, generator=generator) < 0.5] = y[2:4] = -100
    return TensorDataset(x, y)


def tokens(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def errors(model, x):
    return model(x).square().sum(-1)


LOSSES = {
    "ignored": tokens,
    "image": lambda model, x, y: F.cross_entropy(model(x).movedim(-1, 1), y),
    "classes": lambda model, x, y: tokens(model, x, y, weight=CLASS_WEIGHTS),
    "smoothed": lambda model, x, y: tokens(model, x, y, label_smoothing=0.1, weight=CLASS_WEIGHTS),
    "with others": lambda model, x, y: tokens(model, x, y) / 3 + model(x).square().mean(0).sum() / 2,
    "mse": lambda model, x, y: F.mse_loss(model(x)[..., 0], x[..., 0], weight=(y >= 0).double()),
    "negated": lambda model, x, y: -(0.5 * (errors(model, x) * (y >= 0)).sum((0, 1))) / (y >= 0).sum(),
    "two sums": lambda model, x, y: (tokens(model, x, y, reduction="sum") + model(x)[y >= 0].sum()) / (y >= 0).sum(),
    "constant": lambda model, x, y: (model(x).square().mean((0, 1)) * CLASS_WEIGHTS).sum() / CLASS_WEIGHTS.sum(),
    "variance": lambda model, x, y: errors(model, x).sum() / (2 * CLASS_WEIGHTS[0] ** 2) / len(x),
    "skipped": lambda model, x, y: tokens(model, x, y) if (y >= 0).any() else model(x).sum() * 0,
}


@ranks.case(
    each=[{"loss": name, "samples": samples} for name in LOSSES for samples in (9, 11)]
    + [{"loss": "smoothed", "samples": 11, **way} for way in ({"strategy": "fsdp"}, {"precision": "16-mixed"})]
)
def test_a_weighted_mean_is_that_of_the_global_batch(rt, loss, samples):
    assert_parity(rt, tagger(), tagged(samples), LOSSES[loss])


def compiled(model, x, y):
    loss = torch.compile(lambda *args: F.cross_entropy(*args), backend="aot_eager")  # torch 2.9 skips its own functions
    return loss(model(x).flatten(0, 1), y.flatten())


HIDDEN = {
    "no_sync": tokens,
    "checkpoint": lambda model, x, y: checkpoint(tokens, model, x, y, use_reentrant=False),
    "reentrant": lambda model, x, y: checkpoint(tokens, model, x.requires_grad_(), y, use_reentrant=True),
    "compiled": compiled,
    "two": lambda model, x, y: tokens(model, x, y) + tokens(model, -x, y),
    "learnt factor": lambda model, x, y: tokens(model, x, y) * model[2].bias[0].exp(),
    "stacked": lambda model, x, y: torch.stack([tokens(model, x, y), tokens(model, -x, y)]).sum(),
}


@ranks.case(each=[{"loss": name} for name in HIDDEN])
def test_a_denominator_that_cannot_be_used_is_a_stop_only_if_it_matters_and_a_count_cures_it(rt, loss):
    def step(data, count=lambda y: None):
        for x, y in rt.prepare(DataLoader(data, 2)):
            with rt.no_sync(model, enabled=loss == "no_sync"):
                rt.backward(HIDDEN[loss](model, x, y), count(y))
        rt.optimizer_step(optimizer)
        HIDDEN[loss](reference := tagger(), *(each.clone() for each in data.tensors)).backward()
        assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])
        optimizer.zero_grad()

    model, optimizer = rt.prepare(model := tagger(), torch.optim.SGD(model.parameters(), 0))
    for samples in (4, 3, 1):
        step(tagged(samples, ignores=False))
    uneven = TensorDataset(*tagged(6)[[0, 1, 2, 5]])
    step(uneven, lambda y: (y >= 0).sum())
    with pytest.raises(core.CoreError, match=r"count=\(labels != -100\).sum\(\)"):
        step(uneven)


@ranks.case
def test_several_means_over_different_labels_and_weights_can_be_weighed_by_hand(rt):
    def loss(model, x, y):
        total = 0
        for labels in (y, y.roll(1, 1).masked_fill(y == 0, -100)):
            share = CLASS_WEIGHTS[labels[labels >= 0]].sum() / len(x)
            share = share / rt.mean(share) if type(model) is not nn.Sequential else 1
            total = total + tokens(model, x, labels, weight=CLASS_WEIGHTS) * share
        return total

    data, reference = TensorDataset(*tagged(8)[[0, 1, 5]]), tagger()
    model, loader = rt.prepare(tagger(), DataLoader(data, 2))
    for x, y in loader:
        rt.backward(loss(model, x, y), count=len(x))
    loss(reference, *data.tensors).backward()
    assert_same(model[0].weight.grad, reference[0].weight.grad, atol=1e-7)


@ranks.case(each=[{"compiles": False}, {"compiles": True}])
def test_a_transformers_model_that_is_given_labels_is_right_or_stopped(rt, compiles):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        torch.manual_seed(0)
        return GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=1)).eval()

    ids = torch.arange(10).reshape(2, 5) % 9
    labels, rows, reference = ids.masked_fill(ids > 6, -100), slice(rt.global_rank, rt.global_rank + 1), make()
    model, optimizer = rt.prepare(model := make(), adamw(model.parameters()))
    model = torch.compile(model, backend="aot_eager") if compiles else model
    rt.backward(model(ids[rows], labels=labels[rows]).loss)
    if compiles:
        with pytest.raises(core.CoreError, match="compiled graph"):
            rt.optimizer_step(optimizer)
    else:
        reference(ids, labels=labels).loss.backward()
        assert_same(whole({0: model.lm_head.weight.grad}), {0: reference.lm_head.weight.grad}, atol=1e-6)


@ranks.case()
def test_a_loss_that_is_divided_by_a_number_runs_under_a_dispatch_mode(rt):
    model, plain, (x, y) = rt.prepare(tagger()), tagger(), tagged(2).tensors
    rt.prepare(adamw(model.parameters()))
    with FlopCounterMode(display=False):
        rt.backward(tokens(model, x, y) / 4)
    (tokens(plain, x, y) / 4).backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


@ranks.case()
def test_labels_that_change_before_the_backward_stop_it_as_in_plain_pytorch(rt):
    model, (x, y) = rt.prepare(tagger()), tagged(2).tensors
    rt.prepare(adamw(model.parameters()))
    loss = tokens(model, x, y)
    y.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rt.backward(loss)
