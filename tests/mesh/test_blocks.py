"""What `fully_shard` alone gets wrong gives one process's result, or is refused with the cure."""

import types
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_parity, assert_same, mlp, plain_loss, regression, whole
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformer import build, texts

import core

ranks = Ranks(2, defaults={"strategy": "fsdp"})
SHARDED = [{"mesh": mesh} for mesh in ("shard=2", "tensor=2", "shard=2,tensor=2", "replicate=2,shard=2")]
MLP = {"0": "column", "2": "row"}


def penalty(model, x, y):
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


PENALTIES = {"alone": penalty, "added": lambda *both: plain_loss(*both) + penalty(*both)}


@ranks.case(each=[{"form": form} for form in PENALTIES])
def test_a_gradient_penalty_is_refused_and_right_on_a_whole_model(rt, form):
    with pytest.raises(core.CoreError, match=r"create_graph=True.*plan='whole'"):
        PENALTIES[form](rt.prepare(mlp()), *regression(2).tensors)
    assert not isinstance(assert_parity(rt, mlp(), loss=PENALTIES[form], plan="whole"), FSDPModule)


@ranks.case
def test_the_gradients_of_shards_cannot_be_asked_for_and_the_model_trains_afterwards(rt):
    model, x = rt.prepare(mlp()), torch.ones(4, dtype=torch.float64, requires_grad=True)
    with pytest.raises(core.CoreError, match="plan='whole'"):
        torch.autograd.grad(model(x), list(model.parameters()), allow_unused=True)
    with pytest.raises(core.CoreError, match="plan='whole'"):
        model(x).backward(inputs=[model[0].bias])
    assert_same(torch.autograd.grad(model(x), x), torch.autograd.grad(mlp()(x), x))
    assert all(each.grad is None for each in model.parameters())
    rt.backward(model(x).sum())
    (reference := mlp())(x).sum().backward()
    assert_same(gradients(model), gradients(reference))


@ranks.case
def test_the_gradient_of_an_input_is_no_plain_backward(rt):
    def adversarial(model, x, y):
        (slope,) = torch.autograd.grad(plain_loss(model, x := x.clone().requires_grad_(), y), x)
        return plain_loss(model, x.detach() + 0.1 * slope.sign(), y)

    assert_parity(rt, mlp(), regression(11), adversarial)


def gradients(model):
    return whole({name: each.grad for name, each in model.named_parameters() if each.grad is not None})


class Boxed(nn.Linear):
    def forward(self, x):
        return types.SimpleNamespace(value=super().forward(getattr(x, "value", x)).tanh())


@ranks.case
def test_a_tensor_that_a_block_hides_in_an_object_is_right_or_refused(rt):
    def loss(model, x, y):
        return (model(x).value - y).square().mean()

    torch.manual_seed(0)
    assert_parity(rt, Boxed(4, 1).double(), loss=loss)  # its backward needs no weight
    model = nn.Sequential(Boxed(4, 4), Boxed(4, 4), Boxed(4, 1)).double()
    assert_parity(rt, deepcopy(model), loss=loss, plan="whole")
    with pytest.raises(core.CoreError, match=r"has been freed.*tuple.*plan='whole'"):
        assert_parity(rt, model, loss=loss)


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


def as_whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


TERMS = {
    "squares": lambda model, x: sum(as_whole(each.square().sum()) for each in model.parameters()),
    "sum": lambda model, x: as_whole(model[0].weight.sum()),
    "norm": lambda model, x: as_whole(model[0].weight.norm()),
    "with the batch": lambda model, x: (x @ as_whole(model[0].weight).T).square().mean(),
    "an idle weight": lambda model, x: as_whole(model[0].idle.square().sum()),
}


@ranks.case(sizes=(2, 4), slow=[4], each=[mesh | {"term": term} for mesh in SHARDED for term in TERMS])
def test_a_term_that_is_computed_from_the_shards_is_right_with_a_short_last_batch(rt, term):
    model = mlp()
    model[0].idle = nn.Parameter(torch.rand(8).double())
    assert_parity(rt, model, loss=lambda model, x, y: TERMS[term](model, x) + plain_loss(model, x, y), plan=MLP)


@ranks.case
def test_such_a_term_has_to_be_gathered(rt):
    model = rt.prepare(mlp())
    with pytest.raises(core.CoreError, match=r"Call .full_tensor"):
        rt.backward(plain_loss(model, *regression(2).tensors) + model[0].weight.square().sum())


class Headed(nn.Module):
    """Only the layers in its list are blocks."""

    def __init__(self):
        super().__init__()
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3)))
        self.body, self.head, self.idle = Body(layers), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.body(x))


