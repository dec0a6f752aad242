"""Prepared loaders: each sample once, in one order, in the same number of batches on every rank."""

import multiprocessing
import random

import numpy
import pytest
import torch
from support import Ranks, assert_parity, mlp, regression
from torch.utils import data
from torch.utils.data import DataLoader

import core

ranks = Ranks(1, 2, 3, slow=[3])


def seen(rt, loader):
    """The global batches of one pass. All ranks must agree on how many there are."""
    batches = [rt.gather_samples(torch.atleast_1d(torch.as_tensor(batch))).tolist() for batch in loader]
    assert len(set(rt.all_gather(len(batches)).tolist())) == 1
    return batches


def flat(batches):
    return [sample for batch in batches for sample in batch]


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(self.samples[worker.id :: worker.num_workers] if worker else self.samples)


@ranks.case(each=[{"kind": kind} for kind in ("indexed", "stream")])
def test_the_ranks_together_see_the_batches_of_one_process(rt, kind):
    chance = random.Random(0)
    cases = [(size, 4, drop) for size in (0, 8, 9, 11) for drop in (False, True)]
    cases += [(chance.randrange(1, 30), chance.randrange(1, 6), chance.random() < 0.3) for _ in range(25)]
    for size, batch, drop_last in cases:
        dataset = range(size) if kind == "indexed" else Stream(range(size))
        loader = rt.prepare(DataLoader(dataset, batch, drop_last=drop_last))
        expected = [each.tolist() for each in DataLoader(dataset, batch * rt.world_size, drop_last=drop_last)]
        assert seen(rt, loader) == expected
        assert kind == "stream" or len(loader) == len(expected)


@ranks.case(sizes=[3])
def test_a_short_batch_is_split_evenly_and_lists_are_gathered(rt):
    for size, lengths in [(5, [2, 2, 1]), (1, [1, 1, 1])]:
        for batch in rt.prepare(DataLoader(range(size), 4)):
            assert len(batch) == lengths[rt.global_rank]
            result = rt.gather_samples({"name": [f"n{each}" for each in batch], "pair": (batch, batch > 0)})
            assert result["name"] == [f"n{each}" for each in range(size)]
            assert result["pair"][0].tolist() == list(range(size))


@ranks.case(seed=5)
def test_the_order_depends_on_the_seed_and_the_epoch_alone(rt):
    torch.rand(rt.global_rank + 1)
    loader, whole = (rt.prepare(DataLoader(range(20), 3, shuffle=True), shard=shard) for shard in (True, False))
    first, second = flat(seen(rt, loader)), flat(seen(rt, loader))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert [flat(batch.tolist() for batch in whole) for _ in range(2)] == [first, second]
    assert flat(seen(rt, whole)).count(7) == 1


@ranks.case
def test_without_a_seed_the_users_generators_are_left_alone(rt):
    torch.manual_seed(rt.global_rank)
    before = torch.get_rng_state()
    assert sorted(flat(seen(rt, rt.prepare(DataLoader(range(20), 3, shuffle=True))))) == list(range(20))
    assert torch.equal(torch.get_rng_state(), before)


