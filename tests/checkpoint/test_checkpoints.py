"""What a checkpoint holds, what is refused, and what survives a crash."""

import argparse
import collections
import gc
import hashlib
import json
import os
import pathlib
import random
import shutil
import sys
import weakref

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, adamw, assert_same, mlp, plain_loss, regression, run, write
from torch import nn
from torch.utils.data import DataLoader

import core
from core._checkpoint import writer


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu", seed=0) as runtime:
        yield runtime


def started(rt, seed=0, samples=13):
    model = mlp(seed)
    model, optimizer, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(regression(samples), 4))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    rt.backward(plain_loss(model, *next(iter(loader))))
    rt.optimizer_step(optimizer)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "step": seed}


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    return model


LEAVES = [
    *(None, True, 2**70, -0.0, 0.1, float("inf"), float("nan"), 1 + 2j, "é\ud800", b"\0\xff", range(1, 9, 2)),
    *(pathlib.Path("a/b"), torch.bfloat16, torch.device("cpu"), torch.Size([1, 2]), {1, 2}, frozenset("a")),
    *(
        numpy.float32(0.1),
        numpy.arange(6).reshape(2, 3).T,
        numpy.array(["a", "bc"]),
        numpy.zeros((0, 2)),
        numpy.array(3),
    ),
    *(collections.Counter([1, 1]), collections.deque([1], 3), collections.defaultdict(list, a=[1])),
    *(argparse.Namespace(rate=0.1), {"tensor": "not one"}, {(1, 2): 3}, torch.eye(2).to_sparse()),
    *(torch.tensor(3), torch.zeros(0, 2), torch.zeros(2, 0), torch.arange(6).view(2, 3).T, torch.tensor([1j]).conj()),
    *(torch.ones(5, 2).to(kind) for kind in (torch.bool, torch.bfloat16, torch.uint16, torch.float8_e4m3fn)),
    torch.tensor(1j, dtype=torch.complex128),
]


def random_value(generator, depth=0):
    if depth > 2 or generator.random() < 0.3:
        return generator.choice(LEAVES)
    items = [random_value(generator, depth + 1) for _ in range(generator.randint(0, 4))]
    kind = generator.choice([list, tuple, dict, collections.OrderedDict])
    return kind(items if kind in (list, tuple) else zip([0, "0", "a/b", None], items, strict=False))


def test_plain_values_come_back_with_their_types(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 16)  # so that tensors span files
    generator = random.Random(0)
    state = {"leaves": LEAVES, **{f"tree {number}": random_value(generator) for number in range(20)}}
    rt.save(tmp_path, state)
    rt.load(tmp_path, loaded := {})
    assert repr(loaded) == repr(state)


def test_a_loose_parameter_is_filled_in_place(rt, tmp_path):
    rt.save(tmp_path, {"temperature": nn.Parameter(torch.tensor(2.0))})
    rt.load(tmp_path, {"temperature": (live := nn.Parameter(torch.tensor(1.0)))})
    assert live.item() == 2


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": [lambda: 0]}}, "a/b/0 is a function"),
        ({"a": [nn.Linear(1, 1)]}, "a name of its own"),
        ({"a": DataLoader([1])}, "the one that prepare returned"),
        ({"a": nn.Linear(1, 1, device="meta")}, "a/weight has no values yet"),
        (nn.Linear(1, 1), "map names to things"),
    ],
)
def test_what_cannot_be_saved_leaves_nothing_behind(rt, tmp_path, state, message):
    with pytest.raises(core.CoreError, match=message):
        rt.save(tmp_path / "run", state)
    assert not os.listdir(tmp_path)


