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
    whole,
)
from torch import nn
from torch.optim import SGD, swa_utils
from torch.utils.data import DataLoader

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


@ranks.case(
    each=[{"how": how, **one} for how in ("add_param_group", "prepare", "new optimizer", "call") for one in STRATEGIES]
)
def test_a_layer_that_is_replaced_after_prepare_gets_rank_zeros_values(rt, how):
    def run(rt, model, optimizer):
        train(rt, model, optimizer, 3)
        torch.manual_seed(5 + (rt.global_rank if rt else 0))
        model[2] = nn.Linear(8, 1).double()
        if how == "prepare" and rt:
            model = rt.prepare(model)
        if how == "new optimizer":
            optimizer = rt.prepare(adamw(model.parameters())) if rt else adamw(model.parameters())
        elif how == "call":
            optimizer = adamw(model.parameters())
        else:
            optimizer.add_param_group({"params": model[2].parameters()})
        train(rt, model, optimizer, 3)
        return whole(model.state_dict())

    assert_same(run(rt, *prepared(rt)), run(None, reference := mlp(), adamw(reference.parameters())))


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


@ranks.case
def test_a_layer_that_sets_itself_from_its_first_batch_is_a_stop(rt):
    model, optimizer = prepared(rt, lambda each: SGD(each, 0), nn.Sequential(SetsItself(), mlp()))
    with pytest.raises(core.CoreError, match=r"different values of Sequential.0.scale.*before prepare"):
        train(rt, model, optimizer, 1)
    rt.broadcast_(model[0].scale)
    train(rt, model, optimizer, 3)
    assert_same(model[0].scale, 1 / regression(4).tensors[0][:2].std(0))


@ranks.case
def test_an_embedding_that_renormalizes_the_rows_that_it_reads_is_a_stop(rt):
    model, optimizer = prepared(rt, model=nn.Embedding(4, 9, max_norm=1))
    rt.backward(model(torch.tensor([rt.global_rank])).sum())
    with pytest.raises(core.CoreError, match=r"different values of Embedding.weight.*max_norm"):
        rt.optimizer_step(optimizer)


class Codebook(nn.Linear):
    """Its buffer follows the batches."""

    def __init__(self, reduce=lambda value: value):
        torch.manual_seed(0)
        super().__init__(4, 1, dtype=torch.float64)
        self.reduce = reduce
        self.register_buffer("centre", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        self.centre.lerp_(self.reduce(x.mean(0)), 0.5)
        return super().forward(x - self.centre)


@ranks.case(each=STRATEGIES)
def test_a_buffer_that_follows_the_batch_is_a_stop_until_the_model_reduces(rt):
    with pytest.raises(core.CoreError, match=r"different values of \w*Codebook.centre.*rt.all_reduce.*rt.broadcast_"):
        train(rt, *prepared(rt, model=Codebook()), 1)
    rt.close()
    with core.Runtime(strategy=rt.strategy.name) as rt:
        model, optimizer = prepared(rt, model=Codebook(lambda value: rt.all_reduce(value, "mean")))
        train(rt, model, optimizer, 3)
        train(None, reference := Codebook(), adamw(reference.parameters()), 3)
        assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case(each=[{"by_hand": True}, {"by_hand": False, "options": {"ddp": {"broadcast_buffers": True}}}])
def test_a_script_can_ask_for_rank_zeros_buffers(rt, by_hand):
    model, optimizer = prepared(rt, model=Codebook())
    if by_hand:
        model.register_forward_hook(lambda *_: rt.broadcast_(list(model.buffers())) and None)
    train(rt, model, optimizer, 1)
    assert_same(model.centre, regression(4).tensors[0][:2].mean(0) / 2)


@ranks.case(each=[{"kind": "model"}, {"kind": "copy"}, {"kind": "list"}])
def test_running_statistics_that_no_step_follows_are_those_of_all_ranks(rt, kind):
    data = regression(12)
    model, loader = rt.prepare(nn.BatchNorm1d(4).double(), DataLoader(data, 3))
    model = swa_utils.AveragedModel(model) if kind == "copy" else model
    own = [x.chunk(2)[rt.global_rank] for x in data.tensors[0].chunk(2)]
    swa_utils.update_bn(own if kind == "list" else loader, model)
    if kind == "list":  # nothing has told the runtime, until an evaluation begins
        with torch.no_grad():
            next(iter(loader))
    assert_ranks_equal(rt, model.state_dict().values())
    assert_same((model.module if kind == "copy" else model).running_mean, data.tensors[0].mean(0))


@ranks.case(sizes=[3])
def test_running_statistics_that_do_not_train_keep_their_bits(rt):
    model = nn.Sequential(nn.Linear(4, 99), nn.BatchNorm1d(99).eval())
    before = model[1].running_mean.normal_().clone()
    model, optimizer = prepared(rt, model=model)
    rt.backward(model(torch.randn(2, 4)).mean())
    rt.optimizer_step(optimizer)
    assert torch.equal(model[1].running_mean, rt.broadcast(before))


@ranks.case(each=STRATEGIES)
def test_a_rate_that_differs_by_rank_is_a_stop_before_it_is_used(rt):
    model, optimizer = prepared(rt, lambda each: SGD(each, 0.1 * (1 + rt.global_rank)))
    with pytest.raises(core.CoreError, match=r"lr is 0.1 on rank 0 and 0.2 on rank 1.*rt.broadcast"):
        train(rt, model, optimizer, 1)
    assert_same(whole(model.state_dict()), mlp().state_dict(), atol=0)


@ranks.case
def test_the_ranks_compare_at_powers_of_two_and_then_at_an_interval(rt):
    (_, optimizer), compared = prepared(rt, lambda each: SGD(each, 0)), []
    for step in range(1, 800):
        with mock.patch.object(Replicas, "compare_weights", return_value=False) as compare:
            rt.optimizer_step(optimizer)
        compared += [step] * compare.call_count
    assert compared == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768]


@ranks.case
def test_the_smallest_write_on_one_rank_is_a_stop(rt):
    model, optimizer = prepared(rt)
    train(rt, model, optimizer, 2)
    model[0].bias.data[3] += 1e-12 * rt.global_rank
    with pytest.raises(core.CoreError, match=r"different values of Sequential.0.*rt.broadcast_"):
        train(rt, model, optimizer, 2)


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
    name = {"buffer": "Sequential.prototypes", "weight": "Sequential.2.weight"}.get(what, what)
    with shared_folder(rt) as folder, pytest.raises(core.CoreError, match=name):
        rt.save(folder, {"model": model, "optimizer": optimizer})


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
        model.register_buffer("extra", torch.ones(1))
    with pytest.raises(core.CoreError, match="Make each change to a prepared model on every rank"):
        train(rt, model, optimizer, 1)


def test_a_checksum_sees_a_swap_across_chunks_and_is_the_same_for_any_chunk_size(monkeypatch):
    values = torch.randn(100, generator=torch.Generator().manual_seed(0))
    expected = checksums.checksum(values)
    monkeypatch.setattr(checksums, "_CPU_CHUNK", 8)
    assert checksums.checksum(values) == expected
    values[[0, 8]] = values[[8, 0]]
    assert checksums.checksum(values) != expected
