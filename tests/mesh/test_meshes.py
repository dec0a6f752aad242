"""One script on every mesh ends as plain PyTorch does."""

import functools
import gc
from copy import deepcopy

import psutil
import pytest
import torch
from support import Ranks, adamw, assert_parity, assert_same, gathers, mlp, on, regression, told, whole
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformer import (
    PLAN,
    Transformer,
    assert_trains_alike,
    build,
    prepared,
    texts,
    token_loss,
    train,
    train_plainly,
    weights,
)

import core

ranks = Ranks(2, 4, slow=[4])
TENSOR, HYBRID, BOTH, COPIES = "tensor=2", "replicate=2,shard=2", "shard=2,tensor=2", "replicate=2,tensor=2"
MLP = {"0": "column", "2": "row"}


@ranks.case(
    each=on(TENSOR, HYBRID, BOTH, kind=["Llama", "hand-written"])
    + on(TENSOR, kind=["Qwen3"])
    + on(COPIES, kind=["Llama"])
)
def test_a_transformer_ends_as_in_plain_pytorch_and_gathers_no_activation(rt, kind):
    with gathers() as logged:
        assert_trains_alike(rt, *build(kind))
    assert not logged


@ranks.case(each=on(TENSOR, BOTH, how=["eager", "tied", "checkpointed", "odd vocabulary"]))
def test_variants_of_llama(rt, how):
    changes = {"eager": {"attn_implementation": "eager"}, "tied": {"tie_word_embeddings": True, "pad_token_id": 13}}
    model, _ = build("Llama", **changes.get(how, {"vocab_size": 23} if how == "odd vocabulary" else {}))
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    # Eager attention takes its softmax in float32.
    model = assert_trains_alike(rt, model, None, atol=1e-6 if how == "eager" else 1e-9)["model"]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (how == "tied")


@ranks.case(each=on(TENSOR, BOTH, kernel=["foreach", "fused"]))
def test_optimizers_keep_their_kernels_for_many_tensors(rt, kernel):
    optimizer = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4, **{kernel: True})
    state = assert_trains_alike(rt, *build("hand-written"), optimizer)
    assert state["optimizer"].param_groups[0][kernel]


@ranks.case(each=on(TENSOR, HYBRID, BOTH))
def test_a_plain_backward_and_torchs_own_clipping_work(rt):
    model, plan = build("hand-written")
    reference, (x, y) = deepcopy(model), texts(4).tensors
    model = rt.prepare(model, plan=plan)
    for each in (model, reference):
        token_loss(each, x, y).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        torch.optim.SGD(each.parameters(), 1.0).step()
    assert_same(weights(rt, model), reference.state_dict())


@ranks.case(each=on(TENSOR, HYBRID, BOTH), precision="16-mixed")
def test_an_overflow_in_one_shard_skips_the_step_everywhere(rt):
    state = assert_trains_alike(rt, *build("hand-written"))  # autocast leaves float64 alone
    before, (x, y) = weights(rt, model := state["model"]), texts(2).tensors
    rt.backward(token_loss(model, x, y))
    if rt.global_rank == rt.world_size - 1:
        model.layers[0].up.weight.grad.to_local().data[0] = torch.inf
    assert rt.optimizer_step(state["optimizer"]).skipped
    assert_same(weights(rt, model), before, atol=0)


@ranks.case(each=on(TENSOR, HYBRID, BOTH), precision="64")
def test_a_meta_model_gets_the_weights_of_one_process(rt):
    def meta():
        torch.manual_seed(0)
        with torch.device("meta"):
            return Transformer()

    expected = weights(rt, rt.prepare(meta(), plan="whole"))
    assert_same(weights(rt, rt.prepare(meta(), plan=PLAN)), expected, atol=0)


