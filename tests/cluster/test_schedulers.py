"""Real Slurm, Open MPI and MPICH."""

import json
import os
import pty
import random
import re

import pytest
from support import ROOT, finish, wait_until, write

from builtin_plugins.environments.hostlist import expand_hosts

WHERE = """
    import os, socket, psutil, core
    with core.Runtime(timeout=60) as rt:
        rt.barrier()
        open_to = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        place = f"{rt.environment.name} {rt.global_rank}/{rt.all_reduce(1)} {socket.gethostname()}"
        os.write(1, f"at {place} {rt.node_rank}.{rt.local_rank}{' loopback' * (open_to == {'127.0.0.1'})}\\n".encode())
"""
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"


def places(output):
    return sorted(re.findall(r"at (\w+ \d+/.*?)\r?$", output, re.MULTILINE))


@pytest.fixture
def where(tmp_path):
    return write(tmp_path / "where.py", WHERE)


@pytest.mark.parametrize("launcher", ["srun -N 2 -n 2", f"{OPEN_MPI} -n 2", "mpirun.mpich -n 2"])
def test_the_example_gives_what_it_gives_under_core_run(login, digits, launcher):
    assert login.run(*launcher.split(), "python", *digits[0]).stdout == digits[1]


@pytest.mark.parametrize(
    "command",
    [
        "srun -N 2 -n 2 python -m core profile",
        "srun -N 2 --ntasks-per-node 1 core profile --devices 1",
        f"{OPEN_MPI} -n 2 python -m core profile",
        "mpirun.mpich -n 2 python -m core profile",
    ],
)
def test_a_profile_names_the_slow_rank(login, command):
    found = json.loads(login.run(*command.split(), "--json", ROOT / "tests" / "watched.py", "delay=loader").stdout)
    assert (found["slowest"], len(found["ranks"])) == (1, 2)
    assert "for its data" in found["likely_cause"]


LAYOUTS = {
    "srun -N 2 -n 3 -m cyclic python": ["slurm 0/3 n1 0.0", "slurm 1/3 n2 1.0", "slurm 2/3 n1 0.1"],
    "salloc -N 2 -n 2 python": ["local 0/1 n1 0.0"],
    "srun -N 2 --ntasks-per-node 1 core run --devices 2": [
        f"torchrun {rank}/4 n{rank // 2 + 1} {rank // 2}.{rank % 2}" for rank in range(4)
    ],
    "srun -n 1 -w n2 core run --devices 2": ["torchrun 0/2 n2 0.0 loopback", "torchrun 1/2 n2 0.1 loopback"],
    f"salloc -N 2 -n 2 {OPEN_MPI} python": ["mpi 0/2 n1 0.0", "mpi 1/2 n2 1.0"],
    "salloc -N 2 -n 2 mpirun.mpich -iface eth0 python": ["mpi 0/2 n1 0.0", "mpi 1/2 n2 1.0"],
}


@pytest.mark.parametrize("command", LAYOUTS)
def test_each_rank_knows_its_place(login, where, command):
    assert places(login.run(*command.split(), where).stdout) == LAYOUTS[command]


def test_rank_zero_may_be_on_the_second_listed_host(login, where, tmp_path):
    variables = {"SLURM_HOSTFILE": write(tmp_path / "hosts", "n2\nn1\n")}
    output = login.run("srun", "-n", "2", "-m", "arbitrary", "python", where, env=variables).stdout
    assert [place[:12] for place in places(output)] == ["slurm 0/2 n2", "slurm 1/2 n1"]


@pytest.mark.slow
def test_in_one_batch_job_python_runs_alone_and_two_steps_do_not_meet(login, where, tmp_path):
    step = f"srun --exact -n 2 python {where}"
    login.run(
        "sbatch",
        "--wait",
        "-N",
        "1",
        "-n",
        "4",
        "-w",
        "n1",
        "-o",
        "out",
        "--wrap",
        f"python {where}; {step} & {step}; wait",
        cwd=tmp_path,
    )
    ranks = [f"slurm {rank}/2 n1 0.{rank} loopback" for rank in (0, 0, 1, 1)]
    assert places((tmp_path / "out").read_text()) == ["local 0/1 n1 0.0", *ranks]