class Shuffles(data.Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        yield from sorted(range(13), key=lambda _: self.draw())


class Buckets:
    """Batches of several sizes, with no length."""

    epochs = ()

    def set_epoch(self, epoch):
        self.epochs += (epoch,)

    def __iter__(self):
        return iter([[0], [1, 2, 3], [4, 5], [6, 7, 8, 9], [10, 11, 12]])


@ranks.case(sizes=[2])
def test_a_sampler_that_holds_the_global_generators_does_not_make_the_ranks_draw_alike(rt):
    torch.manual_seed(rt.global_rank), numpy.random.seed(rt.global_rank), random.seed(rt.global_rank)
    sampler = Shuffles(lambda: torch.rand(1, generator=sampler.held[0]).item())
    sampler.held = sampler.torch, sampler.numpy, sampler.python = (
        torch.default_generator,
        numpy.random.rand.__self__,
        random.random.__self__,
    )
    assert sorted(flat(seen(rt, rt.prepare(DataLoader(range(13), 2, sampler=sampler))))) == list(range(13))
    first, second = rt.all_gather(torch.tensor(Noise()[0].tolist()))
    assert (first != second).all()


LOADERS = {
    "python": lambda: {"sampler": Shuffles(random.random), "batch_size": 2},
    "numpy": lambda: {"sampler": Shuffles(numpy.random.rand), "batch_size": 2},
    "torch": lambda: {"sampler": Shuffles(lambda: torch.rand(1).item()), "batch_size": 2},
    "list": lambda: {"sampler": list(range(12, -1, -1)), "batch_size": 2},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(13)), "batch_size": 2},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 14), 13, replacement=False), "batch_size": 2},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(13), 4, 1), "batch_size": 2},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(30))},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "sliced": lambda: {"batch_size": None, "sampler": data.BatchSampler(range(13), 3, False)},
    "workers": lambda: {"batch_size": 2, "shuffle": True, "num_workers": 2},
    "persistent": lambda: {"batch_size": 2, "shuffle": True, "num_workers": 1, "persistent_workers": True},
}


@ranks.case(sizes=[1, 3], each=[{"kind": kind} for kind in LOADERS])
def test_each_sample_comes_once_in_each_epoch(rt, kind):
    loader = rt.prepare(DataLoader(torch.arange(13), **LOADERS[kind]()))
    for _ in range(2):
        assert sorted(flat(seen(rt, loader))) == list(range(13))
    assert kind != "buckets" or loader.batch_sampler.epochs == (0, 1)


