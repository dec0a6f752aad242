"""Sharded models, and models that are built on the meta device."""

import gc
import math
import tempfile
from copy import deepcopy
from unittest import mock

import pytest
import torch
from support import Ranks, adamw, assert_parity, assert_same, mlp, plain_loss, regression, whole
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import core
import core.testing

ranks = Ranks(1, 2, 3, slow=[3], defaults={"strategy": "fsdp"})


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return x + self.norm(self.inner(x)).tanh()


class Tower(nn.Module):
    def __init__(self, width=5, depth=3):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.last, self.twin, self.idle = nn.Linear(width, 1), nn.Linear(width, 1), nn.Linear(width, 1)
        self.twin.weight = self.last.weight
        self.temperature = nn.Parameter(torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.temperature)
        for layer in self.layers:
            nn.init.normal_(layer.inner.weight, std=0.3)

    def features(self, x):
        x = self.first(x)
        for at, layer in enumerate(self.layers):
            x = checkpoint(layer, x, use_reentrant=False) if at == 1 else layer(x)
        return x

    def forward(self, x):
        x = self.features(x)
        return (self.last(x) + self.twin(x)) * self.temperature

    def training_step(self, x, y):
        return mse_loss(self(x), y) + self.first(x).square().mean()

    def sample(self, number):
        return torch.ones(number, 4, dtype=self.temperature.dtype) @ self.first.weight.T

    def count(self):
        return sum(each.numel() for each in self.parameters())


def tower(**sizes):
    torch.manual_seed(0)
    return Tower(**sizes).double()


def blocks(model):
    return [name for name, module in model.named_modules() if name and isinstance(module, FSDPModule)]


KEEP_WHOLE = {"fsdp": {"reshard_after_forward": False}}
LOSSES = {
    "forward": plain_loss,
    "method": lambda model, x, y: model.training_step(x, y),
    "twice": lambda model, x, y: mse_loss(model(x) * model(-x), y),
    "without forward": lambda model, x, y: model.features(x).square().mean(),
}


@ranks.case(each=[*({"loss": name} for name in LOSSES), {"loss": "forward", "options": KEEP_WHOLE}])
def test_ranks_match_one_process_with_ties_scalars_and_idle_layers(rt, loss):
    model = assert_parity(rt, tower(), loss=LOSSES[loss])
    assert blocks(model) == ["layers.0", "layers.1", "layers.2"]
    assert model.twin.weight is model.last.weight


@ranks.case(sizes=(2,))
def test_a_blocks_output_may_be_changed_in_place(rt):
    model = mlp()
    model[1] = nn.ReLU(inplace=True)
    assert_parity(rt, model, loss=lambda model, x, y: mse_loss(model(torch.stack([x, x])).mul_(2).mean(0), y))


@ranks.case(sizes=(2, 3))
def test_a_branch_may_be_taken_on_one_rank_only(rt):
    class Branching(Tower):
        def forward(self, x):
            result = super().forward(x)
            chosen = x[:, :1] > 0.8
            return result + chosen * self.idle(self.first(x)) if chosen.any() else result

    torch.manual_seed(0)
    assert_parity(rt, Branching().double())


@ranks.case(sizes=(2,))
def test_the_gradients_of_two_heads_of_one_size_are_not_mixed(rt):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, x):
            return (self.right if rt.global_rank else self.left)(x * (rt.global_rank + 1)).sum()

    model = rt.prepare(Heads())
    rt.backward(model(torch.ones(4)))
    assert [each.weight.grad.full_tensor().mean() for each in model.children()] == [0.5, 1]


@ranks.case
def test_an_optimizer_that_has_stepped_keeps_its_state(rt):
    model, (x, y) = tower(), regression(4).tensors
    optimizer = adamw(model.parameters())
    plain_loss(model, x, y).backward()
    optimizer.step()
    optimizer.zero_grad()
    reference, theirs = deepcopy((model, optimizer))
    model, optimizer = rt.prepare(model, optimizer)
    rt.backward(plain_loss(model, x, y))
    plain_loss(reference, x, y).backward()
    assert_same(rt.clip_grad_norm(model, 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    rt.optimizer_step(optimizer)
    theirs.step()
    assert_same(whole(model.state_dict()), reference.state_dict())


def held_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta]
    return sum({each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in tensors}.values())


@ranks.case(sizes=(2,))
def test_a_meta_model_is_never_whole_and_each_rank_holds_half(rt):
    before, peaks = held_bytes(), []

    class Watched(Block):
        def reset_parameters(self):
            peaks.append(held_bytes() - before)

    with torch.device("meta"):
        model = nn.Sequential(*(Watched(256) for _ in range(12)))
    size = sum(each.nbytes for each in model.parameters())
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    assert len(peaks) == 12
    assert max(peaks) <= 0.6 * size
    rt.backward(model(torch.ones(2, 256)).mean())
    rt.optimizer_step(optimizer)
    optimizer.zero_grad()
    assert held_bytes() - before <= 0.6 * 3 * size


@ranks.case(each=[{"strategy": "fsdp"}, {"strategy": "ddp"}], precision="64")
def test_a_meta_model_gets_the_weights_that_it_would_have_on_the_cpu(rt):
    torch.manual_seed(rt.global_rank)
    with torch.device("meta"):
        model = Tower()
    model = rt.prepare(model)
    expected = {name: each for name, each in tower().state_dict().items() if name not in ("last.weight", "twin.weight")}
    assert_same({name: whole(model.state_dict())[name] for name in expected}, expected, atol=0)
    assert model.twin.weight is model.last.weight
    assert model(torch.ones(1, 4)).isfinite()


@ranks.case(sizes=(2,))
def test_a_transformer_from_the_meta_device_trains(rt):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=11, **sizes))
    model, tokens = rt.prepare(model), torch.arange(10)[None]
    assert blocks(model) == [f"model.layers.{at}" for at in range(3)]
    assert_same(model.model.rotary_emb.inv_freq, LlamaForCausalLM(model.config).model.rotary_emb.inv_freq)
    rt.backward(loss := model(tokens, labels=tokens).loss)
    assert loss.item() == pytest.approx(math.log(11), abs=0.1)
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (1, 12)


