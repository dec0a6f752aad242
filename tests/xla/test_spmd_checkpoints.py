"""What a save and a load cost under `xla_spmd`, on four devices of XLA's CPU runtime."""

import pytest
import torch
from support import assert_same
from torch import nn

import core


def held_by_a_device(tensors):
    """Count the bytes of these tensors on the first device. One that is not split is whole on each."""
    from torch_xla.distributed import spmd

    def size(tensor):
        wrapped = spmd.XLAShardedTensor(tensor.detach())
        return wrapped.local_shards[0].data.nbytes if "devices=" in wrapped.sharding_spec else tensor.nbytes

    return sum(size(each) for each in tensors if each.device.type == "xla")


def compilations():
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0]  # the counter `UncachedCompile` misses those of `cpu()`


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def stint(rt, path):
    """Resume if there is a checkpoint, make two steps, and leave the gradients of a third for the save."""
    model, optimizer = rt.prepare(*build(), plan={"0": "column", "2": "row"})
    state, held = {"model": model, "optimizer": optimizer}, []

    def note():
        rt.accelerator.synchronize(rt.device)
        moments = [each for entry in optimizer.state.values() for each in entry.values()]
        held.append(held_by_a_device([*model.parameters(), *moments, *(each.grad for each in model.parameters())]))

    def backward():
        rt.backward(model(rt.to_device(torch.linspace(-1, 1, 128).reshape(8, 16))).square().mean())

    rt.load(path, state) if path.exists() else backward()
    note()
    for _ in range(2):
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()
        backward()
    note()
    rt.save(path, state)
    before = compilations()
    rt.save(path, state)
    rt.save(path, state, wait=False).result()
    return held, compilations() - before, {key: each.cpu() for key, each in model.state_dict().items()}


@pytest.mark.parametrize(
    "mesh",
    ["shard=4", *(pytest.param(f"{axis}=2,tensor=2", marks=pytest.mark.slow) for axis in ("replicate", "shard"))],
)
def test_a_resumed_run_holds_no_more_than_a_fresh_one_and_a_second_save_compiles_nothing(tmp_path, mesh):
    (fresh, compiled, _), (resumed, compiled_again, weights) = (
        core.launch(stint, tmp_path / "run", mesh=mesh)[0] for _ in range(2)
    )
    model, optimizer = build()
    assert max(resumed) <= fresh[-1] < 0.6 * 4 * sum(each.nbytes for each in model.parameters())
    assert (compiled, compiled_again) == (0, 0)
    for _ in range(4):
        model(torch.linspace(-1, 1, 128).reshape(8, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(weights, model.state_dict(), atol=1e-4)


def test_state_from_before_prepare_is_split_too():
    def held(rt):
        model, optimizer = build()
        model(torch.ones(1, 16)).sum().backward()
        optimizer.step()
        model, optimizer = rt.prepare(model, optimizer)
        moments = [entry["exp_avg"] for entry in optimizer.state.values()]
        return held_by_a_device(moments) / sum(each.nbytes for each in moments)

    assert core.launch(held, mesh="shard=4") == [0.25]


def round_trips(rt):
    from torch_xla.distributed import spmd

    from plugins_xla import compat

    mesh, strategy = spmd.Mesh([3, 1, 2, 0], (2, 2)), rt.strategy
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
        for shape, spec in [((5, 3), (0, 1)), ((3, 4), (None, 0)), ((1, 2), ((0, 1), None)), ((2, 2), (None, None))]:
            values = torch.randint(3, shape).to(dtype)
            spmd.mark_sharding(like := torch.zeros_like(values).to(rt.device), mesh, spec)
            placed = strategy.place_like(values, like)
            assert (compat.is_split(placed), compat.is_pending(placed)) == (spec != (None, None), False)
            assert held_by_a_device([placed]) == held_by_a_device([like])
            assert_same(strategy.to_host(placed), values, atol=0)
    spmd.mark_sharding(changed := torch.ones(4, 2).to(rt.device), mesh, (0, 1))
    assert compat.is_pending(changed.add_(1))
    assert_same(strategy.to_host(changed), torch.full((4, 2), 2.0))


def test_tensors_that_are_split_unevenly_or_pending_go_there_and_back():
    core.launch(round_trips, devices=4)