@ranks.case(each=on(TENSOR, HYBRID, BOTH))
def test_evaluation_has_each_sample_once(rt):
    model, plan = build("Llama")
    data, expected = texts(5), model(texts(5).tensors[0]).logits
    generated = [model.generate(data.tensors[0][:2], max_new_tokens=3, num_beams=beams) for beams in (1, 2)]
    model, loader = rt.prepare(model, DataLoader(data, 2), plan=plan)
    with torch.no_grad():
        assert_same(torch.cat([rt.gather_samples(model(x).logits) for x, _ in loader]), expected)
    assert rt.all_reduce(1, group=rt.data_group) == rt.data_world_size
    assert_same([model.generate(data.tensors[0][:2], max_new_tokens=3, num_beams=beams) for beams in (1, 2)], generated)


@ranks.case(each=on(BOTH))
def test_a_rank_holds_about_a_quarter_of_the_blocks(rt):
    model, plan = build("hand-written", width=64)
    whole = 3 * sum(each.nbytes for each in model.layers.parameters())
    state = prepared(rt, model, plan, adamw)
    train(rt, state, until=2)
    held = [*model.layers.parameters()]
    held += [state["optimizer"].state[each][key] for each in held for key in ("exp_avg", "exp_avg_sq")]
    assert sum(each.to_local().untyped_storage().nbytes() for each in held) <= 0.3 * whole


