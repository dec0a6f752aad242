"""plugins_tpu in real processes, on the double of TorchTPU. tests/cluster has it on two hosts."""

import json
import re
import subprocess

import pytest
from faults import assert_ends_with_cause, faulty_script
from installs import Venv, commit_copy
from support import DIGITS, ROOT, by_hand, run, write
from tpus import V6E, V7, tpu_host

slow, pytestmark = pytest.mark.slow, pytest.mark.cold  # torch loads a back end when it is imported
STRATEGIES = ["ddp", "fsdp"]


@pytest.fixture
def two(tmp_path):
    return tpu_host(tmp_path / "host", 2)


def failures(*words, env):
    report = json.loads(run("core", "check", "--json", *words, env=env, code=None).stdout)
    assert report["accelerator"] == "tpu"
    return [each["problem"] for each in report["checks"] if not each["passed"]]


@pytest.mark.parametrize(
    "words", ["--precision 32", *(pytest.param(f"--strategy {each}", marks=slow) for each in STRATEGIES)]
)
def test_it_conforms(two, words):
    assert failures(*words.split(), env=two) == []


@slow
@pytest.mark.parametrize("words", ["--mesh shard=2,tensor=2", "--mesh replicate=2,shard=2", "--devices 4"])
def test_it_conforms_on_four_chips(tmp_path, words):
    assert failures(*words.split(), "--precision", "32", env=tpu_host(tmp_path, 4, V6E)) == []


@slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_example_trains_as_on_the_cpu(two, strategy):
    result = run("core", "verify", "--strategy", strategy, DIGITS, env=two)
    assert f"accelerator tpu, strategy {strategy}" in result.stdout
    assert "They agree" in result.stdout


PRODUCT = """
    import os, torch, core
    with core.Runtime(seed=0, timeout=60) as rt:
        x = torch.full((1, 1), 1 + 2**-12, device=rt.device)
        draws = rt.all_gather(torch.rand(1, device=rt.device)).flatten().tolist()
        print(rt.device, rt.world_size, (x @ x).item() > 1, draws == [torch.rand(1).item()] * rt.world_size)
    print("RANK" in os.environ, torch.get_float32_matmul_precision())
"""


@slow
@pytest.mark.parametrize("kind", [V6E, V7])
def test_plain_python_takes_one_chip_seeds_it_and_multiplies_in_float32(tmp_path, kind):
    result = run("python", write(tmp_path / "train.py", PRODUCT), env=tpu_host(tmp_path / "host", 4, kind))
    assert (result.stdout, result.stderr) == ("tpu:0 1 True True\nFalse medium\n", "")


@slow
def test_ranks_of_another_launcher_agree_on_their_slice(tmp_path, two):
    results = by_hand(write(tmp_path / "train.py", PRODUCT), two, two)
    assert [(each.stdout, each.stderr) for each in results] == [("tpu:0 2 True True\nTrue medium\n", "")] * 2
    result = run("torchrun", "--standalone", "--nproc-per-node", 2, tmp_path / "train.py", env=two)
    assert result.stdout.count("tpu:0 2 True True") == 2


@slow
def test_each_rank_is_told_a_count_that_the_host_cannot_run(tmp_path):
    host = tpu_host(tmp_path / "host", 4, V6E)
    for result in by_hand(write(tmp_path / "train.py", PRODUCT), host, host):
        assert "A host with TPU v6e cannot run 2 ranks. It can run 1 or 4" in result.stderr


@slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("core.Runtime(devices=[1])", "holds TPU device 0, and cannot change to 1"),
        ("core.launch(id)", "Another process holds"),
    ],
)
def test_a_process_keeps_its_device(two, line, words):
    assert words in run("python", "-c", f"import core; core.Runtime().close(); {line}", env=two, code=1).stderr


