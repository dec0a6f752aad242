"""`core verify` takes loops as people write them, and blames only what is at fault."""

import json

import pytest
from support import ROOT, run, write

SCRIPT = ROOT / "tests" / "verified_loops.py"
slow = pytest.mark.slow


def verify(loop, way, settings="--devices 2", code=0):
    words = "--json", "--accelerator", "cpu", *settings.split(), SCRIPT, loop, way
    return json.loads(run("core", "verify", *words, code=code).stdout)


def line_with(comment):
    [number] = [at for at, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith(f"# {comment}")]
    return f"{SCRIPT}:{number}"


@pytest.mark.parametrize(
    ("loop", "way", "settings"),
    [
        ("diffusion", "", "--devices 2"),
        pytest.param("diffusion", "", "--devices 2 --strategy fsdp --precision bf16-mixed", marks=slow),
        pytest.param("no_loader", "strided", "--devices 2", marks=slow),
        pytest.param("no_loader", "contiguous", "--devices 2", marks=slow),
        pytest.param("no_loader", "broadcast", "--devices 2", marks=slow),
        pytest.param("nano_gpt", "", "--devices 2", marks=slow),
        pytest.param("router", "", "--devices 2", marks=slow),
        pytest.param("ppo", "shared", "--devices 2 --steps 3", marks=slow),
        pytest.param("transformer", "", "--mesh context=2", marks=slow),
        pytest.param("transformer", "", "--mesh tensor=2", marks=slow),
        pytest.param("transformer", "mixture", "--mesh expert=2", marks=slow),
        pytest.param("transformer", "", "--mesh shard=2 --recompute", marks=slow),
    ],
)
def test_a_right_loop_agrees(loop, way, settings):
    result = verify(loop, way, settings)
    assert result["first_difference"] is None
    assert result["steps"] >= 3


@pytest.mark.parametrize(
    ("loop", "way", "name", "cause"),
    [
        ("router", "scaled", "router.weight", "the gradient of router.weight does not"),
        pytest.param("router", "own", "router.", "balancing loss", marks=slow),
        pytest.param("router", "own and strong", "router.", "balancing loss", marks=slow),
        pytest.param("diffusion", "average", "Sequential[1].", "No optimizer holds this weight", marks=slow),
        pytest.param("diffusion", "coin", "", f"The draw at {line_with('a draw for the batch')} is", marks=slow),
        pytest.param("diffusion", "sum", "", "a sum over the batch", marks=slow),
        pytest.param("no_loader", "batch for each rank", "", "16 samples in a step, and one process", marks=slow),
        pytest.param("nano_gpt", "numpy", "", "accumulation depends on the number of ranks", marks=slow),
    ],
)
def test_a_fault_is_named_rightly(loop, way, name, cause):
    difference = verify(loop, way, code=1)["first_difference"]
    assert difference["name"].startswith(name)
    assert cause in difference["likely_cause"]


@slow
def test_gradients_that_are_nan_in_both_runs_do_not_agree(tmp_path):
    source = """
        import torch, core
        with core.Runtime() as rt:
            model = torch.nn.Linear(2, 2)
            model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
            rt.backward(model(torch.ones(2, 2)).mean() * torch.nan)
            rt.optimizer_step(optimizer)
    """
    assert "infinite in one process too" in run("core", "verify", write(tmp_path / "nan.py", source), code=1).stdout


@slow
def test_a_cause_names_only_the_axes_of_the_mesh():
    cause = verify("transformer", "scaled", "--mesh context=2", code=1)["first_difference"]["likely_cause"]
    assert "context axis" in cause
    assert "fused projection" not in cause


@pytest.mark.parametrize("way", ["", pytest.param("no exchange", marks=slow)])
def test_ranks_that_leave_a_loop_apart_get_their_two_lines(way):
    difference = verify("ppo", way, code=1)["first_difference"]
    assert (difference["step"], difference["name"]) == (2, "ranks")
    lines = (
        f"rank 0 calls rt.backward at {line_with('the update')}, and rank 1 leaves a loop at {line_with('the exit')}"
    )
    assert lines in difference["likely_cause"]
