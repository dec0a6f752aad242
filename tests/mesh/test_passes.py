"""What `fully_shard` alone gets wrong gives one process's result, or is refused with the cure."""

import types
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_parity, assert_same, mlp, plain_loss, regression, told
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from transformer import build

import core

ranks = Ranks(2, defaults={"strategy": "fsdp"})
MESHES = [{"mesh": "shard=2"}, {"mesh": "replicate=2"}, {"mesh": "shard=3"}]


class Experts(nn.Module):
    """A sample picks one of three, and the last is never picked."""

    def __init__(self, how):
        super().__init__()
        self.how, self.first = how, nn.Linear(4, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)) for _ in range(3))

    def forward(self, x):
        hidden, picks = self.first(x), (x[:, 0] > 0).long().tolist()
        if self.how == "all run":  # so the ranks differ only in the backward
            outputs = [expert(hidden) for expert in self.experts]
            return torch.stack([outputs[pick][at] for at, pick in enumerate(picks)])
        call = (
            (lambda *both: checkpoint(*both, use_reentrant=False)) if self.how == "checkpoint" else nn.Module.__call__
        )
        return torch.stack([call(self.experts[pick], row) for pick, row in zip(picks, hidden, strict=True)])

    def both_ways(self, x):
        return self(x) - self(-x[:1])[0] * 0 + self(-x)


def assert_told(rt, messages, words):
    assert len(messages) == rt.is_global_zero, messages
    assert all(words in each and "plan='whole'" in each for each in messages), messages


@ranks.case(
    sizes=(2, 3),
    slow=[3],
    each=[mesh | {"how": how} for mesh in MESHES for how in ("picked", "all run", "checkpoint", "method")],
)
def test_ranks_may_run_different_blocks(rt, how):
    torch.manual_seed(0)
    loss = (lambda model, x, y: (model.both_ways(x) - y).square().mean()) if how == "method" else plain_loss
    with told() as messages:
        model = assert_parity(rt, Experts(how).double(), loss=loss)
    assert_told(rt, messages, "run different blocks")
    assert all(isinstance(each, DTensor) for each in model.parameters())


@ranks.case(options={"fsdp": {"blocks": ["experts.*", "experts.*.0", "first"]}})
def test_they_may_inside_other_blocks_too(rt):
    torch.manual_seed(0)
    with told():
        assert_parity(rt, Experts("picked").double())


@ranks.case
def test_ranks_may_generate_texts_of_different_lengths(rt):
    model, _ = build("Llama")
    options = {
        "inputs": torch.tensor([[3, 4]]),
        "min_new_tokens": 2 + rt.global_rank,
        "max_new_tokens": 2 + rt.global_rank,
    }
    expected = model.generate(**options)
    with told():
        assert torch.equal(rt.prepare(model).generate(**options), expected)
    assert all(isinstance(each, DTensor) for each in model.parameters())


@ranks.case(options={"fsdp": {"same_blocks": True}})
def test_a_wrong_promise_of_the_same_blocks_is_found_out(rt):
    assert_parity(rt, mlp())
    model = rt.prepare(Experts("picked"))
    with pytest.raises(core.CoreError, match="Leave out the fsdp option same_blocks"):
        model(torch.full((1, 4), rt.global_rank - 0.5))


@ranks.case
def test_ranks_that_call_different_models_are_refused(rt):
    models = rt.prepare(mlp(), mlp(1))
    with pytest.raises(core.CoreError, match=r"call different sharded models.*plan='whole'"):
        models[rt.global_rank](torch.ones(4).double())


def penalty(model, x, y):
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


PENALTIES = {"alone": penalty, "added": lambda *both: plain_loss(*both) + penalty(*both)}


@ranks.case(each=[{"form": form, "plan": plan} for form in PENALTIES for plan in (None, "whole")])
def test_a_gradient_penalty_is_right(rt, form, plan):
    with told() as messages:
        model = assert_parity(rt, mlp(), loss=PENALTIES[form], plan=plan)
    assert isinstance(model, FSDPModule) == (plan is None)
    assert_told(rt, messages, "create_graph=True") if plan is None else assert_same(len(messages), 0)


@ranks.case
def test_the_gradients_of_shards_cannot_be_asked_for(rt):
    model, x = rt.prepare(mlp()), torch.ones(4, dtype=torch.float64, requires_grad=True)
    with pytest.raises(core.CoreError, match="plan='whole'"):
        torch.autograd.grad(model(x), list(model.parameters()), allow_unused=True)
    with pytest.raises(core.CoreError, match="plan='whole'"):
        model(x).backward(inputs=list(model.parameters()))
    assert_same(torch.autograd.grad(model(x), x), torch.autograd.grad(mlp()(x), x))
    assert all(each.grad is None for each in model.parameters())


class Boxed(nn.Linear):
    def forward(self, x):
        return types.SimpleNamespace(value=super().forward(getattr(x, "value", x)).tanh())


@ranks.case(each=[{"how": "blocks"}, {"how": "model"}])
def test_a_block_may_return_its_tensor_inside_an_object(rt, how):
    torch.manual_seed(0)
    model = (nn.Sequential(Boxed(4, 4), Boxed(4, 4), Boxed(4, 1)) if how == "blocks" else Boxed(4, 1)).double()
    with told() as messages:
        assert_parity(rt, model, loss=lambda model, x, y: (model(x).value - y).square().mean())
    assert_told(rt, messages, "cannot look into")


class WithSideLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.router = nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2))

    def forward(self, x):
        output = self.layer(x).tanh()
        self.side_loss = self.router(x).square().mean()
        return output


@ranks.case(options={"fsdp": {"blocks": WithSideLoss}})
def test_a_block_may_keep_a_loss_in_an_attribute(rt):
    def loss(model, x, y):
        return plain_loss(model, x, y) + model[1].side_loss + model[2].side_loss

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), WithSideLoss(), WithSideLoss(), nn.Linear(4, 1))
    model = assert_parity(rt, model.double(), loss=loss)
    model(regression(2).tensors[0])
    with pytest.raises(core.CoreError, match=r"not that block's output.*plan='whole'"):
        rt.backward(model[2].side_loss)


@ranks.case
def test_a_penalty_from_the_shards_on_an_uneven_batch_is_named(rt):
    model, loader = rt.prepare(mlp(), torch.utils.data.DataLoader(regression(7), 2))
    for (x, y), is_uneven in zip(loader, (False, True), strict=True):
        with told() as messages:
            rt.backward(plain_loss(model, x, y) + model[0].weight.square().sum().full_tensor())
        assert ["weight decay" in each for each in messages] == [True] * is_uneven


def by_the_user(mesh, splits, shards):
    """Each rank builds the same model. It is compared with a plain one."""
    model = mlp()
    if splits:
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in (model[0], model)[:shards]:
        fully_shard(module, mesh=mesh["replicate", "shard"] if "replicate" in mesh.mesh_dim_names else mesh["shard"])
    return model


ADOPTED = [{"mesh": "shard=2", "splits": False, "shards": shards} for shards in (1, 2)]
ADOPTED += [{"mesh": "shard=2,tensor=2", "splits": True, "shards": shards} for shards in (0, 2)]
ADOPTED += [{"mesh": "tensor=2", "splits": True, "shards": 0}, {"splits": False, "shards": 2}]


@ranks.case(sizes=(2, 4), slow=[4], each=ADOPTED)
def test_a_model_that_the_user_has_sharded_is_adopted(rt, splits, shards):
    mesh = rt.mesh or init_device_mesh("cpu", (rt.world_size,), mesh_dim_names=("shard",))
    model, reference, data = by_the_user(mesh, splits, shards), mlp(), regression(2 * rt.data_world_size - 1)
    model, optimizer, loader = rt.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(data, 2)
    )
    rt.backward(plain_loss(model, *next(iter(loader))))
    plain_loss(reference, *data.tensors).backward()
    assert_same(rt.clip_grad_norm(model, 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    rt.optimizer_step(optimizer)
    torch.optim.SGD(reference.parameters(), 0.1).step()
    with rt.unsharded(model):
        assert_same(deepcopy(model).state_dict(), reference.state_dict())
        assert not rt.is_global_zero or torch.allclose(model(data.tensors[0]), reference(data.tensors[0]))


@ranks.case(
    each=[
        {"strategy": "ddp", "splits": False, "message": "ddp needs whole weights"},
        {"strategy": "fsdp", "splits": True, "message": "not the tensor axis of this run"},
        {"mesh": "tensor=2", "splits": False, "message": "averaged wrongly"},
    ]
)
def test_a_users_mesh_that_contradicts_the_runs_is_refused(rt, splits, message):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tensor" if splits else "shard",))
    with pytest.raises(core.CoreError, match=f"{message}.*mesh="):
        rt.prepare(by_the_user(mesh, splits, 0 if splits else 2))


@ranks.case(each=[{"options": {}}, {"options": {"fsdp": {"reshard_after_forward": True}}}])
def test_the_weights_in_no_block_are_gathered_once_a_step_unless_the_user_says_otherwise(rt):
    model, sizes = rt.prepare(nn.Linear(4, 1)), []
    model.register_forward_pre_hook(lambda module, _: sizes.append(module.weight.untyped_storage().size))
    loss = model(torch.ones(2, 4, requires_grad=True)).sum()
    assert isinstance(model.weight, DTensor)
    assert bool(sizes[0]()) == (not rt.strategy.options)
    with torch.profiler.profile() as profile:
        rt.backward(loss)
    assert any("FSDP::all_gather" in each.name for each in profile.events()) == bool(rt.strategy.options)
    with torch.no_grad():
        model(torch.ones(2, 4))
    assert not sizes[0]()


BETWEEN = {
    "nothing": lambda rt, model, x: None,
    "one rank's state_dict": lambda rt, model, x: rt.is_global_zero and model.state_dict(),
    "an evaluation": lambda rt, model, x: torch.no_grad()(model)(x),
    "a call with no backward": lambda rt, model, x: model(x),
    "freezing": lambda rt, model, x: model.first.requires_grad_(False),
}


@ranks.case(each=[{"between": name} for name in BETWEEN])
def test_kept_weights_are_never_stale_or_missed(rt, between):
    class Ends(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.blocks, self.last = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1)

        def forward(self, x):
            return checkpoint(self.last, self.blocks(self.first(x)).tanh(), use_reentrant=False)

    def loss(model, x, y):
        model.requires_grad_()
        result = plain_loss(model, x, y)
        BETWEEN[between](rt, model, x)
        return result

    torch.manual_seed(0)
    with told():
        model = assert_parity(rt, Ends().double(), loss=loss)
    model(x := torch.ones(1, 4).double())
    with torch.no_grad():
        for each in model.parameters():
            each.zero_()
    assert model(x) == 0
