"""Loaders that split themselves, come in pairs, or are changed after `prepare`."""

import itertools
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import Ranks, assert_same, mlp, plain_loss, regression, told
from torch.utils.data import DataLoader, IterableDataset, default_collate

import core

ranks = Ranks(2, defaults={"seed": 0})
RELEASED_ORDER = [10, 11, 5, 8, 7, 0, 4, 6, 9, 1, 3, 2]  # of the first loader with seed=0, which stored runs rely on
KINDS = {"path": lambda n: Path(f"{n}.png"), "object": lambda n: SimpleNamespace(n=n), "bytes": lambda n: b"%d" % n}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


def read(rt, loader):
    return [sample for batch in loader for sample in rt.gather_samples(list(batch))]


@ranks.case(each=[{"kind": kind, "equal": equal} for kind in KINDS for equal in (0, 10)])
def test_a_stream_that_splits_itself_gives_each_sample_once(rt, kind, equal):
    samples = [KINDS[kind](number) for number in [0] * equal + list(range(1, 12))]
    loader = DataLoader(Stream(samples[rt.global_rank :: 2]), 2, collate_fn=list)
    with pytest.raises(core.CoreError, match=r"other samples on each rank.*shard='already'"):
        read(rt, rt.prepare(loader))
    assert sorted(map(repr, read(rt, rt.prepare(loader, shard="already")))) == sorted(map(repr, samples))


@ranks.case
def test_a_stream_that_augments_with_an_unseeded_generator_is_a_stop_until_it_is_named(rt):
    noise = random.Random(rt.global_rank)
    loader = DataLoader(Stream(number + noise.random() / 2 for number in range(7)), 2, collate_fn=list)
    with pytest.raises(core.CoreError, match=r"augments.*shard='same'"):
        next(iter(rt.prepare(loader)))
    assert list(map(int, read(rt, rt.prepare(loader, shard="same")))) == list(range(7))


@ranks.case
def test_a_stream_that_differs_only_late_is_stopped_with_the_cure(rt):
    loader = rt.prepare(DataLoader(Stream([0] * 200 + [rt.global_rank] * 100), 2, collate_fn=list))
    with pytest.raises(core.CoreError, match=r"shard='already'\) if it is split by rank"):
        read(rt, loader)


@ranks.case
def test_samples_that_cannot_be_compared_are_a_stop_unless_the_script_says_what_they_are(rt):
    loader = DataLoader(Stream((number, threading.Lock()) for number in range(7)), 2, collate_fn=lambda b: [*dict(b)])
    with pytest.raises(core.CoreError, match="cannot be pickled"):
        read(rt, rt.prepare(loader))
    assert read(rt, rt.prepare(loader, shard=" Same")) == list(range(7))


@ranks.case(each=[{"kind": "stream"}, {"kind": "list"}])
def test_data_that_is_split_already_is_not_split_again_and_weighs_by_its_size(rt, kind):
    data, reference = regression(9), mlp()
    parts = [[data[at] for at in indices] for indices in (range(6), range(6, 9))]
    own = parts[rt.global_rank]
    model, loader = rt.prepare(mlp(), DataLoader(Stream(own) if kind == "stream" else own, 2), shard="already")
    for step, batch in itertools.zip_longest(range(3), loader):
        model.zero_grad(), reference.zero_grad()
        rt.backward(plain_loss(model, *batch))
        plain_loss(reference, *default_collate([each for part in parts for each in part[2 * step :][:2]])).backward()
        assert_same(model[0].weight.grad, reference[0].weight.grad)


@ranks.case
def test_a_misspelt_way_to_shard_is_refused(rt):
    with pytest.raises(core.CoreError, match=r"shard='alredy' is not valid.*already"):
        rt.prepare(DataLoader(range(4)), shard="alredy")


def orders(rt):
    """Of two loaders side by side, and of a new one for each of two epochs."""
    pair = rt.prepare(*(DataLoader(range(12), 6 // rt.world_size, shuffle=True) for _ in range(2)))
    fresh = (rt.prepare(DataLoader(range(12), 6 // rt.world_size, shuffle=True)) for _ in range(2))
    return [torch.cat([rt.gather_samples(batch) for batch in each]).tolist() for each in itertools.chain(pair, fresh)]


def test_each_loader_has_an_order_of_its_own_on_any_number_of_ranks():
    [found] = core.launch(orders, seed=0)
    assert found[0] == RELEASED_ORDER
    assert len(set(map(tuple, found))) == 4
    assert core.launch(orders, seed=0, devices=2) == [found, found]


@ranks.case
def test_generators_with_one_seed_give_one_order(rt):
    pair = [DataLoader(range(12), 3, shuffle=True, generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    first, second = (read(rt, loader) for loader in rt.prepare(*pair))
    assert first == second


@ranks.case(sizes=[1, 2], each=[{"kind": "stream"}, {"kind": "list"}])
def test_a_batch_size_that_changes_between_epochs_is_obeyed(rt, kind):
    loader = rt.prepare(DataLoader(Stream(range(16)) if kind == "stream" else range(16), 2))
    assert {len(batch) for batch in loader} == {2}
    loader.batch_sampler.batch_size *= 2
    assert [len(batch) for batch in loader] == [4] * (4 // rt.world_size)
    assert kind == "stream" or len(loader) == 4 // rt.world_size


@ranks.case
def test_a_collate_function_that_drops_samples_needs_a_count(rt):
    data, reference = regression(8), mlp()

    def collate(indices):
        return data[[at for at in indices if at not in (0, 4, 5, 6)]]

    model, loader = rt.prepare(mlp(), DataLoader(range(8), 4, collate_fn=collate))
    for x, y in loader:
        for call in (rt.backward, rt.mean):
            with pytest.raises(core.CoreError, match=r"collate_fn had dropped some.*count=len\(x\)"):
                call(plain_loss(model, x, y))
        rt.backward(plain_loss(model, x, y), count=len(x))
    plain_loss(reference, *collate(range(8))).backward()
    assert_same(model[0].weight.grad, reference[0].weight.grad)


@ranks.case
def test_a_loader_that_may_yield_out_of_order_is_told_that_it_will_not(rt):
    with told() as messages:
        loader = rt.prepare(DataLoader(range(8), 2, num_workers=2, in_order=False))
    assert ["in_order=False" in each for each in messages] == [True] * rt.is_global_zero
    assert read(rt, loader) == list(range(8))
