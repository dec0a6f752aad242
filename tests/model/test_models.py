"""A prepared model on one device: its surface, its precision and its loss scale."""

import copy
import io
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from support import adamw, assert_same, mlp, plain_loss, regression
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_sequence
from torch.optim import SGD

import core

X, Y = regression(8, dtype=torch.float32).tensors


class Net(nn.Module):
    subclasses = 0

    def __init_subclass__(cls):
        Net.subclasses += 1

    def __init__(self, width=4):
        super().__init__()
        self.width = width
        self.encode, self.decode = nn.Linear(width, width), nn.Linear(width, width)
        self.decode.weight = self.encode.weight

    def forward(self, x):
        return self.decode(self.encode(x))

    def generate(self, batch):
        hidden = self.encode(batch["x"])
        return {"hidden": hidden, "inside": hidden.dtype, "ids": batch["ids"]}

    def freeze(self):
        return self.requires_grad_(False)


@pytest.mark.parametrize(
    ("precision", "weights", "inside", "outside"),
    [
        ("32", torch.float32, torch.float32, torch.float32),
        ("64", torch.float64, torch.float64, torch.float64),
        ("bf16-mixed", torch.float32, torch.bfloat16, torch.float32),
        ("16-mixed", torch.float32, torch.float16, torch.float32),
        ("bf16-true", torch.bfloat16, torch.bfloat16, torch.bfloat16),
        ("16-true", torch.float16, torch.float16, torch.float16),
    ],
)
def test_each_precision_reaches_forward_and_other_methods_and_trains(precision, weights, inside, outside):
    with core.Runtime(precision=precision, seed=0) as rt:
        model = Net()
        optimizer = SGD(model.parameters(), 0.1, momentum=0.5)
        model, optimizer = rt.prepare(model, optimizer)
        result = model.generate({"x": X, "ids": torch.arange(2)})
        assert (result["inside"], result["hidden"].dtype, result["ids"].dtype) == (inside, outside, torch.int64)
        assert (model.encode.weight.dtype, model(X).dtype, model.forward(x=X).dtype) == (weights, outside, outside)
        assert model.decode.weight is model.encode.weight
        with rt.autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == inside
        losses = []
        for _ in range(20):
            rt.backward(loss := model(X).square().mean())
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 2


def test_a_prepared_model_is_used_like_the_plain_one():
    plain = Net()
    with core.Runtime(precision="bf16-mixed") as rt:
        model = rt.prepare(plain)
        assert isinstance(model, Net)
        assert (Net.subclasses, repr(model), type(type(model)(2))) == (0, repr(plain), Net)
        assert rt.unwrap(model) is plain
        assert rt.prepare(model) is model
        assert list(nn.Sequential(model).state_dict()) == [f"0.{key}" for key in Net().state_dict()]
        model.width, calls = 7, []
        model.register_forward_hook(lambda *_: calls.append(1))
        assert model.eval() is model.freeze() is model
        model(X)
        assert (plain.width, plain.training, calls) == (7, False, [1])
        layers = rt.prepare(mlp())
        assert (len(layers), type(layers[0]), len(layers[:2]), len(list(layers))) == (3, nn.Linear, 2, 3)
        original = model.forward
        model.forward = lambda x: original(x) * 0
        assert not model(X).any()


def test_copies_are_independent_and_pickles_are_plain():
    with core.Runtime(precision="64") as rt:
        model = rt.prepare(Net())
        average = copy.deepcopy(model)
        assert_same(average(X), model(X))
        assert average.encode.weight is not model.encode.weight
        torch.save(model, file := io.BytesIO())
    assert b"core" not in file.getvalue()
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Net
    assert model(X).dtype == torch.float64


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, *filter(None, [vars(torch.jit).get("script")])])
def test_scripted_and_traced_modules(convert):
    with core.Runtime(precision="64") as rt:
        assert_same(rt.prepare(convert(mlp(dtype=torch.float32)))(X), mlp(dtype=torch.float32).double()(X.double()))


