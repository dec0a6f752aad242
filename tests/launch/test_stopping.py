"""Pre-emption, restarts, and what the launcher does with the ranks' output."""

import os
import pty
import re
import signal

import psutil
import pytest
import torch
from support import ROOT, alive, assert_same, finish, run, start, wait_until, write

from builtin_plugins.launcher import lines

PREEMPTED = """
    import pathlib, sys, time, torch, core

    seconds = float(sys.argv[1])

    def train(rt):
        loader = rt.prepare(torch.utils.data.DataLoader(range(10**5), num_workers=1))
        for step, _ in enumerate(loader):
            if rt.should_stop():
                break
            pathlib.Path("started").touch()
            time.sleep(0.01)
        time.sleep(seconds)
        more = [batch for batch, _ in zip(loader, range(9))]
        rt.save("run", {"step": step})
        pathlib.Path(f"stopped-{rt.global_rank}").write_text(f"{step} {len(more)}")

    core.launch(train, devices=2) if "launch" in sys.argv else train(core.Runtime())
"""


def started(tmp_path, *words):
    write(tmp_path / "train.py", PREEMPTED)
    job = start(*words, cwd=tmp_path)
    wait_until(lambda: (tmp_path / "started").exists() or job.poll() is not None)
    return job, psutil.Process(job.pid)


@pytest.mark.parametrize(
    ("command", "sign", "whom"),
    [
        ("core run --devices 2 train.py 0", signal.SIGUSR1, "launcher"),
        ("core run --devices 2 train.py 0", signal.SIGTERM, "rank"),
        ("core run --devices 2 train.py 3", signal.SIGTERM, "all"),
        ("python train.py 0 launch", signal.SIGUSR1, "all"),
        ("core run train.py 0", signal.SIGTERM, "all"),
    ],
)
def test_a_signal_stops_all_ranks_at_one_call_and_they_save(tmp_path, command, sign, whom):
    job, top = started(tmp_path, *command.split())
    everyone = [top, *top.children(recursive=True)]
    for process in {"launcher": [top], "rank": top.children()[-1:], "all": everyone}[whom]:
        process.send_signal(sign)
    assert finish(job).stderr == ""
    notes = [path.read_text() for path in tmp_path.glob("stopped-*")]
    assert notes == [notes[0]] * (1 if command == "core run train.py 0" else 2)
    assert notes[0].endswith(" 9")
    assert (tmp_path / "run/manifest.json").exists()
    assert not any(map(alive, everyone))


def test_ranks_that_overstay_the_grace_time_are_killed_and_not_restarted(tmp_path):
    job, top = started(tmp_path, "core", "run", "--devices", 2, "--grace", 1, "--max-restarts", 3, "train.py", 99)
    top.terminate()
    error = finish(job, code=143, timeout=20).stderr
    assert re.fullmatch(r"core: The ranks on \S+ were still running 1 s after SIGTERM.*--grace.\n", error)


def test_after_restarts_a_job_ends_bit_for_bit_as_the_unbroken_one(tmp_path):
    script = ROOT / "tests/resumable.py"
    run("core", "run", "--devices", "2", script, "whole", cwd=tmp_path)
    words = ["--devices", "2", "--max-restarts", "2", "--log-dir", "logs", script, "broken", "3", "7"]
    error = run("core", "run", *words, cwd=tmp_path).stderr
    assert re.findall(r"Rank 1 on \S+ was killed by SIGKILL.*\ncore: .* again \((.) of 2\)", error) == ["1", "2"]
    assert_same(torch.load(tmp_path / "broken.pt"), torch.load(tmp_path / "whole.pt"), atol=0)
    assert re.findall(r"from step \d+|SIGKILL", (tmp_path / "logs/rank-1.log").read_text()) == [
        *("from step 0", "SIGKILL", "from step 2", "SIGKILL", "from step 6")
    ]


