"""What `exact` draws, how it normalizes, and how it stops where it cannot keep its promise."""

import itertools
import random
import re
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_parity, assert_same, plain_loss, regression, whole
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import core

ranks = Ranks(2, 3, slow=[3], defaults={"exact": True, "seed": 0})


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(4, dtype=torch.float64))

    def forward(self, x):
        return self.function(x * self.weight)


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu", exact=True, seed=0) as runtime:
        yield runtime


def assert_near_zero(values):
    """They are to be independent, with mean 0 and variance 1."""
    assert abs(values.double().mean()) < 4.5 / values.numel() ** 0.5


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_masks_have_their_rate_and_are_independent(rt, p):
    model = rt.prepare(Calling(lambda x: torch.stack([F.dropout(x, p), F.dropout(x, p)])))
    optimizer, steps = rt.prepare(torch.optim.SGD(model.parameters())), []
    for _ in range(2):
        steps.append(torch.stack([model(torch.ones(64, 32, 32, 4)).detach() for _ in range(2)]))
        rt.optimizer_step(optimizer)
    assert set(torch.stack(steps).unique().tolist()) == {0, 1 / (1 - p)}
    # Its dimensions are the step, the call, the layer, the sample and three within that.
    masks = ((torch.stack(steps) == 0).double() - p) / (p * (1 - p)) ** 0.5
    assert_near_zero(masks)
    for dims in (*itertools.combinations(range(7), 1), *(itertools.combinations(range(7), 2) if p > 0.01 else ())):
        products = masks
        for dim in dims:
            products = products.unfold(dim, 2, 2).prod(-1)
        assert_near_zero(products)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: x.uniform_(-2, 3),
        lambda x: torch.normal(x, 2 * x),
        lambda x: torch.normal(3.0, 2.0, x.shape),
        lambda x: x.exponential_(3),
        lambda x: torch.randint(2, 9, x.shape),
        lambda x: torch.randint_like(x, 5),
        lambda x: torch.bernoulli(x / 3),
        lambda x: x.bernoulli_(),
        lambda x: torch.rand_like(x, dtype=torch.bfloat16),
        lambda x: torch.multinomial(x * torch.arange(4), 2)[:, 1],
        lambda x: torch.native_dropout(x, 0.2, True)[0],
    ],
)
def test_each_operator_has_torchs_distribution(rt, draw):
    from scipy.stats import ks_2samp

    with torch.no_grad():
        ours, theirs = (each(torch.ones(20_000, 4)) for each in (rt.prepare(Calling(draw)), Calling(draw)))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ks_2samp(ours.double().flatten(), theirs.double().flatten()).statistic < 0.02
    assert not torch.equal(ours, theirs)


