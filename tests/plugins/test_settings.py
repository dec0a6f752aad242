"""Settings, and the variables of launchers."""

import os
import random
import socket

import numpy
import pytest
import torch
from support import by_hand, free_port, run, told, write

import core
from builtin_plugins.cores import cpu_quota

MEET = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def test_the_logger_core_hears_what_was_chosen_and_decided(caplog):
    with caplog.at_level("INFO", "core"), core.Runtime(precision="16-mixed") as rt:
        model = rt.prepare(torch.nn.Linear(1, 1))
        rt.backward(model(torch.ones(1)).sum() * torch.inf)
        rt.optimizer_step(torch.optim.SGD(model.parameters()))
    for line in ("Chose the strategy 'single' of plugin 'single'", "Prepared a Linear on cpu", "scale falls to 32768"):
        assert line in caplog.text


def test_an_argument_beats_a_variable(monkeypatch):
    monkeypatch.setenv("CORE_PRECISION", " BF16-Mixed ")
    monkeypatch.setenv("CORE_STRATEGY", "nonsense")
    with core.Runtime(strategy="single") as rt:
        assert (rt.precision, rt.world_size, rt.is_distributed, rt.is_local_zero) == ("bf16-mixed", 1, False, True)


@pytest.mark.parametrize(("given", "devices"), [("2", 2), ("0, 2", (0, 2)), ("[1]", (1,)), ([1], (1,)), ("auto", None)])
def test_spellings_of_devices(given, devices):
    assert core.Config(devices=given).devices == devices


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"devices": bad}, "count of 1 or more") for bad in (0, -1, 1.5, True, [], [0, 0], [-1], "two")),
        *(({"timeout": bad}, "seconds above 0") for bad in (0, "soon", float("nan"), float("inf"))),
        ({"devices": 2}, r"core run --devices 2"),
        ({"precision": "bf16-mixd"}, "Did you mean 'bf16-mixed'"),
        ({"seed": -1}, "whole number from 0"),
        ({"memory_format": "nhwc"}, "channels_last"),
        ({"accelerator": core.Accelerator()}, r"plugins=\[...\]"),
        ({"plugins": ["cpu"]}, "modules or instances"),
        ({"options": {"find_unused_parameters": True}}, "Key the options by the name"),
        ({"strategy": "ddp", "options": {"ddp": {"find_unused": True}}}, "Did you mean 'find_unused_parameters'"),
    ],
)
def test_a_bad_setting_names_the_cure(settings, message):
    with pytest.raises(core.CoreError, match=message):
        core.Runtime(**settings)


def test_options_for_others_are_ignored_but_a_near_miss_warns():
    with told() as messages, core.Runtime(options={"ddp": {"bucket_cap_mb": 1}, "vendor": {"a": 1}, "dddp": {}}):
        pass
    assert len(messages) == 1
    assert "Did you mean 'ddp'" in messages[0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CORE_SEED": "x"}, "CORE_SEED='x' is not valid"),
        ({"RANK": "2", "WORLD_SIZE": "2", **MEET}, "RANK=2 is not below WORLD_SIZE=2"),
        ({"RANK": "0"}, "RANK=0 is set, but not WORLD_SIZE"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 is set, but not RANK"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "not MASTER_ADDR or MASTER_PORT"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK='one' is not valid"),
        ({"RANK": "0", "WORLD_SIZE": "2", **MEET, "MASTER_PORT": "99999"}, "MASTER_PORT='99999'"),
        ({"RANK": "0", "WORLD_SIZE": "2", **MEET, "CORE_DEVICES": "3"}, "devices=3 contradicts 'env'"),
        ({"RANK": "1", "WORLD_SIZE": "2", **MEET, "CORE_TIMEOUT": "0.2"}, "could not reach 127.0.0.1:1"),
        ({"RANK": "0", "WORLD_SIZE": "2", **MEET, "CORE_STRATEGY": "single"}, "it runs one rank"),
        ({"TORCHELASTIC_RUN_ID": "x", "RANK": "0"}, "not WORLD_SIZE"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(core.CoreError, match=message):
        core.Runtime()


def test_ranks_that_never_start_are_named(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "3", **MEET, "MASTER_PORT": str(free_port())}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(core.CoreError, match=r"ranks 1, 2 of 3"):
        core.Runtime(timeout=0.3)


def test_one_process_draws_what_it_would_after_seeding_by_hand():
    with core.Runtime(seed=7) as rt:
        rt.prepare(torch.nn.Identity())(torch.ones(1))
        ours = random.random(), numpy.random.rand(), torch.rand(1)
    random.seed(7), numpy.random.seed(7), torch.manual_seed(7)
    assert ours == (random.random(), numpy.random.rand(), torch.rand(1))


def test_a_process_group_that_was_found_is_left_and_our_own_is_freed():
    dist = torch.distributed
    with core.Runtime(strategy="ddp"):
        with core.Runtime(strategy="ddp") as inner:
            assert inner.environment.name == "env"
        assert dist.is_initialized()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu,cpuacct:/box", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_a_containers_cpu_limit_is_read(tmp_path, groups, files, cores):
    for name, content in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cpu_quota(tmp_path / "groups", tmp_path) == cores


def test_threads_follow_the_cores_that_may_be_used_and_come_back():
    allowed, before = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with core.Runtime():
            assert torch.get_num_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert torch.get_num_threads() == before


def test_a_process_group_of_several_ranks_is_adopted(tmp_path):
    source = """
        import os, torch.distributed as dist, core
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", world_size=2, rank=int(os.environ.pop("RANK")))
        for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        with core.Runtime() as rt:
            print(rt.environment.name, rt.local_rank, rt.all_reduce(1))
        dist.barrier()
        dist.destroy_process_group()
    """
    results = by_hand(write(tmp_path / "train.py", source), *[{"GLOO_SOCKET_IFNAME": "lo"}] * 2, cwd=tmp_path)
    assert [(each.stdout, each.returncode) for each in results] == [(f"env {rank} 2\n", 0) for rank in range(2)]


def test_another_program_on_the_port_is_named(tmp_path):
    script = write(tmp_path / "train.py", "import core\ncore.Runtime(timeout=2)")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        error = run("python", script, env=variables, code=1, timeout=60).stderr
    assert f"Another program seems to listen on 127.0.0.1:{port}" in error


def test_an_environments_wrong_value_is_named():
    class Plugin:
        @core.hookimpl
        def detect_environment(self):
            return core.Offer("queue", 99, type("Queue", (core.Environment,), {"global_rank": "0"}))

    with pytest.raises(core.CoreError, match="'queue' has global_rank='0'"):
        core.Runtime(plugins=[Plugin()])
