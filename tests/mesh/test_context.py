"""With the context axis, a script ends as plain PyTorch does."""

from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_parity, assert_same, gathers, on, told
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformer import Transformer, assert_trains_alike, build, texts, token_loss

import core

ranks = Ranks(2, 3, 4, slow=[3, 4])
CONTEXT, SHARDED, BOTH = "context=2", "shard=2,context=2", "context=2,tensor=2"


@ranks.case(
    each=on(CONTEXT, SHARDED, kind=["Llama", "Qwen3", "Mistral", "GPT2", "hand-written"])
    + on(BOTH, "context=3", "context=4", "replicate=2,context=2", kind=["Llama", "hand-written"])
)
def test_a_transformer_ends_as_in_plain_pytorch_and_gathers_no_activation(rt, kind):
    with gathers() as logged:
        assert_trains_alike(rt, *build(kind))
    assert not logged


def packed(model, x, y):
    positions = torch.tensor([0, 1, 2, 3, 4, 0, 1]).expand_as(x)
    return token_loss(lambda x: model(x, position_ids=positions, use_cache=False), x, y)


def padded(model, x, y):
    return token_loss(lambda x: model(x, attention_mask=(x % 5 != 0).index_fill(1, torch.tensor(0), True)), x, y)


def from_embeddings(model, x, y):
    return token_loss(lambda x: model(inputs_embeds=F.one_hot(x % 16, 16).double()), x, y)


def with_labels(model, x, y):
    return model(x, labels=y, shift_labels=y.contiguous()).loss


LOSSES = {each.__name__: each for each in (packed, padded, from_embeddings, with_labels)}


@ranks.case(each=on(CONTEXT, BOTH, how=[*LOSSES, "eager", "tied", "checkpointed", "reentrant"]))
def test_variants_of_llama(rt, how):
    changes = {"eager": {"attn_implementation": "eager"}, "tied": {"tie_word_embeddings": True}}
    model, _ = build("Llama", **changes.get(how, {}))
    if how in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    atol = 1e-6 if how in ("eager", "with_labels") else 1e-9  # those compute in float32
    with gathers() as logged:
        assert_trains_alike(rt, model, None, atol=atol, loss=LOSSES.get(how, token_loss))
    assert not logged


def by_hand(logits, y):
    losses = logits.logsumexp(-1) - logits.gather(-1, y.clamp(min=0)[..., None])[..., 0]
    return (losses * (y != -100)).sum() / (y != -100).sum()


MEANS = {
    "ignored": lambda logits, y: F.cross_entropy(logits.mT, y),
    "smoothed": lambda logits, y: F.cross_entropy(logits.mT, y, label_smoothing=0.1),
    "weighted": lambda logits, y: F.cross_entropy(logits.mT, y, torch.linspace(1, 3, 22).double()),
    "by hand": by_hand,
}


@ranks.case(each=on(SHARDED, "shard=2,tensor=2", mean=MEANS))
def test_a_weighted_mean_of_split_logits_needs_no_count(rt, mean):
    model, plan = build("hand-written", width=6, heads=2, depth=1)
    assert_parity(rt, model, texts(7), lambda model, x, y: MEANS[mean](model(x), y), epochs=1, atol=1e-8, plan=plan)


@ranks.case(each=on(CONTEXT, BOTH))
def test_evaluation_and_generation(rt):
    model, _ = build("Llama")
    tokens = texts(5).tensors[0]
    expected, generated = model(tokens).logits, model.generate(tokens[:2], max_new_tokens=3, num_beams=2)
    model, loader = rt.prepare(model, DataLoader(texts(5), 2))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(torch.cat([rt.gather_samples(model(x).logits) for x, _ in loader]), expected)
    assert_same(model.generate(tokens[:2], max_new_tokens=3, num_beams=2), generated)
    assert_same(model(tokens[:, :1]).logits, expected[:, :1])


@ranks.case(each=on(CONTEXT, BOTH, "tensor=2"))
def test_no_rank_holds_all_logits_or_scores(rt):
    model, plan = build(
        "Llama", attn_implementation="eager" if rt.mesh["tensor"].size() == 1 else "sdpa", vocab_size=500
    )
    model, tokens, sizes = rt.prepare(model, plan=plan), torch.arange(128).view(1, -1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        loss = model(tokens, labels=tokens).loss
    rt.backward(loss)
    assert max(sizes) <= max(128 * 500, 4 * 128 * 128) / rt.world_size


@ranks.case(each=on(CONTEXT, first=[True, False]))
def test_torchs_own_encoder_with_loose_and_whole_weights_around_it(rt, first):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=first), 2, None, False)
    parts = [nn.Linear(4, 8).double(), nn.Sequential(nn.Identity(), encoder).double(), nn.Linear(8, 3).double()]
    reference, x = deepcopy(parts), torch.randn(4, 5, 4).double()
    parts = [
        rt.prepare(part, plan=plan) for part, plan in zip(parts, ("whole", {"0": "sequence"}, "whole"), strict=True)
    ]
    gradients = []
    with gathers() as logged:
        for (before, inner, after), backward in ((parts, rt.backward), (reference, torch.Tensor.backward)):
            backward(after(inner(before(x))).square().mean())
            found = [each.grad for part in (before, inner, after) for each in part.parameters()]
            gradients.append([each.full_tensor() if hasattr(each, "full_tensor") else each for each in found])
    assert_same(*gradients)
    assert not logged


@ranks.case(each=on(CONTEXT), seed=0)
def test_dropout_is_independent_along_the_sequence(rt):
    model = rt.prepare(nn.Sequential(nn.Embedding(1, 100), nn.Dropout()), plan={"0": "sequence"})
    first, second = (model(torch.zeros(1, 20, dtype=torch.long)).full_tensor() != 0).chunk(2, 1)
    assert 0.4 < (first == second).float().mean() < 0.6


@ranks.case(sizes=(2,), each=on(CONTEXT))
def test_what_the_axis_cannot_split_is_named(rt):
    with told() as messages:
        rt.prepare(Transformer())
    assert ["no plan for the mesh's context axis" in each for each in messages] == [True] * rt.is_global_zero
    with pytest.raises(core.CoreError, match="Did you mean 'sequence'"):
        rt.prepare(Transformer(), plan={"embed": "seq"})
