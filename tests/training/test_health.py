"""A run tells unasked of a loss that is not finite, of a slow rank, and of what held the memory."""

import itertools
import time

import pytest
import torch
from support import LIKE_NCCL, Ranks, adamw, mlp, on, plain_loss, regression, run, told, write
from torch.utils.data import DataLoader

import core

ranks = Ranks(1, 2, 4, slow=[4])
PLAN = {"0": ("column", "sequence"), "2": "row"}


def train(rt, data, steps, before=lambda step: None, count=None):
    model = mlp()
    model, optimizer, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(data, 2), plan=PLAN)
    for step, (x, y) in enumerate(itertools.islice(loader, steps), 1):
        before(step)
        rt.backward(plain_loss(model, x, y), count)
        rt.clip_grad_norm(model, 1)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()


@ranks.case(each=on("replicate=-1", "shard=2", "shard=2,tensor=2"))
def test_the_first_loss_that_is_not_finite_is_named_once_with_its_rank_and_step(rt):
    data = regression(80)
    data.tensors[0][3 * 2 * rt.data_world_size - 1] = torch.nan  # the last sample of the third global batch
    with told() as messages:
        train(rt, data, 9)
    culprits = ", ".join(map(str, range(rt.world_size - rt.world_size // rt.data_world_size, rt.world_size)))
    assert [f"at step 3 of this run, on rank {culprits}. " in each for each in messages] == [True] * rt.is_global_zero


@ranks.case(sizes=(1, 2))
def test_a_loss_without_weight_is_no_trouble(rt):
    data = regression(8)
    data.tensors[1].fill_(torch.nan)
    with told() as messages:
        train(rt, data, 2, count=0)
    assert not messages


@pytest.mark.fsdp  # the double of a device needs as new a torch
def test_on_a_device_the_loss_is_read_later_and_its_step_is_kept(tmp_path):
    source = """
        import torch, core
        with core.Runtime() as rt:
            model = torch.nn.Linear(2, 2)
            model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
            for step in range(1, 10):
                rt.backward(model(torch.full([2], torch.nan if (step, rt.global_rank) == (5, 1) else 1.0)).sum())
                rt.optimizer_step(optimizer)
    """
    shown = run("core", "run", write(tmp_path / "train.py", source), env=LIKE_NCCL).stderr
    assert shown.count("not finite") == shown.count("at step 5 of this run, on rank 1. ") == 1


@ranks.case(sizes=(2,), each=on("replicate=2", "shard=2"))
def test_a_rank_that_keeps_the_others_waiting_is_named_once(rt):
    with told() as messages:
        train(rt, regression(80), 7, lambda step: time.sleep(0.45 * rt.global_rank))
    assert [each.startswith("Rank 1 on") and "core profile" in each for each in messages] == [True] * rt.is_global_zero


@ranks.case(sizes=(2,), slow=(2,))
def test_one_long_pause_names_nobody(rt):
    with told() as messages:
        train(rt, regression(80), 8, lambda step: time.sleep(3 * (step == 3 and rt.is_global_zero)))
    assert not messages


class Greedy(torch.nn.Linear):
    def forward(self, x):
        return torch.empty(2**50)


def test_running_out_of_memory_says_what_held_it_and_keeps_its_class():
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught, core.Runtime() as rt:  # noqa: PT012
        model = Greedy(1000, 1000, bias=False)
        rt.prepare(model)(torch.ones(1))
    assert "ran out of memory in the forward. It held 4.00MB of weights, 0B of gradients" in str(caught.value)
    assert "use --recompute" in str(caught.value)


@pytest.mark.parametrize("launcher", ["core run --devices 2", pytest.param("python", marks=pytest.mark.slow)])
def test_a_job_that_runs_out_in_its_step_ends_with_the_setting_that_helps(tmp_path, launcher):
    source = """
        import torch, core

        class Greedy(torch.optim.SGD):
            def step(self):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

        rt, model = core.Runtime(), torch.nn.Linear(1000, 1000, bias=False)
        model, optimizer = rt.prepare(model, Greedy(model.parameters()))
        rt.backward(model(torch.ones(1000)).sum())
        rt.optimizer_step(optimizer)
    """
    last = run(*launcher.split(), write(tmp_path / "train.py", source), code=1).stderr.splitlines()[-1]
    assert "in the optimizer's step. It held 4.00MB of weights, 4.00MB of gradients" in last
    assert "--mesh shard=-1" in last
