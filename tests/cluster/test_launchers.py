"""Real submitit and Ray Train, and failures under srun on a back end that behaves as NCCL does."""

import os
import re
import subprocess

import pytest
import torch
from faults import assert_ends_with_cause, cases, faulty_script
from support import LIKE_NCCL, ROOT, assert_same, stint, write

import core

HELPERS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])}


@cases([("raises", 1, False), ("is killed", 1, True), ("is stopped", 0, True)])
def test_under_srun_a_failure_ends_the_job_with_its_cause(login, tmp_path, fault, culprit, uses_with):
    words = ["srun", "-N", "2", "-n", "2", "python", faulty_script(tmp_path, fault, culprit, uses_with)]
    result = login.run(*words, env=LIKE_NCCL, code=None, stderr=subprocess.STDOUT)
    assert result.returncode
    assert_ends_with_cause(tmp_path, fault, culprit, result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "culprit"), [("raises", 1), ("is stopped", 0), ("is stopped", 1)])
def test_it_does_on_gloo_too(login, tmp_path, fault, culprit):
    words = ["srun", "-N", "2", "-n", "2", "python", faulty_script(tmp_path, fault, culprit, uses_with=True)]
    assert_ends_with_cause(tmp_path, fault, culprit, login.run(*words, code=None, stderr=subprocess.STDOUT).stdout)


SUBMITS = """
    import os, pathlib, subprocess, time, submitit, core
    from support import stint

    class Task(submitit.helpers.Checkpointable):
        def __call__(self):
            with core.Runtime(timeout=60) as rt:
                weights = stint(rt, pathlib.Path("run"), 1)
                if not os.environ.get("SLURM_RESTART_COUNT"):
                    pathlib.Path(f"saved-{rt.global_rank}").touch()
                    time.sleep(200)
                return rt.environment.name, rt.world_size, weights

    executor = submitit.SlurmExecutor("logs")
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=10)
    job = executor.submit(Task())
    while len(list(pathlib.Path().glob("saved-*"))) < 2:
        time.sleep(0.1)
    subprocess.run(["scancel", "--signal=USR2", job.job_id], check=True)  # as Slurm does before it pre-empts a job
    while not all(job.task(task).paths.result_pickle.exists() for task in range(2)):
        # Slurm holds a requeued job back for two minutes.
        subprocess.run(["scontrol", "update", f"jobid={job.job_id}", "starttime=now"], capture_output=True)
        time.sleep(1)
    import torch
    torch.save(job.results(), "results.pt")
"""


@pytest.mark.slow
def test_a_job_of_submitit_is_requeued_and_goes_on(login, tmp_path):
    login.run("python", write(tmp_path / "submit.py", SUBMITS), cwd=tmp_path, env=HELPERS)
    [expected] = core.launch(stint, tmp_path / "whole", 2)
    results = torch.load(tmp_path / "results.pt")
    assert [each[:2] for each in results] == [("slurm", 2)] * 2
    assert_same(results[1][2], expected, atol=1e-5)


RAY = """
    import pathlib, sys, time, ray, ray.train.torch, torch, core
    from support import stint

    folder, hangs = pathlib.Path.cwd(), len(sys.argv) > 1

    def train():
        with core.Runtime(timeout=5 if hangs else 60) as rt:
            if hangs:
                time.sleep(99) if rt.global_rank else rt.barrier()
            weights = stint(rt, folder / "run", 2)
            torch.save((rt.world_size, rt.local_rank, weights), folder / f"rank-{rt.global_rank}.pt")

    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=10**8)
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(folder / "ray")),
    ).fit()
"""
# The host has no route to anywhere but the other one.
QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": 0, "AWS_EC2_METADATA_DISABLED": "true", "GLOO_SOCKET_IFNAME": "lo", **HELPERS}


@pytest.mark.slow
def test_ray_train_matches_one_process(hosts, tmp_path):
    hosts[0].run("python", write(tmp_path / "fit.py", RAY), cwd=tmp_path, env=QUIET_RAY)
    [expected] = core.launch(stint, tmp_path / "whole", 2)
    for rank in range(2):
        size, local_rank, weights = torch.load(tmp_path / f"rank-{rank}.pt")
        assert (size, local_rank) == (2, rank)
        assert_same(weights, expected, atol=1e-5)


@pytest.mark.slow
def test_a_hang_under_ray_train_is_reported(hosts, tmp_path):
    words = ["python", write(tmp_path / "fit.py", RAY), "hangs"]
    screen = hosts[0].run(*words, cwd=tmp_path, env=QUIET_RAY, code=1, stderr=subprocess.STDOUT).stdout
    assert re.search(r"The job hangs.*Waiting: rank 0.*Missing: rank 1", screen, re.DOTALL), screen


def test_two_jobs_of_mpich_across_hosts_have_different_ids(login, tmp_path):
    source = "import os, core\nwith core.Runtime(timeout=60) as rt: rt.print(rt.environment.job_id)"
    twice = f"for _ in 1 2; do mpirun.mpich -iface eth0 python {write(tmp_path / 'id.py', source)}; done"
    assert len(set(login.run("salloc", "-N", "2", "-n", "2", "sh", "-c", twice).stdout.split())) == 2
