"""Programs whose gradients flow through `all_to_all` and `mean`, against one process on the global batch."""

import functools
import random
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_same, regression, whole
from torch import nn
from torch.nn.functional import mse_loss, one_hot
from torch.utils.data import DataLoader

import core

ranks = Ranks(1, 2, 3)


def assert_exchanges(rt, group=None):
    members = group.ranks if group else range(rt.world_size)
    place = members.index(rt.global_rank)
    for seed in range(14):
        chance, dim = random.Random(seed), [0, 1, -1][seed % 3]
        dtype = [torch.float64, torch.bfloat16, torch.complex64, torch.bool, torch.int16][seed % 5]
        torch.manual_seed(seed)
        lengths = [[0], [2], [0, 0, 0, 1], [0, 1, 3]][min(seed, 3)]
        table = [[torch.randn(chance.choice(lengths), 2).movedim(0, dim).to(dtype) for _ in members] for _ in members]
        trains = dtype.is_floating_point or dtype.is_complex
        ours = [part.clone().requires_grad_(trains and place != 1) for part in table[place]]
        for sync_grads in (False, True):
            arrived = rt.all_to_all(ours, dim, group=group, sync_grads=sync_grads)
            assert_same(arrived, [row[place] for row in table])
            assert [each.requires_grad for each in arrived] == [trains and sync_grads] * len(members)
        if trains:
            (torch.cat([each.mul_(place + 1) for each in arrived], dim).sum().real).backward()
            for at, part in enumerate(ours):
                assert_same(part.grad, torch.full_like(part, at + 1) if place != 1 else None)


@ranks.case
def test_uneven_parts_and_their_gradients_also_where_one_rank_needs_none(rt):
    assert_exchanges(rt)


@ranks.case(sizes=[2], debug=True)
def test_a_strategy_without_its_own_uneven_exchange_pads_the_parts(rt):
    rt.strategy.all_to_all_uneven = functools.partial(core.Strategy.all_to_all_uneven, rt.strategy)
    assert_exchanges(rt)


@ranks.case(sizes=[3])
def test_a_group_of_some_ranks(rt):
    model, group = rt.prepare(nn.Linear(1, 1)), rt.new_group([0, 2])
    if rt.global_rank != 1:
        assert_exchanges(rt, group)
        with pytest.raises(core.CoreError, match="Leave out no_sync"), rt.no_sync(model):
            rt.backward(torch.ones((), requires_grad=True), count=1)


@ranks.case(sizes=[2])
def test_parts_that_do_not_fit_stop_all_ranks(rt):
    one, rank = torch.ones(1, 2), rt.global_rank
    for odd in ([one, one.double()], [one.double()] * 2, [one.T] * 2, [one], [], [one, one.sum()]):
        with pytest.raises(core.CoreError, match=f"may differ in dimension 0 only. Rank {rank} has"):
            rt.all_to_all(odd if rank else [one, one])
    with pytest.raises(core.CoreError, match=r"a list with one part for each rank, such as tensor.tensor_split\(2, 0"):
        rt.all_to_all(one)


@ranks.case(sizes=[2])
def test_a_mean_with_gradients_where_one_rank_needs_none(rt):
    value = torch.full([2], rt.global_rank + 1.0, requires_grad=not rt.global_rank)
    means = rt.mean({"value": value, "number": 3}, count=1 + 2 * rt.global_rank, sync_grads=True)
    assert_same(means, {"value": torch.full([2], 1.75), "number": 3.0})
    means["value"].mul_(2).sum().backward()
    assert_same(value.grad, None if rt.global_rank else torch.ones(2))
    assert not rt.mean(value).requires_grad


