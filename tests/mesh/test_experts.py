"""With the expert axis, a script ends as plain PyTorch does."""

from copy import deepcopy

import pytest
import torch
from support import Ranks, adamw, assert_parity, assert_same, gathers, on, regression, told, whole
from torch import nn
from transformer import MIXTURE_PLAN, Mixture, assert_trains_alike, build, prepared, texts, train

import core

ranks = Ranks(2, 4, slow=[4])
EXPERT, SHARDED, LONG = "expert=2", "shard=2,expert=2", "expert=2,context=2"
OTHERS = ("context=2", "expert=4", "replicate=2,expert=2", "expert=2,tensor=2")


@ranks.case(each=on(EXPERT, SHARDED, LONG, kind=["Mixtral", "Qwen3Moe", "mixture"]) + on(*OTHERS, kind=["Mixtral"]))
def test_a_mixture_ends_as_in_plain_pytorch(rt, kind):
    with gathers() as logged:  # the routers of transformers compute in float32
        assert_trains_alike(rt, *build(kind), atol=1e-9 if kind == "mixture" else 1e-6)
    assert not logged


@ranks.case(each=on(EXPERT, SHARDED, LONG, "context=2", kernel=["grouped_mm", "batched_mm"]))
def test_the_balancing_loss_is_that_of_the_global_batch(rt, kernel):
    sizes = {"intermediate_size": 24, "router_aux_loss_coef": 1.0}
    model, _ = build("Mixtral", torch.float32, output_router_logits=True, experts_implementation=kernel, **sizes)
    assert_parity(
        rt, model, texts(9), lambda model, x, y: model(x, labels=x).loss, torch.optim.SGD, epochs=1, atol=1e-6
    )


class Routed(nn.Module):
    """A router before experts that are called in one of several ways."""

    def __init__(self, form, favoured=4):
        super().__init__()
        self.router, self.experts, self.form, self.favoured = nn.Linear(4, 4), Stacked(form), form, favoured

    def forward(self, x):
        weights, chosen = self.router(x)[:, : self.favoured].softmax(-1).topk(2)
        if self.form == "one choice":
            return self.experts(x, chosen[:, 0]) * weights[:, :1]
        if self.form == "each choice":
            return (self.experts(x=x, chosen=chosen) * weights[..., None]).sum(1)
        if self.form == "batch and sequence":
            return self.experts(x[:, None], chosen[:, None], weights[:, None])[:, 0]
        return self.experts(x) if self.form == "dense" else self.experts(x, chosen, weights)


class Stacked(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.weight, self.bias, self.form = nn.Parameter(torch.randn(4, 4, 1)), nn.Parameter(torch.randn(4, 1)), form
        self.top_k = 2

    def forward(self, x, chosen=None, weights=None):
        if self.form == "one choice":
            return (x[:, None] @ self.weight[chosen])[:, 0] + self.bias[chosen]
        each = torch.einsum("...i,...kio->...ko", x, self.weight[chosen]) + self.bias[chosen]
        if self.form == "each choice":
            return each
        weights = {"normalizes": weights.softmax(-1), "by number": weights * (chosen + 1), "squares": weights**2}.get(
            self.form, weights
        )
        total = (each.view(-1, self.top_k, 1) if self.form == "fixed k" else each).mul(weights[..., None]).sum(-2)
        if self.form == "keeps a loss":
            self.loss = total.square().mean()
        return total - total.mean(0) if self.form == "mixes tokens" else total


def routed(*arguments):
    torch.manual_seed(0)
    return Routed(*arguments).double()


@ranks.case(
    each=on(EXPERT, SHARDED, form=["weighed", "squares", "fixed k", "one choice", "each choice", "batch and sequence"])
)
def test_the_ways_to_call_experts(rt, form):
    assert_parity(rt, routed(form), plan={"experts": "experts"}, epochs=1, atol=1e-8)


@ranks.case(each=on(EXPERT, "expert=4", SHARDED))
def test_a_rank_whose_experts_get_no_token(rt):
    assert_parity(rt, routed("weighed", 2), plan={"experts": "experts"}, epochs=1, atol=1e-8)


@ranks.case(sizes=(2,), each=on(EXPERT, form=["normalizes", "by number", "mixes tokens", "dense", "keeps a loss"]))
def test_experts_that_routing_would_change_are_refused(rt, form):
    model = rt.prepare(routed(form), plan={"experts": "experts"})
    with pytest.raises(core.CoreError, match=r"cannot route tokens to experts.*The mesh shard=2 would do"):
        model(regression(8).tensors[0])


@ranks.case(sizes=(2,), each=on(EXPERT))
def test_what_cannot_be_split_is_refused_before_anything_changes(rt):
    for model, plan, message in [
        (Mixture(count=3), MIXTURE_PLAN, r"expert=2 does not divide the 3 experts of layers.0.experts.*shard=2 would"),
        (Mixture(), {"layers.*": "experts"}, "need weights that all count experts"),
        (Mixture(), {"layers.*.expert": "experts"}, r"Did you mean 'layers.\*.experts'"),
    ]:
        before = list(model.parameters())
        with pytest.raises(core.CoreError, match=message):
            rt.prepare(model, plan=plan)
        assert list(map(id, model.parameters())) == list(map(id, before))
    with told() as messages:
        rt.prepare(Mixture())
    assert ["no plan for the mesh's expert axis" in each for each in messages] == [True] * rt.is_global_zero


@ranks.case(each=on(EXPERT, "expert=4", SHARDED))
def test_a_rank_holds_its_share_of_the_experts_and_never_more(rt):
    model, plan = build("mixture", count=8)
    experts, seen = model.layers[0].experts, []
    total, forward = 3 * sum(each.nbytes for each in experts.parameters()), experts.forward
    experts.forward = lambda *args: seen.append(experts.up.untyped_storage().nbytes()) or forward(*args)
    state = prepared(rt, model, plan, adamw)
    train(rt, state, until=2)
    held = [*experts.parameters()]
    held += [state["optimizer"].state[each][key] for each in held for key in ("exp_avg", "exp_avg_sq")]
    assert sum(each.to_local().untyped_storage().nbytes() for each in held) == total / rt.world_size
    assert max(seen) == experts.up.nbytes / rt.mesh["expert"].size()


@ranks.case(each=on(EXPERT, SHARDED))
def test_a_plain_backward_torchs_own_clipping_and_generation_work(rt):
    model, _ = build("Mixtral", eos_token_id=None)
    reference, x = deepcopy(model), texts(4).tensors[0]
    model = rt.prepare(model)
    assert_same(*(each.generate(x[rt.global_rank, None], max_new_tokens=3) for each in (model, reference)))
    for each in (model, reference):
        each(x).logits.square().mean().backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
    assert_same(*(whole({name: p.grad for name, p in each.named_parameters()}) for each in (model, reference)), 1e-7)


@ranks.case(sizes=(2,), each=on("tensor=2"))
def test_the_tensor_axis_names_the_expert_axis_for_a_mixture(rt):
    with told() as messages:
        rt.prepare(build("Mixtral", num_local_experts=128)[0])
    assert ["Use the expert axis: mesh expert=2" in each for each in messages] == [True] * rt.is_global_zero
