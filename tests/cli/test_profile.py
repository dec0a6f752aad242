"""`core profile` names the rank and the phase into which a delay was put."""

import json

import pytest
from support import LIKE_NCCL, ROOT, run, write

SCRIPT = ROOT / "tests" / "watched.py"
slow = pytest.mark.slow


def profile(*words, **keywords):
    return json.loads(run("core", "profile", "--json", "--steps", 6, *words, **keywords).stdout)


@pytest.mark.parametrize(
    ("settings", "delay", "phase", "words"),
    [
        ("--devices 2", "loader", "data", "for its data"),
        ("--mesh shard=2", "forward", "compute", "in the model's forward"),
        ("--devices 2", "link", "waiting", "link is slow"),
        pytest.param("--devices 2", "forward", "compute", "in the model's forward", marks=slow),
        pytest.param("--mesh shard=3", "loader", "data", "for its data", marks=slow),
        pytest.param("--mesh tensor=2", "forward", "compute", "in the model's forward", marks=slow),
        pytest.param("--mesh context=2", "script", "compute", "in the script's own code", marks=slow),
        pytest.param("--devices 2", "stalls", "compute", "in the script's own code", marks=slow),
        pytest.param("--devices 3", "wire", "waiting", "link is slow", marks=slow),
    ],
)
def test_the_slow_rank_and_its_phase_are_named(settings, delay, phase, words):
    found = profile("--accelerator", "cpu", *settings.split(), SCRIPT, f"delay={delay}", "width=64")
    assert found["slowest"] == 1
    assert words in found["likely_cause"]
    assert found["ranks"][1][phase] >= 0.09
    assert found["ranks"][0]["waiting"] >= 0.05


@slow
def test_ten_healthy_runs_have_no_slow_rank():
    meshes = ["replicate=2", "shard=2", "context=2", "tensor=2", "replicate=3"] * 2
    assert [profile("--mesh", mesh, SCRIPT, "width=64")["slowest"] for mesh in meshes] == [None] * 10


def test_the_trace_has_the_phases_and_no_checkpoint_is_written(tmp_path):
    (tmp_path / "out").mkdir()
    words = "--trace", tmp_path / "a trace", SCRIPT, "width=256", "steps=4", f"save={tmp_path / 'out'}"
    found = profile("--accelerator", "cpu", "--devices", 2, *words)
    assert (found["steps"], len(found["ranks"])) == (2, 2)
    weights = 4 * 2 * 8 * 256**2
    assert 4 * weights < found["ranks"][0]["peak_bytes"] < 10 * weights
    for rank in range(2):
        events = json.loads((tmp_path / "a trace" / f"rank-{rank}.json").read_text())["traceEvents"]
        assert {f"core.{each}" for each in ("data", "forward", "backward", "step", "waiting")} <= {
            each["name"] for each in events
        }
    assert not list((tmp_path / "out").iterdir())


@slow
def test_a_loader_that_is_slow_everywhere_is_no_ranks_fault():
    shown = run("core", "profile", "--devices", 2, SCRIPT, "delay=loader", "ranks=0,1").stdout
    assert "No rank is slower than the others. Loading data takes" in shown
    assert "DDDD" in shown


@slow
def test_under_torchrun_and_on_a_device():
    words = (
        "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "core",
        "profile",
        "--json",
    )
    assert json.loads(run(*words, SCRIPT, "delay=loader").stdout)["slowest"] == 1
    assert profile(SCRIPT, "delay=loader", env=LIKE_NCCL)["slowest"] == 1


@slow
def test_a_script_without_a_loader_or_a_close_and_one_without_a_step(tmp_path):
    source = """
        import time, torch, core
        rt = core.Runtime()
        model = torch.nn.Linear(2, 2)
        model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
        for step in range(STEPS):
            time.sleep(0.1 * rt.global_rank)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    found = profile("--devices", 2, write(tmp_path / "train.py", source.replace("STEPS", "6")))
    assert (found["slowest"], found["steps"]) == (1, 4)
    assert "for its data" in found["likely_cause"]
    idle = write(tmp_path / "idle.py", source.replace("STEPS", "0"))
    assert "nothing to time" in run("core", "profile", idle, code=1).stderr
