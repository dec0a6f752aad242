"""What each launcher's variables mean. tests/cluster runs the launchers themselves."""

import json
import os
import random
import socket

import pytest
from launchers import fake_flux, write_apinfo

import core
from builtin_plugins.environments.hostlist import expand_hosts
from core._contracts.config import Config
from core._plugins.selection import Selection

JOB = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "gpu[08-09]", "SLURM_JOB_NUM_NODES": 2, "SLURM_NTASKS": 3}
BATCH = JOB | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURMD_NODENAME": "gpu08"}
STEP = BATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_NODELIST": "gpu[08-09]"}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "2,1", "SLURM_PROCID": 2, "SLURM_LOCALID": 1}
ALONE = STEP | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_NODELIST": "gpu08", "SLURM_STEP_TASKS_PER_NODE": 1}
ALONE |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS_PER_NODE": 2}
OPEN_MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": 1, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items()}
INTEL = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2, "I_MPI_HYDRA_UUID": "abc"}
JSRUN = {"LSB_JOBID": 9, "JSM_NAMESPACE_RANK": 3, "JSM_NAMESPACE_SIZE": 4, "JSM_NAMESPACE_LOCAL_RANK": 1}
PLAIN = {"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "main", "MASTER_PORT": 1234}
TORCHRUN = PLAIN | {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
FLUX = {"FLUX_JOB_ID": "ƒ2a", "FLUX_JOB_SIZE": 2, "FLUX_JOB_NNODES": 1, "FLUX_TASK_RANK": 1, "FLUX_TASK_LOCAL_ID": 1}
FLUX |= {"PMI_RANK": 1, "PMI_SIZE": 2}
INSTANCE = {"FLUX_URI": "local:///run/flux"}
FLUX_ALONE = FLUX | {"FLUX_JOB_SIZE": 1, "FLUX_TASK_RANK": 0, "FLUX_TASK_LOCAL_ID": 0, "PMI_RANK": 0, "PMI_SIZE": 1}
PALS_PMIX = {"PALS_APID": "5f-1", "PALS_RANKID": 1, "PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 2, "PMIX_RANK": 1}
PALS = {"PALS_APID": "5f-1", "PALS_RANKID": 1, "PMI_RANK": 1, "PMI_SIZE": 2, "PMI_LOCAL_RANK": 1, "PMI_LOCAL_SIZE": 2}
PALS_ALONE = PALS | {"PALS_RANKID": 0, "PMI_RANK": 0, "PMI_SIZE": 1, "PMI_LOCAL_RANK": 0, "PMI_LOCAL_SIZE": 1}
POD = {"JOB_COMPLETION_INDEX": 1, "NNODES": 4, "MASTER_ADDR": "main"}
REPLICA = {"JOBSET_JOB_INDEX": 1, "JOBSET_REPLICAS": 2}
SAGEMAKER = {"SM_HOSTS": '["algo-2","algo-1"]', "SM_CURRENT_HOST": "algo-2", "SM_HOST_COUNT": 2}
SKYPILOT = {"SKYPILOT_NODE_IPS": "10.0.0.9\n10.0.0.1", "SKYPILOT_NODE_RANK": 1, "SKYPILOT_NUM_NODES": 2}
ONE_POD = PLAIN | {"RANK": 0, "PET_NNODES": 1, "PET_NODE_RANK": 0, "PET_NPROC_PER_NODE": 4}


def select(variables, **settings):
    selection = Selection(Config(**settings), {name: str(value) for name, value in variables.items()}).choose()
    selection.check_not_alone()
    return selection


CASES = {
    "srun with uneven, cyclic tasks": (STEP, ("slurm", 2, 3, 1, 2, "gpu08")),
    "a job named bash": (STEP | {"SLURM_JOB_NAME": "bash"}, ("slurm", 2, 3, 1, 2, "gpu08")),
    "one task of two for each node": (ALONE, ("slurm", 0, 1, 0, 1, "127.0.0.1")),
    "a container's agreeing RANK": (STEP | PLAIN | {"RANK": 2, "WORLD_SIZE": 3}, ("slurm", 2, 3, 1, 2, "main")),
    "srun with PMI": (STEP | {"PMI_RANK": 2, "PMI_SIZE": 3}, ("slurm", 2, 3, 1, 2, "gpu08")),
    "an IPv6 address": (STEP | {"MASTER_ADDR": "[fd00::1]"}, ("slurm", 2, 3, 1, 2, "fd00::1")),
    "python in sbatch": (BATCH, ("local", 0, 1, 0, 1, None)),
    "salloc's own shell": (STEP | {"SLURM_STEP_ID": 4294967290}, ("local", 0, 1, 0, 1, None)),
    "that shell, with a signed id": (STEP | {"SLURM_STEP_ID": -6, "PMI_SIZE": 3}, ("local", 0, 1, 0, 1, None)),
    "srun standing in for PALS": (STEP | PALS | {"PMI_SIZE": 3}, ("slurm", 2, 3, 1, 2, "gpu08")),
    "torchrun in srun": (STEP | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "torchrun in mpirun": (OPEN_MPI | TORCHRUN | {"RANK": 3}, ("torchrun", 3, 4, 1, 2, "main")),
    "another launcher in srun": (ALONE | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "mpirun in sbatch": (STEP | OPEN_MPI, ("mpi", 1, 4, 1, 2, "gpu08")),
    "mpirun in bsub": (OPEN_MPI | {"LSB_MCPU_HOSTS": "a 1 b 3"}, ("mpi", 1, 4, 1, 2, "a")),
    "Intel MPI": (INTEL, ("mpi", 1, 2, 1, 2, "127.0.0.1")),
    "jsrun behind a launch node": (JSRUN | {"LSB_MCPU_HOSTS": "batch1 1 a 42 b 42"}, ("lsf", 3, 4, 1, 2, "a")),
    "jsrun without one": (JSRUN | {"LSB_HOSTS": "a b b b"}, ("lsf", 3, 4, 1, 2, "a")),
    "a Kubeflow pod": (PLAIN, ("env", 1, 4, 0, 1, "main")),
    "the only pod of a PyTorchJob": (ONE_POD, ("pet", 0, 1, 0, 1, None)),
    "torchrun in that pod": (ONE_POD | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "the only pod of a TrainJob": ({"JOB_COMPLETION_INDEX": 0, "PET_NNODES": 1}, ("local", 0, 1, 0, 1, None)),
    "flux run": (FLUX, ("flux", 1, 2, 1, 2, "127.0.0.1")),
    "flux run of one task": (FLUX_ALONE, ("flux", 0, 1, 0, 1, "127.0.0.1")),
    "Flux in srun": (STEP | FLUX, ("flux", 1, 2, 1, 2, "127.0.0.1")),
    "Flux in MPICH's mpirun": (INTEL | FLUX | {"MPI_LOCALRANKID": 0}, ("flux", 1, 2, 1, 2, "127.0.0.1")),
    "Flux in Open MPI's mpirun": (OPEN_MPI | INSTANCE | FLUX, ("flux", 1, 2, 1, 2, "127.0.0.1")),
    "the shell of such a Flux": (INSTANCE | {"MPI_LOCALRANKID": 0}, ("local", 0, 1, 0, 1, None)),
    "Flux standing in for PALS": (FLUX | {"PALS_RANKID": 1}, ("flux", 1, 2, 1, 2, "127.0.0.1")),
    "mpirun in flux run": (FLUX_ALONE | INTEL, ("mpi", 1, 2, 1, 2, "127.0.0.1")),
    "torchrun in flux run": (FLUX | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "another launcher in flux run": (FLUX_ALONE | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "PALS": (PALS, ("pbs", 1, 2, 1, 2, "127.0.0.1")),
    "PALS with one rank": (PALS_ALONE, ("pbs", 0, 1, 0, 1, "127.0.0.1")),
    "PALS, told the size": (PALS_PMIX | {"PMI_SIZE": 2}, ("pbs", 1, 2, 1, 2, "127.0.0.1")),
    "PALS, with the user's own ranks": (PALS_PMIX | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "torchrun in PALS": (PALS_PMIX | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "python in qsub": ({"PBS_JOBID": "7.pbs", "PBS_TASKNUM": 1, "PBS_NODENUM": 0}, ("local", 0, 1, 0, 1, None)),
    "mpirun in Azure ML": (OPEN_MPI | {"AZ_BATCHAI_MPI_MASTER_NODE": "10.0.0.4"}, ("mpi", 1, 4, 1, 2, "10.0.0.4")),
    "mpirun in Azure Batch": (OPEN_MPI | {"AZ_BATCH_MASTER_NODE": "10.0.0.4:6000"}, ("mpi", 1, 4, 1, 2, "10.0.0.4")),
    "an Indexed Job": (POD, ("kubernetes", 1, 4, 0, 1, "main")),
    "a JobSet with two replicas": (POD | REPLICA, ("kubernetes", 3, 4, 0, 1, "main")),
    "independent pods": (POD | {"NNODES": 1}, ("local", 0, 1, 0, 1, None)),
    "torchrun in an Indexed Job": (TORCHRUN | {"JOB_COMPLETION_INDEX": 1}, ("torchrun", 1, 4, 1, 2, "main")),
    "an Indexed Job that sets RANK": (POD | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "SageMaker": (SAGEMAKER, ("sagemaker", 1, 2, 0, 1, "algo-1")),
    "SageMaker on one host": ({"SM_HOSTS": '["a"]', "SM_CURRENT_HOST": "a"}, ("local", 0, 1, 0, 1, None)),
    "mpirun in SageMaker": (SAGEMAKER | OPEN_MPI, ("mpi", 1, 4, 1, 2, "algo-1")),
    "torchrun in SageMaker": (SAGEMAKER | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "SkyPilot": (SKYPILOT, ("skypilot", 1, 2, 0, 1, "10.0.0.9")),
    "SkyPilot on one node": ({"SKYPILOT_NODE_IPS": "a", "SKYPILOT_NODE_RANK": 0}, ("local", 0, 1, 0, 1, None)),
    "SkyPilot, with the user's own ranks": (SKYPILOT | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "mpirun in SkyPilot": (SKYPILOT | OPEN_MPI, ("mpi", 1, 4, 1, 2, "10.0.0.9")),
}


@pytest.mark.parametrize("case", CASES)
def test_the_innermost_launcher_says_where_a_rank_stands(case):
    found = select(CASES[case][0]).environment
    fields = ("name", "global_rank", "world_size", "local_rank", "local_world_size", "main_address")
    assert tuple(getattr(found, field) for field in fields) == CASES[case][1]


REFUSED = [
    (STEP | {"SLURM_PROCID": 3}, "SLURM_PROCID=3 is not below SLURM_STEP_NUM_TASKS=3"),
    (STEP | {"SLURM_LOCALID": 2}, "SLURM_LOCALID='2' is not valid"),
    (STEP | {"SLURM_NODEID": ""}, "not SLURM_NODEID"),
    (STEP | {"SLURM_STEP_NUM_TASKS": "x"}, "SLURM_STEP_NUM_TASKS='x'"),
    (STEP | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, r"SLURM_STEP_TASKS_PER_NODE=2\(x2\) contradicts"),
    (STEP | {"SLURM_STEP_TASKS_PER_NODE": "1(x999999999)"}, "more than 100,000"),
    *(
        (STEP | {"SLURM_STEP_NODELIST": bad}, "SLURM_STEP_NODELIST=")
        for bad in ("a[1-", "a[2-1]", "a,,b", "a[[1]]", "a b")
    ),
    (STEP | {"SLURM_STEP_NODELIST": "a[1-99999]b[1-999999999]"}, "more than 100,000 hosts"),
    (STEP | PLAIN | {"WORLD_SIZE": 3}, "RANK=1 contradicts SLURM_PROCID=2"),
    (STEP | {"MASTER_ADDR": "a:1"}, "its port in MASTER_PORT"),
    (STEP | {"MASTER_PORT": 70000}, "MASTER_PORT='70000'"),
    (OPEN_MPI, "-x MASTER_ADDR=HOST"),
    (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 5}, "OMPI_COMM_WORLD_LOCAL_SIZE=5 cannot be above"),
    ({"MPI_LOCALRANKID": 0}, "MPI_LOCALRANKID=0 is set, but not PMI_RANK"),
    (OPEN_MPI | {"PBS_NODEFILE": "/no/such"}, "PBS_NODEFILE=/no/such cannot be read.*MASTER_ADDR"),
    (FLUX | {"FLUX_TASK_RANK": 2}, "FLUX_TASK_RANK=2 is not below FLUX_JOB_SIZE=2"),
    (FLUX | {"FLUX_JOB_NNODES": 3}, "FLUX_JOB_NNODES='3' is not valid"),
    (FLUX | {"FLUX_TASK_LOCAL_ID": ""}, "not FLUX_TASK_LOCAL_ID"),
    (PALS_PMIX, "would train alone.*--env PMI_SIZE=N"),
    (PALS | {"PMI_SIZE": 4}, "--env MASTER_ADDR=HOST"),
    (PALS | {"PMI_LOCAL_SIZE": 3}, "PMI_LOCAL_SIZE=3 cannot be above PMI_SIZE=2"),
    (POD | {"NNODES": ""}, "Set NNODES to the Job's `completions`, or to 1"),
    (REPLICA | {"JOB_COMPLETION_INDEX": 0}, "Set NNODES"),
    (POD | {"NNODES": "2:4"}, "NNODES='2:4' is not valid"),
    (POD | {"JOB_COMPLETION_INDEX": 4}, "NNODES=4 does not fit pod 4"),
    (POD | REPLICA | {"NNODES": 5}, "NNODES=5 does not fit pod 1 in one of 2"),
    (POD | {"JOBSET_JOB_INDEX": 1}, "but not JOBSET_REPLICAS"),
    *((SAGEMAKER | {"SM_HOSTS": bad}, "SM_HOSTS=.* does not list") for bad in ("a,b", '"ab"', "[1, 2]", "{}")),
    (SAGEMAKER | {"SM_CURRENT_HOST": "algo-3"}, "does not hold SM_CURRENT_HOST='algo-3'"),
    (SKYPILOT | {"SKYPILOT_NODE_RANK": 2}, "SKYPILOT_NODE_RANK='2' is not valid.*from 0 to 1"),
    (JSRUN | {"LSB_MCPU_HOSTS": "a b"}, "LSB_MCPU_HOSTS='a b'"),
    (JSRUN | {"LSB_DJOB_RANKFILE": "/no/such"}, "LSB_DJOB_RANKFILE=/no/such cannot be read"),
]


@pytest.mark.parametrize(("variables", "message"), REFUSED)
def test_malformed_variables_are_named_at_once(variables, message):
    with pytest.raises(core.CoreError, match=message):
        select(variables)


def test_no_value_of_any_variable_lets_a_rank_train_alone():
    generator = random.Random(0)
    launchers = [STEP, OPEN_MPI | {"MASTER_ADDR": "a"}, INTEL, JSRUN | {"LSB_HOSTS": "a b"}]
    for _ in range(150):
        variables = dict(generator.choice([*launchers, FLUX, PALS, POD | REPLICA, SAGEMAKER, SKYPILOT]))
        variables[generator.choice(list(variables))] = generator.choice(["-1", "²", "9" * 5000, "[", "1.0", "0x1", "٣"])
        try:
            assert select(variables).environment.world_size > 1
        except core.CoreError as error:
            assert "build() raised" not in str(error)  # noqa: PT017


def vertex(*pools):
    cluster = {f"workerpool{at}": ["host:2222"] * size for at, size in enumerate(pools)}
    return {"CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": {"type": "workerpool0", "index": 0}})}


# The variables of a process that is one of several, and those of one that is rightly alone.
SIGNS = {
    "Google Batch": ({"BATCH_TASK_COUNT": 2, "BATCH_TASK_INDEX": 0}, {"BATCH_TASK_COUNT": 1, "BATCH_TASK_INDEX": 0}),
    "Vertex AI": (vertex(1, 1), vertex(1)),
    "pbsdsh": ({"PBS_TASKNUM": "00000002", "PBS_NODENUM": 0}, {"PBS_TASKNUM": 1, "PBS_NODENUM": 0}),
    "Torque's pbsdsh": ({"PBS_VNODENUM": 1}, {"PBS_VNODENUM": 0}),
    "blaunch": ({"LSF_PM_TASKID": 2}, {"LSF_PM_TASKID": 1}),
    "aprun": ({"ALPS_APP_PE": 1}, {"ALPS_APP_PE": 0}),
    "an unknown PMI launcher": ({"PMI_SIZE": 2, "PMI_RANK": 0}, {"PMI_RANK": 0, "PMI_SIZE": 1}),
    "an Indexed Job": ({"JOB_COMPLETION_INDEX": 1}, {"JOB_COMPLETION_INDEX": 1, "NNODES": 1}),
    "SkyPilot's setup": ({"SKYPILOT_NUM_NODES": 2}, {"CLUSTER_SPEC": "another program's"}),
}


@pytest.mark.parametrize("launcher", SIGNS)
def test_a_process_that_cannot_find_the_others_stops_unless_it_is_told_to_train_alone(launcher):
    several, alone = SIGNS[launcher]
    with pytest.raises(core.CoreError, match=f"{next(iter(several))}.*would train alone.*CORE_ENVIRONMENT=local"):
        select(several)
    for selection in (select(alone), select(several, environment="local"), select(several, strategy="single")):
        assert (selection.environment.name, selection.warnings()) == ("local", [])
    assert select(several | PLAIN).environment.world_size == 4


@pytest.mark.parametrize("variables", [PALS, POD, SAGEMAKER, SKYPILOT])
@pytest.mark.parametrize("settings", [{"environment": "local"}, {"strategy": "single"}])
def test_a_process_that_could_find_the_others_may_be_told_to_train_alone(variables, settings):
    assert select(variables, **settings).environment.name == "local"


def test_the_first_pod_may_be_the_only_one_and_so_is_warned():
    [warning] = select({"JOB_COMPLETION_INDEX": 0}).warnings()
    assert "Set NNODES" in warning


@pytest.mark.parametrize(
    ("name", "more", "first"),
    [
        ("train-1-1.pods.team.svc.cluster.local", {}, "train-1-0.pods.team.svc.cluster.local"),
        ("train-workers-1-1.train.team.svc.site", REPLICA, "train-workers-0-0.train.team.svc.site"),
        ("train-1", {}, None),
        ("node-1.site", {}, None),
    ],
)
def test_a_pod_derives_the_first_pods_name_from_its_own(monkeypatch, name, more, first):
    monkeypatch.setattr(socket, "getfqdn", lambda: name)
    variables = POD | more | {"MASTER_ADDR": ""}
    if first:
        assert select(variables).environment.main_address == first
    else:
        with pytest.raises(core.CoreError, match=r"subdomain.*MASTER_ADDR"):
            select(variables)


def test_sagemakers_main_host_listens_though_it_is_not_the_first():
    hosts = [SAGEMAKER | {"MASTER_ADDR": "algo-2", "SM_CURRENT_HOST": name} for name in ("algo-1", "algo-2")]
    assert [select(each).environment.listens for each in hosts] == [False, True]


def test_flux_is_asked_for_the_hosts_of_several_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    task = FLUX | INSTANCE | {"FLUX_JOB_NNODES": 2, "FLUX_JOB_SIZE": 4}
    fake_flux(tmp_path, "echo 'fluke[9-10]'")
    found = select(task).environment
    assert (found.main_address, found.local_world_size) == ("fluke9", 2)
    assert select(JOB | OPEN_MPI | INSTANCE | {"PMIX_RANK": 1}).environment.main_address == "fluke9"
    fake_flux(tmp_path, "echo no broker >&2; exit 1")
    with pytest.raises(core.CoreError, match=r"no broker.*Set MASTER_ADDR"):
        select(task)
    assert select(task | {"MASTER_ADDR": "main"}).environment.main_address == "main"


@pytest.mark.parametrize("version", [1, 5])
def test_the_file_of_pals_gives_the_size_and_an_uneven_layout(tmp_path, version):
    layout = {"PALS_APINFO": write_apinfo(tmp_path, ["x1", "x2"], [1, 0, 1], version)}
    found = [select(layout | {"PALS_RANKID": rank}).environment for rank in range(3)]
    assert {(each.world_size, each.main_address) for each in found} == {(3, "x2")}
    places = [(each.node_rank, each.local_rank, each.local_world_size, each.listens) for each in found]
    assert places == [(0, 0, 2, True), (1, 0, 1, False), (0, 1, 2, False)]


def test_a_file_of_pals_that_is_cut_short_or_too_new_is_not_believed(tmp_path):
    whole = write_apinfo(tmp_path, ["x1", "x2"], [0, 1]).read_bytes()
    for data in (*(whole[:size] for size in range(0, len(whole), 37)), b"\x06" + whole[1:]):
        (tmp_path / "apinfo").write_bytes(data)
        with pytest.raises(core.CoreError, match="--env PMI_SIZE=N"):
            select(PALS_PMIX | {"PALS_APINFO": tmp_path / "apinfo"})


@pytest.mark.parametrize("launcher", [OPEN_MPI, PALS | {"PMI_SIZE": 4}])
def test_ranks_under_pbs_meet_on_the_first_host_of_its_file(tmp_path, monkeypatch, launcher):
    monkeypatch.setattr(socket, "gethostname", lambda: "x2")
    variables = launcher | {"PBS_NODEFILE": tmp_path / "nodes"}
    (tmp_path / "nodes").write_text("x1.site\r\nx1.site\r\nx2.site\r\nx2.site\r\n")
    found = select(variables).environment
    assert (found.main_address, found.listens) == ("x1.site", False)
    (tmp_path / "nodes").write_text("x1:2\nx2:2\n")
    with pytest.raises(core.CoreError, match="holds 'x1:2', which is no host"):
        select(variables)


def test_mpirun_does_not_believe_the_node_name_of_the_batch_script(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu09")
    rank = INTEL | {"MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1}
    assert select(BATCH | rank).environment.listens is False


def test_the_elements_of_an_lsf_array_do_not_meet():
    elements = [JSRUN | {"LSB_HOSTS": "a", "PMIX_NAMESPACE": 1, "LSB_JOBINDEX": index} for index in (1, 2)]
    assert len({select(each).environment.job_id for each in elements}) == 2


def test_host_lists_keep_zeros_and_multiply():
    assert expand_hosts("", "gpu[08-10,1],r[1-2]c[1-2].x,10.0.0.[9-10]") == [
        *("gpu08", "gpu09", "gpu10", "gpu1", "r1c1.x", "r1c2.x", "r2c1.x", "r2c2.x", "10.0.0.9", "10.0.0.10")
    ]


def test_the_first_listed_host_listens_though_rank_zero_is_elsewhere():
    zero = STEP | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 1, "SLURMD_NODENAME": "gpu09"}
    other = STEP | {"SLURM_LOCALID": 0}
    assert [select(each).environment.listens for each in (zero, other, STEP)] == [False, True, False]
    own = {"MASTER_ADDR": "gpu09.site", "MASTER_PORT": 5}
    assert [(e.listens, e.main_port) for e in (select(v | own).environment for v in (zero, other))] == [
        (True, 5),
        (False, 5),
    ]


def test_jobs_and_steps_of_one_time_get_different_ports():
    steps = [STEP | {"SLURM_JOB_ID": 10**6 + job, "SLURM_STEP_ID": step} for job in range(8) for step in range(8)]
    assert len({select(each).environment.main_port for each in steps}) == len(steps)


@pytest.mark.parametrize("ending", ["\n", "\r\n", " \n\n"])
def test_lsfs_main_host_is_the_first_that_runs_a_rank(tmp_path, ending):
    (tmp_path / "ranks").write_text(ending.join(["launch", *[socket.gethostname()] * 2, "b", "b", ""]), "utf-8-sig")
    variables = JSRUN | {
        "LSB_DJOB_RANKFILE": tmp_path / "ranks",
        "JSM_NAMESPACE_RANK": 0,
        "JSM_NAMESPACE_LOCAL_RANK": 0,
    }
    found = select(variables).environment
    assert (found.main_address, found.listens) == (socket.gethostname(), True)


def test_idle_nodes_of_an_allocation_draw_a_warning():
    [warning] = select(BATCH).warnings()
    assert "srun --ntasks-per-node=1 core run" in warning
    assert not select(BATCH | OPEN_MPI).warnings()


class Cards:
    def __init__(self, count):
        self.count = count

    @core.hookimpl
    def create_accelerator(self):
        kind = type("Card", (core.Accelerator,), {"distributed_backend": "gloo", "device_count": lambda _: self.count})
        return core.Offer("card", 99, kind)


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (2, 1)])
def test_a_task_that_is_shown_one_device_uses_that(visible, index):
    assert select(STEP, plugins=[Cards(visible)]).strategy.device_indices() == (index,)


def test_a_pod_with_idle_devices_is_told_the_cure():
    pod = select(PLAIN | {"RANK": 0, "WORLD_SIZE": 2}, plugins=[Cards(2)]).environment
    with pytest.warns(core.CoreWarning, match="2 devices and one rank.*core run SCRIPT"):
        pod.locate(["a", "b"])
