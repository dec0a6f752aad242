"""A run that is saved and loaded goes on as the unbroken one, on any number of ranks."""

import itertools
import random
import shutil
import tempfile
from copy import deepcopy

import numpy
import pytest
import torch
from support import Ranks, adamw, assert_same, mlp, plain_loss, regression, shared_folder, whole
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import core

ranks = Ranks(1, 2, 3, defaults={"seed": 0})


def augmented(index):
    noise = torch.randn(4) + random.random() + numpy.random.rand()
    return noise / 4 + index / 10, torch.tensor([index / 10])


class Augmented(Dataset):
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 17

    def __getitem__(self, index):
        self.asked.append(index)
        return augmented(index)


class Shuffler:
    def __init__(self):
        self.generator = numpy.random.default_rng(3)

    def __len__(self):
        return 17

    def __iter__(self):
        return iter(self.generator.permutation(17).tolist())


class Stream(IterableDataset):
    def __init__(self, make=augmented, first=0, step=1):
        self.make, self.indices = make, range(first, 17, step)

    def __iter__(self):
        worker = get_worker_info()
        return map(self.make, self.indices[worker.id :: worker.num_workers] if worker else self.indices)


LOADERS = {
    "shuffled": lambda rt: DataLoader(Augmented(), 2, shuffle=True),
    "workers": lambda rt: DataLoader(Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "own generator": lambda rt: DataLoader(Augmented(), 2, sampler=Shuffler()),
    "stream": lambda rt: DataLoader(Stream(), 2),
    "stream workers": lambda rt: DataLoader(Stream(), 2, num_workers=2),
}


def fresh(rt, kind="shuffled", seed=0):
    torch.manual_seed(seed + rt.global_rank)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model, optimizer, loader = rt.prepare(model, torch.optim.NAdam(model.parameters()), LOADERS[kind](rt))
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "epoch": 0, "batch": 0}


def train(rt, state, pause):
    """Two batches for each step. `pause` is called wherever a script could save."""
    model, optimizer = state["model"], state["optimizer"]
    while state["epoch"] < 2:
        for x, y in state["loader"]:
            state["batch"] += 1
            with rt.no_sync(model, state["batch"] % 2):
                output = model(torch.cat([x, x / 2]))
                rt.backward((output - torch.cat([y, y / 2])).square().mean(), count=len(x))
            if state["batch"] % 2 == 0:
                rt.optimizer_step(optimizer)
                optimizer.zero_grad()
                state["schedule"].step()
            pause()
        state["epoch"] += 1
        pause()
    rt.optimizer_step(optimizer)
    return whole(model.state_dict()), torch.rand(2), state["batch"]


SETTINGS = [{"strategy": "fsdp"}, {"precision": "16-mixed"}, {"precision": "bf16-true"}]


@ranks.case(
    slow=[1, 3], each=[*({"kind": kind} for kind in LOADERS), *({"kind": "shuffled", **one} for one in SETTINGS)]
)
def test_stopped_anywhere_it_ends_bit_for_bit_as_the_unbroken_run(rt, kind):
    folder = rt.broadcast(tempfile.mkdtemp() if rt.is_global_zero else None)
    numbers, state = itertools.count(), fresh(rt, kind)
    expected = train(rt, state, lambda: rt.save(f"{folder}/{next(numbers)}", state))
    rt.close()
    saves = range(next(numbers))
    for number in saves[1::4] if "workers" in kind else saves:
        with core.Runtime(strategy=rt.strategy.name, precision=rt.precision) as later:
            later.load(f"{folder}/{number}", state := fresh(later, kind, seed=9))
            assert_same(train(later, state, lambda: None), expected, atol=0)
    shutil.rmtree(folder, ignore_errors=True)


@ranks.case(sizes=(3,))
def test_saving_changes_nothing_and_a_load_may_be_saved_again(rt):
    folder = rt.broadcast(tempfile.mkdtemp() if rt.is_global_zero else None)
    expected = train(rt, fresh(rt), lambda: None)
    rt.close()
    with core.Runtime(seed=0) as rt:
        state = fresh(rt)
        assert_same(train(rt, state, lambda: state["batch"] == 1 and rt.save(folder, state)), expected, atol=0)
    for _ in range(2):
        with core.Runtime() as rt:
            rt.load(folder, state := fresh(rt, seed=9))
            rt.save(folder, state)
            assert_same(train(rt, state, lambda: None), expected, atol=0)
    shutil.rmtree(folder, ignore_errors=True)


