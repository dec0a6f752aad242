"""Doubles of folders and buckets as they really are: no renames, cached missing names, real folders, and stalls."""

import errno
import os
import pathlib
import signal
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support import Ranks, mlp, run, shared_folder, write

import core
from core._checkpoint import stores
from core._cli.main import main

ranks = Ranks(2)


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


def test_a_mounted_bucket_that_renames_and_overwrites_nothing_serves(rt, tmp_path, monkeypatch):
    """Mountpoint for S3 is stricter than gcsfuse, which only refuses to rename folders."""

    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def opened(path, mode="r", *args, plain=pathlib.Path.open, **kwargs):
        if mode[0] in "wa" and os.path.exists(path):
            raise OSError(errno.EPERM, "Operation not permitted")
        return plain(path, mode, *args, **kwargs)

    for name in ("rename", "replace", "link", "chmod", "truncate"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(pathlib.Path, "open", opened)
    for number in range(3):
        rt.save(tmp_path / "run", {"model": mlp(number), "number": number}, keep=2, wait=number > 0)
        assert rt.load(tmp_path / "run", state := {})
        assert main(["export", str(tmp_path / "run"), f"{tmp_path}/out/", "--force"]) == 0
    assert (state, sorted(os.listdir(tmp_path)), len(os.listdir(tmp_path / "run"))) == (
        {"number": 2},
        ["out", "run"],
        3,
    )


def cache_missing_names(patch):
    """Act as NFS does: a name that was missing stays so, until this process makes it or opens the folder above it."""
    missing = set()

    def looking(function):
        def call(path, *args, **kwargs):
            path = pathlib.Path(path)
            if not missing.isdisjoint((path, *path.parents)) and not any(each in args for each in ("xb", "wb")):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            try:
                result = function(path, *args, **kwargs)
            except FileNotFoundError:
                missing.add(
                    next((each for each in (*reversed(path.parents), path) if not os.access(each, os.F_OK)), None)
                )
                raise
            missing.difference_update(
                [path, *(each for each in list(missing) if function is scandir and each and each.parent == path)]
            )
            return result

        return call

    def mkdir(path, *args, plain=os.mkdir, **kwargs):
        missing.discard(pathlib.Path(path))
        plain(path, *args, **kwargs)

    scandir = os.scandir
    for owner, name in ((os, "scandir"), (pathlib.Path, "stat"), (pathlib.Path, "open")):
        patch.setattr(owner, name, looking(getattr(owner, name)))
    patch.setattr(os, "mkdir", mkdir)


@ranks.case(each=[{"wait": True}, {"wait": False}])
def test_ranks_that_remember_a_missing_path_save_to_it_and_load_from_it(rt, wait):
    with shared_folder(rt) as folder, pytest.MonkeyPatch.context() as patch:
        cache_missing_names(patch)
        for name in ("runs/first", "theirs"):
            assert not pathlib.Path(folder, name).exists()
        assert not rt.load(f"{folder}/runs/first", {}, missing_ok=True)
        for number in range(2):
            rt.save(f"{folder}/runs/first", {"number": number, "model": mlp()}, wait=wait)
            assert rt.load(f"{folder}/runs/first", state := {"model": mlp()})
        rt.barrier()
        if rt.is_global_zero:  # as another job would
            run("cp", "-r", f"{folder}/runs/first", f"{folder}/theirs")
        rt.barrier()
        assert rt.load(f"{folder}/theirs", state, missing_ok=True)
        assert state["number"] == 1


class Bucket(MemoryFileSystem):
    """Keeps emptied folders, as GCS does with a hierarchical namespace, and has no files that wait for a commit."""

    protocol = "bucket"
    calls = []  # noqa: RUF012
    fault = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def split_path(self, path):
        return "/", path

    def ls(self, path, *args, **kwargs):
        found = super().ls(path, *args, **kwargs)
        self.calls.extend(["listed"] * (1 + len(found)))
        return found

    def pipe_file(self, path, *args, **kwargs):
        if self.fault:
            raise self.fault
        self.pseudo_dirs.append(folder) if (folder := self._parent(path)) not in self.pseudo_dirs else None
        super().pipe_file(path, *args, **kwargs)

    def _open(self, path, *args, autocommit=True, **kwargs):
        assert autocommit
        return super()._open(path, *args, **kwargs)

    def rm_file(self, path):
        self.calls.append("removed")
        super().rm_file(path)


@pytest.fixture
def bucket(tmp_path):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return f"bucket://{tmp_path.name}/run"


def calls_of(work):
    Bucket.calls.clear()
    work()
    return len(Bucket.calls)


def test_a_bucket_with_real_folders_costs_the_same_at_every_save(rt, bucket):
    counts = [calls_of(lambda: rt.save(bucket, {"weights": torch.ones(2)})) for _ in range(12)]
    assert (counts[2], len(stores.open_store(bucket).listing())) == (counts[-1], 2)


def test_clearing_up_after_a_killed_save_is_linear_in_its_files(rt, bucket):
    def cost(files):
        store, folder = stores.open_store(bucket), f"data-{files:06}-00000000"
        for name in ("saving", *(f"rank-{rank}-0.bin" for rank in range(files))):
            store.write(f"{folder}/{name}", [])
        calls = calls_of(lambda: rt.save(bucket, {}))
        assert len(store.listing()) == 2
        return calls

    assert cost(100) < 500
    assert cost(400) < 1500


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        (OSError("Forbidden: b/bucket/o/expired-run"), "credentials that may list"),
        (PermissionError("The provided token has expired."), "Renew them"),
        (OSError("XMinioStorageFull: Storage backend has reached its minimum free drive threshold"), "needs room"),
        (Exception("Expected checksum 1a did not match calculated checksum: 2b"), "AWS_RESPONSE_CHECKSUM_VALIDATION"),
        (ConnectionError("Could not connect"), "Check that the store is up"),
    ],
)
def test_a_stores_failure_names_its_own_cure(rt, bucket, monkeypatch, fault, cure):
    monkeypatch.setattr(Bucket, "fault", fault)
    with pytest.raises(core.CoreError, match=cure):
        rt.save(bucket, {})


