"""Any mesh loads what any other has saved. A rank reads its own boxes, and copies share the writing."""

import itertools
import json
import random
import resource
from pathlib import Path

import pytest
import torch
from support import Ranks, adamw, assert_same, shared_folder
from torch import nn
from transformer import build, prepared, train, train_plainly, weights

import core
from core._checkpoint import reader, writer
from core._checkpoint.tensors import is_whole

ranks = Ranks(4)
MESHES = ["tensor=2", "replicate=2,shard=2", "shard=2,tensor=2", "replicate=1"]


def save_midway(rt, folder, kind):
    state = prepared(rt, *build(kind), adam)
    train(rt, state, until=3)  # one batch into the second step
    rt.save(folder / str(tuple(rt.strategy.config.mesh.values())), state)


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-4)


def resume_each(rt, folder, kind):
    found = []
    for path in sorted(folder.iterdir()):
        state = prepared(rt, *build(kind), adam)
        rt.load(path, state)
        train(rt, state)
        found.append(weights(rt, state["model"]))
    return found


@pytest.mark.parametrize(
    ("kind", "meshes"),
    [
        ("hand-written", MESHES[2:]),
        *(pytest.param(kind, MESHES, marks=pytest.mark.slow) for kind in ("hand-written", "Llama")),
    ],
)
@pytest.mark.fsdp
def test_a_run_goes_on_from_each_mesh_on_each_other(tmp_path, kind, meshes):
    expected, _ = train_plainly(build(kind)[0], adam)
    for mesh in meshes:
        core.launch(save_midway, tmp_path, kind, mesh=mesh)
    for mesh in meshes:
        for found in core.launch(resume_each, tmp_path, kind, mesh=mesh):
            assert_same(found, [expected] * len(meshes))


def trained(rt):
    """One weight is most of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(500, 400), nn.Linear(400, 10))
    model, optimizer = rt.prepare(model, adamw(model.parameters()), plan={"0": "column", "1": "row"})
    rt.backward(model(torch.ones(2, 500)).mean())
    rt.optimizer_step(optimizer)
    return {"model": model, "optimizer": optimizer}


@ranks.case(each=[{"mesh": each} for each in ("replicate=4", "replicate=2,shard=2", "replicate=2,tensor=2")])
def test_copies_share_the_writing_evenly(rt):
    state = trained(rt)
    with shared_folder(rt) as folder:
        rt.save(folder, state)
        sizes = [sum(each.stat().st_size for each in Path(folder).glob(f"*/rank-{rank}-*")) for rank in range(4)]
    whole = 3 * sum(each.numel() * 4 for each in state["model"].parameters())
    assert max(sizes) < 1.02 * min(sizes)
    assert whole < sum(sizes) < 1.03 * whole


@ranks.case(each=[{"mesh": "shard=2,tensor=2"}])
def test_a_rank_reads_only_its_own_boxes(rt):
    state, read, original = trained(rt), [], reader.zlib.crc32
    with shared_folder(rt) as folder, pytest.MonkeyPatch.context() as patch:
        rt.save(folder, state)
        patch.setattr(reader.zlib, "crc32", lambda data: read.append(len(data)) or original(data))
        rt.load(folder, state)
    assert 0.24 < sum(read) / (3 * sum(each.numel() * 4 for each in state["model"].parameters())) < 0.27


@ranks.case(each=[{"mesh": "replicate=4"}])
def test_what_differs_by_rank_comes_back_by_rank(rt):
    unprepared = nn.Linear(64, 64)
    nn.init.constant_(unprepared.weight, rt.global_rank)
    with shared_folder(rt) as folder:
        rt.save(folder, {"model": unprepared, "value": unprepared.weight.detach().clone()})
        rt.load(folder, state := {"model": nn.Linear(64, 64)})
        assert json.loads(Path(folder, "manifest.json").read_text())["content"]["number"] == 1
    assert_same((state["model"].state_dict(), state["value"]), (unprepared.state_dict(), unprepared.weight), atol=0)


def test_parts_are_whole_only_if_they_cover_each_number_once():
    generator = random.Random(0)
    for _ in range(500):
        shape = [generator.randint(1, 4) for _ in range(generator.randint(0, 3))]
        cuts = [sorted({0, size, generator.randint(0, size)}) for size in shape]
        boxes = [list(each) for each in itertools.product(*map(itertools.pairwise, cuts))]
        if generator.random() < 0.7:  # repeat a box in place of the last, or leave that out
            boxes[-1:] = generator.sample(boxes, generator.randint(0, 1))
        covered = torch.zeros(shape)
        for box in boxes:
            covered[tuple(slice(*each) for each in box)] += 1
        parts = [{"start": [a for a, _ in box], "shape": [b - a for a, b in box]} for box in boxes]
        assert is_whole({"shape": shape, "parts": parts}) == bool((covered == 1).all())


def test_a_load_may_read_more_files_than_a_process_may_have_open(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 8)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with core.Runtime(accelerator="cpu") as rt:
        rt.save(tmp_path, saved := {"numbers": torch.arange(400)})
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            rt.load(tmp_path, loaded := {})
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(loaded, saved)