def test_a_generator_that_is_put_back_repeats_a_call(rt):
    model, x, state = rt.prepare(Calling(F.dropout)), torch.ones(9, 4), torch.get_rng_state()
    first, second = model(x), model(x)
    torch.set_rng_state(state)
    assert torch.equal(model(x), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("is_inside", [True, False])
def test_any_backward_through_a_checkpoint_has_the_forwards_masks(rt, is_inside):
    def part(x):
        return F.dropout(x).square()

    model = rt.prepare(Calling(lambda x: checkpoint(part, x, use_reentrant=False) if is_inside else part(x)))
    x = torch.ones(50, 4, dtype=torch.float64, requires_grad=True)
    output = model(x) if is_inside else checkpoint(model, x, use_reentrant=False)
    assert_same(torch.autograd.grad(output.sum(), x)[0], 2 * output)


def test_a_compiled_model_draws_the_same():
    found = []
    for wrap in (
        lambda rt, model: rt.prepare(model),
        lambda rt, model: torch.compile(rt.prepare(model), backend="aot_eager"),
        lambda rt, model: rt.prepare(torch.compile(model, backend="aot_eager")),
    ):
        with core.Runtime(accelerator="cpu", exact=True, seed=0) as rt:
            found.append(wrap(rt, Calling(F.dropout))(torch.ones(50, 4)))
    assert_same(found[1:], found[:1] * 2, atol=0)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)).double()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_batch_norm_equals_torchs_on_the_whole_batch(rt):
    for samples in (14, 15, 20):
        assert_parity(rt, normed(), regression(samples), optimizer=sgd, batch=12 // rt.world_size)


@ranks.case
def test_batch_norm_has_a_double_backward(rt):
    def penalized(model, x, y):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().mean()

    assert_parity(rt, normed(), regression(12), penalized, sgd)


@ranks.case(each=[{"through": "batch norm"}, {"through": "all_gather"}])
def test_gradients_that_flow_between_ranks_are_right_with_counts_under_no_sync(rt, through):
    def outputs(model, x, gather):
        return model(x) if through == "batch norm" else model[0](x) * gather(model[0](x)).mean()

    model, optimizer, loader = rt.prepare(model := normed(), sgd(model.parameters()), DataLoader(regression(14), 3))
    for x, y in loader:
        with rt.no_sync(model):
            used = outputs(model, x, lambda each: rt.all_gather(each, sync_grads=True, cat_dim=0))[y[:, 0] > -0.5]
            rt.backward(used.square().mean(), count=len(used))
        if through == "all_gather":
            break
    rt.optimizer_step(optimizer)
    batches = list(DataLoader(regression(14), 3 * rt.world_size))[: 1 if through == "all_gather" else None]
    reference = normed()
    torch.cat([outputs(reference, x, lambda each: each)[y[:, 0] > -0.5] for x, y in batches]).square().mean().backward()
    sgd(reference.parameters()).step()
    assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case(sizes=[2])
def test_one_rank_may_normalize_alone_inside_unsharded(rt):
    model, x = rt.prepare(deepcopy(reference := normed())), regression(5).tensors[0]
    with rt.unsharded(model):
        if rt.is_global_zero:
            assert_same(model(x), reference(x))


def masked(x):
    return x + F.dropout(x[x > 0]).sum()


UNTIED = {
    "a mask": (masked, r"Sequential.0 (Calling) draws random numbers that cannot be tied"),
    "two views": (lambda x: F.dropout(torch.cat([x, x])).chunk(2)[0], "cannot be tied"),
    "a flip": (lambda x: F.dropout(x.flip(0)).flip(0), "cannot be tied"),
    "a roll": (lambda x: F.dropout(x.roll(1, 0)), "cannot be tied"),
    "sorted samples": (lambda x: F.dropout(x[x.sum(1).argsort()]), "cannot be tied"),
    "selected samples": (lambda x: F.dropout(x.index_select(0, x.sum(1).argsort())), "cannot be tied"),
    "a loop": (lambda x: torch.stack([each + torch.rand(()) for each in x]), "loops over its samples"),
    "a flat size": (lambda x: x * torch.rand(x.numel()).view_as(x), "cannot be tied"),
    "a coincidence": (lambda x: x * torch.rand(4), "only happens to have the batch's size"),
    "another operator": (lambda x: x + torch.poisson(x.detach().abs()), "(Calling) draws with poisson"),
    "a generator": (lambda x: x + torch.rand(x.shape, generator=torch.Generator()), "generator of its own"),
    "Python": (lambda x: x * random.random(), "Sequential draws from Python's or NumPy's"),
    "rank 1 alone": (lambda x: F.dropout(x) if torch.distributed.get_rank() else x, "different random draws in"),
    "a fixed shuffle": (lambda x: F.dropout(x[torch.tensor([1, 0, 3, 2])]), "cannot be tied"),
    "the loop": (nn.Identity(), "outside the model's call"),
}


@ranks.case(sizes=[2], each=[{"cause": cause} for cause in UNTIED])
def test_a_draw_that_cannot_be_tied_to_its_samples_is_a_stop(rt, cause):
    function, words = UNTIED[cause]
    model = nn.Sequential(Calling(function), nn.Linear(4, 1).double())
    model, optimizer, loader = rt.prepare(model, sgd(model.parameters()), DataLoader(regression(24), 4))
    x, y = next(_batches := iter(loader))

    def step():
        rt.backward(plain_loss(model, x + torch.rand_like(x) if cause == "the loop" else x, y))
        rt.optimizer_step(optimizer)

    with pytest.raises(core.CoreError, match=re.escape(words)):
        step()


@ranks.case(sizes=[2])
def test_a_model_may_be_built_between_two_steps(rt):
    for _ in range(2):
        model, optimizer = rt.prepare(model := nn.Linear(4, 1), sgd(model.parameters()))
        rt.backward(model(torch.full((2, 4), float(rt.data_rank))).mean())
        rt.optimizer_step(optimizer)
        assert_same(model.weight.grad, torch.full((1, 4), 0.5))


class Recurrent(Calling):
    def forward(self, x):
        states, hidden = x.new_zeros(4, len(x), 4), x
        for time in range(4):
            states[time] = hidden = (hidden * self.weight).tanh()
        return F.dropout(states).transpose(0, 1)


class Sampling(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x.repeat_interleave(2, 0))
        return torch.cat([torch.multinomial(logits.softmax(-1), 1), torch.rand_like(logits)], 1).view(len(x), -1)


def sampling():
    torch.manual_seed(0)
    return Sampling(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 16)).double()


