"""What differs by rank comes back by rank, what is shared comes back to all, and a rank reads few records."""

import itertools
import json
import random

import numpy
import pytest
import torch
from support import Ranks, adamw, assert_same, mlp, plain_loss, regression, shared_folder, whole
from torch import nn

import core
from core._checkpoint import holders, stores
from core._checkpoint.tensors import overlap

ranks = Ranks(2)


class Replay:
    def __init__(self, *items):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def save_buffers(rt, path):
    state = {
        "own": Replay(torch.full((2,), rt.global_rank)),
        "shared": Replay({"a", "b"}, 1),
        "loss": rt.global_rank / 2,
    }
    rt.save(path, state | {"optimizer": adamw(mlp().parameters())})
    rt.load(path, loaded := {"own": Replay(), "shared": Replay()})
    return loaded["own"].items[0].tolist(), loaded["shared"].items, loaded["loss"]


def test_an_object_that_differs_by_rank_is_each_ones_own_and_stops_other_ranks(tmp_path):
    found = core.launch(save_buffers, tmp_path, accelerator="cpu", devices=2)
    assert found == [([rank, rank], [{"a", "b"}, 1], rank / 2) for rank in range(2)]
    with core.Runtime(accelerator="cpu") as rt:
        rt.load(tmp_path, state := {"shared": Replay(), "optimizer": adamw(mlp().parameters())})
        assert (state["shared"].items, state["loss"]) == ([{"a", "b"}, 1], 0)
        with pytest.raises(core.CoreError, match=r"Each of the 2 ranks .* 'own' of its own.*strict=False"):
            rt.load(tmp_path, state := {"own": Replay()})
        with pytest.warns(core.CoreWarning, match="would get rank 0's"):
            rt.load(tmp_path, state, strict=False)
        assert state["own"].items[0].tolist() == [0, 0]


def generators(rank):
    shared = {"torch": torch.Generator().manual_seed(0), "numpy": numpy.random.default_rng(0)}
    return shared | {"own": random.Random(rank)}


def draw(state):
    return torch.rand((), generator=state["torch"]).item(), state["numpy"].random(), state["own"].random()


def resume_drawing(rt, path):
    rt.load(path, state := generators(rt.global_rank))
    return draw(state)


def test_a_generator_that_the_ranks_share_is_restored_on_new_ranks_too(tmp_path):
    with core.Runtime(accelerator="cpu") as rt:
        draw(state := generators(0))
        rt.save(tmp_path, state)
    expected = draw(state)
    found = core.launch(resume_drawing, tmp_path, accelerator="cpu", devices=2)
    assert found == [expected, (*expected[:2], random.Random(1).random())]


def test_only_a_load_that_resumes_sets_the_random_streams(tmp_path):
    with core.Runtime(accelerator="cpu", seed=0) as rt:
        rt.save(tmp_path, state := {"model": (model := mlp()), "optimizer": adamw(model.parameters())})
        first = torch.rand(())
        rt.load(tmp_path, {"model": model})
        assert torch.rand(()) != first
        rt.load(tmp_path, state)
        assert torch.rand(()) == first


def test_optimizer_state_follows_its_parameters_name(tmp_path):
    def started(order):
        model = rt.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)).double())
        return {"model": model, "optimizer": rt.prepare(order(list(model.parameters())))}

    def finish(state):
        rt.backward(plain_loss(state["model"], *regression(4, 1)[:]), count=4)
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()
        return state["model"].state_dict()

    with core.Runtime(accelerator="cpu") as rt:
        finish(first := started(lambda each: adamw([{"params": each[:4]}, {"params": each[4:]}])))
        rt.backward(plain_loss(first["model"], *regression(4)[:]), count=4)
        rt.save(tmp_path, first)
        expected = finish(first)
        assert (
            "optimizer/state/model.1.bias/exp_avg"
            in json.loads((tmp_path / "manifest.json").read_text())["content"]["tensors"]
        )
        rt.load(tmp_path, second := started(lambda each: adamw([{"params": each[3::-1]}, {"params": each[4:]}])))
        assert_same(finish(second), expected, atol=0)
        with pytest.raises(core.CoreError, match=r"another order: number 0 is model\.2\.bias here"):
            rt.load(tmp_path, started(lambda each: adamw([{"params": each[:1:-1]}, {"params": each[:2]}])))


class Lookahead(torch.optim.Optimizer):
    """Keeps a list of slow weights beside its inner optimizer's state, from its first step on."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.slow = inner, []

    @torch.no_grad()
    def step(self):
        fast = self.inner.param_groups[0]["params"]
        self.slow = self.slow or [each.clone() for each in fast]
        self.inner.step()
        for one, other in zip(self.slow, fast, strict=True):
            other.copy_(one.lerp_(other, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow = state["slow"]


@ranks.case(strategy="fsdp")
def test_a_tensor_that_was_saved_sharded_comes_back_sharded_wherever_it_stood(rt):
    def started():
        model = rt.prepare(mlp())
        return {"model": model, "optimizer": rt.prepare(Lookahead(adamw(model.parameters()))), "average": Replay()}

    def step(state):
        rt.backward(plain_loss(state["model"], *regression(4, rt.global_rank)[:]))
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()
        weight = state["model"][0].weight.detach()
        state["average"].items = [sum(state["average"].items, weight.clone())]
        return whole(state["model"].state_dict() | {"average": state["average"].items[0]})

    step(first := started())
    with shared_folder(rt) as folder:
        rt.save(folder, first)
        rt.load(folder, second := started())
    assert_same(step(second), step(first), atol=0)


@ranks.case(sizes=[3], strategy="fsdp")
def test_a_rank_reads_no_receipt_and_only_the_indexes_that_it_needs(rt):
    def noting(store, name, read=stores.Folder.read):
        names.append(name.rpartition("/")[2])
        return read(store, name)

    model, names = nn.Linear(6, 6), []
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    rt.backward(model(torch.ones(6)).sum())
    rt.optimizer_step(optimizer)
    with shared_folder(rt) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores.Folder, "read", noting)
        rt.save(folder, state := {"model": model, "optimizer": optimizer})
        rt.load(folder, state)
    assert rt.is_global_zero or sorted(names) == ["rank-0.json", f"rank-{rt.global_rank}.json", "saving"]


def test_the_table_of_holders_finds_exactly_the_ranks_whose_boxes_overlap():
    generator = random.Random(0)
    for _ in range(200):
        shape = [generator.randint(1, 40), generator.randint(1, 4)]
        cuts = [[*range(0, size, generator.randint(1, size)), size] for size in shape]
        boxes = [
            list(zip(*((a, b - a) for a, b in box), strict=True))
            for box in itertools.product(*map(itertools.pairwise, cuts))
        ]
        generator.shuffle(boxes) if generator.random() < 0.3 else None
        receipts = [
            {"boxes": [["all", list(start), list(size)]], "not_finite": "none", "bytes": 0, "sizes": 0}
            for start, size in boxes
        ]
        index = {"groups": {"all": ["weight"], "none": []}, "tensors": {"weight": {"shape": shape}}}
        [runs] = holders.merge(receipts, lambda ranks, index=index: [index])["holders"]
        start = [generator.randrange(size) for size in shape]
        wanted = start, [generator.randint(1, size - first) for size, first in zip(shape, start, strict=True)]
        assert holders.ranks_with(runs, [wanted]) == {rank for rank, box in enumerate(boxes) if overlap(box, wanted)}
        receipts[-1]["boxes"] *= 2
        with pytest.raises(core.CoreError, match="parts of weight do not make a whole"):
            holders.merge(receipts, lambda ranks, index=index: [index])
