"""A model from the meta device gets the values that it would have had, or says which it has not."""

import peft
import torch
import transformers
from support import Ranks, told, whole
from torch import nn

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
    with told() as messages:
        return whole(rt.prepare(model).state_dict()), messages


@ranks.case(each=STRATEGIES)
def test_an_initialiser_that_takes_no_module_is_run(rt):
    weights, messages = prepare_from_meta(rt, InitialisesItself)
    assert (weights["layers.1.weight"] == 3).all()
    assert weights["layers.0.weight"].std() > 0
    assert not messages


@ranks.case(each=[{"kind": kind, **one} for kind in ("own", "lora") for one in STRATEGIES])
def test_values_that_only_the_constructor_sets_are_named(rt, kind):
    def lora():
        return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["layers.0"], r=2), Plain())

    _, messages = prepare_from_meta(rt, InitialisedOnce if kind == "own" else lora)
    assert len(messages) == rt.is_global_zero
    assert all(("layers.1.weight" if kind == "own" else "lora_B") in each for each in messages)
    assert all("reset_parameters()" in each for each in messages)


@ranks.case(each=STRATEGIES)
def test_torchs_layers_and_a_transformers_model_draw_no_warning(rt):
    for make in (Plain, gpt, lambda: nn.TransformerEncoderLayer(8, 2, 16)):
        weights, messages = prepare_from_meta(rt, make)
        assert all(each.isfinite().all() for each in weights.values())
        assert not messages, messages
