"""A job that fails or hangs says why, last."""

import re
import textwrap

import pytest
import torch
from support import Ranks, by_hand, mlp, run, write

import core


def script(tmp_path, body, settings=""):
    head = f"import os, sys, time, torch, core\nwith core.Runtime({settings}) as rt:\n"
    return write(tmp_path / "train.py", head + textwrap.indent(textwrap.dedent(body).strip(), "    "))


SKIPS = """
    model = rt.prepare(torch.nn.Linear(2, 2))
    group = rt.new_group([0, 1])
    {call}
    if rt.global_rank == 1:
        time.sleep(99)
    {call}
"""
HANGS = {
    "all_reduce": ("rt.all_reduce(1)", ""),
    "a group": ("rt.global_rank < 2 and rt.all_reduce(1, group=group)", ""),
    "DDP's own": ("rt.backward(model(torch.ones(2)).sum())", "options={'ddp': {'bucket_cap_mb': 1}}"),
    "FSDP's own": ("model(torch.ones(2))", "strategy='fsdp'"),
}


@pytest.mark.parametrize("case", HANGS)
def test_a_hang_names_who_waits_and_where_the_missing_rank_is(tmp_path, case):
    call, settings = HANGS[case]
    path = script(tmp_path, SKIPS.format(call=call) + "    time.sleep(99)", f"timeout=2, {settings}")
    error = run("core", "run", "--devices", "3", path, code=1).stderr
    waiting = "rank 0" if case == "a group" else "ranks 0, 2"
    assert error.startswith("core: The job hangs: a collective has not finished in 2 s.\n"), error
    assert re.search(rf"Waiting: {waiting} on \S+\n  File .*train.py\", line 8", error), error
    assert re.search(r"Missing: rank 1 on \S+\n  File .*train.py\", line 7.*\n +time.sleep", error), error
    assert error.count("Missing") == 1


def test_without_a_launcher_a_hang_is_reported_once_and_ends_every_rank(tmp_path):
    results = by_hand(script(tmp_path, "rt.barrier() if rt.global_rank else time.sleep(99)", "timeout=2"), {}, {}, {})
    assert [each.returncode for each in results] == [1, 1, 1]
    report, *others = sorted((each.stderr for each in results), key=len, reverse=True)
    assert others == ["", ""]
    assert "Waiting: ranks 1, 2" in report
    assert "Missing: rank 0" in report


def test_ranks_that_are_all_busy_for_longer_than_the_timeout_do_not_hang(tmp_path):
    path = script(tmp_path, "time.sleep(4)\nrt.print(rt.all_reduce(1))", "timeout=2")
    assert run("core", "run", "--devices", "2", path).stdout == "[rank 0] 2\n"


def test_exchanges_in_a_process_group_of_the_users_are_no_hang(tmp_path):
    body = """
        group = torch.distributed.new_group([0, 1])
        for _ in range(20):
            time.sleep(0.2)
            torch.distributed.all_reduce(torch.ones(1), group=group)
        rt.print(rt.all_reduce(1))
    """
    path = script(tmp_path, body, "timeout=2")
    assert run("core", "run", "--devices", "2", path).stdout == "[rank 0] 2\n"


def test_a_hang_in_a_process_group_of_the_users_is_reported(tmp_path):
    body = """
        group = torch.distributed.new_group([0, 1])
        time.sleep(99) if rt.global_rank else torch.distributed.all_reduce(torch.ones(1), group=group)
    """
    error = run("core", "run", "--devices", "2", script(tmp_path, body, "timeout=2"), code=1).stderr
    assert re.search(r"The job hangs.*Waiting: rank 0.*Missing: rank 1", error, re.S), error


@pytest.mark.parametrize("method", ["env://", "file://{folder}/store"])
def test_a_hang_in_a_process_group_that_we_adopt_is_reported(tmp_path, method):
    source = f"""
        import os, time, torch.distributed as dist, core
        dist.init_process_group("gloo", "{method.format(folder=tmp_path)}", world_size=2, rank=int(os.environ["RANK"]))
        with core.Runtime(timeout=2) as rt:
            time.sleep(99) if rt.global_rank else rt.barrier()
    """
    results = by_hand(write(tmp_path / "train.py", source), *[{"GLOO_SOCKET_IFNAME": "lo"}] * 2)
    assert re.search(r"Waiting: rank 0.*Missing: rank 1.*time.sleep", "".join(each.stderr for each in results), re.S)


