"""`core run` on two hosts, with no scheduler."""

import itertools
import re
import signal

import psutil
import pytest
import torch
from support import ROOT, alive, assert_same, finish, run, wait_until, write

PORTS = itertools.count(29400)


def on_both(hosts, *words, place="n1", nodes="2", **keywords):
    meeting = ["--nodes", nodes, "--rendezvous", f"{place}:{next(PORTS)}", "--timeout", "60"]
    return [host.start("core", "run", *meeting, *words, **keywords) for host in hosts]


@pytest.mark.parametrize("place", ["n1", "alias", "[fd77::1]"])
def test_the_example_gives_what_it_gives_on_one_machine(hosts, digits, place):
    results = [finish(job) for job in on_both(hosts, *digits[0], place=place)]
    assert [each.stdout for each in results] == [f"[rank 0] {digits[1]}", ""]
    assert results[1].stderr == ""


def test_core_run_in_each_pod_uses_all_its_devices(hosts, tmp_path):
    script = write(tmp_path / "train.py", "import core\nrt = core.Runtime()\nprint(rt.all_reduce(1))")
    pod = {"WORLD_SIZE": 2, "MASTER_ADDR": "n2", "MASTER_PORT": next(PORTS)}
    jobs = [
        host.start("core", "run", "--devices", "2", script, env={"RANK": 1 - at, **pod})
        for at, host in enumerate(hosts)
    ]
    lines = [sorted(finish(job).stdout.splitlines()) for job in jobs]
    assert lines == [["[rank 2] 4", "[rank 3] 4"], ["[rank 0] 4", "[rank 1] 4"]]


@pytest.mark.parametrize(
    ("culprit", "fault", "code", "cause"),
    [
        (1, "raise ValueError('bad batch')", 1, r"Rank 1 on n2 failed:\nTraceback.*ValueError: bad batch"),
        (0, "os.kill(os.getpid(), 9)", 137, r"Rank 0 on n1 was killed by SIGKILL.*"),
        (1, "time.sleep(99)", 1, r"The job hangs.*Waiting: rank 0 on n1.*Missing: rank 1 on n2.*"),
    ],
)
def test_every_machine_ends_with_the_first_cause(hosts, tmp_path, culprit, fault, code, cause):
    source = (
        f"import os, time, core\nrt = core.Runtime(timeout=4)\nif rt.global_rank == {culprit}: {fault}\nrt.barrier()"
    )
    words = ["core", "run", "--nodes", "2", "--rendezvous", f"n1:{next(PORTS)}", write(tmp_path / "train.py", source)]
    for job in [host.start(*words) for host in hosts]:
        assert re.fullmatch(f"core: {cause}\n", error := finish(job, code).stderr, re.DOTALL), error


def test_a_restart_on_two_machines_ends_as_the_unbroken_run(hosts, tmp_path):
    run("core", "run", "--devices", "2", ROOT / "tests/resumable.py", "whole", cwd=tmp_path)
    for job in on_both(hosts, "--max-restarts", "1", ROOT / "tests/resumable.py", "broken", "3", cwd=tmp_path):
        assert re.findall(r"from step (\d)", finish(job).stdout) == ["0", "2"]
    assert_same(torch.load(tmp_path / "broken.pt"), torch.load(tmp_path / "whole.pt"), atol=0)


SIZES = """
    import os, pathlib, time, core
    with core.Runtime() as rt:
        pathlib.Path(f"size-{rt.all_reduce(1)}").touch()
        while not rt.broadcast(os.path.exists("enough")):
            time.sleep(0.05)
"""


def kill_launcher(job):
    [launcher] = psutil.Process(job.pid).children()
    processes = launcher.children(recursive=True)
    launcher.kill()
    wait_until(lambda: not any(map(alive, processes)))
    finish(job, code=None)


@pytest.mark.slow
def test_an_elastic_job_takes_in_a_machine_and_goes_on_without_it(hosts, tmp_path):
    words = [
        "--nodes",
        "1:2",
        "--rendezvous",
        f"n1:{next(PORTS)}",
        "--max-restarts",
        "1",
        write(tmp_path / "a.py", SIZES),
    ]
    first = hosts[0].start("core", "run", *words, cwd=tmp_path)
    wait_until((tmp_path / "size-1").exists)
    second = hosts[1].start("core", "run", *words, cwd=tmp_path)
    wait_until((tmp_path / "size-2").exists)
    (tmp_path / "size-1").unlink()
    kill_launcher(second)
    wait_until((tmp_path / "size-1").exists)
    (tmp_path / "enough").touch()
    assert "Lost rank 1 on n2" in finish(first).stderr


def test_losing_the_machine_of_the_rendezvous_ends_the_job(hosts, tmp_path):
    first, second = on_both(hosts, "--max-restarts", "1", write(tmp_path / "a.py", SIZES), cwd=tmp_path)
    wait_until((tmp_path / "size-2").exists)
    kill_launcher(first)
    assert finish(second, code=1).stderr.splitlines()[-1].startswith("core: Lost the launcher at n1:")


@pytest.mark.parametrize(("place", "message"), [("n1", "fewer than 2 machines have come to n1:"), ("n3", "reach n3:")])
def test_a_meeting_that_does_not_happen_names_its_address(hosts, tmp_path, place, message):
    words = ["--nodes", "2", "--rendezvous", f"{place}:{next(PORTS)}", "--timeout", "2", write(tmp_path / "a.py", "")]
    [line] = hosts[0].run("core", "run", *words, code=1).stderr.splitlines()
    assert message in line


def test_ctrl_c_on_one_machine_is_named_on_the_other(hosts, tmp_path):
    first, second = on_both(hosts, write(tmp_path / "a.py", SIZES), cwd=tmp_path)
    wait_until((tmp_path / "size-2").exists)
    psutil.Process(second.pid).children()[0].send_signal(signal.SIGINT)
    assert finish(second, code=130).stderr == ""
    assert finish(first, code=130).stderr == "core: The launcher on n2 was ended by SIGINT.\n"
