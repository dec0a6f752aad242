"""On a back end whose calls return at once, as NCCL's do. See tests/doubles/nccl."""

import json
import re
import subprocess

import pytest
from faults import assert_ends_with_cause, cases, faulty_script
from support import LIKE_NCCL, ROOT, by_hand, run, write

slow = pytest.mark.slow


def test_the_double_behaves_as_nccl_does_and_conforms():
    report = json.loads(run("core", "check", "--json", "--precision", "32", env=LIKE_NCCL, code=None).stdout)
    assert [each["problem"] for each in report["checks"] if not each["passed"]] == []
    seen = [report["observed"][name] for name in ("backend", "calls_return_at_once", "takes_cpu_tensors")]
    assert seen == ["simccl", True, False]


@slow
@pytest.mark.parametrize("words", ["--strategy fsdp", "--mesh shard=2,tensor=2", "--mesh replicate=2,shard=2"])
def test_fsdp_and_meshes_conform_on_it(words):
    devices = ["--devices", "4"] * ("mesh" in words)
    report = json.loads(run("core", "check", "--json", *words.split(), *devices, env=LIKE_NCCL, code=None).stdout)
    assert [each["problem"] for each in report["checks"] if not each["passed"]] == []
    assert (report["observed"]["backend"], report["strategy"]) == ("simccl", "fsdp")


PARITY = """
    import logging, sys, torch, core
    from support import assert_parity, mlp

    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    with core.Runtime(options={"ddp": {"bucket_cap_mb": 0.0001}}, timeout=60) as rt:
        assert_parity(rt, mlp(), plan={"0": "column", "2": "row"})
"""


@pytest.mark.parametrize(
    "words", ["--strategy ddp", *(pytest.param(each, marks=slow) for each in ("--strategy fsdp", "--mesh tensor=2"))]
)
def test_training_equals_plain_pytorch_also_through_ddps_buckets(tmp_path, words):
    variables = {"PYTHONPATH": f"{LIKE_NCCL['PYTHONPATH']}:{ROOT / 'tests'}"}
    result = run("core", "run", *words.split(), write(tmp_path / "train.py", PARITY), env=variables)
    assert ("reduced during the backward" in result.stdout) == ("ddp" in words)


AXES = """
    import sys, torch, core
    from support import assert_same
    from transformer import assert_trains_alike, build, texts, token_loss

    with core.Runtime(timeout=60) as rt:
        model, plan = build("mixture", depth=1)
        state = assert_trains_alike(rt, model, plan)
        model, (x, y) = state["model"], rt.to_device(texts(2).tensors)
        rt.backward(token_loss(model, x, y))
        held = [*model.layers.parameters(), *(each.grad for each in model.layers.parameters())]
        held += [state["optimizer"].state[each]["momentum_buffer"] for each in model.layers.parameters()]
        assert {each.to_local().is_cpu for each in held} == {rt.strategy.config.offload}
        theirs = torch.nn.utils.clip_grad_norm_(model.layers.parameters(), 100).item()
        assert_same(rt.clip_grad_norm(model.layers, 100).item(), theirs)
        rt.optimizer_step(state["optimizer"])
        rt.save(sys.argv[1], state)
        rt.load(sys.argv[1], state)
        rt.backward(token_loss(model, x, y))
        rt.optimizer_step(state["optimizer"])
        assert model.embed.weight.full_tensor().isfinite().all()
"""


@pytest.mark.parametrize(
    "words",
    [
        "--mesh expert=2 --offload",
        *(pytest.param(each, marks=slow) for each in ("--mesh context=2 --recompute", "--offload")),
        pytest.param("--devices 1 --offload", marks=slow),
    ],
)
def test_the_axes_run_on_the_device_and_offload_keeps_the_state_on_the_host(tmp_path, words):
    variables = {"PYTHONPATH": f"{LIKE_NCCL['PYTHONPATH']}:{ROOT / 'tests'}"}
    run("core", "run", *words.split(), write(tmp_path / "train.py", AXES), tmp_path / "run", env=variables)


@cases([("raises", 1, False), ("is stopped", 1, True), ("ends", 0, True)])
def test_under_core_run(tmp_path, fault, culprit, uses_with):
    script = faulty_script(tmp_path, fault, culprit, uses_with)
    result = run("core", "run", "--devices", "3", script, env=LIKE_NCCL, code=None, stderr=subprocess.STDOUT)
    assert result.returncode
    assert_ends_with_cause(tmp_path, fault, culprit, result.stdout)


