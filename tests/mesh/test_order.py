"""A steady step makes few exchanges between hosts, and yet ranks that run different blocks are stopped at once."""

import contextlib
from unittest import mock

import pytest
import torch
from support import Ranks, adamw, assert_parity, mlp, plain_loss, regression
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformer import build

import core
from builtin_plugins.distributed.world import World
from builtin_plugins.strategies.fsdp.order import Order

ranks = Ranks(2, 4, slow=[4], defaults={"strategy": "fsdp"})
MESHES = ["shard=2", "replicate=2", "tensor=2", "shard=2,tensor=2", "replicate=2,shard=2"]
PARTED = r"The ranks run different blocks.*blocks=.*same number of batches.*plan='whole'"


class Deep(nn.Module):
    def __init__(self, depth, how="plain"):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(depth))
        self.first, self.layers, self.last = nn.Linear(4, 4), nn.ModuleList(layers), nn.Linear(4, 1)
        self.how, self.order = how, [*range(depth)] * (1 + (how == "repeated"))
        self.double()

    def forward(self, x):
        x = self.first(x)
        for layer in map(self.layers.__getitem__, self.order):
            x = x + (checkpoint(layer, x, use_reentrant=True) if self.how == "reentrant" else layer(x))
        return self.last(x)


@contextlib.contextmanager
def counting_exchanges():
    """Collects the exchanges between hosts, and the comparisons of ranks that are surprised by a collective."""
    with (
        mock.patch.object(World, "all_gather_bytes", autospec=True, side_effect=World.all_gather_bytes) as exchange,
        mock.patch.object(Order, "_largest", autospec=True, side_effect=Order._largest) as compare,
    ):
        yield lambda: exchange.call_count + compare.call_count


STEADY = [{"mesh": mesh, "depth": depth, "how": "plain"} for mesh in MESHES for depth in (2, 12)]
STEADY += [{"mesh": "shard=2", "depth": 3, "how": how} for how in ("repeated", "reentrant")]


@ranks.case(each=STEADY)
def test_a_steady_step_has_at_most_three_exchanges_at_any_depth(rt, depth, how):
    model, (x, y) = Deep(depth, how), regression(2, rt.data_rank).tensors
    model, optimizer = rt.prepare(model, adamw(model.parameters()), plan={"layers.*.0": "column", "layers.*.2": "row"})
    counts, sizes = [], rt.strategy.config.mesh
    for _ in range(7):
        with counting_exchanges() as count:
            rt.backward(plain_loss(model, x, y))
            passes = count()
            rt.clip_grad_norm(model, 1)
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
            counts.append((passes, count()))
    expected = (rt.data_world_size > 1) + (sizes["tensor"] > 1)
    assert all(passes <= expected and step <= 3 for passes, step in counts[-3:]), counts


@ranks.case(sizes=(2,))
def test_accumulation_and_models_that_take_turns_become_steady_too(rt):
    models, (x, y) = rt.prepare(Deep(2), Deep(3)), regression(2, rt.data_rank).tensors
    optimizers, counts = rt.prepare(*(adamw(each.parameters()) for each in models)), []
    for _ in range(4):
        with mock.patch.object(Order, "_largest", autospec=True, side_effect=Order._largest) as compare:
            for model, optimizer in zip(models, optimizers, strict=True):
                for _ in range(3):
                    rt.backward(plain_loss(model, x, y))
                rt.optimizer_step(optimizer)
        counts.append(compare.call_count)
    assert counts[0] > 0 == counts[-1], counts


