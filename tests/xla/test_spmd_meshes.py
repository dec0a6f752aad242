"""The script and the plans of tests/mesh, on four devices of XLA's CPU runtime."""

import pytest
import torch
from support import assert_parity, assert_same, mlp, regression
from transformer import build, prepared, train, train_plainly, weights

import core

MESHES = ["tensor=2", "replicate=2,shard=2", "shard=2,tensor=2", "replicate=2,tensor=2"]


def stint(rt, kind, path=None, until=None):
    state = prepared(rt, *build(kind, torch.float32))
    if path and path.exists():
        rt.load(path, state)
    norms = train(rt, state, until)
    if path:
        rt.save(path, state)
    return norms, weights(rt, state["model"]), placement(rt, state["model"])


def placement(rt, model):
    """Into how many parts the compiler has cut the rows and the columns of a column layer, after training."""
    if rt.accelerator.name != "xla":
        return None
    import torch_xla

    weight = next(each for name, each in model.named_parameters() if "up" in name)
    return torch_xla._XLAC._get_xla_sharding_spec(weight).partition("devices=[")[2].partition("]")[0].split(",")[:2]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("kind", ["hand-written", "Llama"])
def test_a_transformer_ends_as_in_plain_pytorch(kind, mesh):
    expected, expected_norms = train_plainly(build(kind, torch.float32)[0])
    ((norms, found, parts),) = core.launch(stint, kind, mesh=mesh)
    assert norms == pytest.approx(expected_norms, rel=1e-5)
    assert_same(found, expected, atol=1e-5)
    assert parts == {"replicate=2,shard=2": ["2", "1"], "shard=2,tensor=2": ["2", "2"]}.get(mesh, ["2", "1"])


@pytest.mark.slow
def test_a_run_moves_between_xla_and_cpu_ranks(tmp_path):
    stations = [("xla", "shard=2,tensor=2"), ("cpu", "replicate=2"), ("xla", "replicate=2,shard=2")]
    for (accelerator, mesh), until in zip(stations, (1, 3, None), strict=True):
        results = core.launch(stint, "hand-written", tmp_path / "run", until, accelerator=accelerator, mesh=mesh)
    assert_same(results[0][1], train_plainly(build("hand-written", torch.float32)[0])[0], atol=1e-5)


def test_a_small_model_ends_as_in_plain_pytorch():
    def train_small(rt):
        assert_parity(
            rt,
            mlp(dtype=torch.float32),
            regression(4, dtype=torch.float32),
            batch=4,
            epochs=1,
            atol=1e-5,
            plan={"0": "column", "2": "row"},
        )

    core.launch(train_small, mesh="shard=2,tensor=2")


def test_a_mesh_chooses_the_strategy():
    with pytest.raises(core.CoreError, match=r"xla_parallel.*cannot serve the mesh's tensor axis"):
        core.launch(print, strategy="xla_parallel", mesh="tensor=2")


def test_this_torch_is_too_old_for_a_mesh_of_cpu_ranks():
    with pytest.raises(core.CoreError, match=r"fsdp: it needs torch 2\.13"):
        core.launch(print, accelerator="cpu", mesh="shard=2,tensor=2")
