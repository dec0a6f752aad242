"""Checkpoints in a bucket of a real S3 server."""

import json
import random
import signal
import threading
import warnings

import psutil
import pytest
import s3fs
import torch
from histories import History
from jobs import assert_jobs_cost_no_checkpoint
from relay import Relay
from s3 import variables
from safetensors.torch import load
from support import adamw, assert_same, mlp, run, stint, wait_until, whole, write

import core
from core._checkpoint import stores, writer


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/{tmp_path.name}/run"


@pytest.fixture
def connect(monkeypatch):
    def connect(*arguments):
        for name, value in variables(*arguments).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    yield connect
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def relay(server, connect):
    with Relay(server.port) as relay:
        connect(relay.endpoint)
        yield relay
        relay.shutdown()


def save(rt, url, number, **options):
    saving = rt.save(url, {"number": number, "weights": torch.full((3, 2**15), number)}, **options)
    return saving and saving.result()


def number_at(rt, url):
    rt.load(url, state := {})
    assert (state["weights"] == state["number"]).all()
    return state["number"]


def files_at(url):
    return s3fs.S3FileSystem(skip_instance_cache=True).find(url)


@pytest.mark.slow
def test_a_run_moves_between_meshes_through_a_bucket(url, tmp_path):
    core.launch(stint, url, 1, devices=2, accelerator="cpu", strategy="fsdp")
    weights = core.launch(stint, url, 1, accelerator="cpu")[0]
    assert_same(weights, core.launch(stint, tmp_path / "whole", 2, accelerator="cpu")[0], atol=1e-5)
    [version] = json.loads(run("core", "inspect", url, "--json", "--verify").stdout)["versions"]
    assert (version["number"], version["damage"]) == (2, None)
    run("core", "export", url, f"{url} as [hub]*/")
    assert_same(load(s3fs.S3FileSystem().cat_file(f"{url} as [hub]*/model.safetensors")), weights, atol=0)
    with core.Runtime(accelerator="cpu") as rt:
        rt.load(f"{url} as [hub]*", {"model": (model := mlp(1, torch.float32))})
    assert_same(model.state_dict(), weights, atol=0)


def load_a_layer(rt, url):
    with torch.device("meta"):
        model = torch.nn.Linear(4096, 4096, bias=False)
    rt.load(url, {"model": (model := rt.prepare(model))})
    return whole(model.state_dict())["weight"].sum().item()


def test_each_rank_fetches_only_its_own_rows(rt, url, relay):
    rt.save(url, {"model": (model := torch.nn.Linear(4096, 4096, bias=False))})
    run("core", "export", url, f"{url}.safetensors")
    for each in (url, f"{url}.safetensors"):
        relay.begin()
        sums = core.launch(load_a_layer, each, devices=2, accelerator="cpu", strategy="fsdp")
        assert sums == pytest.approx([model.weight.sum().item()] * 2, abs=1e-3)
        assert model.weight.nbytes < relay.sent < 1.01 * model.weight.nbytes


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (1, 2))])
def test_a_random_history_loses_no_good_version_and_reports_what_happened(rt, url, seed):
    History(rt, url, seed).run(40)


def test_300_small_tensors_with_their_optimizer_load_in_few_requests(rt, url, relay):
    def started():
        model = torch.nn.ParameterList(torch.randn(8, 8) for _ in range(300))
        model, optimizer = rt.prepare(model, adamw(model.parameters()))
        rt.backward(sum(each.square().sum() for each in model))
        rt.optimizer_step(optimizer)
        return {"model": model, "optimizer": optimizer}

    rt.save(url, saved := started())
    run("core", "export", url, f"{url}.safetensors")
    for path, state in ((url, loaded := started()), (f"{url}.safetensors", {"model": started()["model"]})):
        relay.begin()
        rt.load(path, state)
        assert relay.requests <= 15
        assert_same(state["model"].state_dict(), saved["model"].state_dict(), atol=0)
    assert_same(loaded["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"], atol=0)


def test_rights_to_the_paths_own_prefix_are_enough(rt, url, relay):
    relay.begin(prefix=f"{url.removeprefix('s3://bucket/')}/")
    assert not rt.load(url, {}, missing_ok=True)
    for number in range(3):
        save(rt, url, number, wait=number > 0)
        assert number_at(rt, url) == number
    with pytest.raises(core.CoreError, match="credentials that may list"):
        rt.load(f"{url}-other", {}, missing_ok=True)


def test_the_timeout_holds_while_the_server_is_stopped(url, server):
    with core.Runtime(accelerator="cpu", timeout=2) as rt:
        save(rt, url, 1)
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)
        try:
            with pytest.raises(core.CoreError, match=r"Nothing was saved .* has not answered for 2 s"):
                save(rt, url, 2, wait=False)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert number_at(rt, url) == 1