@ranks.case
def test_a_load_inside_the_loop_goes_back_and_skipped_samples_are_not_read(rt):
    data, seen = Augmented(), []
    state = {"loader": rt.prepare(DataLoader(data, 2, shuffle=True))}
    with shared_folder(rt) as folder:
        for number, (_, y) in enumerate(state["loader"]):
            seen.append(rt.gather_samples(y))
            if number == 0:
                rt.save(folder, state)
            if number == 1:
                rt.load(folder, state)
                data.asked.clear()
    assert_same(seen[2], seen[1])
    assert len(torch.cat(seen[1:]).unique()) == 17 - 2 * rt.world_size
    assert not set(data.asked) & set((seen[0] * 10).round().flatten().tolist())


@ranks.case(sizes=(2,))
def test_a_stream_that_splits_itself_resumes(rt):
    def loader():
        return rt.prepare(DataLoader(Stream(int, rt.global_rank, 2), 2), shard="already")

    with shared_folder(rt) as folder:
        first = rt.gather_samples(next(iter(old := loader())))
        rt.save(folder, {"loader": old})
        rt.load(folder, state := {"loader": loader()})
        rest = [rt.gather_samples(batch) for batch in state["loader"]]
    assert sorted(torch.cat([first, *rest]).tolist()) == list(range(17))


def moving(rt, path, batches, batch_size):
    """Load if there is a checkpoint, train on some batches with three for each step, and save."""
    model = mlp(seed=batches)
    data = DataLoader(regression(47), batch_size, shuffle=True)
    state = dict(zip(("model", "optimizer", "loader"), rt.prepare(model, adamw(model.parameters()), data), strict=True))
    state |= {"stream": rt.prepare(DataLoader(Stream(int), 1, num_workers=2)), "streamed": [], "batch": 0}
    if path.exists():
        rt.load(path, state)
    state["streamed"] += [
        n for each in itertools.islice(state["stream"], batches) for n in rt.gather_samples(each).tolist()
    ]
    for x, y in itertools.islice(state["loader"], batches):
        state["batch"] += 1
        with rt.no_sync(state["model"]):
            rt.backward(plain_loss(state["model"], x, y), count=len(x))
        if state["batch"] % 3 == 0:
            rt.optimizer_step(state["optimizer"])
            state["optimizer"].zero_grad()
    rt.save(path, state)
    return whole(state["model"].state_dict()), state["streamed"], torch.rand(1).item()