class Body(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.layers, self.gain = nn.Linear(4, 4), layers, nn.Parameter(torch.rand(4))

    def forward(self, x):
        return self.layers(self.first(x)) * self.gain


def in_chunks(model, x, y, call=nn.Module.__call__):
    hidden = model.body(x)
    return sum((call(model.head, hidden * factor) - y).square().mean() for factor in (1, 2, 3))


PARTS = {
    "chunks": in_chunks,
    "checkpointed chunks": lambda *all_: in_chunks(*all_, lambda *both: checkpoint(*both, use_reentrant=False)),
    "reentrant chunks": lambda *all_: in_chunks(*all_, lambda *both: checkpoint(*both, use_reentrant=True)),
    "a block first": lambda model, x, y: model.body.layers[1](x).square().mean() + plain_loss(model, x, y),
    "a layer of a block": lambda model, x, y: model.body.layers[1][0](x).square().mean(),
}
HEADED = {"body.layers.*.0": "column", "body.layers.*.2": "row"}


@ranks.case(sizes=(2, 4), slow=[4], each=[mesh | {"how": how} for mesh in SHARDED for how in PARTS])
def test_submodules_can_be_called_and_trained(rt, how):
    torch.manual_seed(0)
    assert_parity(rt, Headed().double(), loss=PARTS[how], plan=HEADED)


@ranks.case(each=[{"options": {}}, {"options": {"fsdp": {"reshard_after_forward": False}}}])
def test_each_chunk_of_a_loss_may_have_its_own_backward(rt):
    def step(model, x, backward):
        hidden = model.model(x).last_hidden_state
        for chunk in (cut := hidden.detach().requires_grad_()).chunk(2, 1):
            backward(model.lm_head(chunk).square().mean())
        backward((hidden * cut.grad).sum())

    model, _ = build("Llama", tie_word_embeddings=True)
    reference, model, x = deepcopy(model), rt.prepare(model), texts(2).tensors[0]
    step(model, x[rt.global_rank, None], rt.backward)
    step(reference, x, torch.Tensor.backward)
    assert_same(gradients(model), gradients(reference))


@ranks.case
def test_equal_blocks_are_compiled_once(rt):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, x):
            return self.inner(x).tanh()

    torch.manual_seed(0)
    graphs, model = [], nn.Sequential(*(Layer() for _ in range(4))).double()
    x, reference = regression(2).tensors[0].requires_grad_() * 1, deepcopy(model)
    for layer in model:
        layer.compile(backend=backend)
    assert_same(rt.prepare(model)(x), reference(x))
    assert len(graphs) == 1


class Writing(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.write(self)
        return super().forward(x)


WRITES = {
    "in place": lambda layer: layer.weight.clamp_(-0.1, 0.1),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "to data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 0),
}


@ranks.case(each=[{"how": how} for how in WRITES])
def test_a_block_that_writes_to_its_weight_is_refused_and_right_on_a_whole_model(rt, how):
    torch.manual_seed(0)
    model = nn.Sequential(Writing(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)).double()
    model[0].write = WRITES[how]
    assert_parity(rt, deepcopy(model), plan="whole", epochs=1)
    with pytest.raises(core.CoreError, match=r"Writing wrote to its sharded weight 'weight'.*plan='whole'"):
        assert_parity(rt, model)


@ranks.case
def test_an_embedding_that_limits_its_norm_is_refused(rt):
    with pytest.raises(core.CoreError, match=r"max_norm|wrote to its sharded weight"):
        rt.prepare(nn.Embedding(4, 4, max_norm=0.1))(torch.tensor([rt.global_rank]))


@ranks.case
def test_a_parameter_that_is_put_in_a_shards_place_is_refused_and_kept_inside_unsharded(rt):
    model, x = rt.prepare(mlp()), torch.ones(4).double()
    with rt.unsharded(model):
        model[2].weight = nn.Parameter(torch.zeros(1, 8).double())
    assert_same(model(x), mlp()[2].bias)
    model[2].weight = nn.Parameter(torch.ones(1, 8).double())
    with pytest.raises(core.CoreError, match=r"Linear.weight has been replaced.*inside rt.unsharded"):
        model(x)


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
    model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 2))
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


KEEPING = [{}, {"fsdp": {"reshard_after_forward": False}}]


@ranks.case(each=[{"between": name, "options": options} for name in BETWEEN for options in KEEPING])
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
    model = assert_parity(rt, Ends().double(), loss=loss)
    model(x := torch.ones(1, 4).double())
    with torch.no_grad():
        for each in model.parameters():
            each.zero_()
    assert model(x) == 0