@ranks.case(each=on(BOTH, COPIES, "replicate=-1"), seed=0)
def test_a_tensor_group_shares_its_batch_and_its_random_stream(rt):
    size = rt.strategy.config.mesh["tensor"]
    assert (rt.data_rank, rt.data_world_size) == (rt.global_rank // size, rt.world_size // size)
    assert rt.mesh.mesh_dim_names == ("replicate", "shard", "expert", "context", "tensor")
    assert rt.strategy.name == ("fsdp" if size > 1 else "ddp")
    first = next(iter(rt.prepare(DataLoader(range(100), 3, shuffle=True))))
    for rows in rt.all_gather([first, torch.rand(3)]):
        groups = rows.view(rt.data_world_size, size, 3)
        assert (groups == groups[:, :1]).all()
        assert len(groups[:, 0].unique()) == 3 * rt.data_world_size


class Odd(nn.Module):
    """What a script may do between a column and a row layer. With local tensors, each would be wrong or fail."""

    def __init__(self, how):
        super().__init__()
        self.up, self.down, self.how = nn.Linear(4, 24), nn.Linear(8, 1), how
        self.gain, self.norm, self.conv = nn.Parameter(torch.rand(8)), nn.LayerNorm(24), nn.Conv1d(3, 1, 1)

    def forward(self, x):
        return self.down(BETWEEN[self.how](self, self.up(x)))


def written_to(tensor):
    tensor[:, 3] = 1
    tensor += tensor.detach().sum()
    plain = torch.zeros(len(tensor), 8, dtype=tensor.dtype)
    plain += tensor[:, 8:16]
    return plain.tanh()


def through_a_view(write):
    def between(self, hidden):
        early = hidden[:, 2:10]
        write(hidden)
        return (hidden.view(-1, 8, 3).sum(-1) * early).tanh()

    return between


WRITES = {
    "slice": lambda h: h[:, :4].mul_(2),
    "slice of a slice": lambda h: h[:, :14][0].fill_(1),
    "a head": lambda h: h.view(-1, 4, 6)[:, 0].zero_(),
    "narrow": lambda h: h.narrow(1, 8, 8).copy_(h[:, :8] * 2),
    "inplace=": lambda h: F.relu(h[:, :8], inplace=True),
    "all of it": lambda h: h.mul_(2),
    "a row": lambda h: h[0].mul_(2),
}


def attended(tensor):
    q, k, v = tensor.view(-1, 2, 3, 2, 2).unbind(2)
    return (torch.einsum("bhtd,bhsd->bhts", q, k).softmax(-1) @ v).flatten(1)


BETWEEN = {
    "fused": lambda self, h: (lambda q, k, v: q * k.tanh() + v)(*h.chunk(3, -1)),
    "norm": lambda self, h: self.norm(h)[:, :8] * self.gain,
    "softmax": lambda self, h: h.softmax(-1).view(-1, 8, 3).sum(-1) + h.mean(),
    "uneven heads": lambda self, h: self.conv(h.view(-1, 3, 8)).squeeze(1),
    "sorted": lambda self, h: h.sort(-1).values.cumsum(-1)[:, ::3],
    "writes": lambda self, h: written_to(h),
    "einsum": lambda self, h: attended(h),
    **{name: through_a_view(write) for name, write in WRITES.items()},
    "cloned": lambda self, h: h[:, :8].clone().mul_(2) + h.clone().mul_(2).view(-1, 8, 3).sum(-1),
}


@ranks.case(sizes=(2,), each=on(TENSOR))
def test_a_write_to_one_head_of_a_split_tensor_is_refused(rt):
    with pytest.raises(core.CoreError, match=r"output of up.*writes to one of the two in place"):
        assert_parity(rt, Odd("a head").double(), plan={"up": "column", "down": "row"})


@ranks.case(sizes=(2,), each=on(TENSOR, how=[how for how in BETWEEN if how != "a head"]))
def test_whatever_happens_between_column_and_row_is_right(rt, how):
    torch.manual_seed(0)
    assert_parity(rt, Odd(how).double(), plan={"up": "column", "down": "row"})


STYLES = {
    "column alone": {"0": "column"},
    "row alone": {"2": "row"},
    "the wrong way round": {"0": "row"},
    "torch's": {"0": ColwiseParallel(), "2": RowwiseParallel()},
    "as typed": {" 0": "Column ", "[02]": "ROW", "0": "whole"},
}


@ranks.case(each=on(TENSOR, BOTH, plan=STYLES))
def test_any_plan_gives_the_same_result(rt, plan):
    assert_parity(rt, mlp(), plan=STYLES[plan])


@ranks.case(each=on(TENSOR, BOTH))
def test_dropout_on_split_tensors_is_independent_and_replayed_by_a_checkpoint(rt):
    class Noisy(nn.Sequential):
        def forward(self, x):
            hidden = F.dropout(self[0](x) * 0 + 1, 0.5)
            self.mask = hidden.full_tensor().detach()
            return self[1](hidden)

    model = rt.prepare(Noisy(nn.Linear(4, 200), nn.Linear(200, 1)), plan={"0": "column", "1": "row"})
    output = checkpoint(model, torch.ones(5, 4), use_reentrant=False)
    first, second = (mask := model.mask).chunk(2, 1)
    assert 0.4 < (first == second).float().mean() < 0.6
    assert 0.9 < mask.mean() < 1.1
    rt.backward(output.sum())
    mean = rt.all_reduce(mask.sum(0), "mean", rt.data_group)
    assert_same(model[1].weight.grad.full_tensor()[0], mean, atol=1e-5)


class Recomputing(nn.Module):
    """It checkpoints a method of its own, with dropout between the column and the row layer."""

    def __init__(self, reentrant, part):
        super().__init__()
        self.up, self.down, self.reentrant, self.part = nn.Linear(4, 16), nn.Linear(16, 4), reentrant, part
        self.gain = nn.Parameter(torch.rand(16))

    def rest(self, hidden):
        heads = F.dropout(hidden.tanh() * self.gain, 0.3).view(1, -1, 2, 8).transpose(1, 2)
        return self.down(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).transpose(1, 2).flatten(2))

    def forward(self, x):
        if self.reentrant is None:
            return self.rest(self.up(x))[0]
        if self.part == "rest":
            return checkpoint(self.rest, self.up(x), use_reentrant=self.reentrant)[0]
        return checkpoint(lambda x: self.rest(self.up(x)), x, use_reentrant=self.reentrant)[0]


@ranks.case(
    each=[each | {"part": part} for each in on(TENSOR, BOTH, reentrant=[False, True]) for part in ("all", "rest")]
)
def test_a_checkpoint_inside_a_block_leaves_the_gradients_as_they_are(rt, reentrant, part):
    def gradients(reentrant):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), Recomputing(reentrant, part), Recomputing(reentrant, part)).double()
        model = rt.prepare(model, plan={"[12].up": "column", "[12].down": "row"})
        torch.manual_seed(1)
        rt.backward(model(regression(6, rt.data_rank).tensors[0]).square().mean())
        return whole({name: each.grad for name, each in model.named_parameters()})

    assert_same(gradients(reentrant), gradients(None))