def test_a_missing_bucket_permission_or_server_names_its_cure(rt, url, server, connect):
    save(rt, url, 1)
    for call in (lambda path: rt.save(path, {}), lambda path: rt.load(path, {}, missing_ok=True)):
        with pytest.raises(core.CoreError, match=r"no bucket 'other'. Check its name"):
            call("s3://other/run")
    assert not rt.load(f"{url}-new", {}, missing_ok=True)
    connect(server.variables["AWS_ENDPOINT_URL"], "reader")
    with pytest.raises(core.CoreError, match="credentials that may list, read, write and delete"):
        save(rt, url, 2)
    assert number_at(rt, f" S3{url[2:]}/") == 1
    connect(server.variables["AWS_ENDPOINT_URL"], "stranger")
    with pytest.raises(core.CoreError, match="credentials that may"):
        rt.load(url, {}, missing_ok=True)


@pytest.mark.parametrize(
    ("when", "lasts", "wait"),
    [
        ("before", True, True),
        ("after", False, False),
        pytest.param("before", False, True, marks=pytest.mark.slow),
        pytest.param("after", True, False, marks=pytest.mark.slow),
    ],
)
def test_whichever_request_fails_the_url_holds_a_whole_version(rt, url, relay, monkeypatch, when, lasts, wait):
    monkeypatch.setattr(writer, "FILE_BYTES", 2**19)
    for _ in range(2):
        relay.begin()
        save(rt, url, last := 0)
    outcomes, files = set(), len(files_at(url))
    for number in range(1, relay.requests):
        relay.begin(lambda at, first=number - 1: when if at == first or (lasts and at > first) else None)
        possible = (number,)
        try:
            with warnings.catch_warnings(record=True):
                save(rt, url, number, wait=wait)
        except core.CoreError as error:
            possible = (last, number) if "It is unknown whether" in str(error) else (last,)
        relay.begin()
        found = number_at(rt, url)
        assert found in possible
        outcomes.add((last in possible, found == number))
        save(rt, url, last := -number)
        assert len(files_at(url)) == files
    assert {(True, False), (False, True)} <= outcomes


def test_a_server_that_is_killed_during_a_save_holds_a_whole_version(rt, url, server, monkeypatch):
    def write(store, name, *others, write=stores.Remote.write, **options):
        if name.endswith("1.bin"):
            threading.Timer(random.Random(0).uniform(0, 0.01), server.kill).start()
        write(store, name, *others, **options)

    save(rt, url, 1)
    with monkeypatch.context() as patch:
        patch.setattr(writer, "FILE_BYTES", 2**18)
        patch.setattr(stores.Remote, "write", write)
        with pytest.raises(core.CoreError, match=r"Nothing was saved to .* Check that the store is up"):
            save(rt, url, 2, wait=False)
    with pytest.raises(core.CoreError, match="Check that the store is up"):
        rt.load(url, {}, missing_ok=True)
    server.start()
    assert number_at(rt, url) == 1


KILLS = """
    import os, random, signal, sys, time
    import s3fs, torch, core
    from core._checkpoint import writer

    writer.FILE_BYTES, url, generator = 2**18, sys.argv[1], random.Random(0)
    torch.set_num_threads(1)
    rt, (heard, said) = core.Runtime(accelerator="cpu"), os.pipe()

    def save(number):
        rt.save(url, {"number": number, "weights": torch.full((4, 2**15), number)}, wait=number % 2 == 0)

    save(last := 0)
    started = time.monotonic()
    save(0)
    seconds, found = time.monotonic() - started, set()
    for number in range(1, 51):
        if not (child := os.fork()):
            rt.load(url, {})  # it connects
            os.write(said, b"1")
            save(number)
            time.sleep(99)
        os.read(heard, 1)
        time.sleep(generator.uniform(0, 2 * seconds))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        rt.load(url, state := {})
        assert state["number"] in (last, number) and (state["weights"] == state["number"]).all()
        found.add((last := state["number"]) == number)
    assert found == {True, False}
    save(0)
"""


@pytest.mark.slow
def test_killed_at_50_random_moments_the_url_holds_a_whole_version(url, tmp_path):
    run("python", write(tmp_path / "kills.py", KILLS), url, cwd=tmp_path)
    assert len({name.rpartition("/")[0] for name in files_at(url)}) == 2


@pytest.mark.slow
def test_two_jobs_and_a_reader_on_one_url_never_cost_a_checkpoint(rt, url, tmp_path):
    assert_jobs_cost_no_checkpoint(rt, tmp_path, url, rounds=30, pause=0.5)
