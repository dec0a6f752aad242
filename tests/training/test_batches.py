"""A loss is weighed by the batch that it came from, however the script fetches, keeps and leaves its batches."""

import itertools

import pytest
import torch
from support import Ranks, assert_same, mlp, one_ahead, plain_loss, regression
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import core

ranks = Ranks(2)


WAYS = {
    "cycle": lambda loader: itertools.islice(itertools.cycle(loader), 7),
    "ahead": one_ahead,
    "list": lambda loader: reversed(list(loader)),
    "skip": lambda loader: itertools.islice(loader, 1, None),
    "twice": lambda loader: (batch for batch in loader for _ in range(2)),
    "copies": lambda loader: [[each + 0 for each in batch] for batch in loader],
}
CALLS = {
    "model": plain_loss,
    "parts": lambda model, x, y: mse_loss(model[2](model[0](x)), y),
    "two views": lambda model, x, y: mse_loss(model(torch.cat([x, -x])), y.repeat(2, 1)),
    "with a constant": lambda model, x, y: mse_loss(model(x) + model(torch.ones(2, 4).double()).mean(), y),
}


def assert_gradients(model, reference):
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])
    model.zero_grad(), reference.zero_grad()


@ranks.case(
    each=[{"way": way, "call": call} for way in WAYS for call in CALLS if call != "two views" or way == "twice"]
)
def test_each_batch_keeps_its_weight(rt, way, call):
    # Nothing tells a filler that is used after its pass, or beside a constant, from other data of one row.
    has_filler = way in ("skip", "twice") and call != "with a constant"
    for samples, is_counted in itertools.product((7, 9) if has_filler else (7,), (False, True)):
        data, reference = regression(samples), mlp()
        model, loader = rt.prepare(mlp(), DataLoader(data, 2))
        for (x, y), all_ in zip(WAYS[way](loader), WAYS[way](DataLoader(data, 4)), strict=True):
            rt.backward(CALLS[call](model, x, y), len(x) if is_counted else None)
            CALLS[call](reference, *all_).backward()
            assert_gradients(model, reference)


@ranks.case(each=[{"way": way} for way in ("cycle", "ahead", "list")])
def test_a_mean_follows_the_models_call(rt, way):
    model, loader = rt.prepare(mlp(), DataLoader(regression(7), 2))
    for batch, all_ in zip(WAYS[way](loader), WAYS[way](DataLoader(regression(7), 4)), strict=True):
        assert_same(rt.mean(loss := plain_loss(model, *batch)), plain_loss(mlp(), *all_))
        rt.backward(loss)


@ranks.case(each=[{"samples": samples, "where": where} for samples in (5, 7) for where in ("after", "inside")])
def test_other_data_is_not_weighed_as_the_last_batch(rt, samples, where):
    def train_on_other_data(count):
        all_ = regression(6, seed=1).tensors
        rt.backward(plain_loss(model, *(each.chunk(2)[rt.global_rank] for each in all_)), count)
        plain_loss(reference, *all_).backward()
        assert_gradients(model, reference)

    model, loader, reference = *rt.prepare(mlp(), DataLoader(regression(samples), 2)), mlp()
    for x, y in itertools.islice(loader, 2):
        rt.backward(plain_loss(model, x, y))
        model.zero_grad()
        if where == "inside":
            train_on_other_data(None)
    for count in (None, 3, None):
        train_on_other_data(count)
    with rt.no_sync(model):
        rt.backward(model(x.repeat(4, 1)).mean() * 0 + model[2].bias.sum())
    assert model[2].bias.grad == 1


@ranks.case(each=[{"rows": (1, 1)}, {"rows": (3, 2)}])
def test_an_evaluation_that_ended_in_a_filler_does_not_stop_a_loop_with_no_loader(rt, rows):
    model, loader, reference = *rt.prepare(mlp(), DataLoader(regression(5), 2)), mlp()
    with torch.no_grad():
        assert len(torch.cat([rt.gather_samples(model(x)) for x, _ in loader])) == 5
    all_ = regression(sum(rows), seed=1).tensors
    rt.backward(plain_loss(model, *(each.split(rows)[rt.global_rank] for each in all_)), rows[rt.global_rank])
    plain_loss(reference, *all_).backward()
    assert_gradients(model, reference)


@ranks.case(each=[{"mixed": mixed} for mixed in ("zip", "sum", "replay")])
def test_one_loss_over_batches_that_are_split_differently_is_a_stop(rt, mixed):
    model, uneven, even = rt.prepare(mlp(), DataLoader(regression(3), 2), DataLoader(regression(4, 1), 2))
    other = [regression(3, rt.global_rank).tensors] if mixed == "replay" else even
    if mixed == "sum":
        loss = sum(plain_loss(model, *batch) for batch in itertools.chain(other, uneven))
    else:
        pairs = zip(uneven, other, strict=True)
        loss = sum(plain_loss(model, *batch) for batch in next(pairs))
    with pytest.raises(core.CoreError, match=r"may be about several batches.*drop_last=True"):
        rt.backward(loss)


@ranks.case
def test_a_filler_that_is_used_again_after_its_pass_is_a_stop(rt):
    model, loader = rt.prepare(mlp(), DataLoader(regression(5), 2))
    batches = itertools.cycle(loader)
    for batch in itertools.islice(batches, 3):
        rt.backward(plain_loss(model, *batch))
    with pytest.raises(core.CoreError, match="drop_last=True"):
        rt.backward(plain_loss(model, *next(batches)))


@ranks.case
def test_a_plain_backward_is_stopped_at_the_first_batch_of_a_loader_that_ends_unevenly(rt):
    model, loader = rt.prepare(mlp(), DataLoader(regression(99), 2))
    with pytest.raises(core.CoreError, match=r"Use rt.backward\(loss\), or set drop_last=True"):
        plain_loss(model, *next(iter(loader))).backward()


@ranks.case
def test_a_filler_that_cannot_be_told_from_a_sample_is_a_stop_at_the_first_batch(rt):
    model, loader = rt.prepare(mlp(), DataLoader(regression(99), 1))
    with pytest.raises(core.CoreError, match="use each batch by itself"):
        rt.backward(plain_loss(model, *next(batches := one_ahead(loader))))
    batches.close()
