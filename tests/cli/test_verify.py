"""`core verify` passes what is right, and names the cause of what is not."""

import contextlib
import json
import os
import time

import psutil
import pytest
from support import DIGITS, ROOT, finish, run, start, write

SCRIPT = ROOT / "tests" / "verified.py"
TWO = "--accelerator", "cpu", "--devices", 2
SIM = {"PYTHONPATH": ROOT / "examples/sim_plugin"}
slow = pytest.mark.slow


def verify(*words, code=0, **keywords):
    return json.loads(run("core", "verify", "--json", *words, code=code, **keywords).stdout)


def plugin(folder, source):
    """The variables with which a process finds it."""
    write(folder / "vendor.py", source)
    write(folder / "vendor-1.dist-info" / "METADATA", "Name: vendor\nVersion: 1\n")
    write(folder / "vendor-1.dist-info" / "entry_points.txt", "[core.plugins]\nvendor = vendor\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, (folder, SIM["PYTHONPATH"])))}


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("gather with gradients", "--devices 2"),
        pytest.param("no count", "--devices 2", marks=slow),
        ("idle noise", "--devices 2"),
        pytest.param("closure", "--mesh tensor=2", marks=slow),
        pytest.param("bare step", "--devices 3", marks=slow),
        pytest.param("launch", "--devices 2", marks=slow),
        pytest.param("", "--devices 1", marks=slow),
        pytest.param("", "--devices 2 --precision 64", marks=slow),
        pytest.param("", "--devices 2 --precision bf16-true", marks=slow),
        pytest.param("", "--mesh shard=2,tensor=2", marks=slow),
    ],
)
def test_a_right_script_agrees(way, settings):
    result = verify("--accelerator", "cpu", *settings.split(), "--steps", 12, SCRIPT, way)
    assert result == {"agree": True, "steps": 12, "first_difference": None}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("sum", "a sum over the batch", marks=slow),
        ("token mean", "count=tokens"),
        ("noise", "draws random numbers outside the model's call"),
        pytest.param("rate", "scales the rate or its schedule by the world size", marks=slow),
        pytest.param("decay", "weight_decay is 0.02, and 0.01 on one process", marks=slow),
        pytest.param("unprepared", "a loader that was not prepared", marks=slow),
        pytest.param("gather", "sync_grads=True", marks=slow),
        pytest.param("wrong plan", "first differs at the output of 1 (Gated). The plan splits", marks=slow),
    ],
)
@pytest.mark.parametrize("precision", ["32", pytest.param("bf16-mixed", marks=slow)])
def test_a_fault_is_named_with_its_cause(fault, cause, precision):
    layout = ("--accelerator", "cpu", "--mesh", "tensor=2") if fault == "wrong plan" else TWO
    result = verify(*layout, "--precision", precision, SCRIPT, fault, code=1)
    difference = result["first_difference"]
    assert not result["agree"]
    assert cause in difference["likely_cause"]
    assert difference.keys() == {"step", "name", "error", "likely_cause"}
    # The ranks may happen to have equally many tokens, and half precision may hide two similar factors of the noise.
    assert difference["step"] == 1 or fault == "token mean" or (fault, precision) == ("noise", "bf16-mixed")


WRONG_KERNEL = """
    import torch, sim_device
    from core_sim import create_accelerator

    right = sim_device.SimTensor.__torch_dispatch__

    def dispatch(cls, function, types, args=(), kwargs=None):
        function = torch.ops.aten.silu.default if function is torch.ops.aten.gelu.default else function
        return right(function, types, args, kwargs)

    sim_device.SimTensor.__torch_dispatch__ = classmethod(dispatch)
"""


def test_a_wrong_kernel_is_found_at_its_layer(tmp_path):
    result = verify("--accelerator", "sim", "--devices", 1, SCRIPT, env=plugin(tmp_path, WRONG_KERNEL), code=1)
    assert "at the output of 4 (GELU). A kernel of the device 'sim'" in result["first_difference"]["likely_cause"]


@slow
@pytest.mark.parametrize("script", [SCRIPT, DIGITS])
def test_the_simulated_device_agrees(tmp_path, script):
    env = plugin(tmp_path, "from core_sim import create_accelerator")
    assert verify("--accelerator", "sim", "--devices", 2, script, env=env)["agree"]


def test_the_table_has_a_row_for_each_step_and_saves_go_elsewhere(tmp_path):
    lines = run("core", "verify", *TWO, "--strategy", "fsdp", "--steps", 3, SCRIPT, "saves", cwd=tmp_path).stdout
    assert [line.split()[:2] for line in lines.splitlines()[2:6]] == [["STEP", "SAMPLES"], *([n, "8"] for n in "123")]
    assert lines.endswith("They agree over 3 step(s).\n")
    assert not list(tmp_path.iterdir())


@slow
def test_a_step_that_overflows_is_skipped_on_both_sides():
    lines = run("core", "verify", *TWO, "--precision", "16-mixed", SCRIPT, "overflows").stdout
    assert "skipped: an overflow" in lines
    assert "They agree" in lines


@slow
@pytest.mark.parametrize(("way", "cause"), [("raises", "The script fails"), ("no step", "nothing to compare")])
def test_a_script_that_cannot_be_compared_does_not_agree(way, cause):
    assert cause in verify(*TWO, SCRIPT, way, code=1)["first_difference"]["likely_cause"]


def test_bad_settings_are_refused():
    assert "1 or more" in run("core", "verify", "--steps", 0, SCRIPT, code=2).stderr
    assert "missing.py" in run("core", "verify", "missing.py", code=2).stderr


@slow
def test_under_torchrun_rank_zero_reports():
    words = "torchrun", "--standalone", "--nproc-per-node", 2, "-m", "core", "verify", "--json", "--seed=3", SCRIPT
    assert json.loads(run(*words).stdout)["agree"]


@slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_twenty_seeds_give_no_false_alarm(tmp_path, precision):
    digits = write(tmp_path / "digits.py", DIGITS.read_text().replace("Runtime(seed=0)", "Runtime()"))
    for seed in range(20):
        strategy = ("ddp", "fsdp")[seed % 2]
        assert verify(*TWO, "--strategy", strategy, "--precision", precision, "--seed", seed, digits)["agree"]


def peak_memory(steps):
    process, sizes = start("core", "verify", *TWO, "--steps", steps, SCRIPT, "epochs", steps), {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
                sizes.setdefault(each.pid, []).append(each.memory_info().rss)
        time.sleep(0.1)
    finish(process)
    # A child that is caught between its fork and its exec shows all of its parent's memory.
    return sum(max(each) for each in sizes.values() if len(each) > 2)


@slow
def test_memory_does_not_grow_with_the_steps():
    assert peak_memory(1000) - peak_memory(50) < 20 * 2**20
