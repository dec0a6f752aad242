"""Real torch_xla on its CPU runtime, against plain PyTorch."""

import os
import re
import signal
import time
from copy import deepcopy

import pytest
import torch
from support import DIGITS, assert_moves, assert_same, run, told, write
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import core
import core.testing

SPMD = {"devices": 4}
REPLICAS = {"strategy": "xla_parallel", "devices": 2}


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 12, bias=False))
    model[3].weight = model[0].weight
    return model


def tokens(count):
    return TensorDataset(*torch.randint(12, (2, count), generator=torch.Generator().manual_seed(0)))


def twenty_steps(model, optimizer, loader, backward, clip, step):
    for number, (x, y) in enumerate(loader):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            backward(loss := cross_entropy(model(x), y))
            clip(model)
            return loss

        if number % 2:
            step(optimizer, closure)
        else:
            closure()
            step(optimizer, None)
    assert number == 19


def train(rt, model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    devices = rt.world_size * rt.strategy.devices_per_rank
    model, optimizer, loader = rt.prepare(model, optimizer, DataLoader(tokens(155), 8 // devices))
    twenty_steps(model, optimizer, loader, rt.backward, lambda each: rt.clip_grad_norm(each, 0.5), rt.optimizer_step)
    import torch_xla

    sharded = [
        "devices=" in torch_xla._XLAC._get_xla_sharding_spec(each) for each in (next(iter(loader))[0], model[0].weight)
    ]
    placed = rt.strategy.name, model[0].weight.device.type, *sharded
    rt.close()
    assert model[3].weight is model[0].weight is optimizer.param_groups[0]["params"][0]
    assert model[0].weight.is_cpu
    return placed, model.state_dict()


@pytest.mark.parametrize(
    ("settings", "placed"),
    [
        ({}, ("xla_single", "xla", False, False)),
        (SPMD, ("xla_spmd", "xla", True, False)),
        (SPMD | {"mesh": {"shard": -1}}, ("xla_spmd", "xla", True, True)),
        (REPLICAS, ("xla_parallel", "xla", False, False)),
    ],
)
def test_twenty_steps_match_the_cpu(settings, placed):
    reference = tied_model()
    results = core.launch(train, deepcopy(reference), **settings)
    twenty_steps(
        reference,
        torch.optim.AdamW(reference.parameters(), 0.01),
        DataLoader(tokens(155), 8),
        torch.Tensor.backward,
        lambda each: nn.utils.clip_grad_norm_(each.parameters(), 0.5),
        torch.optim.AdamW.step,
    )
    for found, weights in results:
        assert found == placed
        assert_same(weights, reference.state_dict(), atol=1e-4)


@pytest.mark.parametrize("settings", [{}, SPMD, REPLICAS])
def test_it_conforms(settings):
    core.testing.assert_conforms(accelerator="xla", **settings)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_the_example_trains_unchanged(devices):
    output = run("core", "run", "--accelerator", "xla", "--devices", devices, DIGITS).stdout
    [(right, total)] = re.findall(r"\((\d+) of (\d+)\)", output)
    assert int(total) == 359
    assert int(right) / int(total) >= 0.97


def compiles_and_runs(rt):
    """Count the graphs as they are launched. The timers of their runs are written later, by another thread."""
    from torch_xla.debug import metrics

    rt.accelerator.synchronize(rt.device)
    new, known = (metrics.counter_value(name) or 0 for name in ("UncachedCompile", "CachedCompile"))
    return new, new + known


def count_graphs(rt):
    def counted(work):
        before = torch.tensor(compiles_and_runs(rt))
        work()
        return (torch.tensor(compiles_and_runs(rt)) - before).tolist()

    def steps(count):
        for x, y in rt.prepare(DataLoader(tokens(4 * count), 4)):
            rt.backward(cross_entropy(model(x), y))
            rt.optimizer_step(optimizer)
            schedule.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(batches):
        totals = [model(x).sum() for x, _ in batches]
        rt.mark_step()
        return totals

    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    model = rt.prepare(model)
    with told() as quiet:
        steps(3)
        result = {"training": counted(lambda: steps(50))}
        result["prepared"] = counted(lambda: evaluate(rt.prepare(DataLoader(tokens(80), 4))))
        result["plain"] = counted(lambda: evaluate(DataLoader(tokens(80), 4)))
    with told() as loud:
        evaluate([(tokens(size).tensors) for size in range(5, 35)])
    return result, quiet, loud


def count_graphs_with_accumulation(rt):
    from torch_xla.debug import metrics

    def steps(count):
        for number, (x, y) in enumerate(batches * count):
            with rt.no_sync(model, enabled=number % 2 == 0):
                rt.backward(cross_entropy(model(x), y), count=(y >= 0).sum())
            if number % 2:
                rt.clip_grad_norm(model, 1.0)
                rt.optimizer_step(optimizer)
                optimizer.zero_grad()
        return torch.tensor([*compiles_and_runs(rt), metrics.counter_value("aten::_local_scalar_dense") or 0])

    model = tied_model()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    batches = rt.to_device(list(DataLoader(tokens(8), 4)))
    before = steps(4)
    return (steps(20) - before).tolist()


def test_a_step_with_tensor_counts_accumulation_and_clipping_is_one_graph_and_reads_nothing():
    assert core.launch(count_graphs_with_accumulation) == [[0, 20, 0]]


def diverge(rt):
    model = nn.Linear(2, 2)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    for step in range(1, 10):
        is_bad = (step, rt.global_rank) == (4, rt.world_size - 1)
        rt.backward(model(rt.to_device(torch.full([2], torch.nan if is_bad else 1.0))).sum(), count=2)
        rt.optimizer_step(optimizer)


@pytest.mark.parametrize(("settings", "rank"), [({}, 0), (REPLICAS, 1)])
def test_the_first_loss_that_is_not_finite_is_named_with_its_step(capfd, settings, rank):
    core.launch(diverge, **settings)
    shown = capfd.readouterr().err
    assert shown.count("not finite") == shown.count(f"at step 4 of this run, on rank {rank}. ") == 1


def test_one_graph_a_step_no_new_ones_and_one_warning_if_there_are():
    [(figures, quiet, loud)] = core.launch(count_graphs, precision="bf16-mixed")
    assert figures["training"] == [0, 50]
    for compiles, runs in (figures["prepared"], figures["plain"]):
        assert compiles <= 2
        assert runs == 20
    assert (quiet, len(loud)) == ([], 1)


def replicas(rt):
    rank = rt.global_rank
    assert (rt.environment.name, rt.world_size, rt.local_rank, rt.node_rank) == ("xla", 3, rank, 0)
    loader = rt.prepare(DataLoader(range(13), 2, shuffle=True))
    order = [sample for batch in loader for sample in rt.gather_samples(batch).tolist()]

    model = nn.BatchNorm1d(2)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    rt.optimizer_step(optimizer)  # with no gradient yet
    rt.backward(loss := model(torch.tensor([[0.0, 0], [2, 2]]) + rank).sum())
    rt.optimizer_step(optimizer)
    total = rt.all_reduce(loss)
    if rt.is_global_zero:
        print(loss.item(), total.item())
    assert_same(model.running_mean.cpu(), torch.full([2], 0.2), atol=1e-6)

    group = rt.new_group([0, 2])
    assert rank == 1 or rt.all_gather(torch.tensor(rank), group).tolist() == [0, 2]
    assert (
        rt.broadcast({"on": torch.tensor(7.0 if rank == 2 else torch.nan).to(rt.device)}, 2)["on"].device == rt.device
    )
    with pytest.raises(core.CoreError, match=r"threads here.*Use xla_spmd"):
        rt.prepare(DataLoader(range(4), batch_sampler=iter([[0]])))
    with pytest.raises(core.CoreError, match=r"random split differs.*Use xla_spmd"):
        rt.prepare(DataLoader(random_split(range(100), [50, 50])[0]))
    return order


def test_replicas_that_are_threads():
    first, *others = core.launch(replicas, **REPLICAS | {"devices": 3, "timeout": 60})
    assert others == [first, first]
    assert first != sorted(first) == list(range(13))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise ValueError('bad batch')", "ValueError: bad batch"),
        ("rt.barrier()", "rank(s) [0] have not joined rank 1"),
    ],
)
def test_a_replicas_failure_ends_the_job_with_its_cause(tmp_path, fault, message):
    source = f"""
        import core
        with core.Runtime(timeout=3) as rt:
            if rt.global_rank == 1:
                {fault}
    """
    script = write(tmp_path / "train.py", source)
    error = run("core", "run", "--strategy", "xla_parallel", "--devices", "2", script, code=1).stderr
    assert "Rank 1 on" in error
    assert message in error


def test_a_checkpoint_moves_between_the_cpu_and_xla(tmp_path):
    sharded = SPMD | {"mesh": {"shard": -1}}
    assert_moves(tmp_path, {"accelerator": "cpu", "devices": 2}, sharded, REPLICAS, {"accelerator": "cpu"})


def preempted(rt):
    answers = []
    for step in range(3):
        answers.append(rt.should_stop())
        if step == 1 and rt.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)
        rt.barrier()
    return answers


def test_replicas_that_are_threads_hear_of_a_signal():
    assert core.launch(preempted, **REPLICAS) == [[False, False, True]] * 2


def test_a_lone_save_is_reported(tmp_path):
    with pytest.raises(core.RankError, match=r"rank\(s\) \[1\] have not joined.*`save` included"):
        core.launch(lambda rt: rt.save(tmp_path, {}) if rt.is_global_zero else time.sleep(30), timeout=3, **REPLICAS)


def train_a_loose_parameter(rt):
    rt.close()
    weight = nn.Parameter(torch.ones(1))
    for _ in range(2):
        with core.Runtime() as rt:
            optimizer = rt.prepare(torch.optim.SGD([weight], 0.25))
            rt.backward(weight.sum(), count=1)
            rt.optimizer_step(optimizer)
    return weight.device.type, weight.item()


def test_a_parameter_of_no_model_moves_there_and_back_twice():
    assert core.launch(train_a_loose_parameter) == [("cpu", 0.5)]