@ranks.case(sizes=(2,))
def test_what_nothing_sets_is_refused_by_name(rt):
    with torch.device("meta"):
        cached, bare = Block(4), Block(4)
        cached.norm.register_buffer("table", torch.arange(4), persistent=False)
        bare.gain = nn.Parameter(torch.ones(4))
    with pytest.raises(core.CoreError, match=r"buffer Block.norm.table .* Set it in LayerNorm.reset_parameters"):
        rt.prepare(cached)
    with pytest.raises(core.CoreError, match=r"Block.gain was built on the meta device .* Load it with rt.load"):
        rt.prepare(bare)(torch.ones(4))


CHOICES = {"class": Block, "name": "Block", "path": ["layers.*"], "function": lambda module: hasattr(module, "norm")}


@ranks.case(sizes=(2,), each=[{"how": how} for how in CHOICES])
def test_blocks_can_be_chosen(rt, how):
    rt.close()
    with core.Runtime(strategy="fsdp", options={"fsdp": {"blocks": CHOICES[how], "methods": ["sample"]}}) as inner:
        model = inner.prepare(tower())
        assert blocks(model) == ["layers.0", "layers.1", "layers.2"]
        assert_same(model.sample(2), tower().sample(2))
        assert not inner.is_global_zero or model.count() == tower().count()


@ranks.case(sizes=(2,))
def test_what_cannot_be_sharded_is_refused(rt):
    model = rt.prepare(mlp())
    with pytest.raises(core.CoreError, match=r"LBFGS needs whole parameters.* Use ddp"):
        rt.prepare(torch.optim.LBFGS(model.parameters()))
    rt.close()
    for rule, message in [
        ("last", "shares a weight"),
        ("layers", r"no forward"),
        ("Blok", "Did you mean"),
        (3, "Give"),
    ]:
        options = {"fsdp": {"blocks": rule}}
        with core.Runtime(strategy="fsdp", options=options) as inner, pytest.raises(core.CoreError, match=message):
            inner.prepare(tower())


@ranks.case(sizes=(2,), options={"fsdp": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}})
def test_weights_can_travel_in_a_half_precision(rt):
    model = rt.prepare(mlp(dtype=torch.float32))
    rt.backward(output := model(torch.ones(4)).sum())
    assert (output.dtype, model[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_an_older_torch_is_named_with_the_cure():
    with mock.patch("importlib.metadata.version", return_value="2.9.0"), pytest.raises(core.CoreError) as caught:
        core.Runtime(strategy="fsdp")
    assert "needs torch 2.13 or newer, and this is 2.9.0. Upgrade torch" in str(caught.value)


@pytest.mark.fsdp
def test_fsdp_conforms_at_every_precision():
    core.testing.assert_conforms(accelerator="cpu", strategy="fsdp", devices=2)


@ranks.case(sizes=(1, 2))
def test_an_optimizer_that_was_never_prepared_still_trains(rt):
    model, reference, (x, y) = mlp(), mlp(), regression(3).tensors
    optimizers = [adamw(each.parameters()) for each in (model, reference)]
    for each, optimizer in zip((model := rt.prepare(model), reference), optimizers, strict=True):
        for _ in range(2):
            plain_loss(each, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case(sizes=(2,))
def test_shards_in_the_wrong_place_name_the_cure(rt):
    model = rt.prepare(tower())
    with pytest.raises(core.CoreError, match=r"'methods': \['sample'\]"):
        model.sample(2)
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save({"first.bias": DTensor.from_local(torch.ones(2), model.first.bias.device_mesh)}, file.name)
        with pytest.raises(core.CoreError, match="one rank's part of a sharded weight"):
            rt.load(file.name, {"model": model})


@ranks.case(sizes=[2])
def test_to_still_works_on_a_model_that_has_trained(rt):
    """torch swaps the insides of each shard, which a weak reference of ours would forbid."""
    model = rt.prepare(mlp())
    optimizer = rt.prepare(torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2):
        rt.backward(model(torch.ones(2, 4, dtype=torch.float64)).mean())
        rt.optimizer_step(optimizer)
        assert model.to(rt.device) is model
