"""`core check` passes what is right, and catches each of these wrong plugins by the right check."""

import contextlib
import json
import time

import pytest
import torch
from support import finish, run, start, write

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


def nudged(self, tensor, device):
    """Change the last element by as little as float32 can."""
    tensor = tensor.clone()
    if tensor.dtype == torch.float32:
        tensor.view(-1)[-1] = tensor.view(-1)[-1].nextafter(torch.tensor(1e9))
    return tensor


def synchronize(self, device):
    fail()


def no_kernel(*_):
    raise NotImplementedError("Could not run 'aten::tanh.out' with arguments from the 'npu' backend.")


@pytest.mark.parametrize(
    ("parts", "problem", "look_at"),
    [
        ({"transfer": nudged}, "element [1, 2] is 258.66668701171875 and should be 258.6666564941406", "transfer"),
        ({"synchronize": synchronize}, "the driver is asleep", "synchronize"),
        ({"memory_stats": lambda self, device: {"peak": -1}}, "but got {'peak': -1}", "memory_stats"),
        ({"launch_variable": fail}, "to be 'launch_variables'", "launch_variables"),
        ({"has_subgroups": fail}, "that has_subgroups is a method", "has_subgroups"),
        ({"explain": lambda self: None}, "takes 1 positional argument", "explain"),
        (
            {"launch_variables": lambda self, ranks: {"A": 1}},
            "returned {'A': 1}",
            "launch_variables and Strategy.launch",
        ),
        ({"transfer": no_kernel}, "Could not run", "the device's kernel for aten::tanh.out"),
    ],
)
def test_a_failure_shows_the_first_difference_and_names_one_method(parts, problem, look_at):
    first = next(each for each in core.testing.check(plugins=[Faulty(parts)], devices=1).checks if not each.passed)
    assert problem in first.problem
    assert first.look_at.removeprefix("Accelerator.") == look_at


def test_only_the_declared_dtypes_are_sent():
    def all_gather(self, tensor, group):
        assert tensor.dtype not in (torch.bfloat16, torch.float16), tensor.dtype
        return RIGHT.all_gather(self, tensor, group)

    core.testing.assert_conforms(plugins=[Faulty(strategy={"all_gather": all_gather})])
    declared = Faulty({"precisions": ("32", "16-true")}, {"all_gather": all_gather})
    assert "torch.float16" in core.testing.check(plugins=[declared], precision="32").checks[5].problem


def test_results_are_on_the_screen_before_the_run_ends(tmp_path):
    source = """
        import pathlib, time, core

        @core.hookimpl(wrapper=True)
        def optimizer_step():
            while not pathlib.Path(__file__).with_name("go").exists():
                time.sleep(0.02)
            return (yield)
    """
    process = start("core", "check", "--precision", "32", env=as_plugin(tmp_path, source))
    lines = [process.stdout.readline() for _ in range(15)]
    (tmp_path / "go").touch()
    assert lines[-1] == "clipping at precision 32 passed.\n"
    finish(process)


def as_plugin(folder, source):
    write(folder / "own_plugin.py", source)
    write(folder / "own-1.dist-info" / "METADATA", "Name: own\nVersion: 1\n")
    write(folder / "own-1.dist-info" / "entry_points.txt", "[core.plugins]\nown = own_plugin\n")
    return {"PYTHONPATH": folder}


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
    result = run("core", "check", "--precision", "32", env=as_plugin(tmp_path, source), code=1)
    assert result.stdout.startswith("setup at precision 32 passed.\n")
    assert ["all_gather", "FAILED"] in [line.split() for line in result.stdout.splitlines()]
    assert "element [0, 0, 0] is 1.0 and should be 0.0 (6 of 6 differ, in float32)" in result.stdout


@pytest.mark.parametrize("mesh", ["tensor=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)])
def test_it_takes_a_mesh(mesh):
    words = ["--precision", "16-mixed"] * (mesh == "tensor=2")
    report = json.loads(run("core", "check", "--json", "--mesh", mesh, *words).stdout)
    assert (report["passed"], report["strategy"], report["world_size"]) == (True, "fsdp", 2 * len(mesh.split(",")))