class Layer(nn.Module):
    """Mixes samples in one of several ways. Without a runtime it does so in plain PyTorch."""

    def __init__(self, way):
        super().__init__()
        self.way, self.rt, self.router = way, None, nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        likely = self.router(x).softmax(1)
        chosen, rt = likely.argmax(1), self.rt
        self.aux_loss = 0
        if self.way == "balance":
            means = one_hot(chosen, 3).double().mean(0), likely.mean(0)
            often, likeliness = rt.mean(means, sync_grads=True) if rt else means
            self.aux_loss = 3 * (often * likeliness).sum()
        if self.way == "columns":  # each rank gets some of the features, of all samples
            wide = self.experts[0](x).repeat(1, 3)
            if not rt:
                return x + wide.cumsum(0).tanh().unflatten(1, (3, 4)).sum(1)
            sizes = rt.all_gather(len(x)).tolist()
            mixed = rt.all_to_all(wide, 1, 0, sync_grads=True).cumsum(0).tanh()
            return x + torch.cat(rt.all_to_all(mixed.split(sizes), sync_grads=True), 1).unflatten(1, (3, 4)).sum(1)
        result = torch.zeros_like(x)
        if self.way == "route" and rt:  # expert i runs on rank i, and not at all if it gets no token
            sent = [x[chosen == at] for at in range(rt.world_size)]
            arrived = rt.all_to_all(sent, sync_grads=True)
            done = [self.experts[rt.global_rank](each) if len(each) else each for each in arrived]
            back = rt.all_to_all(done, sync_grads=True)
        else:
            back = []
        for at, expert in enumerate(self.experts):
            if at < len(back) or (chosen == at).any():
                result[chosen == at] = back[at] if at < len(back) else expert(x[chosen == at])
        return x + result * likely.amax(1, keepdim=True)


def loss_of(model, x, y):
    return mse_loss(model(x), y) + model[0].aux_loss + model[1].aux_loss


def assert_trains_as_one_process(rt, way, samples, accumulates):
    torch.manual_seed(0)
    reference, data = nn.Sequential(Layer(way), Layer(way), nn.Linear(4, 1)).double(), regression(samples)
    model = deepcopy(reference)
    model[0].rt = model[1].rt = rt
    model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 2))
    for at, (x, y) in enumerate(loader):
        with rt.no_sync(model, accumulates and at < len(loader) - 1):
            rt.backward(loss_of(model, x, y), count=len(x) if accumulates else None)
    for x, y in DataLoader(data, 2 * rt.world_size):
        (loss_of(reference, x, y) * (len(x) / samples if accumulates else 1)).backward()
    ours, theirs = (
        whole({name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in each.named_parameters()})
        for each in (model, reference)
    )
    assert_same(ours, theirs)
    optimizer.zero_grad()


def assert_all_ways(rt):
    size = rt.world_size
    for accumulates in (False, True):
        for way in ("balance", "columns", "route"):
            assert_trains_as_one_process(rt, way, 5 * size + 1, accumulates)
        assert_trains_as_one_process(rt, "balance", 4 * size + 1, accumulates)


@ranks.case(sizes=[1, 3])
def test_a_short_last_batch_fillers_counts_and_no_sync(rt):
    assert_all_ways(rt)


@ranks.case(sizes=[2], recompute=True, each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_the_same_inside_blocks_that_run_again(rt):
    assert_all_ways(rt)


@ranks.case(sizes=[3], options={"ddp": {"bucket_cap_mb": 1e-6}})
def test_the_buckets_of_ddp_do_not_come_between_the_exchanges_of_ranks_that_use_other_experts(rt):
    assert_all_ways(rt)


@ranks.case(sizes=[2])
def test_a_loss_over_the_samples_that_have_arrived(rt):
    (x, _), reference = regression(7).tensors, rt.broadcast(nn.Linear(4, 2).double())
    model = rt.prepare(deepcopy(reference))
    features = model(x[rt.global_rank :: 2])
    arrived = torch.cat(rt.all_to_all([features[:0], features], sync_grads=True))
    rt.backward(arrived.square().mean(), count=len(arrived))
    reference(x).square().mean().backward()
    assert_same(model.weight.grad, reference.weight.grad)


@ranks.case(sizes=[2])
def test_what_cannot_be_weighed_stops_at_once(rt):
    with pytest.raises(core.CoreError, match=r"fillers.*drop_last=True"):
        assert_trains_as_one_process(rt, "route", 9, False)
    batches = iter(rt.prepare(DataLoader(regression(11), 2)))
    (x, _), _ = next(batches), next(batches)
    with pytest.raises(core.CoreError, match=r"rt.mean\(sync_grads=True\) may be about several batches.*drop_last"):
        rt.mean(x.mean(), sync_grads=True)
