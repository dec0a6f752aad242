"""A pod of two hosts with two chips each, on the double of TorchTPU."""

import json

import pytest
from support import DIGITS, finish, write
from tpus import tpu_host

slow = pytest.mark.slow
RANKS = """
    import core
    with core.Runtime(timeout=90) as rt:
        rt.print(rt.device, rt.environment.name, rt.all_reduce(rt.to_device(__import__("torch").ones(1))).item())
"""


@pytest.fixture
def pod(tmp_path):
    """The variables of each host, as GKE sets them. A rank listens on its host's name, so these are the addresses."""
    shared = {"TPU_WORKER_HOSTNAMES": "10.77.0.1,10.77.0.2", "TPU_TOPOLOGY": "2x2x1"}
    return [tpu_host(tmp_path / f"n{at + 1}", 2) | shared | {"TPU_WORKER_ID": at} for at in range(2)]


def on_both(hosts, pod, *words, code=0):
    started = [host.start(*words, env=variables) for host, variables in zip(hosts, pod, strict=True)]
    return [finish(each, code, timeout=280) for each in started]


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_pod_conforms(hosts, pod, strategy):
    words = ["core", "run", "--strategy", strategy, "-m", "core", "check", "--json", "--precision", "32"]
    report = json.loads(on_both(hosts, pod, *words)[0].stdout.replace("[rank 0] ", ""))
    assert [report[key] for key in ("passed", "accelerator", "strategy", "world_size")] == [True, "tpu", strategy, 4]


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_pod_trains_the_example_as_the_cpu_does(hosts, pod, strategy):
    first, _ = on_both(hosts, pod, "core", "run", "--strategy", strategy, "-m", "core", "verify", DIGITS)
    assert f"accelerator tpu, strategy {strategy}, precision 32, seed 0, 4 rank(s)" in first.stdout
    assert "They agree" in first.stdout


def test_one_process_on_each_host_is_told_to_use_core_run(hosts, pod, tmp_path):
    for result in on_both(hosts, pod, "python", write(tmp_path / "train.py", RANKS), code=1):
        assert "start one `core run SCRIPT` on every host" in result.stderr


@pytest.mark.parametrize(
    ("words", "name"),
    [("--ntasks-per-node 2 python", "slurm"), pytest.param("--ntasks-per-node 1 core run", "torchrun", marks=slow)],
)
def test_under_slurm_the_ranks_own_hosts_form_the_slice(login, pod, tmp_path, words, name):
    variables = {key: pod[0][key] for key in ("PYTHONPATH", "CORE_DISABLE_PLUGINS")} | {"TORCH_TPU_TOPOLOGY": "2x2x1"}
    *layout, program = words.split(" ", 2)
    task = f"SIMTPU_ROOT={tmp_path}/$SLURMD_NODENAME exec {program} {write(tmp_path / 'train.py', RANKS)}"
    assert f"tpu:0 {name} 4.0" in login.run("srun", "-N", 2, *layout, "sh", "-c", task, env=variables).stdout


@slow
def test_a_hang_on_a_pod_is_reported(hosts, pod, tmp_path):
    source = """
        import time, torch, core
        with core.Runtime(timeout=40) as rt:
            time.sleep(200 * (rt.global_rank == 3))
            rt.all_reduce(torch.ones(1, device=rt.device)).item()
    """
    for result in on_both(hosts, pod, "core", "run", write(tmp_path / "train.py", source), code=1):
        assert "Missing: rank 3 on n2" in result.stderr
