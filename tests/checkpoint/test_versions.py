"""Several versions under one path, saves in the background, and other jobs on the same path."""

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from jobs import assert_jobs_cost_no_checkpoint
from support import ROOT, Ranks, adamw, assert_same, mlp, run, shared_folder, whole, write

import core
from core._checkpoint import drafts, formats, stores, transfers, versions
from core._cli.main import main

ranks = Ranks(2, 3)


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


@pytest.fixture(params=["folder", "URL"])
def path(request, tmp_path):
    return str(tmp_path / "run") if request.param == "folder" else f"memory://{tmp_path.name}/run"


def number_at(rt, path, **options):
    return state["number"] if rt.load(path, state := {}, **options) else None


@pytest.mark.parametrize("wait", [True, False])
def test_the_last_few_are_kept(rt, path, wait):
    assert number_at(rt, path, missing_ok=True) is None
    for number in range(5):
        rt.save(path, {"number": number}, keep=3, wait=wait)
    assert [number_at(rt, path, back=back, missing_ok=True) for back in range(3)] == [4, 3, 2]
    with pytest.raises(core.CoreError, match=r"holds 3 version.*keep=4"):
        rt.load(path, {}, back=3, missing_ok=True)
    rt.save(path, {"number": 5})
    assert [number_at(rt, path, back=back) for back in range(3)] == [5, 4, 3]
    rt.save(path, {"number": 6}, keep=1)
    assert len(stores.open_store(path).listing()) == 2


