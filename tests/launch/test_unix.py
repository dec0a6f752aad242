"""`core run` behaves as a Unix command should."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from support import BIN, alive, finish, run, start, wait_until, write

FOREVER = "import pathlib\npathlib.Path('started').touch()\nwhile True: print('line ' * 20)"


@pytest.mark.parametrize("devices", [1, 2])
def test_it_ends_with_its_reader_and_says_nothing(tmp_path, devices):
    job = start("core", "run", "--devices", devices, write(tmp_path / "forever.py", FOREVER), cwd=tmp_path)
    job.stdout.readline(), job.stdout.close()
    assert (job.wait(60), job.stderr.read()) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_though_its_reader_has_stalled(tmp_path, sign):
    with start("core", "run", "--devices", 2, write(tmp_path / "forever.py", FOREVER), cwd=tmp_path) as job:
        job.stdout.readline()
        time.sleep(2)  # the pipe fills
        job.send_signal(sign)
        assert job.wait(30) == 128 + sign


def test_closed_streams_are_no_error(tmp_path):
    script = write(tmp_path / "train.py", "import sys; print(1); print(repr(sys.stdin.read()), file=sys.stderr)")
    error = run("sh", "-c", '"$0" run --devices 2 "$1" <&- >&-', BIN / "core", script).stderr
    assert sorted(error.splitlines()) == ["[rank 0] ''", "[rank 1] ''"]


COUNTS = """
    import os, pathlib, signal, sys, time, core

    def work(rt, sign):
        got = []
        signal.signal(sign, lambda *_: got.append(1))
        pathlib.Path(f"started-{rt.global_rank}").touch()
        while not got:
            time.sleep(0.01)
        time.sleep(0.7)
        pathlib.Path(f"got-{rt.global_rank}").write_text(str(len(got)))

    work(core.Runtime(), int(sys.argv[1])) if len(sys.argv) > 1 else core.launch(work, 2, devices=2)
"""


@pytest.mark.parametrize(
    ("command", "sign", "send"),
    [
        ("core run --devices 2 train.py 2", signal.SIGINT, os.killpg),
        ("core run --devices 2 train.py 2", signal.SIGINT, os.kill),
        ("core run --devices 2 train.py 15", signal.SIGTERM, os.killpg),
        ("core run --devices 2 train.py 12", signal.SIGUSR2, os.kill),
        ("python train.py", signal.SIGINT, os.killpg),
    ],
)
def test_each_rank_gets_a_signal_once(tmp_path, command, sign, send):
    write(tmp_path / "train.py", COUNTS)
    job = start(*command.split(), cwd=tmp_path, start_new_session=True)
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
    send(job.pid, sign)
    finish(job, code=None)
    assert [path.read_text() for path in tmp_path.glob("got-*")] == ["1", "1"]


def test_under_nohup_a_hangup_changes_nothing_and_sigterm_is_named(tmp_path):
    source = "import os, pathlib, time\npathlib.Path('started' + os.environ['RANK']).touch()\ntime.sleep(99)"
    script = write(tmp_path / "train.py", source)
    job = start("nohup", BIN / "core", "run", "--devices", 2, script, cwd=tmp_path, start_new_session=True)
    wait_until(lambda: psutil.Process(job.pid).cmdline()[:1] not in ([], ["nohup"]))
    while job.poll() is None and len(list(tmp_path.glob("started*"))) < 2:  # also while the ranks are being started
        os.killpg(job.pid, signal.SIGHUP)
        time.sleep(0.001)
    assert job.poll() is None
    os.killpg(job.pid, signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(1)
    job.terminate()
    assert "got SIGTERM, which has ended its ranks" in finish(job, code=143).stderr


@pytest.mark.parametrize(("devices", "code"), [(1, 3), (2, 3), (2, 0)])
def test_it_leaves_no_descendant_but_one_that_has_left_the_session(tmp_path, devices, code):
    source = f"""
        import subprocess as s, sys, core
        with core.Runtime() as rt:
            quiet = dict(stdout=s.DEVNULL, stderr=s.DEVNULL)
            line = "trap '' TERM; sleep 99 & echo $! $$; wait"
            stubborn = s.Popen(line, shell=True, stdout=s.PIPE, stderr=s.DEVNULL)
            free = s.Popen(["sleep", "30"], start_new_session=True, **quiet).pid
            with open(f"pids-{{rt.global_rank}}", "w") as file:
                print(free, stubborn.stdout.readline().decode(), file=file)
            rt.barrier()
        sys.exit({code})
    """
    run("core", "run", "--devices", devices, write(tmp_path / "train.py", source), cwd=tmp_path, code=code)
    for rank in range(devices):
        free, *others = map(int, (tmp_path / f"pids-{rank}").read_text().split())
        assert not any(psutil.pid_exists(pid) and alive(psutil.Process(pid)) for pid in others)
        assert alive(psutil.Process(free))
        os.kill(free, signal.SIGKILL)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_program_that_a_dataset_starts_can_be_ended(tmp_path, context):
    source = f"""
        import subprocess, torch, core

        def collate(_):
            (child := subprocess.Popen(["sleep", "20"])).terminate()
            return child.wait()

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                range(99), num_workers=1, collate_fn=collate, multiprocessing_context="{context}"
            )
            print(next(unfinished := iter(core.Runtime().prepare(loader))))
    """
    result = run("python", write(tmp_path / "train.py", source))
    assert (result.stdout, result.stderr) == ("-15\n", "")


@pytest.mark.parametrize("count", ["1025", "100000", "10000000000"])
def test_an_absurd_count_of_devices_is_refused(tmp_path, count):
    assert "at most 1024" in run("core", "run", "--devices", count, write(tmp_path / "train.py", ""), code=2).stderr


def test_too_low_a_limit_on_open_files_is_named(tmp_path):
    words = ['ulimit -n 200; "$0" run --devices 50 "$1"', BIN / "core", write(tmp_path / "train.py", "")]
    assert "Raise `ulimit -n`" in run("sh", "-c", *words, code=1).stderr


@pytest.mark.fsdp
def test_a_forked_worker_survives_the_garbage_of_a_closed_runtime(tmp_path):
    source = """
        import gc, torch, core

        gc.disable()
        with core.Runtime() as rt:
            rt.backward(rt.prepare(torch.nn.Linear(2, 2))(torch.ones(2)).sum())
        del rt
        def collate(batch):
            gc.collect()
            return batch
        print(list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate, timeout=20)))
    """
    result = run("core", "run", "--devices", 2, "--strategy", "fsdp", write(tmp_path / "train.py", source))
    assert result.stdout.count("[[1]]") == 2
