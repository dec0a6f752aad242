"""What each launcher's variables mean. tests/cluster runs the launchers themselves."""

import random
import socket

import pytest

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


def select(variables, **settings):
    return Selection(Config(**settings), {name: str(value) for name, value in variables.items()}).choose()


CASES = {
    "srun with uneven, cyclic tasks": (STEP, ("slurm", 2, 3, 1, 2, "gpu08")),
    "a job named bash": (STEP | {"SLURM_JOB_NAME": "bash"}, ("slurm", 2, 3, 1, 2, "gpu08")),
    "one task of two for each node": (ALONE, ("slurm", 0, 1, 0, 1, "127.0.0.1")),
    "a container's agreeing RANK": (STEP | PLAIN | {"RANK": 2, "WORLD_SIZE": 3}, ("slurm", 2, 3, 1, 2, "main")),
    "srun with PMI": (STEP | {"PMI_RANK": 2, "PMI_SIZE": 3}, ("slurm", 2, 3, 1, 2, "gpu08")),
    "an IPv6 address": (STEP | {"MASTER_ADDR": "[fd00::1]"}, ("slurm", 2, 3, 1, 2, "fd00::1")),
    "python in sbatch": (BATCH, ("local", 0, 1, 0, 1, None)),
    "salloc's own shell": (STEP | {"SLURM_STEP_ID": 4294967290}, ("local", 0, 1, 0, 1, None)),
    "torchrun in srun": (STEP | TORCHRUN, ("torchrun", 1, 4, 1, 2, "main")),
    "torchrun in mpirun": (OPEN_MPI | TORCHRUN | {"RANK": 3}, ("torchrun", 3, 4, 1, 2, "main")),
    "another launcher in srun": (ALONE | PLAIN, ("env", 1, 4, 0, 1, "main")),
    "mpirun in sbatch": (STEP | OPEN_MPI, ("mpi", 1, 4, 1, 2, "gpu08")),
    "mpirun in bsub": (OPEN_MPI | {"LSB_MCPU_HOSTS": "a 1 b 3"}, ("mpi", 1, 4, 1, 2, "a")),
    "Intel MPI": (INTEL, ("mpi", 1, 2, 1, 2, "127.0.0.1")),
    "jsrun behind a launch node": (JSRUN | {"LSB_MCPU_HOSTS": "batch1 1 a 42 b 42"}, ("lsf", 3, 4, 1, 2, "a")),
    "jsrun without one": (JSRUN | {"LSB_HOSTS": "a b b b"}, ("lsf", 3, 4, 1, 2, "a")),
    "a Kubeflow pod": (PLAIN, ("env", 1, 4, 0, 1, "main")),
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
    (STEP | {"MASTER_PORT": 70000}, "MASTER_PORT='70000'"),
    (OPEN_MPI, "-x MASTER_ADDR=HOST"),
    (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 5}, "OMPI_COMM_WORLD_LOCAL_SIZE=5 cannot be above"),
    ({"PMI_RANK": 0}, "PMI_RANK=0 is set, but not PMI_SIZE"),
    (JSRUN | {"LSB_MCPU_HOSTS": "a b"}, "LSB_MCPU_HOSTS='a b'"),
    (JSRUN | {"LSB_DJOB_RANKFILE": "/no/such"}, "LSB_DJOB_RANKFILE=/no/such cannot be read"),
]


@pytest.mark.parametrize(("variables", "message"), REFUSED)
def test_malformed_variables_are_named_at_once(variables, message):
    with pytest.raises(core.CoreError, match=message):
        select(variables)


def test_no_value_of_any_variable_lets_a_rank_train_alone():
    generator = random.Random(0)
    for _ in range(150):
        variables = dict(generator.choice([STEP, OPEN_MPI | {"MASTER_ADDR": "a"}, INTEL, JSRUN | {"LSB_HOSTS": "a b"}]))
        variables[generator.choice(list(variables))] = generator.choice(["-1", "²", "9" * 5000, "[", "1.0", "0x1", "٣"])
        try:
            assert select(variables).environment.world_size > 1
        except core.CoreError as error:
            assert "build() raised" not in str(error)  # noqa: PT017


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