@pytest.mark.slow
@pytest.mark.fsdp
def test_a_run_moves_between_strategies_and_world_sizes_in_the_middle_of_a_step(tmp_path):
    for strategy, size, batches in [("ddp", 2, 2), ("fsdp", 3, 2), ("single", 1, 1), ("fsdp", 2, 9)]:
        results = core.launch(moving, tmp_path / "run", batches, 6 // size, strategy=strategy, devices=size, seed=size)
        assert len({draw for _, _, draw in results}) == size
    with core.Runtime(seed=2) as rt:
        order = list(rt.prepare(DataLoader(regression(47), 18, shuffle=True)))
    optimizer = adamw((reference := mlp(seed=2)).parameters())
    for x, y in order[:2]:
        plain_loss(reference, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(results[0][0], reference.state_dict())
    assert sorted(results[0][1]) == list(range(17))


OPTIMIZERS = ["SGD", "AdamW", "Adagrad", "Adafactor", "ASGD", "RMSprop", "Rprop", "RAdam"]


@ranks.case(sizes=(2,), each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_every_optimizer_goes_on_exactly(rt):
    x, y = regression(4, seed=rt.global_rank).tensors

    def steps(state):
        for _ in range(2):
            state["optimizer"].zero_grad()
            rt.optimizer_step(state["optimizer"], lambda: rt.backward(loss := plain_loss(state["model"], x, y)) or loss)
        return whole(state["model"].state_dict())

    with shared_folder(rt) as folder:
        for name in OPTIMIZERS + ["LBFGS"] * (rt.strategy.name == "ddp"):
            if name == "Adafactor" and rt.strategy.name == "fsdp":
                continue  # torch cannot step it on shards
            models = [rt.prepare(mlp(seed)) for seed in (0, 1)]
            old, new = ({"model": m, "optimizer": getattr(torch.optim, name)(m.parameters(), 0.01)} for m in models)
            steps(old)
            rt.save(folder, old)
            rt.load(folder, new)
            assert_same(steps(new), steps(old), atol=0)


@ranks.case(sizes=(2,), options={"ddp": {"broadcast_buffers": False}})
def test_plain_values_generators_and_unsynced_buffers_are_each_ranks(rt):
    model, generator = rt.prepare(nn.BatchNorm1d(2)), torch.Generator().manual_seed(rt.global_rank)
    model.running_mean += rt.global_rank
    with shared_folder(rt) as folder:
        rt.save(folder, {"rank": rt.global_rank, "model": model, "generator": generator})
        rt.load(folder, state := {"model": nn.BatchNorm1d(2), "generator": torch.Generator()})
    assert state["rank"] == rt.global_rank
    assert_same(state["model"].state_dict(), model.state_dict())
    assert torch.equal(state["generator"].get_state(), generator.get_state())


@ranks.case(sizes=(2,), strategy="fsdp")
def test_each_rank_writes_its_own_rows_and_an_average_of_shards_stays_sharded(rt):
    class Average:
        def __init__(self, model):
            self.weights = deepcopy(model.state_dict())

        def state_dict(self):
            return self.weights

        def load_state_dict(self, weights):
            self.weights = weights

    model, other = rt.prepare(nn.Linear(300, 300), nn.Linear(300, 300))
    with shared_folder(rt) as folder, torch.profiler.profile(record_shapes=True) as profile:
        rt.save(folder, {"model": model, "average": Average(model)})
        rt.load(folder, state := {"average": Average(other)})
    assert not [event.name for event in profile.events() if "c10d_functional" in event.name]
    assert_same(state["average"].weights["weight"].to_local(), model.weight.to_local())


@ranks.case(sizes=(2,))
def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint(rt):
    with shared_folder(rt) as folder, tempfile.TemporaryDirectory() as own:
        rt.save(folder, {"value": 1})
        with pytest.raises(core.CoreError, match=r"Nothing was saved to .* on rank 1. value is a object"):
            rt.save(folder, {"value": object() if rt.global_rank else 2})
        with pytest.raises(core.CoreError, match=r"rank 0 gives the path .*/0, and rank 1 .*/1"):
            rt.save(f"{folder}/{rt.global_rank}", {})
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(own)
            with pytest.raises(core.CoreError, match=r"rank 1. It does not see .* a folder that all machines share"):
                rt.save("run", {})
        state = {"value": 0, **({"other": 0} if rt.global_rank else {})}
        with pytest.raises(
            core.CoreError, match=r"Nothing was loaded from .* on rank 1. It holds nothing named 'other'"
        ):
            rt.load(folder, state)
        assert state["value"] == 0
        rt.load(folder, state := {})
        assert state == {"value": 1}


@ranks.case(sizes=(1, 2))
def test_gradients_that_an_unprepared_optimizer_has_used_are_not_stored(rt):
    model = rt.prepare(mlp())
    optimizer = adamw(model.parameters())
    rt.backward(plain_loss(model, *regression(2).tensors))
    optimizer.step()
    with shared_folder(rt) as folder:
        rt.save(folder, state := {"model": model, "optimizer": optimizer})
        rt.load(folder, state)
    assert [each.grad for each in model.parameters()] == [None] * 4


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_gradients_that_are_clipped_again_after_their_step_are_saved(tmp_path, precision):
    with core.Runtime(accelerator="cpu", precision=precision) as rt:
        model, optimizer = rt.prepare(model := mlp(), adamw(model.parameters()))
        rt.backward(plain_loss(model, *regression(4).tensors))
        rt.optimizer_step(optimizer)
        rt.clip_grad_norm(model, 0.1)
        expected = [each.grad.clone() for each in model.parameters()]
        rt.save(tmp_path, state := {"model": model, "optimizer": optimizer})
        rt.load(tmp_path, state)
        assert_same([each.grad for each in model.parameters()], expected, atol=0)


@ranks.case(sizes=[2])
def test_assigned_gradients_can_be_added_to_after_a_load(rt):
    def add(model, x, y):
        gradients = torch.autograd.grad(plain_loss(model, x, y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def new():
        model = rt.prepare(mlp())
        return {"model": model, "optimizer": rt.prepare(torch.optim.SGD(model.parameters(), 0.1))}

    saved, loaded, reference, data = new(), new(), mlp(), regression(4).tensors
    ours = [each.chunk(2)[rt.global_rank] for each in data]
    add(saved["model"], *ours)
    with shared_folder(rt) as folder:
        rt.save(f"{folder}/run", saved)
        rt.load(f"{folder}/run", loaded)
    add(loaded["model"], *ours)
    rt.optimizer_step(loaded["optimizer"])
    (2 * plain_loss(reference, *data)).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_same(loaded["model"].state_dict(), reference.state_dict())