class Noise(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([random.random(), numpy.random.rand(), torch.rand(1).item()])


@ranks.case(sizes=[2], each=[{"workers": 0}, {"workers": 2}], seed=0)
def test_streams_are_shared_in_set_up_and_then_differ_by_rank_worker_and_epoch(rt, workers):
    def draws(rt):
        model = rt.prepare(torch.nn.Dropout())
        shared = rt.all_gather(Noise()[0])
        assert torch.equal(shared[0], shared[1])
        masks = rt.all_gather(model(torch.ones(64)))
        assert not torch.equal(masks[0], masks[1])
        loader = rt.prepare(DataLoader(Noise(), 2, num_workers=workers))
        return torch.cat([rt.gather_samples(batch) for _ in range(2) for batch in loader])

    first = draws(rt)
    assert len(first.unique()) == first.numel()
    with core.Runtime(seed=0) as again:
        assert torch.equal(draws(again), first)


@ranks.case(sizes=[2])
def test_a_subclass_keeps_its_state_and_its_iteration(rt):
    class Offset(DataLoader):
        def __init__(self, dataset, offset):
            super().__init__(dataset, batch_size=2)
            self.kept_under_another_name = offset

        def __iter__(self):
            return (batch + self.kept_under_another_name for batch in super().__iter__())

    loader = rt.prepare(Offset(range(5), 10))
    assert rt.prepare(loader) is loader
    assert (loader.kept_under_another_name, loader.batch_size) == (10, 2)
    assert flat(seen(rt, loader)) == [10, 11, 12, 13, 14]


class Reshuffled(data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.sample(range(100 * self.epoch, 100 * self.epoch + 13), 13))


@ranks.case(sizes=[2], each=[{"workers": 0}, {"workers": 1}])
def test_a_stream_that_shuffles_learns_the_epoch(rt, workers):
    loader = rt.prepare(DataLoader(Reshuffled(), 2, num_workers=workers, persistent_workers=bool(workers)))
    first, second = flat(seen(rt, loader)), [each - 100 for each in flat(seen(rt, loader))]
    assert sorted(first) == sorted(second) == list(range(13))
    assert first != second


@ranks.case(sizes=[3], each=[{"workers": 0}, {"workers": 2}])
def test_a_stream_that_splits_itself_unevenly_is_not_split_again(rt, workers):
    own = [range(0), range(11), range(11, 14)][rt.global_rank]
    with pytest.raises(core.CoreError, match="shard='already'"):
        seen(rt, rt.prepare(DataLoader(Stream(own), 2, num_workers=workers)))
    loader = rt.prepare(DataLoader(Stream(own), 2, num_workers=workers), shard="already")
    for _ in range(2):
        assert sorted(flat(seen(rt, loader))) == list(range(14))


@ranks.case(sizes=[3])
def test_training_on_a_stream_matches_one_process(rt):
    assert_parity(rt, mlp(), Stream(list(regression(13))))


@ranks.case(sizes=[2])
def test_gather_samples_finds_the_filler_of_a_batch_that_was_fetched_ahead(rt):
    batches = list(rt.prepare(DataLoader(range(9), 2)))
    assert torch.cat([rt.gather_samples(batch) for batch in batches]).tolist() == list(range(9))


@ranks.case(sizes=[2])
def test_what_would_lose_samples_is_refused(rt):
    class Own(data.DistributedSampler):
        pass

    with pytest.raises(core.CoreError, match=r"split twice.*shard=False"):
        rt.prepare(DataLoader(range(8), sampler=Own(range(8), 2, rt.global_rank)))
    with pytest.raises(core.CoreError, match="8 entries on rank 0 but 9 on rank 1"):
        rt.prepare(DataLoader(range(8 + rt.global_rank)))
    with pytest.raises(core.CoreError, match="a random split differs"):
        rt.prepare(
            DataLoader(data.random_split(range(100), [50, 50], torch.Generator().manual_seed(rt.global_rank))[0])
        )
    with pytest.raises(core.CoreError, match="different orders"):
        seen(rt, rt.prepare(DataLoader(range(13), 2, sampler=Shuffles(random.Random(rt.global_rank).random))))
    loader = rt.prepare(DataLoader(range(99), 2, shuffle=True))
    if rt.is_global_zero:
        next(iter(loader))
    with pytest.raises(core.CoreError, match="more passes"):
        seen(rt, loader)


@ranks.case(sizes=[2])
def test_a_loaders_own_batch_can_be_gathered(rt):
    samples = [(torch.tensor([index, -index]), f"name {index}") for index in range(12)]
    for size in (12, 9):  # a last batch of two for each rank, which a list of two could be mistaken for; a filler
        batches = [rt.gather_samples(batch) for batch in rt.prepare(DataLoader(samples[:size], 4))]
        assert torch.cat([x for x, _ in batches])[:, 0].tolist() == list(range(size))
        assert [name for _, names in batches for name in names] == [name for _, name in samples[:size]]


@ranks.case(sizes=[2])
def test_preparing_again_goes_on_and_the_users_epoch_wins(rt):
    def order(loader):
        return [sample for batch in loader for sample in rt.gather_samples(batch).tolist()]

    plain = DataLoader(range(20), 5, shuffle=True)
    first, second = order(rt.prepare(plain)), order(rt.prepare(plain))
    (fresh := rt.prepare(DataLoader(range(20), 5, shuffle=True))).set_epoch(1)
    assert order(fresh) == second != first

    sampler, whole = (torch.utils.data.DistributedSampler(range(20), *split) for split in [(2, rt.global_rank), (1, 0)])
    loader = rt.prepare(DataLoader(range(20), 5, sampler=sampler))
    for epoch in (7, 3):
        sampler.set_epoch(epoch)
        whole.set_epoch(epoch)
        assert order(loader) == list(whole)


def test_persistent_workers_end_with_their_loader_after_a_pass_that_was_left():
    with core.Runtime() as rt:
        loader = rt.prepare(DataLoader(range(20), num_workers=1, persistent_workers=True))
        before = set(multiprocessing.active_children())
        next(iter(loader))
        [worker] = set(multiprocessing.active_children()) - before
        del loader
        assert not worker.is_alive()