@pytest.mark.parametrize("call", ["save", "save in the background", "load"])
def test_the_timeout_holds_while_a_store_stalls(tmp_path, monkeypatch, call):
    def stall(store, name, *others):
        return go.wait(30) if name.endswith(".bin") else plain(store, name, *others)

    name, go = "_afresh" if call == "load" else "creating", threading.Event()
    with core.Runtime(accelerator="cpu", timeout=0.5) as rt:
        rt.save(tmp_path, state := {"model": mlp()})
        plain = getattr(stores.Folder, name)
        monkeypatch.setattr(stores.Folder, name, stall)
        calls = {"save": lambda: rt.save(tmp_path, state), "load": lambda: rt.load(tmp_path, state)}
        with pytest.raises(core.CoreError, match=r"Nothing was .* has not answered for 0\.5 s"):
            calls.get(call, lambda: rt.save(tmp_path, state, wait=False).result())()
    go.set()


STALLS = """
    import os, time, core
    from core._checkpoint import background, stores

    background._SECONDS_AFTER_A_FAILURE, creating = 0.3, stores.Folder.creating
    stores.Folder.creating = lambda store, name, *others: time.sleep(99) if "rank" in name else creating(store, name)
    core.Runtime(accelerator="cpu").save("run", {}, wait=False)
    os.kill(os.getpid(), 15)
    time.sleep(99)
"""


def test_sigterm_ends_a_script_whose_store_stalls_with_the_cause(tmp_path):
    error = run("python", write(tmp_path / "a.py", STALLS), cwd=tmp_path, code=-signal.SIGTERM, timeout=60).stderr
    assert "Nothing was saved to run. The store has not answered" in error
