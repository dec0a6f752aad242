"""No call costs a good version, whatever has happened to the path."""

import json
import os
import shutil
from datetime import datetime
from unittest import mock

import pytest
import torch
from histories import History, model_with
from safetensors.torch import load_file
from support import ROOT, adamw, mlp

import core
from core._checkpoint import drafts, stores
from core._cli.main import main


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


def save(rt, path, *numbers, **options):
    for number in numbers:
        rt.save(path, {"model": model_with(number), "number": number}, **options)


def number_at(rt, path, **options):
    return state["number"] if rt.load(path, state := {"model": model_with(0)}, **options) else None


def contents(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


def folders(path):
    return sorted(path.glob("data-*"))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 12))])
def test_a_random_history_loses_no_good_version_and_reports_what_happened(rt, tmp_path, seed):
    History(rt, str(tmp_path), seed).run(50)


@pytest.mark.parametrize("source", [None, "format-1", "format-2"])
def test_nothing_is_changed_through_links(rt, tmp_path, source):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(ROOT / "tests/data" / source, old) if source else save(rt, old, 1, 2, 3, keep=3)
    new.mkdir()
    for each in old.iterdir():
        (new / each.name).symlink_to(each)
    before = contents(old)
    save(rt, new, 4, 5, keep=1)
    assert (contents(old), len(os.listdir(new)), number_at(rt, new)) == (before, 2, 5)


@pytest.mark.parametrize("which", ["all", "the newest"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 99), lambda path: os.truncate(path, 0)])
def test_lost_manifests_are_no_fresh_start_and_their_data_stays(rt, tmp_path, which, harm):
    save(rt, tmp_path, 1, 2, keep=2)
    for folder in (tmp_path, *folders(tmp_path)[0 if which == "all" else 1 :]):
        harm(folder / "manifest.json")
    hint = "" if which == "all" else ".*number 1: load it with back=1"
    with pytest.raises(core.CoreError, match=f"manifest.json is (missing|damaged){hint}"):
        rt.load(tmp_path, {}, missing_ok=True)
    before = contents(harmed := folders(tmp_path)[1])
    save(rt, tmp_path, 3, keep=1)
    assert (contents(harmed), number_at(rt, tmp_path)) == (before, 3)


def test_one_of_the_newest_manifests_is_enough_and_a_copy_without_its_folder_is_noticed(rt, tmp_path):
    save(rt, tmp_path, 1, 2, keep=3)
    os.truncate(folders(tmp_path)[1] / "manifest.json", 9)
    assert number_at(rt, tmp_path) == 2
    save(rt, tmp_path, 3)
    os.truncate(tmp_path / "manifest.json", 9)
    assert [number_at(rt, tmp_path, back=back) for back in range(3)] == [3, 2, 1]
    save(rt, tmp_path, 4)
    shutil.rmtree(folders(tmp_path)[-1])
    with pytest.raises(core.CoreError, match=r"is missing.*back=1"):
        rt.load(tmp_path, {}, missing_ok=True)


@pytest.mark.parametrize("most", [0, 2**30])
def test_damage_that_leaves_no_trace_does_not_count_once_a_load_has_passed_over_it(rt, tmp_path, monkeypatch, most):
    monkeypatch.setattr(drafts, "_MOST_CHECKED_BYTES", most)
    save(rt, tmp_path, 1, 2, keep=2)
    about = (file := folders(tmp_path)[1] / "rank-0-0.bin").stat()
    file.write_bytes(bytes(about.st_size))
    os.utime(file, ns=(about.st_atime_ns, about.st_mtime_ns))
    assert number_at(rt, tmp_path, back=1) == 1
    save(rt, tmp_path, 3)
    assert number_at(rt, tmp_path, back=2) == 1
    save(rt, tmp_path, 4, 5)
    assert len(folders(tmp_path)) == 2