@cases([("raises", 1, False)])
def test_under_torchrun(tmp_path, fault, culprit, uses_with):
    """It ends the other ranks as soon as one is killed, and names that one in its own words."""
    script = faulty_script(tmp_path, fault, culprit, uses_with)
    error = run("torchrun", "--standalone", "--nproc-per-node", "2", script, env=LIKE_NCCL, code=1).stderr
    if fault == "is killed":
        assert re.search(rf"Root Cause.*rank +: {culprit} .*SIGKILL|Lost rank {culprit}", error, re.DOTALL), error
    else:
        assert_ends_with_cause(tmp_path, fault, culprit, error[error.index("Root Cause") :])


@pytest.mark.parametrize("errors", [{}, pytest.param({"SIMCCL_ERROR_SECONDS": 5}, marks=slow)])
@pytest.mark.parametrize(
    ("fault", "culprit", "uses_with"),
    [
        ("raises", 0, False),
        pytest.param("is killed", 0, True, marks=slow),
        ("is killed", 1, False),
        pytest.param("raises", 1, True, marks=slow),
        pytest.param("ends", 0, False, marks=slow),
        pytest.param("ends", 2, True, marks=slow),
    ],
)
def test_without_a_launcher_every_rank_ends_with_the_cause(tmp_path, fault, culprit, uses_with, errors):
    results = by_hand(faulty_script(tmp_path, fault, culprit, uses_with), *[LIKE_NCCL | errors] * 3)
    for result in results[:culprit] + results[culprit + 1 :]:
        assert result.returncode == 1, result.stderr
        assert_ends_with_cause(tmp_path, fault, culprit, result.stderr)


@slow
def test_ranks_may_end_at_different_times_and_all_may_catch_one_error(tmp_path):
    source = """
        import time, core
        from builtin_plugins.distributed import departures
        departures._DOUBT_SECONDS = 3
        try:
            with core.Runtime() as rt:
                rt.barrier()
                time.sleep(1.5 * rt.global_rank)
                raise ValueError
        except ValueError:
            with core.Runtime() as rt:
                print(rt.all_reduce(1))
                time.sleep(5 * rt.global_rank)
    """
    results = by_hand(write(tmp_path / "train.py", source), LIKE_NCCL, LIKE_NCCL)
    assert [(each.returncode, each.stdout, each.stderr) for each in results] == [(0, "2\n", "")] * 2


@slow
def test_a_handled_error_or_a_hasty_exit_does_not_end_a_rank_that_works_on(tmp_path):
    source = """
        import code, os, time, core
        from builtin_plugins.distributed import departures
        departures._DOUBT_SECONDS = 1
        (rt := core.Runtime()).barrier()
        [lambda: time.sleep(4) or print("saved"), lambda: code.InteractiveInterpreter().runsource("1/0"),
         lambda: time.sleep(1) or os._exit(0)][rt.global_rank]()
    """
    assert "saved" in run("core", "run", "--devices", 3, write(tmp_path / "train.py", source), env=LIKE_NCCL).stdout


@pytest.mark.parametrize("prepared", ["rt.prepare(*layers)", "rt.prepare(torch.nn.ModuleList(layers))"])
def test_a_steady_step_with_an_idle_layer_reads_nothing_and_the_process_is_left_tidy(tmp_path, prepared):
    source = f"""
        import os, torch, core, simccl
        torch.set_num_threads(64)
        with core.Runtime() as rt:
            layers = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
            first, second = {prepared}
            optimizer = rt.prepare(torch.optim.SGD([*first.parameters(), *second.parameters()]))
            x, reads = rt.to_device(torch.ones(4, 2)), []
            for step in range(7):
                before = simccl.stream.reads
                rt.backward((second if step % 2 else first)(x).mean(), count=(x > 0).sum())
                rt.clip_grad_norm([first, second], 1)
                rt.optimizer_step(optimizer), optimizer.zero_grad(), rt.should_stop()
                reads.append(simccl.stream.reads - before)
            rt.print(reads[4:], "NCCL_SOCKET_IFNAME" in os.environ, torch.get_num_threads() <= os.cpu_count())
    """
    assert (
        run("core", "run", write(tmp_path / "train.py", source), env=LIKE_NCCL).stdout
        == "[rank 0] [0, 0, 0] False True\n"
    )
