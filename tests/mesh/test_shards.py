"""What scripts do with parameters works on sharded ones or is refused, and torch itself is left as it is."""

import io
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_same, mlp, plain_loss, regression, whole
from torch import nn
from torch.distributed.tensor import DTensor

import core

ranks = Ranks(2, 3, 4, slow=[3, 4])
MESHES = [{"mesh": mesh} for mesh in ("shard=2", "tensor=2", "shard=3", "shard=2,tensor=2")]
MLP = {"0": "column", "2": "row"}


def with_scalar(seed=0):
    """The scalar stays whole, so the parameters are a mixture."""

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.scale

    (model := Scaled(*mlp(seed))).scale = nn.Parameter(torch.tensor(1.5).double())
    return model


def weights(model):
    return whole(model.state_dict())


@ranks.case(sizes=(2,))
def test_torchs_classes_and_tables_are_left_alone(rt):
    def snapshot():
        handlers = DTensor._op_dispatcher._custom_op_handlers
        return dict(vars(DTensor)), dict(handlers), torch.autograd._engine_run_backward, torch.autograd.grad

    before = snapshot()
    for mesh in ("shard=2", "tensor=2"):
        with core.Runtime(mesh=mesh) as inner:
            inner.backward(plain_loss(inner.prepare(mlp(), plan=MLP), *regression(2).tensors))
            assert snapshot() == before


CLIPS = {
    "ours": lambda rt, listed: rt.clip_grad_norm(listed, 0.1),
    "torch's": lambda rt, listed: nn.utils.clip_grad_norm_(listed, 0.1),
    "foreach": lambda rt, listed: nn.utils.clip_grad_norm_(listed, 0.1, foreach=True),
}


@ranks.case(each=[mesh | {"clip": clip} for mesh in MESHES for clip in CLIPS])
def test_a_list_of_parameters_from_before_prepare_is_clipped_and_stepped(rt, clip):
    model, reference, (x, y) = with_scalar(), with_scalar(), regression(3).tensors
    listed, model = list(model.parameters()), rt.prepare(model, plan=MLP)
    rt.backward(plain_loss(model, x, y))
    plain_loss(reference, x, y).backward()
    assert_same(CLIPS[clip](rt, listed), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    for parameter in (*listed, *reference.parameters()):
        parameter.data = parameter.data - parameter.grad
        parameter.grad = None
    assert_same(weights(model), reference.state_dict())
    assert all(each.grad is None for each in model.parameters())


def assign(average, weight):
    average.data = 0.5 * average.data + 0.5 * weight.data


def augment(average, weight):
    average.data *= 0.5
    average.data += 0.5 * weight.data


UPDATES = {
    "assigned": assign,
    "augmented": augment,
    "lerp_": lambda average, weight: average.data.lerp_(weight.data, 0.5),
}


@ranks.case(each=[mesh | {"update": update} for mesh in MESHES for update in UPDATES])
def test_a_moving_average_moves(rt, update):
    def run(model, average):
        outputs = []
        for _ in range(2):
            for pair in zip(average.parameters(), model.parameters(), strict=True):
                UPDATES[update](*pair)
            outputs.append(average(regression(2).tensors[0]))
        return outputs, weights(average)

    assert_same(run(*rt.prepare(with_scalar(), with_scalar(1), plan=MLP)), run(with_scalar(), with_scalar(1)))


@ranks.case(each=MESHES)
def test_weights_can_be_swapped_through_data_and_swapped_back(rt):
    (model, other), x = rt.prepare(mlp(), mlp(1), plan=MLP), regression(2).tensors[0]
    for seed in (1, 0):
        for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
            ours.data, theirs.data = theirs.data, ours.data
        assert_same([model(x), other(x)], [mlp(seed)(x), mlp(1 - seed)(x)])
    with pytest.raises(core.CoreError, match=r"\.data of a sharded tensor.*rt.unsharded"):
        model[0].weight.data = torch.zeros(8, 4).double()


@ranks.case(each=MESHES)
def test_torch_save_of_shards_is_refused_and_whole_inside_unsharded(rt):
    model = rt.prepare(mlp(), plan=MLP)
    rt.backward(plain_loss(model, *regression(2).tensors))
    rt.optimizer_step(optimizer := rt.prepare(torch.optim.Adam(model.parameters(), 0)))
    copies = {name: each.cpu().clone() for name, each in model.state_dict().items()}
    for state in (model.state_dict(), deepcopy(model.state_dict()), copies, optimizer.state_dict()) * rt.is_global_zero:
        with pytest.raises(core.CoreError, match=r"torch.save.*rt.unsharded.*rt.save"):
            torch.save(state, io.BytesIO())
    with rt.unsharded(model):
        torch.save(model.state_dict(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), mlp().state_dict())


@ranks.case(each=MESHES)
def test_initialisers_give_the_weights_of_one_process(rt):
    def initialised(model):
        torch.manual_seed(3)
        model[0].reset_parameters()
        nn.init.trunc_normal_(model[1].weight, std=0.5, a=-0.5, b=0.5)
        model[1].bias.data.copy_(torch.empty_like(model[1].bias).uniform_())
        return weights(model)

    def build():
        return nn.Sequential(nn.Embedding(6, 4, padding_idx=4), nn.Linear(4, 6)).double()

    assert_same(initialised(rt.prepare(build(), plan={"0": "row", "1": "column"})), initialised(build()))


@ranks.case(each=MESHES)
def test_a_number_that_is_read_from_a_weight_is_that_of_the_whole(rt):
    def numbers(weight):
        return [each.item() for each in (weight.sum(), weight.norm(), weight.abs().max(), (weight > 0.45).any())]

    assert numbers(rt.prepare(mlp(), plan=MLP)[0].weight) == pytest.approx(numbers(mlp()[0].weight))


@ranks.case(each=MESHES)
def test_a_model_that_is_first_called_in_inference_mode_trains_and_is_not_copied(rt):
    model, reference, (x, y) = rt.prepare(mlp(), plan=MLP), mlp(), regression(2).tensors
    with torch.inference_mode():
        assert_same(model(x), reference(x))
    rt.backward(plain_loss(model, x, y))
    plain_loss(reference, x, y).backward()
    assert_same(model[0].weight.grad.full_tensor(), reference[0].weight.grad)
    with pytest.raises((core.CoreError, AssertionError), match=r"cannot be copied|does not support deepcopy"):
        deepcopy(model)