@pytest.mark.parametrize("broken", ["model/weight", "model/running_var", "optimizer/state/model.weight/exp_avg"])
def test_numbers_that_have_broken_replace_no_version_but_a_new_path_takes_them(rt, tmp_path, capsys, broken):
    model = torch.nn.BatchNorm1d(2)
    model.register_parameter("mask", torch.nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False))
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    rt.backward(model(torch.eye(2)).sum())
    rt.optimizer_step(optimizer)
    for _ in range(2):
        rt.save(tmp_path / "run", state := {"model": model, "optimizer": optimizer, "loss": torch.tensor(torch.nan)})
    before = contents(tmp_path)
    name = broken.rpartition("/")[2]
    (optimizer.state[model.weight] if name == "exp_avg" else model.state_dict())[name][1] = torch.nan
    with pytest.raises(core.CoreError, match=f"Nothing was saved.*numbers in {broken},.*a new path"):
        rt.save(tmp_path / "run", state)
    assert contents(tmp_path) == before
    rt.save(tmp_path / "broken", state)
    assert main(["inspect", str(tmp_path / "broken"), "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["versions"][0]["not_finite"]) == {broken, "model/mask"}


def test_a_save_whose_top_manifest_is_refused_counts_and_says_so(rt, tmp_path, monkeypatch):
    def refusing(store, name, *others, write=stores.Folder.write, **options):
        if name == "manifest.json":
            raise OSError("Forbidden")
        write(store, name, *others, **options)

    save(rt, tmp_path, 1)
    monkeypatch.setattr(stores.Folder, "write", refusing)
    with pytest.warns(core.CoreWarning, match="is whole, but"):
        save(rt, tmp_path, 2)
    assert number_at(rt, tmp_path) == 2


@pytest.mark.parametrize("target", ["out/", "out.safetensors", "out.pt"])
def test_an_export_that_fails_leaves_the_earlier_one(rt, tmp_path, target):
    rt.save(tmp_path / "run", {"model": mlp()})
    words = ["export", str(tmp_path / "run"), f"{tmp_path}/exports/{target}", "--force", "--shard-size", "100"]
    assert main(words) == 0
    before = contents(tmp_path / "exports")
    rt.save(tmp_path / "run", {"model": mlp(1)})
    data = bytearray((file := folders(tmp_path / "run")[0] / "rank-0-0.bin").read_bytes())
    data[
        json.loads(file.with_name("rank-0.json").read_text())["content"]["tensors"]["model/2.bias"]["parts"][0][
            "offset"
        ]
    ] ^= 1
    file.write_bytes(data)
    assert main(words) == 1
    assert contents(tmp_path / "exports") == before


@pytest.mark.parametrize(("size", "files"), [("2G", 1), ("500M", 1), ("1TB", 1), (" 0.3 kib", 3), ("0.3K", 3)])
def test_shard_sizes_are_read_as_people_write_them(rt, tmp_path, size, files):
    rt.save(tmp_path / "run", {"model": mlp()})
    assert main(["export", str(tmp_path / "run"), f"{tmp_path}/out/", "--shard-size", size]) == 0
    assert len(os.listdir(tmp_path / "out")) == files


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_the_fnuz_dtypes_go_through_safetensors(rt, tmp_path, dtype):
    rt.save(tmp_path / "run", {"model": model_with(2).to(dtype)})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.safetensors")]) == 0
    rt.load(tmp_path / "out.safetensors", {"model": (model := model_with(0))})
    assert (load_file(tmp_path / "out.safetensors")["weight"].dtype, model.weight.sum()) == (dtype, 16)


def test_the_folder_of_one_version_is_not_taken_for_a_path(rt, tmp_path):
    save(rt, tmp_path, 1, 2, keep=2)
    before = contents(tmp_path)
    for call in (number_at, lambda *where: save(*where, 3)):
        with pytest.raises(core.CoreError, match=f"folder of one version.* the name {folders(tmp_path)[0].name}"):
            call(rt, folders(tmp_path)[0])
    assert contents(tmp_path) == before


def test_a_run_that_was_copied_over_a_longer_one_is_noticed(rt, tmp_path):
    with mock.patch.object(drafts, "datetime", mock.Mock(now=lambda zone: datetime(2000, 1, 1, tzinfo=zone))):
        save(rt, old := tmp_path / "old", 1, 2)
    save(rt, tmp_path / "new", 77)
    shutil.copytree(tmp_path / "new", old, dirs_exist_ok=True)
    for call in (number_at, lambda *where: save(*where, 3)):
        with pytest.raises(core.CoreError, match="holds versions of two runs"):
            call(rt, old)
    shutil.move(folders(old)[1], tmp_path)
    (old / "manifest.json").unlink()
    assert number_at(rt, old) == 77
