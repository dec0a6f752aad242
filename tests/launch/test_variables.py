"""No launcher's variables are ignored in silence."""

import json
import os
import re
import socket
import uuid

import pytest
from launchers import fake_flux, write_apinfo
from support import by_hand, finish, free_port, run, start, told, write

import core

SUM = "import core\nwith core.Runtime(timeout=60) as rt: print('rank', rt.global_rank, 'of', rt.all_reduce(1))"
HOSTS = ["127.0.0.1", "127.0.0.2"]  # two machines, both on loopback


def pods(tmp_path, command, *variables):
    script = write(tmp_path / "train.py", SUM)
    results = list(map(finish, [start(*command.split(), script, env=each) for each in variables]))
    ranks = sorted(line for each in results for line in re.findall(r"rank (\d of \d)", each.stdout))
    return ranks, "".join(each.stderr for each in results)


@pytest.mark.parametrize(
    ("command", "more", "size"), [("core run", {}, 4), ("core run", {"WORLD_SIZE": 4}, 4), ("python", {}, 2)]
)
def test_two_pods_with_kubeflows_variables_form_one_job(tmp_path, command, more, size):
    shared = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    own = [{"PET_NODE_RANK": pod, **more, **({"RANK": pod} if more else {})} for pod in range(2)]
    ranks, error = pods(tmp_path, command, *(shared | each for each in own))
    assert ranks == [f"{rank} of {size}" for rank in range(size)]
    assert "the others are idle" in error if command == "python" else error == ""


def test_the_only_pod_of_a_pytorchjob_starts_the_processes_that_world_size_counts(tmp_path):
    pod = {"PET_NNODES": 1, "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": 0, "RANK": 0, "WORLD_SIZE": 2}
    pod |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "CORE_TIMEOUT": 60}
    assert pods(tmp_path, "core run", pod) == (["0 of 2", "1 of 2"], "")
    ranks, error = pods(tmp_path, "python", pod)
    assert (ranks, "the other devices are idle" in error) == (["0 of 1"], True)


def flux(folder, job):
    fake_flux(folder, "echo '127.0.0.[1-2]'")
    shared = {
        "FLUX_JOB_ID": f"ƒ{job}",
        "FLUX_JOB_SIZE": 2,
        "FLUX_JOB_NNODES": 2,
        "FLUX_TASK_LOCAL_ID": 0,
        "PMI_SIZE": 2,
    }
    shared |= {"FLUX_URI": f"local://{folder}", "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    return [shared | {"FLUX_TASK_RANK": rank, "PMI_RANK": rank} for rank in range(2)]


def pals(folder, job):
    shared = {"PALS_APID": job, "PALS_APINFO": write_apinfo(folder, HOSTS, [0, 1]), "PALS_LOCAL_RANKID": 0}
    return [shared | {"PALS_RANKID": rank, "PALS_NODEID": rank, "PMIX_RANK": rank} for rank in range(2)]


def pals_with_pmi(folder, job):
    shared = {"PALS_APID": job, "PBS_NODEFILE": write(folder / "nodes", "\n".join(HOSTS)), "PMI_SIZE": 2}
    shared |= {"PMI_LOCAL_RANK": 0, "PMI_LOCAL_SIZE": 1}
    return [shared | {"PALS_RANKID": rank, "PMI_RANK": rank} for rank in range(2)]


def indexed_job(folder, job):
    shared = {"NNODES": 2, "MASTER_ADDR": HOSTS[0], "MASTER_PORT": free_port()}
    return [shared | {"JOB_COMPLETION_INDEX": index} for index in range(2)]


def jobset(folder, job):
    shared = indexed_job(folder, job)[0] | {"JOBSET_REPLICAS": 2}
    return [shared | {"JOBSET_JOB_INDEX": index} for index in range(2)]


def sagemaker(folder, job):
    return [{"TRAINING_JOB_NAME": job, "SM_HOSTS": json.dumps(HOSTS), "SM_CURRENT_HOST": host} for host in HOSTS]


def sagemaker_without_its_toolkit(folder, job):
    for host in HOSTS:
        write(folder / host / "input/config/resourceconfig.json", json.dumps({"hosts": HOSTS, "current_host": host}))
    return [{"TRAINING_JOB_NAME": job, "SAGEMAKER_BASE_DIR": folder / host} for host in HOSTS]


def skypilot(folder, job):
    shared = {"SKYPILOT_TASK_ID": job, "SKYPILOT_NODE_IPS": "\n".join(HOSTS), "SKYPILOT_NUM_NODES": 2}
    return [shared | {"SKYPILOT_NODE_RANK": rank} for rank in range(2)]


@pytest.mark.parametrize(
    ("launcher", "command"),
    [
        *(
            (each, command)
            for each in (flux, pals, indexed_job, sagemaker, skypilot)
            for command in ("python", "core run")
        ),
        *((each, "python") for each in (pals_with_pmi, jobset, sagemaker_without_its_toolkit)),
    ],
)
def test_two_processes_form_one_job_from_their_launchers_variables(tmp_path, launcher, command):
    assert pods(tmp_path, command, *launcher(tmp_path, uuid.uuid4().hex)) == (["0 of 2", "1 of 2"], "")


def test_the_launchers_own_flags_join_pods_that_nothing_else_would(tmp_path):
    command = f"core run --nodes 2 --rendezvous 127.0.0.1:{free_port()}"
    assert pods(tmp_path, command, *({"JOB_COMPLETION_INDEX": index} for index in range(2))) == (
        ["0 of 2", "1 of 2"],
        "",
    )


def test_a_machine_that_is_told_to_train_alone_uses_all_its_devices(tmp_path):
    node = skypilot(tmp_path, "job")[1] | {"CORE_ENVIRONMENT": "local"}
    assert pods(tmp_path, "core run --devices 2", node) == (["0 of 2", "1 of 2"], "")


def test_elastic_pods_meet_at_the_endpoint(tmp_path):
    shared = {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": f"127.0.0.1:{free_port()}", "PET_RDZV_BACKEND": "c10d"}
    assert pods(tmp_path, "core run", shared, shared) == (["0 of 2", "1 of 2"], "")


def test_a_flag_beats_torchruns_variable_and_an_unknown_one_is_named(tmp_path):
    ranks, error = pods(tmp_path, "core run --devices 1", {"PET_NPROC_PER_NODE": 3, "PET_TEE": 3})
    assert (ranks, "PET_TEE" in error) == (["0 of 1"], True)
    error = run("core", "run", tmp_path / "train.py", env={"PET_MAX_RESTARTS": "many"}, code=2).stderr
    assert error.startswith("core: PET_MAX_RESTARTS=many is not valid")


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("PET_NPROC_PER_NODE=2", "devices are idle.*core run"),
        ("CORE_DEVICE=2", "CORE_DEVICE is not a variable.*CORE_DEVICES"),
        ("core_precision=64", "Did you mean CORE_PRECISION"),
        ("CORE_MAX_RESTARTS=2", "--max-restarts"),
        ('SM_HOSTS=["algo-1"]', None),
        ("NNODES=1", None),
        ("NODE_RANK=0", None),
        ("CORE_PEER_ID=peer0", None),
    ],
)
def test_a_variable_that_has_no_effect_draws_one_warning(monkeypatch, variable, message):
    monkeypatch.setenv(*variable.split("="))
    with told() as messages:
        core.Runtime().close()
    assert [bool(re.search(message, each)) for each in messages] == [True] * bool(message)