def batch_places(login, folder, submit, command):
    """Submit a batch job, and wait for its command. `sbatch --wait` would ask only twice a minute."""
    login.run(*submit.split(), "-o", "out", "--wrap", f"{command}; touch done", cwd=folder)
    wait_until((folder / "done").exists, 120)
    return places((folder / "out").read_text())


def test_a_batch_script_is_no_task_of_the_step_that_submitted_it(login, where, tmp_path):
    first = write(tmp_path / "first.sh", '[ "$SLURM_PROCID" = 1 ] || "$@"')
    submit = f"srun -N 2 -n 2 sh {first} sbatch -N 1 -n 1 -w n1"
    assert batch_places(login, tmp_path, submit, f"python {where}") == ["local 0/1 n1 0.0"]


def test_mpich_hands_on_the_batch_scripts_variables_and_its_ranks_still_meet(login, where, tmp_path):
    found = batch_places(login, tmp_path, "sbatch -N 2 -n 2", f"mpirun.mpich -iface eth0 python {where}")
    assert found == ["mpi 0/2 n1 0.0", "mpi 1/2 n2 1.0"]


def test_in_an_interactive_shell_python_runs_alone_and_srun_does_not(login, where):
    ours, theirs = pty.openpty()
    typed = f'[ "$SLURM_PROCID" = 1 ] || (python {where}; srun --overlap -n 2 python {where})'
    finish(
        login.start("srun", "-n", "2", "-w", "n1", "-N", "1", "--pty", "sh", "-c", typed, stdin=theirs, stdout=theirs)
    )
    output = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    assert places(output) == ["local 0/1 n1 0.0", "slurm 0/2 n1 0.0 loopback", "slurm 1/2 n1 0.1 loopback"], output


def test_scancel_lets_a_job_save(login, tmp_path):
    source = """
        import os, pathlib, time, torch, core
        with core.Runtime() as rt:
            for step, _ in enumerate(rt.prepare(torch.utils.data.DataLoader(range(10**5), num_workers=1))):
                if rt.should_stop():
                    break
                pathlib.Path("job").write_text(os.environ["SLURM_JOB_ID"]) if step == rt.global_rank == 0 else None
                time.sleep(0.01)
            rt.save("run", {"step": step})
    """
    job = login.start("srun", "-N", "2", "core", "run", write(tmp_path / "train.py", source), cwd=tmp_path)
    number = wait_until(lambda: (tmp_path / "job").exists() and (tmp_path / "job").read_text())
    login.run("scancel", "--signal=USR1", number)
    finish(job)
    assert (tmp_path / "run/manifest.json").exists()


def test_core_check_reports_a_clusters_health(login, tmp_path):
    words = ["srun", "-N", "2", "core", "check", "--json", "--precision", "32"]
    report = json.loads(login.run(*words, cwd=tmp_path).stdout)
    assert (report["passed"], report["environment"], report["world_size"]) == (True, "slurm", 2)
    assert min(report["latency"], report["bandwidth"]) > 0


def test_host_lists_expand_as_slurms_own_tool_does(login):
    generator = random.Random(0)

    def ranges():
        spans = [(generator.randint(0, 120), generator.randint(0, 12), generator.randint(1, 4)) for _ in range(3)]
        return ",".join(
            f"{at:0{width}}-{at + more:0{width}}" if more else f"{at:0{width}}" for at, more, width in spans
        )

    for _ in range(20):
        text = ",".join(generator.sample([f"a-[{ranges()}]", f"r[1-2]c[{ranges()}]", "login.site"], 2))
        assert expand_hosts("", text) == login.run("scontrol", "show", "hostnames", text).stdout.split()
