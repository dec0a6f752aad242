"""The copies of a weight stay equal, whatever the script does after `prepare`."""

import random
from unittest import mock

import numpy
import pytest
import torch
from support import (
    Ranks,
    adamw,
    assert_ranks_equal,
    assert_same,
    mlp,
    plain_loss,
    regression,
    shared_folder,
    told,
    whole,
)
from torch import nn
from torch.optim import SGD

import core
from core._training.replicas import Replicas
from core._utils import checksums

ranks = Ranks(2)
STRATEGIES = [{"strategy": "ddp"}, {"strategy": "fsdp"}]


def train(rt, model, optimizer, steps, first=0):
    """With `rt=None`, in plain PyTorch on both ranks' batches."""
    for step in range(first, first + steps):
        x, y = regression(4, step).tensors
        if rt:
            rt.backward(plain_loss(model, x.chunk(2)[rt.global_rank], y.chunk(2)[rt.global_rank]))
            rt.optimizer_step(optimizer)
        else:
            plain_loss(model, x, y).backward()
            optimizer.step()
        optimizer.zero_grad()


def prepared(rt, make=adamw, model=None):
    model = mlp() if model is None else model
    return rt.prepare(model, make(model.parameters()))


def assert_one_warning(rt, messages, *phrases):
    assert len(messages) == rt.is_global_zero, messages
    assert all(phrase in message for message in messages for phrase in phrases), messages


class Rounding(SGD):
    def __init__(self, parameters, draw):
        super().__init__(parameters, 0.1)
        self.draw = draw

    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_((parameter * 1000 + self.draw(parameter)).floor() / 1000)


DRAWS = {"torch": torch.rand_like, "python": lambda _: random.random(), "numpy": lambda _: numpy.random.rand()}


@ranks.case(each=[{"source": source} for source in DRAWS], seed=0)
def test_an_optimizer_that_rounds_at_random_draws_as_one_process_would(rt, source):
    model, optimizer = prepared(rt, lambda each: Rounding(each, DRAWS[source]))
    train(rt, model, optimizer, 13)
    assert rt.all_gather(torch.rand(())).unique().numel() == 2  # the ranks' own streams are still apart
    random.seed(0), numpy.random.seed(0)
    reference = mlp()
    train(None, reference, Rounding(reference.parameters(), DRAWS[source]), 13)
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(each=[{"how": how, **one} for how in ("add_param_group", "prepare", "new optimizer") for one in STRATEGIES])
def test_a_layer_that_is_replaced_after_prepare_gets_rank_zeros_values(rt, how):
    def run(rt, model, optimizer):
        train(rt, model, optimizer, 3)
        torch.manual_seed(5 + (rt.global_rank if rt else 0))
        model[2] = nn.Linear(8, 1).double()
        if how == "prepare" and rt:
            model = rt.prepare(model)
        if how == "new optimizer":
            optimizer = rt.prepare(adamw(model.parameters())) if rt else adamw(model.parameters())
        else:
            optimizer.add_param_group({"params": model[2].parameters()})
        train(rt, model, optimizer, 3)
        return whole(model.state_dict())

    assert_same(run(rt, *prepared(rt)), run(None, reference := mlp(), adamw(reference.parameters())))


@ranks.case
def test_a_new_layer_that_nothing_has_prepared_is_named_at_its_first_step(rt):
    model, optimizer = prepared(rt)
    train(rt, model, optimizer, 2)
    torch.manual_seed(rt.global_rank)
    model[2] = nn.Linear(8, 1).double()
    with told() as messages:
        train(rt, model, adamw(model.parameters()), 1)
    assert_one_warning(rt, messages, "Sequential.2.weight", "rt.prepare(model) again")
    assert_ranks_equal(rt, model.parameters())


class SetsItself(nn.Module):
    """Its scale comes from its first batch."""

    def __init__(self):
        super().__init__()
        self.scale, self.is_set = nn.Parameter(torch.ones(4, dtype=torch.float64)), False

    def forward(self, x):
        if not self.is_set:
            self.scale.data.copy_(1 / x.std(0))
            self.is_set = True
        return x * self.scale


