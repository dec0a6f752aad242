"""Detection, which must work without importing torch_xla. Nothing in this process imports it."""

import json
import sys
from importlib import metadata

import pytest
from installs import build
from support import ROOT, run, write

import core
import plugins_xla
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


def test_a_tpu_without_libtpu_warns_with_the_extra(machine):
    decline = machine(["0x005e"])
    assert decline.warn
    assert "plugins_xla[tpu]" in decline.reason


def test_another_torch_is_declined_with_the_command(machine, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"torch": "2.13.0+cpu", "torch_xla": "2.9.0"}.get)
    assert "pip install 'torch==2.9.*'" in machine().reason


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