def test_restarts_run_out(tmp_path):
    script = write(tmp_path / "train.py", "print('try'); raise SystemExit(5)")
    result = run("core", "run", "--max-restarts", "1", script, code=5)
    assert (result.stdout, result.stderr.count("exited with code 5")) == ("try\ntry\n", 2)


def test_lines_stay_whole_and_are_marked_by_rank(tmp_path):
    source = """
        import os, sys
        rank = os.environ["RANK"]
        for _ in range(200):
            for _ in range(5):
                print(rank * 999, end="", flush=True)
            print()
        os.write(2, b"ff no end")
    """
    script = write(tmp_path / "train.py", source)
    result = run("core", "run", "--devices", "3", "--log-dir=~", script, env={"HOME": tmp_path})
    assert sorted(result.stdout.splitlines()) == [f"[rank {n}] {str(n) * 4995}" for n in range(3) for _ in range(200)]
    assert sorted(result.stderr.splitlines()) == [f"[rank {n}] ff no end" for n in range(3)]
    assert (tmp_path / "rank-2.log").read_text().replace("ff no end", "") == ("2" * 4995 + "\n") * 200


def test_a_log_gets_only_the_last_state_of_a_progress_bar(tmp_path):
    script = write(tmp_path / "train.py", "import tqdm; list(tqdm.trange(50, mininterval=0, miniters=1))")
    shown = run("core", "run", "--devices", "2", "--log-dir", tmp_path, script).stderr
    assert len(shown.splitlines()) == shown.count("50/50") == 2
    assert re.fullmatch(r"100%.*50/50.*\n", (tmp_path / "rank-0.log").read_text())


def test_a_long_progress_bar_leaves_a_line_now_and_then(monkeypatch):
    settled = lines.SettledLines()
    assert settled.take(b"text\r") + settled.take(b"\n\r1/9\r2/9") == b"text\n"
    monkeypatch.setattr(lines, "_REDRAW_SECONDS", -1)
    assert settled.take(b"\r3/") == b"2/9\n"
    assert settled.take(b"9\n") + settled.rest() == b"3/9\n"


def test_rank_zeros_progress_bar_is_drawn_while_it_runs(tmp_path):
    source = """
        import os, sys, time, tqdm
        for step in tqdm.trange(2, mininterval=0, disable=os.environ["RANK"] != "0"):
            while step and not os.path.exists("seen"):
                time.sleep(0.02)
        print("terminal:", sys.stderr.isatty())
    """
    ours, theirs = pty.openpty()
    run("stty", "cols", "80", "rows", "20", stdin=theirs)
    job = start("core", "run", "--devices", "2", write(tmp_path / "train.py", source), cwd=tmp_path, stderr=theirs)
    screen = b""
    while b"1/2" not in screen or not screen.endswith(b"]"):
        screen += os.read(ours, 4096)
    (tmp_path / "seen").touch()
    assert "[rank 0] terminal: True" in finish(job).stdout
    assert b"\n" not in screen
    assert re.fullmatch(r"\[rank 0\]  50%.*", last := screen.decode().split("\r")[-1])
    assert 70 < len(last) <= 80


@pytest.mark.parametrize(
    "words",
    ["--nodes 0", "--nodes 3:2", "--rendezvous host", "--rendezvous a:99999", "--max-restarts x", "--grace soon"],
)
def test_a_bad_job_option_is_named(tmp_path, words):
    error = run("core", "run", *words.split(), write(tmp_path / "train.py", ""), code=2).stderr
    assert error.startswith(f"core: {words} is not valid. Give")


@pytest.mark.slow
def test_eight_jobs_at_once_do_not_meet_each_other(tmp_path):
    source = "import sys, core\nwith core.Runtime() as rt: rt.print(rt.all_gather(int(sys.argv[1])).tolist())"
    jobs = [start("core", "run", "--devices", "2", write(tmp_path / f"{n}.py", source), n) for n in range(8)]
    assert [finish(job).stdout for job in jobs] == [f"[rank 0] [{n}, {n}]\n" for n in range(8)]