@ranks.case(each=STRATEGIES)
def test_a_layer_that_sets_itself_from_its_first_batch_keeps_rank_zeros_values(rt):
    model, optimizer = prepared(rt, lambda each: SGD(each, 0), nn.Sequential(SetsItself(), mlp()))
    with told() as messages:
        train(rt, model, optimizer, 3)
    assert_one_warning(rt, messages, "scale", "rank 0", "before prepare")
    assert_same(whole(model.state_dict())["0.scale"], 1 / regression(4).tensors[0][:2].std(0))


@ranks.case(each=STRATEGIES)
def test_a_rate_that_differs_by_rank_is_named_before_it_is_used(rt):
    model, optimizer = prepared(rt, lambda each: SGD(each, 0.1 * (1 + rt.global_rank)))
    with told() as messages:
        train(rt, model, optimizer, 5)
    assert_one_warning(rt, messages, "lr is 0.1 on rank 0 and 0.2 on rank 1", "rt.broadcast")
    train(None, reference := mlp(), SGD(reference.parameters(), 0.1), 5)
    assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case
def test_the_ranks_compare_at_powers_of_two_and_then_at_an_interval(rt):
    (_, optimizer), compared = prepared(rt, lambda each: SGD(each, 0)), []
    for step in range(1, 800):
        with mock.patch.object(Replicas, "compare_weights", return_value=False) as compare:
            rt.optimizer_step(optimizer)
        compared += [step] * compare.call_count
    assert compared == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768]


@ranks.case
def test_a_write_on_one_rank_is_named_once_and_undone_each_time(rt):
    model, optimizer = prepared(rt)
    with told() as messages:
        for _ in range(2):
            train(rt, model, optimizer, 2)
            model[0].bias.data[3] += 1e-12 * rt.global_rank
            train(rt, model, optimizer, 2)
            assert_ranks_equal(rt, [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())])
    assert_one_warning(rt, messages, "different values of Sequential.0.", "rt.broadcast_")


@ranks.case(each=[{"what": what} for what in ("weight", "buffer", "lr")])
def test_a_save_compares_the_ranks(rt, what):
    model = mlp()
    model.register_buffer("prototypes", torch.zeros(3))
    model, optimizer = prepared(rt, model=model)
    train(rt, model, optimizer, 3)
    if what == "lr":
        optimizer.param_groups[0]["lr"] += rt.global_rank
    else:
        (model[2].weight if what == "weight" else model.prototypes).data += rt.global_rank
    with shared_folder(rt) as folder, told() as messages:
        rt.save(folder, {"model": model, "optimizer": optimizer})
    assert_one_warning(
        rt, messages, {"buffer": "Sequential.prototypes", "weight": "Sequential.2.weight"}.get(what, what)
    )
    assert_ranks_equal(rt, [*model.state_dict().values(), torch.tensor(optimizer.param_groups[0]["lr"])])


@ranks.case(each=[{"what": "weight"}, {"what": "betas"}], debug=True)
def test_debug_stops_at_the_first_step_with_a_difference(rt, what):
    model, optimizer = prepared(rt)
    train(rt, model, optimizer, 4)
    if what == "weight":
        model[2].weight.data += rt.global_rank
    else:
        optimizer.param_groups[0]["betas"] = (0.9 - 0.1 * rt.global_rank, 0.999)
    with pytest.raises(core.CoreError, match=rf"The ranks.*{what}"):
        train(rt, model, optimizer, 1)


@ranks.case
def test_a_change_of_structure_on_one_rank_is_refused(rt):
    model, optimizer = prepared(rt)
    if rt.is_global_zero:
        model.extra = nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(core.CoreError, match="Make each change to a prepared model on every rank"):
        train(rt, model, optimizer, 1)


def test_a_checksum_sees_a_swap_across_chunks_and_is_the_same_for_any_chunk_size(monkeypatch):
    values = torch.randn(100, generator=torch.Generator().manual_seed(0))
    expected = checksums.checksum(values)
    monkeypatch.setattr(checksums, "_CPU_CHUNK", 8)
    assert checksums.checksum(values) == expected
    values[[0, 8]] = values[[8, 0]]
    assert checksums.checksum(values) != expected