class Generating(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=32, eos_token_id=None, **sizes)).double().eval()

    def forward(self, x):
        options = {"do_sample": True, "max_new_tokens": 3, "num_return_sequences": 2}
        return self.llama.generate((x > 0).long(), **options).view(len(x), -1)


def assert_draws_as_one_process(rt, make, plan=None):
    """Compare with a run in which each rank has a whole model, and reads the whole batch."""
    data = regression(8).tensors[0]
    model, loader = rt.prepare(make(), DataLoader(data, 8 // rt.data_world_size), plan=plan)
    ours = [rt.gather_samples(model(x)) for x in loader]
    rt.close()
    with core.Runtime(exact=True, seed=0) as whole_rt:
        model, loader = whole_rt.prepare(make(), DataLoader(data, 8), shard=False)
        assert_same(ours, [model(x).detach() for x in loader])


@ranks.case(sizes=[2])
def test_a_preallocated_sequence_as_long_as_the_batch_has_one_processs_masks(rt):
    assert_draws_as_one_process(rt, lambda: Recurrent(None))


@ranks.case(sizes=[2], mesh="tensor=2")
def test_sampling_from_repeated_samples_behind_split_layers_is_one_processs(rt):
    assert_draws_as_one_process(rt, sampling, {"0": "column", "2": "row", "3": "column"})


@ranks.case(sizes=[2], slow=[2], mesh="tensor=2")
def test_a_split_llama_generates_several_sequences_as_one_process_does(rt):
    attention = "llama.model.layers.*.self_attn."
    plan = {attention + "[qkv]_proj": "column", attention + "o_proj": "row", "llama.lm_head": "column"}
    assert_draws_as_one_process(rt, Generating, plan)


@ranks.case(sizes=[2])
def test_a_draw_in_collate_fn_is_a_stop(rt):
    loader = DataLoader(regression(24), 4, collate_fn=lambda samples: default_collate(samples)[0] + torch.rand(()))
    with pytest.raises(core.CoreError, match="as in collate_fn"):
        next(iter(rt.prepare(loader)))


@ranks.case(sizes=[2], each=[{"is_reentrant": True}, {"is_reentrant": False}])
def test_a_checkpoint_around_the_model_has_its_masks(rt, is_reentrant):
    model = nn.Sequential(nn.BatchNorm1d(4).double(), Calling(F.dropout))
    model, loader = rt.prepare(model, DataLoader(regression(16), 4))
    for x, _ in loader:
        outputs = [checkpoint(model, x.requires_grad_(), use_reentrant=is_reentrant) for _ in range(2)]
        for output in outputs:
            model.zero_grad()
            rt.backward(output.sum())
            assert_same(model[1].weight.grad, rt.mean(output.sum(0)))


@ranks.case(sizes=[2])
def test_batch_norm_that_is_called_past_the_model_is_a_stop(rt):
    model, loader = rt.prepare(normed(), DataLoader(regression(16), 4))
    x, _ = next(_batches := iter(loader))
    with pytest.raises(core.CoreError, match="has run outside the model's call"):
        rt.backward(model[1](model[0](x)).square().mean())


@ranks.case
def test_a_weight_that_is_repeated_for_each_sample_is_drawn_for_each(rt):
    class Query(Calling):
        def forward(self, x):
            return F.dropout(self.weight.repeat(16).expand(len(x), -1))

    model, loader = rt.prepare(Query(None), DataLoader(torch.ones(rt.world_size, 4), 1))
    for x in loader:
        assert len(rt.gather_samples(model(x)).unique(dim=0)) == rt.world_size


@ranks.case(sizes=[2])
def test_sorting_and_picking_within_each_sample_keeps_it_tied(rt):
    def picked(x):
        x = x.flip(1).sort().values.topk(3).values
        return F.dropout(x[torch.arange(len(x)), x.argmax(1)])

    model, loader = rt.prepare(Calling(picked), DataLoader(regression(16), 8))
    for x, _ in loader:
        assert 0 < rt.gather_samples(model(x)).count_nonzero() < 16


def test_with_it_off_one_process_trains_to_the_bit_as_plain_pytorch():
    def trained(prepare, backward):
        model = normed().insert(3, nn.Dropout())
        model, optimizer = prepare(model, sgd(model.parameters()))
        torch.manual_seed(1)
        for x, y in DataLoader(regression(16), 4):
            backward(plain_loss(model, x, y))
            optimizer.step()
        return model.state_dict(), torch.get_rng_state()

    with core.Runtime(accelerator="cpu") as rt:
        assert_same(trained(rt.prepare, rt.backward), trained(lambda *both: both, torch.Tensor.backward), atol=0)