@ranks.case(each=[{"mesh": mesh} for mesh in MESHES if "tensor" not in mesh])
def test_ranks_may_all_skip_and_repeat_the_same_blocks(rt):
    def loss(model, x, y):
        model.calls += 1
        model.order = torch.randint(4, (3,), generator=torch.Generator().manual_seed(model.calls // 3)).tolist()
        return plain_loss(model, x, y)

    (model := Deep(4)).calls = 0
    assert_parity(rt, model, loss=loss, epochs=3)


class Experts(nn.Module):
    """A sample picks one of three, and the last is never picked."""

    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.how, self.first = how, nn.Linear(4, 4).double()
        self.experts = nn.ModuleList(mlp(seed) for seed in range(3))

    def forward(self, x):
        hidden, picks = self.first(x), (x[:, 0] > 0).long().tolist()
        if self.how == "all run":  # so the ranks differ only in the backward
            outputs = [expert(hidden) for expert in self.experts]
            return torch.stack([outputs[pick][at] for at, pick in enumerate(picks)])
        return torch.stack([self.experts[pick](row) for pick, row in zip(picks, hidden, strict=True)])


EXPERTS = [{"mesh": mesh, "how": how} for mesh in ("shard=2", "replicate=2") for how in ("picked", "all run")]


@ranks.case(each=EXPERTS)
def test_ranks_that_run_different_blocks_from_the_start_all_stop_and_a_whole_model_trains(rt, how):
    model = rt.prepare(Experts(how))
    with pytest.raises(core.CoreError, match=PARTED):
        rt.backward(model(torch.full((1, 4), rt.global_rank - 0.5).double()).sum())
    assert_parity(rt, Experts(how), plan="whole")


@ranks.case(each=EXPERTS, options={"fsdp": {"blocks": "first"}})
def test_ranks_may_use_different_parameters_within_a_block(rt, how):
    assert_parity(rt, Experts(how))


@ranks.case(sizes=(2,))
def test_ranks_that_call_different_models_stop(rt):
    models = rt.prepare(mlp(), mlp(1))
    with pytest.raises(core.CoreError, match=PARTED):
        models[rt.global_rank](torch.ones(4).double())


@ranks.case(sizes=(2,))
def test_ranks_may_generate_texts_of_different_lengths(rt):
    model, length = build("Llama")[0], 2 + rt.global_rank
    options = {"inputs": torch.tensor([[3, 4]]), "min_new_tokens": length, "max_new_tokens": length}
    expected = model.generate(**options)
    assert torch.equal(rt.prepare(model).generate(**options), expected)


def part_late(rt, how, folder):
    """After some steady steps, the last data rank does something else. No rank may get past the step."""
    model, (x, y) = Deep(3), regression(2, rt.data_rank).tensors
    model, optimizer = rt.prepare(model, adamw(model.parameters()), plan={"layers.*.0": "column", "layers.*.2": "row"})
    for step in range(4):
        parts = step == 3 and rt.data_rank == rt.data_world_size - 1
        if parts and how == "evaluates":
            torch.no_grad()(model)(x)
        if parts:
            model.order = {"skips": [0, 2], "ends early": [0, 1], "repeats": [0, 1, 2, 2]}.get(how, model.order)
        with rt.no_sync(model):
            for _ in range(1 + parts * {"one more batch": 1, "one batch less": -1}.get(how, 0)):
                rt.backward(plain_loss(model, x, y))
        rt.backward(plain_loss(model, x, y))
        rt.optimizer_step(optimizer)
    (folder / "stepped").touch()


WAYS = ["skips", "ends early", "repeats", "evaluates", "one more batch", "one batch less"]
LATE = [("shard=2", how) for how in WAYS] + [("replicate=2", "skips")]
LATE += [pytest.param(mesh, how, marks=pytest.mark.slow) for mesh in ["shard=3", *MESHES[3:]] for how in WAYS[::4]]


@pytest.mark.parametrize(("mesh", "how"), LATE)
def test_a_rank_that_parts_from_steady_ones_ends_the_job_before_the_step(tmp_path, mesh, how):
    with pytest.raises(core.CoreError, match=PARTED):
        core.launch(part_late, how, tmp_path, mesh=mesh, strategy="fsdp", accelerator="cpu", timeout=60)
    assert not (tmp_path / "stepped").exists()