@ranks.case(each=on(TENSOR, BOTH, kind=["Llama", "hand-written"]))
def test_a_plan_reaches_the_layers_inside_checkpoint_wrapper(rt, kind):
    def count_split(model):
        meshes = [getattr(each, "device_mesh", None) for each in model.parameters()]
        return sum("tensor" in mesh.mesh_dim_names for mesh in meshes if mesh)

    model, plan = build(kind)
    expected = count_split(rt.prepare(deepcopy(model), plan=plan))
    layers = getattr(model, "model", model).layers
    for at, layer in enumerate(layers):
        layers[at] = checkpoint_wrapper(layer)
    assert count_split(assert_trains_alike(rt, model, plan)["model"]) == expected >= 16


@ranks.case(sizes=(2,), each=on(TENSOR))
def test_a_word_beyond_a_split_vocabulary_raises(rt):
    model = rt.prepare(nn.Sequential(nn.Embedding(6, 2)), plan={"0": "row"})
    for word in (-1, 6):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(torch.tensor([word]))


@ranks.case(sizes=(2,), each=on(TENSOR))
def test_a_seed_for_each_rank_does_not_part_a_tensor_group(rt):
    torch.manual_seed(rt.global_rank)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    model, optimizer = rt.prepare(model, adamw(model.parameters()), plan={"2": "column", "4": "row"})
    for _ in range(4):
        rt.backward(model(torch.ones(2, 4)).mean())
        rt.optimizer_step(optimizer)
        torch.rand(rt.global_rank)
    assert torch.equal(*rt.all_gather(model[0].weight.detach()))


@ranks.case(sizes=(2,), each=on(TENSOR))
def test_what_would_be_wrong_in_a_tensor_group_is_named(rt):
    model = rt.prepare(mlp(), plan=MLP)
    with pytest.raises(core.CoreError, match=r"Ranks 0, 1 .* different inputs.*rt.data_rank"):
        model(regression(4).tensors[0][rt.global_rank :: rt.world_size])
    for repeats_samples in (lambda: rt.all_reduce(1), lambda: rt.all_gather(torch.ones(1), cat_dim=0)):
        with pytest.raises(core.CoreError, match=r"each sample 2 times.*group=rt.data_group"):
            repeats_samples()
    assert rt.all_reduce(1, group=rt.new_group(range(rt.world_size))) == 2
    with told() as messages:
        rt.prepare(mlp())
        tied = rt.prepare(Transformer(), plan={"head": "column"})
    assert tied.head.weight is tied.embed.weight
    expected = ["no plan for the mesh's tensor axis", "embed and head share a weight"]
    assert all(words in each for words, each in zip(expected * rt.is_global_zero, messages, strict=True))


@ranks.case(each=on(TENSOR, BOTH))
def test_a_whole_weight_between_torchs_own_styles_is_found_out(rt):
    model = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 1)).double()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1), plan=STYLES["torch's"])
    rt.backward(model(regression(4).tensors[0]).mean())
    with pytest.raises(core.CoreError, match=r"Sequential.1.weight.*ParallelStyle"):
        rt.optimizer_step(optimizer)


@ranks.case(sizes=(4,), each=on("tensor=4"))
def test_a_plan_that_does_not_fit_is_refused_before_anything_changes(rt):
    for model, plan, message in [
        (
            build("Llama")[0],
            None,
            r"tensor=4 does not divide the 2 head.* of model.layers.0.self_attn.k_proj.*: 1, 2\.",
        ),
        (Transformer(), PLAN, r"34 columns of layers.0.up.*: 1, 2\."),
        (Transformer(), {"layers.*.upp": "column"}, r"matches no module of Transformer. Did you mean 'layers.\*.up'"),
        (Transformer(), {"attention.q": "column"}, r"Did you mean 'layers.\*.attention.q'"),
        (Transformer(), {"layers.*.up": "colwise"}, "Did you mean 'column'"),
        (Transformer(), {"layers.*.norm": "row"}, "is a LayerNorm"),
        (Transformer(), {"head": ColwiseParallel}, "an instance of torch's ParallelStyle"),
        (Transformer(), "column", "Give 'whole', or a map"),
    ]:
        before = list(model.parameters())
        with pytest.raises(core.CoreError, match=message):
            rt.prepare(model, plan=plan)
        assert list(map(id, model.parameters())) == list(map(id, before))