@pytest.mark.parametrize("order", ["together", "model first", "optimizer first", "never"])
def test_an_earlier_optimizer_follows_new_parameters_with_its_state(order):
    model = Net()
    optimizer = adamw(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    # This makes conversions replace parameters, as moving to some devices does.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with core.Runtime(precision="64") as rt:
            calls = {"together": [(optimizer, model)], "model first": [(model,), (optimizer,)], "never": [(model,)]}
            for objects in calls.get(order, [(optimizer,), (model,)]):
                rt.prepare(*objects)
            before = model.encode.weight.clone()
            rt.backward(model(X.double()).sum())
            rt.optimizer_step(optimizer)
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    assert model.decode.weight is model.encode.weight
    assert not torch.equal(model.encode.weight, before)
    state = optimizer.state[model.encode.weight]
    assert (state["step"], state["exp_avg"].dtype, len(optimizer.state)) == (2, torch.float64, 3)


def test_half_precision_stops_at_a_buffer_that_it_would_round_until_it_is_told():
    def make(**attributes):
        model = nn.Sequential(nn.BatchNorm1d(2))
        model[0].running_mean += 257
        model.register_buffer("table", torch.tensor([257.0]))
        vars(model).update(attributes)
        return model

    with core.Runtime(precision="bf16-true") as rt:
        with pytest.raises(core.CoreError, match=r"buffers: table\. .*keep_float32 = \['table'\]"):
            rt.prepare(make())
        assert rt.prepare(make(keep_float32=[])).table.item() == 256
        model = rt.prepare(make(keep_float32=["tab*"]))
        assert (model.table.item(), model[0].running_mean.dtype) == (257, torch.bfloat16)


def test_half_precision_keeps_the_frequencies_of_a_rotary_layer():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, positions = LlamaModel(LlamaConfig(vocab_size=8, **sizes)), torch.tensor([[4000]])
    expected = model.rotary_emb(X.bfloat16(), positions)
    with core.Runtime(precision="bf16-true") as rt:
        model = rt.prepare(model)
        assert_same(model.rotary_emb(X.bfloat16(), positions), expected, atol=0)
        assert model(torch.ones(1, 1, dtype=int), position_ids=positions).last_hidden_state.dtype == torch.bfloat16


def test_a_shallow_copy_has_its_own_mode_and_shares_the_weights():
    with core.Runtime(precision="64") as rt:
        model = rt.prepare(nn.Linear(4, 1))
        twin = copy.copy(model).eval()
        assert (model.training, twin.training, twin.weight is model.weight) == (True, False, True)
        assert_same(twin(X), model(X))


def test_a_prepared_model_can_be_parametrized_and_restored():
    with core.Runtime(precision="bf16-mixed") as rt:
        reference = nn.Linear(4, 2)
        model = weight_norm(rt.prepare(copy.deepcopy(reference)))
        rt.backward(model(X).sum())
        with torch.autocast("cpu", torch.bfloat16):
            expected = weight_norm(reference)(X).float()
        expected.sum().backward()
        assert_same(*([each.grad for each in module.parameters()] for module in (model, reference)), atol=0)
        assert_same(model.weight, reference.weight, atol=0)
        assert type(rt.unwrap(parametrize.remove_parametrizations(model, "weight"))) is nn.Linear
        assert_same(model(X), expected, atol=0)


def test_a_call_without_gradients_does_not_spoil_the_next_one_in_an_autocast_region():
    with core.Runtime(precision="bf16-mixed") as rt:
        model = rt.prepare(nn.Linear(4, 1))
        with rt.autocast():
            with torch.no_grad():
                model(X)
            loss = model(X).sum()
        rt.backward(loss)
        assert model.weight.grad is not None


def test_memory_format_applies_where_the_dimensions_fit():
    with core.Runtime(memory_format=torch.channels_last) as rt:
        model = rt.prepare(nn.ModuleList([nn.Conv2d(3, 3, 2), nn.Conv3d(3, 3, 2)]))
        image, label = rt.to_device((torch.ones(2, 3, 4, 4), torch.ones(2)))
        output = rt.prepare(nn.Identity())(torch.ones(2, 3, 4, 4))
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (model[0].weight, image, output))
    assert model[1].weight.is_contiguous()
    assert label.shape == (2,)


class Meta(core.Accelerator):
    """torch's meta device: enough to see what was moved."""

    precisions = ("bf16-true",)

    def device(self, index):
        return torch.device("meta")

    @core.hookimpl
    def create_accelerator(self):
        return core.Offer("meta", 1, Meta)


def test_to_device_reaches_every_tensor_and_changes_no_dtype():
    @dataclass(frozen=True)
    class Item:
        value: object

    class Graph:
        def to(self, device):
            self.device = device

    Pair = namedtuple("Pair", "first second")
    tree = OrderedDict(a=[Pair(X, "text"), Item((X.double(), None))], graph=Graph(), packed=pack_sequence([X]))
    with core.Runtime(plugins=[Meta()], precision="bf16-true") as rt:
        moved = rt.to_device(tree)
    assert type(moved) is OrderedDict
    assert (moved["a"][0].first.is_meta, moved["a"][0].first.dtype, moved["a"][0].second) == (True, X.dtype, "text")
    assert (moved["a"][1].value[0].is_meta, moved["a"][1].value[0].dtype) == (True, torch.float64)
    assert (moved["graph"].device.type, moved["packed"].data.is_meta) == ("meta", True)
    assert moved["packed"].batch_sizes.is_cpu
    assert tree["a"][0].first is X


