"""A model from the meta device gets the values that it would have had, or says which it has not."""

import peft
import pytest
import torch
import transformers
from support import Ranks, assert_same, shared_folder, whole
from torch import nn

import core

ranks = Ranks(2)
STRATEGIES = [{"strategy": "ddp"}, {"strategy": "fsdp"}]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x)


class InitialisesItself(Plain):
    def __init__(self):
        super().__init__()
        self._init_weights()

    def _init_weights(self):
        nn.init.constant_(self.layers[1].weight, 3)


class InitialisedOnce(Plain):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.layers[1].weight)


def gpt():
    return transformers.GPT2Model(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, n_positions=8))


def prepare_from_meta(rt, make):
    with torch.device("meta"):
        model = make()
    return rt.prepare(model)


@ranks.case(each=STRATEGIES)
def test_an_initialiser_that_takes_no_module_is_run(rt):
    weights = whole(prepare_from_meta(rt, InitialisesItself).state_dict())
    assert (weights["layers.1.weight"] == 3).all()
    assert weights["layers.0.weight"].std() > 0


@ranks.case(each=[{"kind": kind, **one} for kind in ("own", "lora") for one in STRATEGIES])
def test_values_that_only_the_constructor_sets_stop_the_first_call(rt, kind):
    def lora():
        return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["layers.0"], r=2), Plain())

    model = prepare_from_meta(rt, InitialisedOnce if kind == "own" else lora)
    with pytest.raises(core.CoreError, match=("layers.1.weight" if kind == "own" else "lora_") + ".*reset_parameters"):
        model(torch.ones(1, 4))


@ranks.case(each=[{"cure": cure, **one} for cure in ("load", "set", "method") for one in STRATEGIES])
def test_such_values_may_come_later_or_from_a_method(rt, cure):
    class Resetting(Plain):
        def __init__(self):
            super().__init__()
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.zeros_(self.layers[1].weight)

    model = prepare_from_meta(rt, Resetting if cure == "method" else InitialisedOnce)
    if cure == "set":
        nn.init.zeros_(model.layers[1].weight)
    elif cure == "load":
        with shared_folder(rt) as folder:
            rt.save(folder, {"model": rt.prepare(InitialisedOnce())})
            rt.load(folder, {"model": model})
    bias = whole(model.state_dict())["layers.1.bias"]
    with torch.no_grad():
        assert_same(model(torch.ones(1, 4))[0], bias)


@ranks.case(each=STRATEGIES)
def test_torchs_layers_and_a_transformers_model_get_all_their_values(rt):
    for make in (Plain, gpt, lambda: nn.TransformerEncoderLayer(8, 2, 16)):
        weights = whole(prepare_from_meta(rt, make).state_dict())
        assert all(each.isfinite().all() for each in weights.values())
