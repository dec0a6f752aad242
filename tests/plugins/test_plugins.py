"""Ranking, containment and routing, with tiny plugins."""

import itertools
import sys
import types

import pytest
import torch
from support import told, write

import core
from builtin_plugins.accelerators import hints


class Device(core.Accelerator):
    def device(self, index):
        return torch.device("cpu")


def plugin(name, **functions):
    module = types.ModuleType(name)
    for hook, function in functions.items():
        setattr(module, hook, function if hasattr(function, "core_impl") else core.hookimpl(function))
    return module


def offering(name, priority, build=Device, **functions):
    return plugin(name, create_accelerator=lambda: core.Offer(name, priority, build), **functions)


def chosen(*plugins, **settings):
    with core.Runtime(plugins=plugins, **settings) as rt:
        return rt.accelerator.name


def test_priority_wins_then_name_and_only_the_winner_is_built():
    plugins = [offering("b", 5), offering("a", 5), offering("c", 4, pytest.fail), offering("d", -1, pytest.fail)]
    assert {chosen(*order) for order in itertools.permutations(plugins)} == {"a"}


def test_a_name_wins_whatever_its_case_and_priority():
    assert chosen(offering("a", 5), offering("hidden", -1), accelerator=" Hidden ") == "hidden"
    assert chosen(offering("hidden", -1), accelerator="AUTO") == "cpu"


def test_one_name_goes_by_priority_and_a_tie_is_an_error_when_asked_for():
    assert chosen(offering("npu", 1, pytest.fail), offering("npu", 2), accelerator="npu") == "npu"
    with pytest.raises(core.CoreError, match="equal priority"):
        chosen(offering("npu", 1), offering("npu", 1), accelerator="npu")


def test_a_name_that_cannot_be_had_stops_the_run():
    declines = plugin("npu", create_accelerator=lambda: [core.Decline("npu", "load the driver")])
    with pytest.raises(core.CoreError, match="'npu' cannot be used: load the driver"):
        chosen(declines, accelerator="npu")
    with pytest.raises(core.CoreError, match="Did you mean 'ddp'"):
        chosen(strategy="dpp")
    with pytest.raises(core.CoreError, match=r"precision='64' cannot run on accelerator 'npu'.*one of: 32"):
        chosen(offering("npu", 1), precision=64)


@pytest.mark.parametrize(("build", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (list, "not a core.Accel")])
def test_a_winner_that_fails_to_build_stops_the_run(build, message):
    with pytest.raises(core.CoreError, match=message):
        chosen(offering("npu", 1, build))


def test_unusable_hardware_warns_unless_the_user_chose():
    unusable = plugin("npu", create_accelerator=lambda: core.Decline("npu", "update the driver", warn=True))
    with told() as messages:
        assert chosen(unusable) == chosen(unusable, accelerator="cpu") == "cpu"
    assert messages == ["The accelerator 'npu' is not used: update the driver"]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"make_strategy": lambda: 1 / 0}, "make_strategy raised ZeroDivisionError"),
        ({"detect_environment": lambda: sys.exit(3)}, "raised SystemExit"),
        ({"detect_environment": lambda: "local"}, "answered with str"),
        ({"make_strategy": lambda: core.Offer("x", "high", list)}, "'priority' must be"),
        ({"make_stratgy": lambda: None}, "Did you mean 'make_strategy'"),
        ({"all_gather": lambda tensr: None}, "Did you mean 'tensor'"),
        ({"all_gather": lambda tensor, sync_grads=False: None}, "would not be given 'sync_grads'"),
        ({"all_gather": lambda *, tensor: None}, "would not be given 'tensor'"),
        ({"all_gather": core.hookimpl(wrapper=True)(lambda: None)}, "both wrapper=True and a `yield`"),
    ],
)
def test_a_broken_plugin_is_set_aside_whole_with_one_warning(functions, message):
    broken = offering("npu", 9, **functions)
    with told() as messages:
        assert chosen(broken, offering("good", 1)) == "good"
    assert len(messages) == 1
    assert message in messages[0]
    with pytest.raises(core.CoreError, match=message):
        chosen(broken, accelerator="npu")


def test_a_plugins_properties_are_not_run():
    class Npu:
        @property
        def driver(self):
            pytest.fail("ran")

        @core.hookimpl(specname="create_accelerator")
        def offer(self, config):
            return core.Offer("npu", config.seed, Device)

    assert chosen(Npu(), seed=3) == "npu"


def test_built_in_plugins_can_be_blocked(monkeypatch):
    monkeypatch.setenv("CORE_DISABLE_PLUGINS", " Single, unknown")
    with core.Runtime() as rt:
        assert rt.strategy.name == "ddp"
    with pytest.raises(core.CoreError, match="take it out of CORE_DISABLE_PLUGINS"):
        chosen(strategy="single")


def step(*plugins):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    with core.Runtime(plugins=plugins) as rt:
        rt.optimizer_step(torch.optim.SGD([weight], 1))
    return weight.item()


def test_operations_go_through_wrappers_to_the_strategy_the_accelerator_and_the_default():
    calls = []

    @core.hookimpl(wrapper=True)
    def around(optimizer):
        calls.append("before")
        result = yield
        calls.append(result)
        return result

    def make_strategy(config, accelerator, environment):
        return core.Offer("own", 99, lambda: core.Strategy(config, accelerator, environment))

    first = core.hookimpl(tryfirst=True)(lambda: calls.append("accelerator"))
    plugins = [
        plugin("own", make_strategy=make_strategy, optimizer_step=lambda: calls.append("strategy")),
        offering("npu", 9, optimizer_step=first),
        offering("loser", 1, optimizer_step=lambda: calls.append("loser")),
        plugin("profiler", optimizer_step=around),
    ]
    assert step(*plugins) == -1
    assert calls == ["before", "strategy", "accelerator", core.StepResult(None, False)]


def test_the_first_answer_ends_the_chain():
    assert step(offering("npu", 9, optimizer_step=lambda: core.StepResult())) == 0


def test_a_wrong_answer_names_its_plugin():
    @core.hookimpl(wrapper=True)
    def forgets():
        yield

    with pytest.raises(core.CoreError, match=r"return \(yield\).*'profiler'"):
        step(plugin("profiler", optimizer_step=forgets))
    with pytest.raises(core.CoreError, match=r"'npu'.*answered with bool"):
        step(offering("npu", 9, optimizer_step=lambda: True))


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"dev/nvidia0": ""}, "plugins_cuda"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x005e\n"}, "plugins_tpu[tpu]"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0027\n"}, "plugins_xla[tpu]"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0042\n"}, None),
    ],
)
def test_hardware_without_its_plugin_draws_one_warning(tmp_path, monkeypatch, files, name):
    for path, content in files.items():
        write(tmp_path / path, content)
    monkeypatch.setattr(hints, "ROOT", tmp_path)
    monkeypatch.setattr(hints, "find_spec", lambda name: None)
    monkeypatch.setenv("CORE_DISABLE_PLUGINS", "cuda,tpu,xla")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with told() as messages:
        assert chosen() == "cpu"
    assert [f"pip install . './{name}'" in message for message in messages] == [True] * bool(name)
