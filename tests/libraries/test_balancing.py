"""The balancing loss of transformers' mixtures of experts is that of the global batch."""

import copy
import io

import pytest
import torch
from support import Ranks, assert_same, whole
from torch.utils.data import DataLoader, TensorDataset

import core

ranks = Ranks(2, 3, 4, slow=(3, 4))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "use_cache": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "experts_implementation": "eager"}
SIZES |= {"output_router_logits": True, "router_aux_loss_coef": 1.0, "initializer_range": 0.5, "num_experts_per_tok": 2}
EXPERTS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8},
    "Doge": {"is_moe": True, "num_experts": 4},
}


def mixture(name="Mixtral"):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES, **EXPERTS[name])
    return getattr(transformers, f"{name}ForCausalLM")(config).double()


def texts(count):
    """Padded texts of different lengths."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(7) < torch.randint(3, 8, (count, 1), generator=generator)
    return TensorDataset(torch.randint(32, (count, 7), generator=generator), mask.long())


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, labels):
        return self.model(tokens, mask, labels=labels, return_dict=False)


def with_lora(model):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@ranks.case(
    each=[
        {},
        {"name": "Qwen3Moe", "is_counted": True},
        {"wrap": "module"},
        {"wrap": "lora"},
        {"strategy": "fsdp"},
        {"strategy": "fsdp", "wrap": "module"},
        {"mesh": "shard=2,tensor=2"},
    ]
)
def test_losses_and_gradients_are_those_of_one_process(rt, **variant):
    compare(rt, **variant)


@ranks.case(sizes=[2], slow=[2])
def test_also_under_torch_compile(rt):
    compare(rt, wrap="compiled")


def compare(rt, **variant):
    name, wrap, is_counted = variant.get("name", "Mixtral"), variant.get("wrap"), variant.get("is_counted")
    reference = {"module": Wrapper, "lora": with_lora}.get(wrap, lambda model: model)(mixture(name))
    data = texts(4 * rt.data_world_size + 1)  # the last batch leaves the other ranks fillers
    model = copy.deepcopy(reference)
    model, loader = rt.prepare(
        torch.compile(model, backend="eager") if wrap == "compiled" else model, DataLoader(data, 2)
    )
    for ours, theirs in zip(loader, DataLoader(data, 2 * rt.data_world_size), strict=True):
        found, expected = (
            each(tokens, mask, labels=tokens.masked_fill(mask == 0, -100))
            for each, (tokens, mask) in ((model, ours), (reference, theirs))
        )
        assert_same(found[1], expected[1], atol=1e-5)  # the library computes it in float32
        rt.backward(found[0], count=ours[1][:, 1:].sum() if is_counted else None)
        expected[0].backward()
        gradients = (
            {key.removeprefix("_orig_mod."): one.grad for key, one in each.named_parameters() if one.requires_grad}
            for each in (model, reference)
        )
        assert_same(*map(whole, gradients), atol=1e-5)
        model.zero_grad(), reference.zero_grad()


@ranks.case(sizes=[2])
def test_one_rank_may_evaluate_copy_and_pickle_it_alone(rt):
    model, tokens = rt.prepare(mixture()), texts(2).tensors[0]
    twin = copy.deepcopy(model)
    if rt.is_global_zero:
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with torch.no_grad():
            assert_same(model(tokens).aux_loss, mixture()(tokens).aux_loss)
        assert_same(loaded(tokens).aux_loss, mixture()(tokens).aux_loss)
    twin(tokens[rt.global_rank, None]).aux_loss.backward()
    assert all(each.grad is None for each in model.parameters())
    assert_same(twin(tokens[rt.global_rank, None]).aux_loss, mixture()(tokens).aux_loss, atol=1e-5)


@ranks.case(sizes=[2])
def test_a_loss_of_another_form_stops(rt):
    with pytest.raises(core.CoreError, match=r"has a form of its own.* Set output_router_logits=False"):
        rt.prepare(mixture("Doge"))(texts(2).tensors[0])
