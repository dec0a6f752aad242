"""Detection, which must work without importing torch_xla. Nothing in this process imports it."""

import json
import re
import sys
from importlib import metadata

import pytest
from installs import build
from support import ROOT, run, write

import core
import plugins_xla
from core._launch.function import plan
from plugins_xla import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def answer(chips=(), **variables):
        for slot, chip in enumerate(chips):
            write(tmp_path / str(slot) / "vendor", "0x1ae0\n")
            write(tmp_path / str(slot) / "device", f"{chip}\n")
        monkeypatch.setattr(host, "PCI", tmp_path)
        monkeypatch.delenv("PJRT_DEVICE", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return plugins_xla.create_accelerator()

    yield answer
    assert "torch_xla" not in sys.modules


def test_a_laptop_keeps_its_cpu_unless_it_asks(machine):
    assert machine(["0x0042"]).priority == -1  # a network card of the same vendor
    assert machine(PJRT_DEVICE="CPU").priority == 55


@pytest.mark.parametrize(("chip", "devices"), [("0x0027", 8), ("0x005e", 4), ("0x006f", 4)])
def test_a_tpu_wins(machine, chip, devices):
    offer = machine([chip] * 4, TPU_LIBRARY_PATH="/opt/libtpu.so")
    assert (offer.priority, offer.build().device_count()) == (70, devices)


def test_a_pod_gets_replicas_and_one_host_gets_spmd(machine):
    for hosts, expected in [("a", "xla_spmd"), ("a,b", "xla_parallel")]:
        accelerator = machine(["0x005e"] * 4, TPU_LIBRARY_PATH="x", TPU_WORKER_HOSTNAMES=hosts).build()
        environment = plugins_xla.detect_environment({}, accelerator).build()
        answers = plugins_xla.make_strategy(core.Config(devices=4), accelerator, environment)
        assert max(answers, key=lambda answer: getattr(answer, "priority", -1)).name == expected
        assert (environment.world_size, environment.main_address, environment.main_port) == (1, None, None)


SRUN = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "a,b"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_NODEID": "1"}


@pytest.mark.parametrize("scheduler", [SRUN, {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}])
def test_a_pod_under_a_scheduler_is_launched_by_xla(machine, scheduler):
    machine(["0x005e"] * 4, TPU_LIBRARY_PATH="x", TPU_WORKER_HOSTNAMES="a,b", **scheduler)
    assert (chosen := plan({})).strategy.name == "xla_parallel"
    assert chosen.environment.name == "xla"


def test_the_cure_for_fewer_chips_works(machine):
    machine(["0x005e"] * 4, TPU_LIBRARY_PATH="x")
    with pytest.raises(core.CoreError, match="uses all 4") as refused:
        plan({"devices": 2}).strategy.require_all_devices()
    machine(["0x005e"] * 4, **dict(re.findall(r"(TPU_\w+)=([\d,]*\d)", str(refused.value))))
    assert plan({}).config.devices == 2
    plan({"devices": 2}).strategy.require_all_devices()


def test_a_group_whose_size_does_not_divide_the_replicas_is_refused_on_a_tpu(machine):
    machine(["0x005e"] * 4, TPU_LIBRARY_PATH="x")
    (strategy := plan({"strategy": "xla_parallel"}).strategy).environment.world_size = 4
    assert strategy.new_group((0, 3)) == [[0, 3], [1, 2]]
    with pytest.raises(core.CoreError, match="has to divide the 4 replicas"):
        strategy.new_group((0, 1, 2))


@pytest.mark.slow
def test_a_backward_before_the_runtime_works_under_core_run_and_else_names_the_cure(tmp_path):
    source = """
        import torch, core
        torch.ones((), requires_grad=True).backward()
        with core.Runtime() as rt:
            rt.backward(rt.prepare(torch.nn.Linear(1, 1))(torch.ones(rt.strategy.devices_per_rank, 1)).sum())
    """
    for devices in (1, 2):
        run("core", "run", "--devices", devices, script := write(tmp_path / "train.py", source))
    assert "Make the Runtime before the first backward" in run("python", script, code=1).stderr


def test_a_tpu_without_libtpu_warns_with_the_extra(machine):
    decline = machine(["0x005e"])
    assert decline.warn
    assert "plugins_xla[tpu]" in decline.reason


def test_another_torch_is_declined_with_the_command(machine, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"torch": "2.13.0+cpu", "torch_xla": "2.9.0"}.get)
    assert "pip install 'torch==2.9.*'" in machine().reason
    assert "plugins_tpu" not in machine().reason
    assert "pip install . './plugins_tpu[tpu]'" in machine(["0x005e"]).reason


def test_a_pod_is_not_taken_for_a_process_that_would_train_alone(machine):
    machine(["0x005e"] * 4, TPU_LIBRARY_PATH="/opt/libtpu.so", TPU_WORKER_HOSTNAMES="a,b", JOB_COMPLETION_INDEX="1")
    (selection := plan({})).check_not_alone()
    assert (selection.strategy.name, selection.warnings()) == ("xla_parallel", [])


def test_sharding_across_a_pod_names_the_plugin_that_can(machine):
    machine(["0x005e"] * 4, TPU_LIBRARY_PATH="x", TPU_WORKER_HOSTNAMES="a,b")
    with pytest.raises(core.CoreError, match="To shard a model across a pod, use plugins_tpu"):
        plan({"mesh": "shard=4"}).strategy.load()


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"precision": "16-mixed"}, {}, "Use 'bf16-mixed'"),
        ({"strategy": "ddp"}, {}, "works only with xla_single, xla_spmd, xla_parallel"),
        ({"strategy": "single"}, {}, "works only with xla_single, xla_spmd, xla_parallel"),
        ({"strategy": "xla_parallel", "devices": 2}, {}, "core run --devices 2"),
        ({"devices": 3}, {"CPU_NUM_DEVICES": "2"}, "more than the 2"),
        ({}, {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "a world of its own"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(machine, settings, variables, message):
    machine(PJRT_DEVICE="CPU", **variables)
    with pytest.raises(core.CoreError, match=message):
        core.Runtime(**settings)


@pytest.mark.cold
def test_installing_by_name_from_wheels_and_uninstalling(installed, wheels, tmp_path):
    def chosen():
        result = installed.run("python", "-X", "importtime", "-m", "core", "list-plugins", "--json")
        assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        return json.loads(result.stdout)["accelerators"][0]["name"]

    build(ROOT / "plugins_xla", wheels)
    installed.uninstall("core")
    installed.install("--find-links", wheels, "core", "plugins_xla")
    script = write(tmp_path / "train.py", "import core\nprint(core.Runtime().device.type)")
    assert (chosen(), installed.run("python", script).stdout) == ("xla", "xla\n")
    installed.uninstall("plugins_xla")
    assert (chosen(), installed.run("python", script).stdout) == ("cpu", "cpu\n")


def test_a_launch_works_after_the_caller_has_used_xla(tmp_path):
    source = """
        import torch, core
        with core.Runtime() as rt:
            print(rt.to_device(torch.ones(1)).item())
        print(core.launch(lambda rt: rt.all_reduce(1), strategy="xla_parallel", devices=2))
    """
    assert run("python", write(tmp_path / "cell.py", source)).stdout == "1.0\n[2, 2]\n"