def test_bad_arguments_are_refused(rt, tmp_path):
    for call, message in [
        (lambda: rt.save(tmp_path, {}, keep=0), "keep=0"),
        (lambda: rt.load(tmp_path, {}, back=-1), "back=-1"),
        (lambda: rt.load(tmp_path, {}, rename={}), "Give a function"),
        (lambda: rt.save("nowhere://bucket/run", {}), "has no driver here"),
        (lambda: rt.save(type(tmp_path)("s3://bucket/run"), {}), "Give it as a string"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            call()
    assert not os.listdir(tmp_path)


def test_a_path_means_the_same_to_save_and_to_load(rt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for path in ("~/run", "new/../up", os.fsdecode(b"caf\xe9"), f"file://{tmp_path}/by URL"):
        rt.save(path, {"number": path, "__metadata__": torch.ones(1)})
        assert number_at(rt, path) == path
    assert sorted(os.listdir()) == ["by URL", os.fsdecode(b"caf\xe9"), "home", "up"]


def test_a_checkpoint_of_an_earlier_format_is_one_of_the_versions(rt, tmp_path):
    shutil.copytree(ROOT / "tests/data/format-1", path := tmp_path / "run")
    rt.save(path, {"number": 1}, keep=2)
    rt.load(path, state := {"model": mlp()}, back=1)
    assert state["note"]["seen"] == (1, 2)
    rt.save(path, {"number": 2}, keep=1)
    assert len(os.listdir(path)) == 2


def test_damage_names_the_newest_whole_version_and_inspect_shows_it(rt, tmp_path):
    for number in range(3):
        rt.save(tmp_path, {"number": number, "model": mlp()}, keep=3)
    found = json.loads(run("core", "inspect", tmp_path, "--json", "--verify").stdout)["versions"]
    assert [(each["back"], each["number"], each["damage"]) for each in found] == [
        (0, 3, None),
        (1, 2, None),
        (2, 1, None),
    ]
    assert [(each["name"], each["bytes"]) for each in found[0]["entries"]] == [("number", 0), ("model", 49 * 8)]
    for each in found[:2]:
        (file := tmp_path / each["folder"] / "rank-0-0.bin").write_bytes(bytes(file.stat().st_size))
    with pytest.raises(core.CoreError, match=r"is damaged.* newest whole version is number 1: load it with back=2"):
        rt.load(tmp_path, {"model": mlp()})
    assert number_at(rt, tmp_path, back=2) == 0
    assert run("core", "inspect", tmp_path, "--verify", code=1).stdout.count("is damaged") == 2


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_what_changes_after_a_background_save_has_returned_is_not_in_it(rt):
    def held(store, name, *others, **options):
        assert not name.endswith(".bin") or go.wait(20)
        write(store, name, *others, **options)

    model, go, write = mlp(), threading.Event(), stores.Folder.write
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    state = {"model": model, "optimizer": optimizer, "seen": [1]}
    with shared_folder(rt) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores.Folder, "write", held)
        for _ in range(2):
            go.clear()
            expected, saving = whole(model.state_dict()), rt.save(f"{folder}/run", state, wait=False)
            rt.backward(model(torch.ones(4).double()))  # collectives go on meanwhile
            rt.optimizer_step(optimizer)
            state["seen"].append(2)
            assert not saving.done()
            go.set()
            if rt.global_rank == 1:
                saving.result()
                assert not list(Path(folder).glob("run/*/saving"))
            rt.load(f"{folder}/run", state)
            assert_same((whole(model.state_dict()), state["seen"]), (expected, [1]), atol=0)
        assert not [name for _, _, names in os.walk(folder) for name in names if "receipt" in name]


@ranks.case(
    sizes=[2], each=[{"culprit": rank, "by": by} for rank in (0, 1) for by in ("result", "save", "load", "close")]
)
def test_a_failure_in_the_background_is_raised_once_on_all_ranks(rt, culprit, by):
    def failing(store, name, chunks, **options):
        if rt.global_rank == culprit and name.endswith(".bin"):
            raise OSError(28, "No space left on device")
        write(store, name, chunks, **options)

    write, folder = stores.Folder.write, (shared := shared_folder(rt)).__enter__()
    rt.save(folder, {"number": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores.Folder, "write", failing)
        saving = rt.save(folder, {"number": 2}, wait=False)
        calls = {"save": lambda: rt.save(folder, {}), "load": lambda: rt.load(folder, {}), "close": rt.close}
        with pytest.raises(core.CoreError, match=f"Nothing was saved.*On rank {culprit}.*No space"):
            calls.get(by, saving.result)()
    if by != "close":
        assert number_at(rt, folder) == 1
        shared.__exit__(None, None, None)


SLOW_SAVE = """
    import os, sys, time, core
    from concurrent.futures import ThreadPoolExecutor
    from core._checkpoint import stores

    def write(store, name, *others, write=stores.Folder.write, **options):
        if name.endswith(".bin"):
            time.sleep(0.3)
            assert sys.argv[1] != "fails"
            ThreadPoolExecutor().submit(print).result()  # as a driver does to look up a host
        write(store, name, *others, **options)

    stores.Folder.write, rt = write, core.Runtime(accelerator="cpu")
    rt.save("run", {"number": 1}, wait=False)
    if sys.argv[1] == "is stopped":
        os.kill(os.getpid(), 15)
        time.sleep(99)
    assert sys.argv[1] != "raises"
"""


@pytest.mark.parametrize(("how", "code"), [("ends", 0), ("raises", 1), ("is stopped", -signal.SIGTERM), ("fails", 1)])
def test_a_script_that_ends_finishes_its_save(rt, tmp_path, how, code):
    error = run("python", write(tmp_path / "a.py", SLOW_SAVE), how, cwd=tmp_path, code=code).stderr
    assert number_at(rt, tmp_path / "run", missing_ok=True) == (None if how == "fails" else 1)
    assert ("Nothing was saved" in error) == (how == "fails")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_transfers_show_progress_on_a_terminal_only(rt, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(transfers, "DELAY", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    rt.save(tmp_path / "run", {"model": mlp()})
    rt.load(tmp_path / "run", {"model": mlp()})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "weights.pt")]) == 0
    assert set(re.findall(r"(\w+): +\d+%", screen.getvalue())) == (
        {"saving", "loading", "exporting"} if is_terminal else set()
    )


def test_whenever_another_job_begins_to_save_the_newest_version_is_whole(rt, tmp_path, monkeypatch):
    def watched(method):
        def call(*arguments, **options):
            if next(calls) == moment:
                drafts.Draft(store, *drafts.begin(store)).make_room()
            method(*arguments, **options)
            damages.append(formats.damage_of(store, versions.choose(store), fully=True))

        return call

    for moment in itertools.count():
        rt.save(path := tmp_path / str(moment), {"number": 1})
        store, calls, damages, saved = stores.open_store(path), itertools.count(), [], 1
        with monkeypatch.context() as patch, contextlib.suppress(core.CoreError):
            for name in ("write", "remove"):
                patch.setattr(stores.Folder, name, watched(getattr(stores.Folder, name)))
            rt.save(path, {"number": 2})
            saved = 2
        assert (set(damages), number_at(rt, path)) == ({None}, saved), moment
        if next(calls) <= moment:
            break
    assert moment > 5


@pytest.mark.parametrize("rounds", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_two_jobs_and_a_reader_on_one_path_never_cost_a_checkpoint(rt, tmp_path, rounds):
    assert_jobs_cost_no_checkpoint(rt, tmp_path, tmp_path / "run", rounds=rounds, pause=0.03)