@slow
@pytest.mark.parametrize("words", ["--strategy ddp", "--mesh tensor=2"])
def test_ignored_labels_are_weighed_as_in_one_process(tmp_path, two, words):
    source = """
        import torch, core
        from support import assert_parity
        labels = torch.tensor([0, 1, -100, -100, 2, 1, 0, -100, 2, 1, 1])
        data = torch.utils.data.TensorDataset(torch.randn(11, 4, generator=torch.manual_seed(0)), labels)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
        with core.Runtime(timeout=60) as rt:
            def loss(model, x, y):
                return torch.nn.functional.cross_entropy(model(x), y)
            assert_parity(rt, model, data, loss, batch=3, atol=1e-5, plan={"0": "column", "2": "row"})
    """
    variables = two | {"PYTHONPATH": f"{two['PYTHONPATH']}:{ROOT / 'tests'}"}
    run("core", "run", *words.split(), write(tmp_path / "train.py", source), env=variables)


HANG = """
    import time, torch, core
    with core.Runtime(timeout=6, strategy="{strategy}") as rt:
        model = rt.prepare(torch.nn.Linear(2, 2))
        for step in range(9):
            if step == 5 and rt.global_rank == 1:
                time.sleep(200)
            {call}.sum().item()
"""


@slow
@pytest.mark.parametrize(
    ("strategy", "call"), [("ddp", "rt.all_reduce(model(torch.ones(2)))"), ("fsdp", "model(torch.ones(2))")]
)
def test_a_hang_is_reported_although_the_back_end_keeps_no_count(tmp_path, two, strategy, call):
    script = write(tmp_path / "train.py", HANG.format(strategy=strategy, call=call))
    error = run("core", "run", script, env=two, code=1).stderr
    assert re.search(r"The job hangs.*Waiting: rank 0.*\.item\(\).*Missing: rank 1.*time.sleep", error, re.DOTALL), (
        error
    )


@slow
@pytest.mark.parametrize("fault", ["raises", "is killed", "ends"])
def test_a_failure_ends_the_job_with_its_cause(tmp_path, two, fault):
    script = faulty_script(tmp_path, fault, 1, uses_with=False)
    result = run("core", "run", script, env=two, code=None, stderr=subprocess.STDOUT)
    assert_ends_with_cause(tmp_path, fault, 1, result.stdout)


@slow
@pytest.mark.parametrize(
    ("line", "variables", "words"),
    [
        ("torch.tpu.set_device(0)", {}, "serves only callers inside torch"),
        ("torch.ones(1).to('tpu:1')", {}, "has tpu:0 only"),
        ("torch.ones(1).to('tpu')", {"WORLD_SIZE": 2, "RANK": 0}, "needs LOCAL_RANK, MASTER_ADDR"),
        ("x = torch.full((1, 1), 1 + 2**-12, device='tpu'); assert (x @ x).item() > 1", {}, "AssertionError"),
    ],
)
def test_the_double_keeps_torchtpus_rules(two, line, variables, words):
    assert words in run("python", "-c", f"import torch; {line}", env=two | variables, code=1).stderr


@slow
@pytest.mark.parametrize("source", ["path", "git"])
def test_installed_on_a_machine_without_a_tpu_it_declines_and_loads_nothing(tmp_path, source):
    commit_copy(ROOT, clone := tmp_path / "clone")
    url = f"git+file://{clone}"
    environment, host = Venv(tmp_path), tpu_host(tmp_path / "host", 0)
    environment.install(
        *([clone, clone / "plugins_tpu"] if source == "path" else [url, f"{url}#subdirectory=plugins_tpu"])
    )
    for variables in ({}, host):  # without TorchTPU, and with its double
        listing = json.loads(environment.run("core", "list-plugins", "--json", env=variables).stdout)
        found = {each["name"]: (each["plugin"], each["reason"], each["chosen"]) for each in listing["accelerators"]}
        assert (found["tpu"], found["cpu"][2]) == (("tpu", "this machine has no TPU", False), True)
    assert not (tmp_path / "host/loaded").exists()
