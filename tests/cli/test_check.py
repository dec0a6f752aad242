"""`core check` passes what is right, and catches each of these wrong plugins by the right check."""

import contextlib
import json
import time

import pytest
import torch
from support import run, write

import core
import core.testing
from builtin_plugins.distributed import ProcessGroupStrategy


class Faulty:
    """An accelerator and a strategy that are right, but for the methods and hooks that are given."""

    def __init__(self, accelerator=(), strategy=(), **hooks):
        self.parts = dict(accelerator), dict(strategy)
        vars(self).update({name: core.hookimpl(hook) for name, hook in hooks.items()})

    @core.hookimpl
    def create_accelerator(self):
        right = {"distributed_backend": "gloo", "fork_safe": True, "device_count": lambda self: 2}
        right["device"] = lambda self, index: torch.device("cpu")
        return core.Offer("faulty", 99, type("Device", (core.Accelerator,), right | self.parts[0]))

    @core.hookimpl
    def make_strategy(self, config, accelerator, environment):
        kind = type("Own", (ProcessGroupStrategy,), {"name": "own", **self.parts[1]})
        return kind.offer(99, "", config, accelerator, environment)


RIGHT = ProcessGroupStrategy


def gathered(runtime, tensor, group):
    ranks = len(group.ranks) if group else runtime.world_size
    flat = tensor.detach().reshape(-1)
    return (runtime.strategy.all_gather(flat, group) if len(flat) else flat).reshape(ranks, *tensor.shape)


def step_twice(optimizer):
    optimizer.step()  # and answers None


def summed(self, loss, models, kwargs):
    loss.backward()
    for parameter in (each for model in models for each in model.parameters()):
        torch.distributed.all_reduce(parameter.grad)
    return models


def never_reduced(self, loss, models, kwargs):
    loss.backward()
    return models


@core.hookimpl
def hang(runtime, optimizer):
    time.sleep(600 * runtime.global_rank)


def fail(*_):
    raise OSError("the driver is asleep")


WRONG = {
    "wrong rank order": (
        "all_gather",
        Faulty(all_gather=lambda runtime, tensor, group: gathered(runtime, tensor, group).flip(0)),
    ),
    "gradients lost": (
        "gather_gradients",
        Faulty(all_gather=lambda runtime, tensor, group: gathered(runtime, tensor, group)),
    ),
    "stepped twice": ("optimizer_step", Faulty(optimizer_step=step_twice)),
    "never stepped": ("optimizer_step", Faulty(optimizer_step=lambda: core.StepResult())),
    "closure not called": (
        "closure",
        Faulty(optimizer_step=lambda optimizer, kwargs: core.StepResult(optimizer.step(**kwargs))),
    ),
    "gradients summed": ("backward", Faulty(strategy={"backward": summed})),
    "gradients are never reduced": ("backward", Faulty(strategy={"backward": never_reduced})),
    "op ignored": (
        "all_reduce",
        Faulty(strategy={"all_reduce": lambda self, x, op, group: RIGHT.all_reduce(self, x, "sum", group)}),
    ),
    "nothing exchanged": ("all_to_all", Faulty(strategy={"all_to_all": lambda self, tensor, group: tensor})),
    "no wait": ("barrier", Faulty(strategy={"barrier": lambda self: None})),
    "precision not applied": (
        "precision",
        Faulty({"precisions": ("32", "bf16-mixed"), "autocast": lambda *_: contextlib.nullcontext()}),
    ),
    "rounded on the way": ("placement", Faulty({"transfer": lambda self, x, device: x.bfloat16().to(x.dtype)})),
    "teardown raises": ("teardown", Faulty({"teardown": fail})),
    "setup raises": ("setup", Faulty({"setup": fail})),
    "crash": ("optimizer_step", Faulty(optimizer_step=lambda: __import__("os").abort())),
}


QUICK = {"wrong rank order", "stepped twice", "gradients summed", "rounded on the way", "setup raises", "crash"}


@pytest.mark.parametrize(
    "fault", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in WRONG]
)
def test_a_wrong_plugin_fails_the_check_that_is_about_it(fault):
    name, plugin = WRONG[fault]
    first = next(result for result in core.testing.check(plugins=[plugin], timeout=30).checks if not result.passed)
    assert first.name == name
    assert "Expected" in str(first)
    assert "Look at" in str(first)


def test_a_hang_is_a_failure_with_its_line():
    with pytest.raises(AssertionError, match=r"(?s)optimizer_step .* failed.*Rank 1: .* hangs \(in hang, .*test_check"):
        core.testing.assert_conforms(plugins=[Faulty(optimizer_step=hang)], timeout=4)


@pytest.mark.parametrize("settings", [{"devices": 1}, {"devices": 3}])
def test_the_cpu_conforms(settings):
    report = core.testing.check(accelerator="cpu", **settings)
    assert [str(result) for result in report.checks if not result.passed] == []
    assert len({result.precision for result in report.checks}) == 6


def test_under_torchrun_one_report_comes_with_latency_and_bandwidth():
    words = "torchrun", "--standalone", "--nproc-per-node", 2, "-m", "core", "check", "--json", "--precision", "64"
    report = json.loads(run(*words).stdout)
    assert (report["passed"], report["world_size"]) == (True, 2)
    assert min(report["latency"], report["bandwidth"]) > 0
    assert {result["precision"] for result in report["checks"]} == {"64"}


def test_the_command_shows_a_failure_and_exits_with_1(tmp_path):
    source = """
        import core

        @core.hookimpl(wrapper=True)
        def all_gather():
            return (yield) + 1
    """
    write(tmp_path / "off_by_one.py", source)
    write(tmp_path / "off-1.dist-info" / "METADATA", "Name: off\nVersion: 1\n")
    write(tmp_path / "off-1.dist-info" / "entry_points.txt", "[core.plugins]\noff = off_by_one\n")
    result = run("core", "check", "--precision", "32", env={"PYTHONPATH": tmp_path}, code=1)
    assert "checking all_gather" in result.stderr
    assert ["all_gather", "FAILED"] in [line.split() for line in result.stdout.splitlines()]
    assert "to be [0, 1, 2, 3, 4, 5] (float32, shape (1, 2, 3)), but got [1, 2, 3" in result.stdout


@pytest.mark.parametrize("mesh", ["tensor=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)])
def test_it_takes_a_mesh(mesh):
    words = ["--precision", "16-mixed"] * (mesh == "tensor=2")
    report = json.loads(run("core", "check", "--json", "--mesh", mesh, *words).stdout)
    assert (report["passed"], report["strategy"], report["world_size"]) == (True, "fsdp", 2 * len(mesh.split(",")))