@pytest.fixture
def half():
    with core.Runtime(precision="16-mixed") as rt:
        model = mlp(dtype=torch.float32)
        yield rt, *rt.prepare(model, SGD(model.parameters(), 0.1))


def plain_gradients():
    reference = mlp(dtype=torch.float32)
    plain_loss(reference, X, Y).backward()
    return [each.grad / 100 for each in reference.parameters()]


def test_loss_scaling_follows_torchs_grad_scaler_bit_for_bit(half):
    rt, model, optimizer = half
    reference, scaler = mlp(dtype=torch.float32), torch.amp.GradScaler("cpu")
    theirs, skips = SGD(reference.parameters(), 0.1), []
    for _ in range(12):
        rt.backward(plain_loss(model, X, Y * 20))
        skips.append(rt.optimizer_step(optimizer).skipped)
        with torch.autocast("cpu", torch.float16):
            output = reference(X)
        scaler.scale(nn.functional.mse_loss(output.float(), Y * 20)).backward()
        scaler.step(theirs)
        scaler.update()
        optimizer.zero_grad(), theirs.zero_grad()
    assert skips[0]
    assert not all(skips)
    assert_same(model.state_dict(), reference.state_dict(), atol=0)


def test_a_fused_optimizer_reports_its_skip(half):
    rt, model, _ = half
    optimizer = rt.prepare(torch.optim.AdamW(model.parameters(), fused=True))
    rt.backward(model(X).mean() * torch.inf)
    assert rt.optimizer_step(optimizer).skipped
    assert not optimizer.state


def test_gradients_are_unscaled_once_after_a_dropped_step_and_repeated_clipping(half):
    rt, model, optimizer = half
    rt.backward(plain_loss(model, X, Y) * 1e4)
    assert not rt.clip_grad_norm(model, 1).isfinite()
    optimizer.zero_grad()
    for _ in range(2):  # the second backward adds to gradients that clipping has unscaled
        rt.backward(plain_loss(model, X, Y) / 200)
        assert rt.clip_grad_norm(model, 100) == rt.clip_grad_norm(model, 100)
    assert not rt.optimizer_step(optimizer).skipped
    assert_same([each.grad for each in model.parameters()], plain_gradients(), atol=1e-4)


def test_two_optimizers_unscale_by_the_factor_that_scaled_them(half):
    rt, model, optimizer = half
    other = mlp(dtype=torch.float32)
    other, overflowing = rt.prepare(other, SGD(other.parameters(), 0.1))
    rt.backward(plain_loss(other, X, Y) * torch.inf)
    rt.backward(plain_loss(model, X, Y) / 100)
    assert [rt.optimizer_step(each).skipped for each in (overflowing, optimizer)] == [True, False]
    assert_same([each.grad for each in model.parameters()], plain_gradients(), atol=1e-4)


@pytest.mark.parametrize("factor", [0.01, torch.inf])
def test_a_closure_under_loss_scaling(half, factor):
    rt, model, optimizer = half
    result = rt.optimizer_step(optimizer, lambda: rt.backward(plain_loss(model, X, Y) * factor))
    assert result.skipped == (factor == torch.inf)
    steps = [0] * 4 if result.skipped else plain_gradients()
    expected = [each - 0.1 * step for each, step in zip(mlp(dtype=torch.float32).parameters(), steps, strict=True)]
    assert_same(list(model.parameters()), expected, atol=1e-5)


def test_misuse_names_the_cure(half):
    rt, model, optimizer = half
    for call, message in [
        (optimizer.step, r"Call rt.optimizer_step"),
        (lambda: rt.prepare(regression(1)), "put a dataset in a DataLoader"),
        (lambda: rt.backward(1.0), r"Leave out .item\(\)"),
        (lambda: rt.no_sync(Net()), "Call prepare"),
        (lambda: rt.optimizer_step(model), "takes a torch.optim.Optimizer"),
        (lambda: (rt.close(), rt.close(), rt.barrier()), "is closed"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            call()


def test_a_model_can_add_to_its_arguments_though_they_were_cast():
    class Caching(nn.Module):
        def forward(self, batch, cache):
            batch["out"] = batch.pop("x") * 2
            cache.append(batch["out"])

    with core.Runtime(precision="64") as rt:
        batch, cache = {"x": torch.ones(1), "y": torch.ones(1)}, [torch.zeros(1)]
        rt.prepare(Caching())(batch, cache=cache)
    assert {key: value.dtype for key, value in batch.items()} == {"y": torch.float32, "out": torch.float64}
    assert [each.item() for each in cache] == [0, 2]