def test_a_rank_that_never_makes_its_runtime_is_shown_with_its_stack(tmp_path):
    source = """
        import os, time, core
        def download():
            time.sleep(99)
        if os.environ["RANK"] == "1":
            download()
        core.Runtime(timeout=2)
    """
    error = run("core", "run", "--devices", "2", write(tmp_path / "train.py", source), code=1).stderr
    assert re.search(r"rank 1 of 2 did not come.*train.py:7\nRank 1 is at:.*line 6.*line 4 in download\n$", error, re.S)


@pytest.mark.parametrize(
    ("culprit", "fault", "last"),
    [
        (1, "raise ValueError('bad batch')", r"Rank 1 on \S+ failed:\nTraceback.*ValueError: bad batch"),
        (0, "raise ValueError('bad batch')", r"Rank 0 on \S+ failed:\nTraceback.*ValueError: bad batch"),
        (1, "os.kill(os.getpid(), 9)", r"Lost rank 1 on \S+ without a word: killed.*"),
        (0, "os.kill(os.getpid(), 9)", r"Lost rank 0 on \S+ without a word: killed.*"),
        (1, "sys.exit()", r"The Runtime of rank 1 on \S+ has closed, and other ranks still make collective calls.*"),
    ],
)
def test_without_a_launcher_every_rank_ends_with_the_first_cause(tmp_path, culprit, fault, last):
    results = by_hand(
        script(tmp_path, f"rt.barrier()\nif rt.global_rank == {culprit}: {fault}\nrt.barrier()"), {}, {}, {}
    )
    for result in results[:culprit] + results[culprit + 1 :]:
        assert re.search(f"RankError: {last}\n$", result.stderr, re.DOTALL), result.stderr
        assert "by peer" not in result.stderr


OWN_WORDS = "the data server says: Connection reset by peer"


def test_a_scripts_own_lost_connection_is_not_taken_for_a_lost_rank(tmp_path):
    path = script(tmp_path, f"if rt.global_rank == 1: raise RuntimeError({OWN_WORDS!r})\nrt.barrier()")
    report = rf"Rank 1 on \S+ failed:\nTraceback.*train.py.*\nRuntimeError: {OWN_WORDS}\n"
    error = run("core", "run", "--devices", "2", path, code=1).stderr
    assert re.fullmatch(f"core: {report}", error, re.DOTALL), error
    other, culprit = by_hand(path, {}, {})
    assert re.search(f"RankError: {report}$", other.stderr, re.DOTALL), other.stderr
    assert culprit.stderr.endswith(f"\nRuntimeError: {OWN_WORDS}\n")
    assert "RankError" not in culprit.stderr


ranks = Ranks(3, defaults={"debug": True})


@ranks.case
def test_debug_shows_differing_calls_side_by_side(rt):
    odd, model = rt.global_rank == 1, rt.prepare(mlp())
    loss = model(torch.ones(4).double()).sum()
    for call, usual, theirs in [
        (
            lambda: rt.all_gather(torch.ones((3, 2) if odd else (2, 3))),
            r"all_gather\(float32\[2, 3\]",
            r"float32\[3, 2\]",
        ),
        (lambda: rt.all_reduce(torch.ones(2).to(int if odd else float)), r"all_reduce\(float64", "int64"),
        (lambda: rt.all_reduce({"b" if odd else "a": 1}), r"all_reduce\(\{'a': number", "'b'"),
        (lambda: rt.broadcast(1, src=int(odd)), r"broadcast\(src=0", "src=1"),
        (lambda: rt.barrier() if odd else rt.backward(loss), "backward", "barrier"),
        (lambda: rt.prepare(mlp()) if odd else rt.should_stop(), "should_stop", "an exchange"),
    ]:
        with pytest.raises(
            core.CoreError, match=rf"rank 0, 2  {usual}.* at .*test_failures.py:\d+\n  rank 1  .*{theirs}"
        ):
            call()
    assert rt.all_gather(torch.ones(rt.global_rank), cat_dim=0).shape == (3,)


def test_debug_changes_no_result():
    core.testing.assert_conforms(accelerator="cpu", devices=2, precision="32", debug=True)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["shard=2,tensor=2", "replicate=2,shard=2"])
def test_a_hang_on_a_mesh_names_the_missing_rank(tmp_path, mesh):
    body = """
        split = rt.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2)), plan={"0": "column"})
        rt.backward(split(torch.ones(2)).sum())
        time.sleep(99) if rt.global_rank == 1 else rt.backward(split(torch.ones(2)).sum())
    """
    error = run("core", "run", "--mesh", mesh, script(tmp_path, body, "timeout=4"), code=1).stderr
    assert re.search(
        r"The job hangs.*Waiting: ranks? 0.*Missing: rank 1 on [^\n]*\n[^\n]*train.py", error, re.DOTALL
    ), error
    assert error.count("Missing") == 1
