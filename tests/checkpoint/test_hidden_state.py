"""State that the script does not name: a sampler's counters, and parameters that only an optimizer holds."""

import itertools
import random

import pytest
import torch
from support import Ranks, adamw, assert_same, mlp, plain_loss, regression, shared_folder
from torch.utils.data import DataLoader, IterableDataset

import core

ranks = Ranks(2)


class Passes:
    """Its order follows from how often it has been read."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(12), 12))


class Stream(Passes, IterableDataset):
    pass


class Cursor:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class InPlace:
    """Its order follows from that of the pass before."""

    def __init__(self):
        self.order = list(range(12))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def started(rt, kind):
    source = kind()
    loader = DataLoader(source, 2) if kind is Stream else DataLoader(range(12), 2, sampler=source)
    return {"loader": rt.prepare(loader)} | ({"sampler": source} if kind is Cursor else {})


def samples(rt, *passes):
    return [at for batch in itertools.chain(*passes) for at in rt.gather_samples(batch).tolist()]


@ranks.case(sizes=(1, 2))
def test_the_counters_of_a_sampler_or_a_stream_come_back(rt):
    for kind, epochs, stop in itertools.product((Passes, Stream, Cursor), (0, 2), (0, 2)):
        loader = (state := started(rt, kind))["loader"]
        samples(rt, *[loader] * epochs)
        batches = iter(loader) if stop else ()
        samples(rt, itertools.islice(batches, stop))
        with shared_folder(rt) as folder:
            rt.save(folder, state)
            rest = samples(rt, batches or loader, loader)
            for resumed in (started(rt, kind), state):
                rt.load(folder, resumed)
                assert samples(rt, resumed["loader"], resumed["loader"]) == rest, (kind, epochs, stop)


@ranks.case(sizes=(1, 2))
def test_a_sampler_that_gives_another_order_after_a_resume_stops(rt):
    samples(rt, loader := started(rt, InPlace)["loader"])
    samples(rt, itertools.islice(loader, 2))
    with shared_folder(rt) as folder:
        rt.save(folder, {"loader": loader})
        rt.load(folder, state := started(rt, InPlace))
        with pytest.raises(core.CoreError, match="InPlace yields other samples than it did before the save"):
            samples(rt, state["loader"])
        rt.load(folder, state := started(rt, InPlace), strict=False)
    with pytest.warns(core.CoreWarning, match="all the same"):
        assert len(samples(rt, state["loader"])) == 12 - 4 * rt.world_size


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_a_parameter_that_only_the_optimizer_holds_comes_back(rt):
    def begun():
        model, loose = mlp(), [torch.nn.Parameter(torch.ones(shape, dtype=torch.float64)) for shape in ((), (3,))]
        model, optimizer = rt.prepare(model, adamw([*loose, *model.parameters()]))
        return {"model": model, "optimizer": optimizer}, loose

    (state, loose), (resumed, restored) = begun(), begun()
    rt.backward(plain_loss(state["model"], *regression(4).tensors) * loose[0] * loose[1].sum())
    rt.optimizer_step(state["optimizer"])
    with shared_folder(rt) as folder:
        rt.save(folder, state)
        rt.load(folder, resumed)
    assert loose[0] != 1
    assert_same(restored, loose, atol=0)