@ranks.case(sizes=(2,), each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_a_map_is_ignored_without_a_tensor_axis(rt):
    assert rt.mesh is None
    assert_parity(rt, mlp(), plan={"no.such.layer": "column"})


@ranks.case(each=on(TENSOR, BOTH))
def test_a_compiled_model_trains(rt):
    model, plan = build("hand-written", depth=1)
    expected, _ = train_plainly(model)
    state = prepared(rt, torch.compile(model, backend="aot_eager"), plan)
    train(rt, state)
    assert_same(weights(rt, rt.unwrap(state["model"])), expected)


@ranks.case(sizes=(2,))
def test_runtimes_in_a_row_leave_no_threads_behind(rt):
    threads = []
    for mesh in ("shard=2", TENSOR) * 3:
        with core.Runtime(mesh=mesh) as inner:
            assert_parity(inner, mlp(), epochs=1, plan=MLP)
        del inner
        gc.collect()
        threads.append(psutil.Process().num_threads())
    assert threads[-1] <= threads[1] + 2, threads


@ranks.case(each=on(TENSOR, "shard=2", BOTH))
def test_a_write_to_a_slice_of_a_weight_is_kept(rt):
    model, reference = rt.prepare(mlp(), plan=MLP), mlp()
    for each in (model, reference):
        with torch.no_grad():
            each[0].weight[0].zero_()
            each[0].weight[2] = 3
            each[0].weight[3:7][1].fill_(5)
            each[0].weight[6:].clone().zero_()
            nn.init.ones_(each[2].weight[:, 2:6])
            nn.init.constant_(each[0].bias.chunk(4)[1], 7)
        each[0].bias.data[5].mul_(2)
    assert_same(weights(rt, model), reference.state_dict(), atol=0)


@ranks.case(each=on(TENSOR, plan=["column alone", "torch's"]))
def test_a_double_backward_through_a_split_layer_is_refused(rt, plan):
    split, critic = rt.prepare(mlp(), plan=STYLES[plan]), rt.prepare(nn.Linear(1, 1).double(), plan="whole")
    between = split(x := torch.ones(4, dtype=torch.float64, requires_grad=True))
    assert_same(torch.autograd.grad(critic(between), between, create_graph=True)[0], critic.weight[0])
    with pytest.raises(core.CoreError, match=r"create_graph=True.*plan='whole'"):
        torch.autograd.grad(between, x, create_graph=True)
    with pytest.raises(core.CoreError, match="prepared with another plan"):
        rt.prepare(split, plan="whole")


@ranks.case(each=on(TENSOR))
def test_torchs_encoder_evaluates_with_padding_and_a_tied_bias_keeps_its_layers_whole(rt):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).double().eval()
    x, padding = torch.randn(2, 3, 8).double(), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        model = rt.prepare(model, plan={"layers.*.linear1": "column", "layers.*.linear2": "row"})
        assert_same(model(x, src_key_padding_mask=padding)[~padding], expected[~padding])
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight, model.bias = model[0].weight, model[1].bias
    with told():
        assert type(rt.prepare(model, plan={"0": "row", "1": "column"})[0].weight) is nn.Parameter


@ranks.case(each=on(TENSOR))
def test_a_method_may_run_layers_in_torchs_own_styles(rt):
    class Predicting(nn.Sequential):
        def predict(self, x):
            return self(x).tanh()

    x = regression(3).tensors[0]
    assert_same(rt.prepare(Predicting(*mlp()), plan=STYLES["torch's"]).predict(x), mlp()(x).tanh())