@pytest.mark.parametrize(
    "variable", ['SM_HOSTS=["algo-1","algo-2"]', "NODE_RANK=1", "AWS_BATCH_JOB_NUM_NODES= 4", "PET_NNODES=2:4"]
)
def test_one_of_several_processes_trains_alone_only_if_it_is_told_to(monkeypatch, variable):
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)
    for begin in (core.Runtime, lambda: core.launch(print, devices=2)):
        with pytest.raises(core.CoreError, match=f"{name}=.*would train alone.*core run.*CORE_ENVIRONMENT=local"):
            begin()
    for settings in ({"environment": "local"}, {"strategy": "single"}):
        with core.Runtime(**settings) as rt:
            assert rt.world_size == 1


def test_the_launcher_stops_on_one_of_several_machines_that_it_cannot_join(tmp_path):
    script, several = write(tmp_path / "train.py", SUM), {"NODE_RANK": 1}
    assert "would train alone" in run("core", "run", script, env=several, code=1).stderr
    assert run("core", "run", script, env=several | {"CORE_ENVIRONMENT": "local"}).stdout == "rank 0 of 1\n"


def test_pods_without_a_place_to_meet_stop(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "2")
    with pytest.raises(core.CoreError, match="PET_NNODES=2 is set, but not PET_NODE_RANK or PET_MASTER_ADDR"):
        core.Runtime()


def test_a_pods_address_with_a_port_stops(monkeypatch):
    for name, value in {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1:1234"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    with pytest.raises(core.CoreError, match="Give the host alone, and its port in PET_MASTER_PORT"):
        core.Runtime()


def test_torchrun_may_show_each_rank_one_device(tmp_path):
    source = """
        import core

        class One(core.Accelerator):
            distributed_backend = "gloo"

            def device(self, index):
                import torch
                return torch.device("cpu")

            @core.hookimpl
            def create_accelerator(self):
                return core.Offer("one", 99, One)

        with core.Runtime(plugins=[One()], devices=2) as rt:
            rt.print(rt.all_gather(rt.local_rank).tolist())
    """
    words = ["--standalone", "--nproc-per-node", 2, "--virtual-local-rank", write(tmp_path / "train.py", source)]
    assert run("torchrun", *words, env={"CUDA_VISIBLE_DEVICES": "0,1"}).stdout == "[0, 1]\n"


@pytest.mark.slow
def test_two_jobs_whose_ids_give_one_port_do_not_meet_and_another_program_does_not_stop_them(tmp_path):
    def tasks(job):
        shared = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "here"}
        shared |= {"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_NODEID": 0}
        return [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]

    source = """
        import os, pathlib, time, core
        with core.Runtime(timeout=60) as rt:
            pathlib.Path(f"up-{os.environ['SLURM_JOB_ID']}").touch()
            while len(list(pathlib.Path().glob("up-*"))) < 2:
                time.sleep(0.05)
            print(*rt.all_gather(int(os.environ["SLURM_JOB_ID"])).tolist())
    """
    port = next(each for each in range(20000, 20100) if not is_taken(each))
    first = next(job for job in range(12007) if 20000 + job * 101 % 12007 == port)
    jobs, script = [first, first + 12007], write(tmp_path / "train.py", source)
    with socket.create_server(("127.0.0.1", port)):
        ranks = [start("python", script, env=each, cwd=tmp_path) for job in jobs for each in tasks(job)]
        assert [finish(rank).stdout for rank in ranks] == [f"{job} {job}\n" for job in jobs for _ in range(2)]


def is_taken(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return True
    return False


def test_processes_that_were_told_of_different_sizes_all_say_so_at_once(tmp_path):
    script = write(tmp_path / "train.py", "import core; core.Runtime()")
    for result in by_hand(script, {}, {"WORLD_SIZE": 3}):
        assert "Give all of them the same WORLD_SIZE" in result.stderr