def test_saving_leaves_the_users_own_files_alone(rt, tmp_path):
    notes, foreign = write(tmp_path / "run/data-mine/notes", "mine"), write(tmp_path / "other/manifest.json", "{}")
    for _ in range(2):
        rt.save(tmp_path / "run", {})
    for path, message in [
        (notes, "is a file"),
        (foreign.parent, "not written by rt.save"),
        (notes / "a", "written to"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            rt.save(path, {})
    assert (notes.read_text(), foreign.read_text(), len(os.listdir(tmp_path / "run"))) == ("mine", "{}", 3)
    assert {path.stat().st_mode for path in tmp_path.glob("run/**/*") if path.is_file()} == {notes.stat().st_mode}


def data_file(path):
    return next(path.glob("data-*/*.bin"))


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def edit(path, change, seal=False):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    if seal:
        manifest["sha256"] = hashlib.sha256(json.dumps(manifest["content"], separators=(",", ":")).encode()).hexdigest()
    for file in manifests(path):
        file.write_text(json.dumps(manifest))


def manifests(path):
    return list(path.rglob("manifest.json"))


DAMAGE = {
    "There is no checkpoint at": shutil.rmtree,
    "manifest.json is missing": lambda path: [each.unlink() for each in manifests(path)],
    "manifest.json is damaged .JSON": lambda path: [os.truncate(each, 99) for each in manifests(path)],
    "manifest.json was not written by rt.save": lambda path: [each.write_text("[]") for each in manifests(path)],
    "has format 4.* newer core": lambda path: edit(path, lambda manifest: manifest.update(version=4)),
    "was edited": lambda path: edit(path, lambda manifest: manifest["content"].update(loss_scale=1)),
    "does not follow the format": lambda path: edit(
        path, lambda manifest: manifest["content"].pop("holders"), seal=True
    ),
    "rank-0.json is missing": lambda path: next(path.glob("*/rank-0.json")).unlink(),
    "rank-0-0.bin is missing": lambda path: data_file(path).unlink(),
    "rank-0-0.bin has 99 bytes": lambda path: os.truncate(data_file(path), 99),
    "rank-0-0.bin is damaged": lambda path: flip(data_file(path), -1),
}


class Picky:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        if self.value:
            raise ValueError("no")


def replaced(**changes):
    return lambda rt, state: state.update({name: make(rt, state) for name, make in changes.items()})


MISFITS = {
    "nothing named 'modle'. Did you mean 'model'": replaced(modle=lambda rt, state: mlp()),
    "lacks other's weight, bias, and other has no 0.weight": replaced(other=lambda rt, state: nn.Linear(1, 1)),
    r"other's 2.weight is \(2, 8\)": replaced(other=lambda rt, state: nn.Sequential(*mlp()[:2], nn.Linear(8, 2))),
    "holds a AdamW under 'optimizer'": replaced(optimizer=lambda rt, s: torch.optim.SGD(s["model"].parameters())),
    r"groups of \[2\] parameters": replaced(optimizer=lambda rt, state: adamw(state["model"][0].parameters())),
    "length=13, and this one has length=12": replaced(loader=lambda rt, state: started(rt, samples=12)["loader"]),
    "picky.load_state_dict refused": replaced(picky=lambda rt, state: Picky()),
}


@pytest.mark.parametrize("message", [*DAMAGE, *MISFITS])
def test_what_is_damaged_or_does_not_fit_is_refused_before_anything_changes(rt, tmp_path, message):
    (picky := Picky()).value, saved = 1, started(rt)
    saved["schedule"].step()
    rt.save(tmp_path / "run", {**saved, "other": mlp(), "picky": picky})
    state = started(rt, seed=1)
    DAMAGE[message](tmp_path / "run") if message in DAMAGE else MISFITS[message](rt, state)

    def snapshot():
        states = {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in state.items()}
        return repr(states), torch.get_rng_state().tolist()

    before = snapshot()
    with pytest.raises(core.CoreError, match=f"Nothing was loaded.*{message}"):
        rt.load(tmp_path / "run", state)
    assert snapshot() == before


def test_any_changed_byte_is_noticed(rt, tmp_path):
    rt.save(tmp_path, state := started(rt))
    generator = random.Random(0)
    (tmp_path / "manifest.json").unlink()  # which would stand in for the folder's own
    for file in list(tmp_path.glob("data-*/*")) * 25:
        flip(file, position := generator.randrange(file.stat().st_size))
        with pytest.raises(core.CoreError, match=file.name):
            rt.load(tmp_path, state)
        flip(file, position)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_file_of_weights_loads_and_runs_no_code(rt, tmp_path):
    model = tied()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    save_file({key: each for key, each in model.state_dict().items() if key != "1.weight"}, tmp_path / "a.safetensors")
    for name in ("a.pt", "a.safetensors"):
        rt.load(tmp_path / name, state := {"model": rt.prepare(torch.compile(tied()))})
        assert_same(rt.unwrap(state["model"]).state_dict(), model.state_dict(), atol=0)
    with pytest.raises(core.CoreError, match="Pass that model alone"):
        rt.load(tmp_path / "a.pt", {"model": model, "step": 0})
    torch.save({**model.state_dict(), "1.weight": torch.zeros(5, 3)}, tmp_path / "a.pt")
    with pytest.raises(core.CoreError, match=r"ties 1\.weight to 0\.weight"):
        rt.load(tmp_path / "a.pt", {"model": model})
    torch.save({"0.weight": Trap(str(tmp_path / "ran"))}, tmp_path / "a.pt")
    with pytest.raises(core.CoreError, match=r"a\.pt cannot be read as weights"):
        rt.load(tmp_path / "a.pt", {"model": model})
    assert not (tmp_path / "ran").exists()


def test_export_writes_what_plain_pytorch_loads_strictly(rt, tmp_path):
    rt.save(tmp_path / "run", {"model": rt.prepare(torch.compile(model := tied())), "teacher": mlp()})
    for name, read in {"a.pt": torch.load, "a.safetensors": load_file}.items():
        run("core", "export", "run", name, "--name", "model", cwd=tmp_path)
        (copy := tied()).load_state_dict(read(tmp_path / name), strict=True)
        assert_same(copy.state_dict(), model.state_dict(), atol=0)
    for words, code, message in [
        (["run", "a.pt"], 2, "add --force"),
        (["run", "b.pt"], 2, "--name: model, teacher"),
        (["run", "b.zip"], 2, ".pt or .safetensors"),
        ([".", "b.pt"], 1, "Did you mean run?"),
    ]:
        assert message in run("core", "export", *words, cwd=tmp_path, code=code).stderr
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "a.safetensors", "run"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_opens(rt, version):
    """Each was written one batch into the second step, and is never to be written anew.

    Two ranks of fsdp wrote format 1, and four on `shard=2,tensor=2` formats 2 and 3.
    """
    model = mlp(seed=1)
    loader = DataLoader(regression(12), 4)
    state = dict(
        zip(("model", "optimizer", "loader"), rt.prepare(model, adamw(model.parameters()), loader), strict=True)
    )
    rt.load(ROOT / f"tests/data/format-{version}", state)
    for x, y in state["loader"]:
        rt.backward(plain_loss(state["model"], x, y), count=len(x))
    rt.optimizer_step(state["optimizer"])
    assert state["note"] == {"best": float("inf"), "seen": (1, 2)}

    optimizer, data = adamw((reference := mlp()).parameters()), regression(12)
    for part in (data[:4], data[4:]):
        optimizer.zero_grad()
        plain_loss(reference, *part).backward()
        optimizer.step()
    assert_same(state["model"].state_dict(), reference.state_dict())


CRASHES = """
    import itertools, os, random, signal, sys, threading
    import torch, core
    from core._checkpoint import writer

    writer.FILE_BYTES = 2**18
    torch.set_num_threads(1)
    rt, generator, found = core.Runtime(accelerator="cpu"), random.Random(0), set()

    def save(path, number):
        rt.save(path, {"number": number, "weights": torch.full((8, 2**16), number)})

    def die_at_call(limit):
        calls = itertools.count()
        count = lambda *_: next(calls) == limit and os.kill(os.getpid(), signal.SIGKILL)
        begin = lambda: (sys.setprofile(count), threading.setprofile(count))
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == "commit" and begin())
        return calls

    save("old", 0)
    calls = die_at_call(-1)
    save("old", 0)
    sys.setprofile(None)
    threading.setprofile(None)
    total, last = next(calls), 0
    for number in range(1, 101):
        path = "old" if number % 4 else f"new{number}"
        if not (child := os.fork()):
            if number <= 50:  # at a moment of the clock, which may be inside a write
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-4, 0.05))
            else:  # among the last steps, where the manifest is replaced
                die_at_call(generator.randrange(total))
            save(path, number)
            os._exit(0)
        generator.random()
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        if rt.load(path, state := {}, missing_ok=path != "old"):
            assert state["number"] in ((last, number) if path == "old" else (number,))
            assert (state["weights"] == state["number"]).all()
            last = state["number"] if path == "old" else last
            found.add((killed, state["number"] == number))
    assert {(True, True), (True, False)} <= found, found
    save("old", 0)
    assert len(os.listdir("old")) == 2, os.listdir("old")
"""


@pytest.mark.slow
def test_killed_at_any_moment_the_path_holds_the_old_or_the_new_checkpoint(tmp_path):
    run("python", write(tmp_path / "crashes.py", CRASHES), cwd=tmp_path)


FULL_DISK = """
    import os, pytest, torch, core

    with core.Runtime(accelerator="cpu") as rt:
        rt.save("disk/run", {"weights": torch.ones(2**17)})
        for path in ("disk/run", "disk/new"):
            with pytest.raises(core.CoreError, match="No space left.* room for the old and the new"):
                rt.save(path, {"weights": torch.zeros(2**17)})
        rt.load("disk/run", state := {})
        assert state["weights"].all() and os.listdir("disk") == ["run"] and len(os.listdir("disk/run")) == 2
"""


def test_a_full_disk_keeps_the_old_checkpoint(tmp_path):
    script = write(tmp_path / "full.py", FULL_DISK)
    command = f"mkdir disk && mount -t tmpfs -o size=1m none disk && {sys.executable} {script}"
    run("unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), "sh", "-c", command, cwd=tmp_path)


def test_habits_from_elsewhere_work_or_name_the_cure(rt, tmp_path):
    weights = mlp(1).state_dict()
    rt.save(tmp_path / "run", {"model": weights})
    torch.save({f"module.{key}": each for key, each in weights.items()}, tmp_path / "ddp.pt")
    torch.save({"model": weights, "epoch": 1}, tmp_path / "all.pt")
    for name in ("run", "ddp.pt"):
        rt.load(tmp_path / name, {"model": (model := mlp())})
        assert_same(model.state_dict(), weights, atol=0)
    for arguments, message in [
        ((tmp_path / "run", {"model": model.state_dict()}), "Pass the model"),
        ((tmp_path / "all.pt", {"model": model}), "holds more than weights"),
        (({"model": model}, tmp_path), "path first"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            rt.load(*arguments)


def test_saving_and_loading_hold_on_to_nothing(rt, tmp_path):
    state = started(rt)
    loader = weakref.ref(state["loader"])
    gc.disable()
    try:
        rt.save(tmp_path, state)
        rt.load(tmp_path, state)
        del state
        assert loader() is None
        assert str(tmp_path) not in pathlib.Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
