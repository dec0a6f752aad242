"""`core run` and `core.launch`, with real processes."""

import json
import os
import re
import signal

import psutil
import pytest
import torch
from support import DIGITS, alive, assert_same, by_hand, finish, mlp, run, start, wait_until, write

import core


@pytest.mark.parametrize(
    "launcher",
    [
        "python",
        "core run --devices 2",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("core run --devices 3", "torchrun --standalone --nproc-per-node 2")
        ),
    ],
)
def test_the_example_trains_and_counts_each_sample_once(launcher):
    output = run(*launcher.split(), DIGITS).stdout
    [(right, total)] = re.findall(r"held-out accuracy: .*\((\d+) of (\d+)\)", output)
    assert int(total) == 359
    assert int(right) / int(total) >= 0.97


OWN_WORLD = """
    import atexit, json, multiprocessing, os, sys
    import numpy, torch, core, neighbour

    class Squares(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index): return index * index

    if __name__ == "__main__":
        multiprocessing.set_start_method("spawn")
        rt = core.Runtime(strategy="ddp")
        never_closed = open(f"{rt.global_rank}.json", "w")
        facts = {
            "argv": sys.argv[1:],
            "main": sys.modules["__main__"].Squares is Squares,
            "draws": [torch.rand(1).item(), numpy.random.rand()],
            "input": sys.stdin.read(),
            "threads": torch.get_num_threads(),
            "precision": rt.precision,
            "batches": [each.tolist() for each in rt.prepare(torch.utils.data.DataLoader(Squares(), 2, num_workers=1))],
        }
        atexit.register(lambda: never_closed.write(json.dumps(facts)))
        sys.exit(0)
"""


@pytest.mark.parametrize("target", [pytest.param(["job/train.py"], marks=pytest.mark.cold), ["-m", "job.train"]])
def test_a_script_runs_as_under_python(tmp_path, target):
    write(tmp_path / "job/train.py", OWN_WORLD)
    write(tmp_path / ("neighbour.py" if "-m" in target else "job/neighbour.py"), "")
    arguments = ["--devices", "9", "-m", "--", "a b"]
    words = ["core", "run", "--devices", "2", "--precision", "64", *target, *arguments]
    result = finish(start(*words, cwd=tmp_path, stdin=-1, env={"CORE_PRECISION": "16-true"}), input="typed")
    assert result.stderr == ""
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first["argv"], first["main"], first["precision"]) == (arguments, True, "64")
    assert (first["input"], second["input"]) == ("typed", "")
    assert (first["batches"], second["batches"]) == ([[0, 1]], [[4, 9]])
    assert not set(first["draws"]) & set(second["draws"])
    assert first["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize(
    ("fault", "code", "ending"),
    [
        ("raise ValueError('bad batch')", 1, r"Rank 1 on \S+ failed:\nTraceback .*train.py.*ValueError: bad batch"),
        ("sys.exit(7)", 7, r"Rank 1 on \S+ exited with code 7\."),
        ("os.kill(os.getpid(), 9)", 137, r"Rank 1 on \S+ was killed by SIGKILL\..*"),
    ],
)
def test_the_exit_code_and_the_last_words_are_the_failing_ranks(tmp_path, fault, code, ending):
    source = f"""
        import os, sys, core
        with core.Runtime() as rt:
            if rt.global_rank == 1:
                {fault}
            rt.barrier()
    """
    error = run("core", "run", "--devices", "3", write(tmp_path / "train.py", source), code=code).stderr
    assert re.fullmatch(f"core: {ending}\n", error, re.DOTALL), error


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ("--devices 2 --precision 64", "precision='32'", "precision='32', but it was started with --precision 64"),
        ("", "devices=2", "Add --devices 2 to `core run`"),
    ],
)
def test_an_argument_must_not_contradict_the_launcher(tmp_path, flags, arguments, message):
    script = write(tmp_path / "train.py", f"import core\ncore.Runtime({arguments})")
    error = run("core", "run", *flags.split(), script, code=2).stderr
    assert error.count(message) == 1
    assert "Traceback" not in error


