"""`core plan` gives a layout's memory and exchanges without its devices, and finds those that fit."""

import json
import shlex
import subprocess

import psutil
import pytest
import torch
from support import ROOT, finish, run, start, write
from transformer import Transformer

SCRIPT = ROOT / "tests" / "watched.py"
slow = pytest.mark.slow
pytestmark = pytest.mark.fsdp


def plan(*words, code=0):
    return json.loads(run("core", "plan", "--json", *words, code=code).stdout)


def test_the_figures_of_whole_copies_are_those_of_arithmetic_and_nothing_is_written(tmp_path):
    (old := tmp_path / "weights.pt").write_text("good weights")
    [found] = plan("--mesh", "replicate=8", "--nodes", 2, SCRIPT, "width=1024", f"save={tmp_path}")["candidates"]
    model = Transformer(1024)
    weights = sum(each.nbytes for each in model.parameters())
    assert found["mesh"] == {"replicate": 8, "shard": 1, "expert": 1, "context": 1, "tensor": 1}
    assert (found["recompute"], found["fits"], found["global_batch"]) == (False, True, 16)
    parts = found["peak_parts"]
    assert found["peak_bytes"] == sum(parts.values())
    assert parts["weights"] == weights
    assert parts["gradients"] == pytest.approx(2 * weights, rel=0.01)  # with the buckets of DDP
    assert 2 * weights <= parts["optimizer"] <= 2.4 * weights
    assert found["exchanged_bytes"] == pytest.approx(2 * 7 / 8 * weights, abs=1000)
    assert found["exchanged_by_axis"] == {"replicate": found["exchanged_between_machines"]}
    matrices = sum(each.numel() for each in model.parameters() if each.dim() == 2)
    assert found["flops"] == pytest.approx(6 * 16 * matrices, rel=0.01)
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "good weights")


def test_the_search_finds_what_fits_and_its_line_runs():
    script = SCRIPT, "width=256", "tokens=256", "depth=4", "steps=2", "global=2"
    found = plan("--devices", 2, "--memory", "30 MB", *script)
    candidates = found["candidates"]
    assert [each["fits"] for each in candidates] == [each["peak_bytes"] <= 30e6 for each in candidates]
    assert {each["fits"] for each in candidates} == {each["recompute"] for each in candidates} == {True, False}
    costs = [each["exchanged_bytes"] for each in candidates if each["fits"]]
    assert candidates[0]["fits"]
    assert costs == sorted(costs)
    assert {each["global_batch"] for each in candidates} == {2}
    run(*shlex.split(found["command"]))


@slow
def test_if_nothing_fits_it_says_what_is_too_large():
    shown = run("core", "plan", "--devices", 2, "--memory", "1MiB", SCRIPT, "width=256", code=1).stdout
    assert "Nothing that was tried fits" in shown
    assert "of optimizer state. Use more devices" in shown
    assert "WWWW" in shown
    assert "What a plan cannot see" in shown
    assert "core run" not in shown


@slow
def test_the_search_takes_the_expert_axis_for_a_mixture_and_only_sizes_that_divide():
    candidates = plan("--nodes", 2, "--devices", 4, SCRIPT, "model=mixture")["candidates"]
    assert max(each["mesh"]["expert"] for each in candidates) in (2, 4)
    assert max(each["mesh"]["tensor"] for each in candidates) == 2
    assert candidates[0]["global_batch"] == 16


@slow
def test_each_axis_exchanges_and_offload_leaves_the_shards_out():
    words = "--mesh", "shard=2,expert=2,context=2,tensor=2", SCRIPT, "model=mixture", "width=512", "tokens=512"
    [plain], [offloaded] = (plan(*offload, *words)["candidates"] for offload in ((), ["--offload"]))
    assert {"expert", "context", "tensor", "shard+context", "shard+expert+context"} <= set(plain["exchanged_by_axis"])
    assert offloaded["peak_parts"]["optimizer"] < 1000 < plain["peak_parts"]["optimizer"]


def test_with_recompute_a_rank_keeps_no_cast_copy_of_the_whole_model():
    words = "--mesh", "shard=64", "--precision", "bf16-mixed", SCRIPT, "width=1024", "depth=24"
    [plain], [recomputed] = (plan(*flags, *words)["candidates"] for flags in ((), ["--recompute"]))
    with torch.device("meta"):
        cast = 2 * sum(each.numel() for each in Transformer(1024, 4, 24).parameters())
    assert recomputed["peak_bytes"] < cast / 2 < plain["peak_parts"]["weights"]


LLAMA = """
    import sys, torch, transformers, core

    config = transformers.LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=4, vocab_size=128256)
    model = transformers.LlamaForCausalLM(config)
    rt = core.Runtime(precision="bf16-mixed")
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    for step in range(5):
        tokens = torch.randint(128256, (1, 8192))
        rt.backward(model(tokens, labels=tokens).loss)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()
        with rt.unsharded(model):
            model.save_pretrained(sys.argv[1])
"""


@slow
def test_a_large_model_takes_little_memory_and_its_library_writes_nothing(tmp_path):
    words = "core", "plan", "--json", "--mesh", "shard=64", write(tmp_path / "llama.py", LLAMA), tmp_path / "hub"
    process, most = start(*words), 0
    while process.poll() is None:
        try:
            most = max([most, *(each.memory_info().rss for each in psutil.Process(process.pid).children(True))])
            process.wait(0.1)
        except (psutil.NoSuchProcess, subprocess.TimeoutExpired):
            pass
    [found] = json.loads(finish(process).stdout)["candidates"]
    assert found["peak_parts"]["logits"] > 8192 * 128256 * 4
    assert 0 < most < 1.5e9 < 10e9 < found["peak_bytes"]
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize(
    ("words", "source", "code", "message"),
    [
        ("--memory lots", "", 2, "--memory lots is not valid. Give a size such as 80GB"),
        ("--memory 80", "", 2, "--memory 80 has no unit"),
        ("--nodes 0", "", 2, "--nodes 0 is not valid"),
        pytest.param("", "import core\ncore.Runtime()", 1, "without a step of an optimizer", marks=slow),
        pytest.param("", "import core\ncore.Runtime()\n1 / 0", 1, "ZeroDivisionError", marks=slow),
        pytest.param("--mesh tensor=3 --devices 2", "import core\ncore.Runtime()", 2, "needs 3 device", marks=slow),
    ],
)
def test_what_cannot_be_planned_is_explained(tmp_path, words, source, code, message):
    assert message in run("core", "plan", *words.split(), write(tmp_path / "train.py", source), code=code).stderr


CRITIC = """
    import torch, core
    with core.Runtime() as rt:
        critic, generator = torch.nn.Linear(1024, 1), torch.nn.Linear(1024, 1024)
        critic, generator, often, seldom = rt.prepare(
            critic, generator, *(torch.optim.Adam(each.parameters()) for each in (critic, generator))
        )
        for step in range(1, 100):
            for optimizer in (often, seldom) if step % 5 == 0 else (often,):
                rt.backward(critic(generator(torch.ones(2, 1024)).requires_grad_()).mean())
                rt.optimizer_step(optimizer)
                often.zero_grad(), seldom.zero_grad()
"""


@slow
def test_an_optimizer_that_steps_seldom_counts_and_averaging_is_no_activation(tmp_path):
    [found] = plan("--mesh", "replicate=2", write(tmp_path / "train.py", CRITIC))["candidates"]
    assert found["peak_parts"]["optimizer"] >= 2 * 4 * 1024**2
    assert found["peak_parts"]["activations"] < 100_000