WAITS = """
    import pathlib, time, torch, core
    if __name__ == "__main__":
        rt = core.Runtime()
        for batch in rt.prepare(torch.utils.data.DataLoader(["x" * 10**6] * 10**4, num_workers=1)):
            rt.barrier()
            pathlib.Path("started").touch()
            time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("victim", "sign"), [(0, signal.SIGKILL), (0, signal.SIGINT), (0, signal.SIGTERM), (1, signal.SIGKILL)]
)
def test_a_job_listens_on_loopback_and_leaves_no_process(tmp_path, victim, sign):
    job = start("core", "run", "--devices", "2", write(tmp_path / "train.py", WAITS), cwd=tmp_path)
    wait_until((tmp_path / "started").exists)
    launcher = psutil.Process(job.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    listening = {
        each.laddr.ip
        for one in processes
        for each in psutil.net_connections()
        if each.pid == one.pid and each.status == "LISTEN"
    }
    [launcher, *launcher.children()][-victim].send_signal(sign)
    wait_until(lambda: not any(map(alive, processes)), 20)
    assert finish(job, code=None).returncode in (-sign, 128 + sign)
    assert len(processes) >= 5
    assert listening == {"127.0.0.1"}


@pytest.mark.cold
def test_plain_rank_variables_and_a_runtime_made_again(tmp_path):
    source = """
        import time, core
        for _ in range(3):
            with core.Runtime() as rt:
                print(rt.environment.name, rt.local_rank, rt.node_rank, rt.all_reduce(1))
                time.sleep(0.3 * rt.is_global_zero)
    """
    results = by_hand(write(tmp_path / "train.py", source), {}, {})
    assert [(re.sub(r"\[Gloo.*\n", "", each.stdout), each.returncode) for each in results] == [
        (f"env {rank} 0 2\n" * 3, 0) for rank in range(2)
    ]


def test_ranks_that_chose_differently_stop_at_the_start(tmp_path):
    for result in by_hand(write(tmp_path / "train.py", "import core\ncore.Runtime()"), {}, {"CORE_PRECISION": "64"}):
        assert "rank 0 has precision='32', and rank 1 has precision='64'" in result.stderr


@pytest.mark.cold
def test_launch_returns_values_after_the_caller_has_used_torch():
    weight = torch.ones(512, 512, requires_grad=True)
    (weight @ weight).sum().backward()

    def work(rt, weight):
        (weight @ weight).sum().backward()
        return rt.global_rank, torch.full([4_000_000], rt.world_size, dtype=torch.bfloat16), weight[0] * 2

    for devices in (2, 1):
        results = core.launch(work, weight, devices=devices)
        assert [rank for rank, _, _ in results] == list(range(devices))
        assert all(big.eq(devices).all() and not big.is_shared() and row.eq(2).all() for _, big, row in results)


def test_a_ranks_exception_reaches_the_caller():
    def work(rt):
        if rt.global_rank == 1:
            raise KeyError("no such layer")
        rt.barrier()

    with pytest.raises(core.RankError, match=r"(?s)in work\n.*KeyError: 'no such layer'") as caught:
        core.launch(work, devices=2)
    assert caught.value.rank == 1


@pytest.mark.parametrize("pick", [lambda model: model, lambda model: {"weights": list(model.parameters())}])
@pytest.mark.fsdp
def test_a_sharded_result_is_refused_with_its_cure(pick):
    with pytest.raises(core.RankError, match=r"is sharded over the ranks.*with rt.unsharded\(model\)"):
        core.launch(lambda rt: pick(rt.prepare(mlp())), devices=2, strategy="fsdp")


@pytest.mark.fsdp
@pytest.mark.parametrize("mesh", ["shard=2", "tensor=2"])
def test_whole_weights_come_back_from_inside_unsharded(mesh):
    def work(rt):
        model = rt.prepare(mlp(), plan={"0": "column", "2": "row"})
        with rt.unsharded(model):
            return model.state_dict()

    assert_same(core.launch(work, mesh=mesh, precision="64"), [mlp().state_dict()] * 2, atol=0)


def test_launch_refuses_bad_input_before_it_starts_anything():
    for arguments, settings, message in [
        ((print,), {"device": 2}, "Did you mean 'devices'"),
        ((print, (each for each in ())), {}, "cannot be sent between processes"),
        ((None,), {}, "takes a function first"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            core.launch(*arguments, **settings)


def test_a_ranks_own_exception_comes_back_where_it_can_be_pickled():
    class Diverged(Exception):
        pass

    class Odd(Exception):
        def __init__(self, *, step):
            super().__init__(step)

    def fail(rt, make):
        if rt.global_rank == rt.world_size - 1:
            raise make()
        rt.barrier()

    def error_of(make, devices):
        with pytest.raises(core.RankError) as caught:
            core.launch(fail, make, devices=devices)
        return caught.value.error

    assert type(error := error_of(lambda: Diverged(3), 2)) is Diverged
    assert error.args == (3,)
    assert error_of(lambda: Odd(step=3), 1) is None
    assert error_of(lambda: Diverged(each for each in ()), 1) is None
