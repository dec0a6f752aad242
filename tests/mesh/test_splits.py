"""Any function on a split tensor gives what it gives on the whole one, and so does its gradient."""

import random
from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_same, gathers, on, shared_folder, told, whole
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import core

ranks = Ranks(2, 3, 4, slow=[4])
MESHES = ("context=3", "tensor=2", "context=2,tensor=2")
LABELS = (torch.arange(14) * 5 % 12).masked_fill(torch.arange(14) % 4 == 1, -100).view(2, 7)
KEPT, WEIGHTS = LABELS != -100, torch.linspace(0.5, 2, 12).double()


class Source(nn.Module):
    """Its output of the shape (2, 7, 12) is split along the sequence, the width, or both. `then` uses it."""

    def __init__(self):
        super().__init__()
        self.gain, self.matrix = nn.Parameter(torch.rand(12)), nn.Parameter(torch.randn(12, 12))
        self.scalar = nn.Parameter(torch.tensor(0.7))  # a strategy leaves this one whole
        self.embed, self.head = nn.Embedding(9, 3), nn.Linear(3, 12)

    def forward(self, words, outside, then):
        return then(self.head(self.embed(words) * outside), self)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x, gain)
        return x**3 * gain

    @staticmethod
    def backward(context, gradient):
        x, gain = context.saved_tensors
        return 3 * gradient * x**2 * gain, (gradient * x**3).sum((0, 1))


def heads(x, count=6):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(x, queries=6, keys=6, **options):
    key = heads(x.sin(), queries).unflatten(1, (keys, -1)).mean(2) if keys != queries else heads(x.sin(), queries)
    return F.scaled_dot_product_attention(heads(x, queries), key, key.cos(), enable_gqa=keys != queries, **options)


def written(write):
    def then(x, model):
        x = x * 1
        early = x[:, 1:6]
        write(x)
        return Cube.apply(early, model.gain).sum() + x.sin().sum()

    return then


def written_after(copy):
    """Write to what is a copy in one process, although a rank's part of it may need none."""

    def then(x, model):
        x = x * 1
        return copy(x[:, :-1, :-1]).div_(2).sum() + copy(x[:, :2, :4]).div_(2).sum() + x.sin().sum()

    return then


def hooked(x, model):
    y = x.sin()
    z = y * 2
    y.register_hook(lambda gradient: gradient * gradient.sum())
    return z


def buffered(x, model):
    buffer = x[None].new_empty(3, 2, 7, 12)
    buffer[:1].copy_(x)
    buffer[1:, ...] = x.sin() * model.gain
    buffer[2:, 1:] = 4
    return buffer


def flat_loss(**options):
    return lambda x, m: F.cross_entropy(x.view(-1, 12), LABELS.view(-1), **options)


# No axis may gather for these.
ON_PARTS = {
    "pointwise": lambda x, m: (2 - F.gelu(x)) * m.gain / (1 + m.scalar) + torch.where(x > 0, x, 0.1 * x).double(),
    "broadcast": lambda x, m: x[None] * m.matrix[:7] + torch.arange(7)[:, None] + x.mean(0).exp(),
    "masked": lambda x, m: x.masked_fill(KEPT[..., None], 1).clamp(-1, 1).type_as(x),
    "reshape": lambda x, m: x.reshape(14, 6, 2).unsqueeze(0).flatten(2).view(2, 7, -1),
    "permute": lambda x, m: x.permute(2, 0, 1).mT.movedim(0, 1).contiguous()[..., 0].T,
    "expand": lambda x, m: x[:1].expand(3, 2, -1, -1).repeat(2, 1, 1, 1),
    "slices": lambda x, m: x[1, 1:-1, 1:] * x[0, 1:-1, 1:].narrow(0, 0, 5),
    "steps": lambda x, m: x[:, ::2, 1::3],
    "join": lambda x, m: torch.cat([x, x.cos(), torch.zeros(0)]) * torch.stack(x.unbind(), 0).repeat(2, 1, 1),
    "sums": lambda x, m: x.sum() + x.mean(1).sum(1, keepdim=True) + x.sum((0, 2)).square().mean(),
    "softmax": lambda x, m: x.softmax(-1) + F.log_softmax(x, dim=1) + x.logsumexp(2, True),
    "pick": lambda x, m: x.log_softmax(-1).gather(-1, LABELS.clamp(min=0)[..., None]) * x.argmax(-1, True),
    "products": lambda x, m: F.linear(x, m.matrix) + x @ m.matrix.T + torch.einsum("...i,ij->...j", x, m.matrix),
    "eager attention": lambda x, m: (heads(x) @ heads(x).mT + m.matrix[:7, :7]).softmax(-1) @ heads(x.cos()),
    "attention": lambda x, m: attend(x, is_causal=True),
    "uneven heads": lambda x, m: attend(x, 4, 4, attn_mask=m.matrix[:7, :7] * m.gain[:4, None, None]),
    "few heads": lambda x, m: attend(x, 2, 2, is_causal=True) + attend(x, 2, 2, attn_mask=KEPT[:, None, None]),
    "grouped heads": lambda x, m: attend(x, 12, 2, is_causal=True),
    "mean loss": flat_loss(),
    "summed loss": flat_loss(reduction="sum", weight=WEIGHTS),
    "each loss": flat_loss(reduction="none", label_smoothing=0.1),
    "weighted loss": flat_loss(weight=WEIGHTS, label_smoothing=0.2),
    "shifted loss": lambda x, m: F.cross_entropy(x[:, :-1].transpose(1, 2), LABELS[:, 1:]),
    "soft loss": lambda x, m: F.cross_entropy(x.flatten(0, 1), x.detach().cos().softmax(-1).flatten(0, 1)),
    "other losses": lambda x, m: F.mse_loss(x, x.sin()) + F.kl_div(x, x.sigmoid(), reduction="batchmean"),
    "custom function": lambda x, m: Cube.apply(x, m.gain),
    "checkpoints": lambda x, m: sum(checkpoint(attend, x, use_reentrant=each) for each in (True, False)),
    "hook": hooked,
    "buffer": buffered,
    "complex": lambda x, m: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (6, 2))) * (1 + 2j)),
    "write": written(lambda x: x.mul_(x.detach().cos())),
    "write to a view": written(lambda x: F.relu(x[0], inplace=True)),
}
GATHERED = {
    "norms": lambda x, m: F.layer_norm(x, (12,), m.gain) + F.rms_norm(x, (7, 12)) + F.normalize(x, dim=1),
    "along": lambda x, m: x.cumsum(1) + x.sort(-1).values + x.flip(0, 1) + x.roll(1) + x.tril() + x.roll(2, 1),
    "reductions": lambda x, m: x.max(1).values.sum() + x.amax(2).sum() + x.norm(2, 1).sum() + x.var() + x.max(),
    "select": lambda x, m: x[:, -1] * x.select(1, 0) + x[..., 3].sum() + x[:, -1:, :2].sum(),
    "index": lambda x, m: x[KEPT].sum(0) + x[[1, 0], 2].sum(0) + x[:, torch.tensor([1, 1])].sum((0, 1)),
    "chunks": lambda x, m: torch.cat([a * b for a, b in [x.chunk(2, -1)]] + list(x.split([5, 7], 2)), -1),
    "neighbours": lambda x, m: x[:, 1:, 1:] - x[:, :-1, :-1],
    "convolution": lambda x, m: F.conv1d(F.pad(x.mT, (2, 0)), m.matrix[:, :3, None].mT.expand(12, 12, 3)),
    "flat": lambda x, m: x.view(-1)[::5].sum() + x.reshape(8, 21).sum(0),
    "to a plain tensor": lambda x, m: torch.zeros(2, 7, 12).double().add_(x).index_add_(1, torch.arange(7), x),
    "index_add_": written(lambda x: x.index_add_(1, torch.tensor([0, 6, 3]), x[:, :3].detach().cos())),
    "setitem": written(lambda x: x.__setitem__((slice(None), 3), 1)),
    "write to a slice": written(lambda x: x[:, :3, :5].mul_(3)),
    **{name: written_after(getattr(torch.Tensor, name)) for name in ("contiguous", "flatten")},
    "reshape": written_after(lambda x: x.reshape(-1, x.size(-1))),
    "out=": lambda x, m: x * torch.add(x.detach(), 1, out=torch.empty_like(x)),
    "new": lambda x, m: x.new_ones(2, 1, 1) * x + x.new_tensor(x.sum().item()) + torch.tensor(x.tolist()),
}


def prepared_source(rt):
    torch.manual_seed(0)
    reference = Source().double()
    return rt.prepare(deepcopy(reference), plan={"embed": "sequence", "head": "column"}), reference


def outcome(model, then, backward):
    """Return a function's result, the weights' gradients, and that of an input."""
    model.zero_grad()
    outside = torch.linspace(1, 2, 3).double().requires_grad_()
    result = model(torch.arange(14).view(2, 7) % 9, outside, then)
    backward((result * torch.arange(result.numel()).view(result.shape).cos()).sum())
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return whole({"result": result.detach(), "input": outside.grad, **gradients})


def assert_alike(rt, model, reference, then, name):
    try:
        ours, theirs = outcome(model, then, rt.backward), outcome(reference, then, torch.Tensor.backward)
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    except Exception as error:
        raise AssertionError(f"{name}: {error}") from error


@ranks.case(each=on(*MESHES))
def test_each_rule_equals_the_function_on_the_whole_tensor_and_gathers_nothing(rt):
    model, reference = prepared_source(rt)
    for name, then in ON_PARTS.items():
        with gathers() as logged:
            assert_alike(rt, model, reference, then, name)
        # A custom function's gradient for a weight may be split, and `fully_shard` gets it gathered.
        assert not [each for each in logged if not each.startswith("chunk_cat")], (name, logged)


@ranks.case(each=on(*MESHES))
def test_a_function_without_a_rule_gets_the_gathered_tensor_and_may_write_to_it(rt):
    model, reference = prepared_source(rt)
    for name, then in GATHERED.items():
        assert_alike(rt, model, reference, then, name)


def drawn_step(draw, x):
    """Draw one function that fits the shape of `x`."""
    dim, other = draw.randrange(x.dim()), draw.randrange(x.dim())
    size, at = x.size(dim), [slice(None)] * dim
    factor, start = draw.choice([each for each in range(1, size + 1) if size % each == 0]), draw.randrange(size)
    cut = slice(start, draw.randint(start + 1, size), draw.randint(1, 2))
    return draw.choice(
        [
            lambda x: x.transpose(dim, other),
            lambda x: x.unflatten(dim, (factor, -1)),
            lambda x: x.flatten(min(dim, other), max(dim, other)),
            lambda x: x[(*at, cut)],
            lambda x: x[(*at, start, None)],
            lambda x: x + x.sum(dim, True).sin(),
            lambda x: x.softmax(dim) * 3,
            lambda x: x.cumsum(dim).sin(),
            lambda x: torch.cat([x, x.cos()], dim),
            lambda x: x * x.flip(dim),
            lambda x: x.unsqueeze(-1) @ x.unsqueeze(-2)[..., :2],
            lambda x: x.clone().mul_(x.detach().amax(dim, True)),
            lambda x: x.chunk(2, dim)[-1],
            lambda x: (copy := x * 1)[(*at, cut)].contiguous().mul_(2).sum() + copy,
        ]
    )


@ranks.case(each=on(*MESHES))
def test_drawn_chains_of_functions(rt):
    model, reference = prepared_source(rt)
    for seed in range(60):

        def then(x, model, seed=seed):
            draw = random.Random(seed)
            for _ in range(6):
                x = drawn_step(draw, x)(x)
            return x

        assert_alike(rt, model, reference, then, f"seed {seed}")


def split_output(rt):
    model, reference = prepared_source(rt)
    return [each(torch.arange(14).view(2, 7) % 9, 1, lambda x, _: x * 1) for each in (model, reference)]


@ranks.case(sizes=(2,), each=on("context=2", "tensor=2"))
def test_autograd_gives_the_whole_gradient_of_a_split_tensor(rt):
    found = []
    for output in split_output(rt):
        later, leaf = output.sin(), output.detach().requires_grad_()
        later.retain_grad()
        loss = (later * leaf).square().sum()
        asked = torch.autograd.grad(loss, [output, later, leaf], retain_graph=True)
        later.backward(torch.ones_like(later), inputs=[later], retain_graph=True)
        loss.backward(inputs=[leaf])
        found.append(whole(dict(enumerate([*asked, later.grad, leaf.grad]))))
    assert_same(*found)


@ranks.case(sizes=(2,), each=on("context=2", "tensor=2"))
def test_the_runtimes_collectives_take_a_split_tensor(rt):
    ours, theirs = split_output(rt)
    theirs = theirs.detach()
    found = [
        rt.all_gather(ours)[1],
        rt.all_reduce(ours, "max"),
        rt.broadcast({"a": ours})["a"],
        rt.gather_samples(ours),
        rt.mean(ours),
    ]
    assert_same(whole(dict(enumerate(found))), dict.fromkeys(range(5), theirs))
    with shared_folder(rt) as folder:
        rt.save(folder, {"kept": [ours.detach()]})
        rt.load(folder, state := {"kept": None})
    assert_same(state["kept"], [theirs])
    assert_same(torch.from_numpy(ours.detach().cpu().numpy()), theirs)
    assert_same(deepcopy(ours.detach()), theirs)
    assert "(2, 7, 12)" in repr(ours)


@ranks.case(sizes=(2,), each=on("context=2"))
def test_a_write_that_a_copy_would_miss_is_refused(rt):
    for write in (lambda x, row: row.zero_(), lambda x, row: x.mul_(2)):
        x = split_output(rt)[0]
        with pytest.raises(core.CoreError, match=r"output of embed.*writes to one of the two in place"):  # noqa: PT012
            write(x, x.diagonal(0, 0, 1))
            x.sum()
    with pytest.raises(core.CoreError, match="changes the shape"):
        split_output(rt)[0].transpose_(0, 1)


@ranks.case(sizes=(2,), each=on("context=2", "tensor=2"))
def test_a_label_beyond_the_classes_raises(rt):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        F.cross_entropy(split_output(rt)[0].flatten(0, 1), torch.full((14,), 12))


@ranks.case(sizes=(2,), each=on("context=2"))
def test_one_warning_names_the_layer_that_gathers_much(rt):
    class Scan(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    model = rt.prepare(nn.Sequential(nn.Embedding(4, 64), Scan(64, 64), Scan(64, 64)), plan={"0": "sequence"})
    with told() as messages:
        model(torch.zeros(1, 8, dtype=torch.long))
        assert not messages
        model(torch.zeros(1, 4096, dtype=torch.long))
    assert len(messages) == rt.is_global_zero
    assert all("cumsum in 1 gets a tensor that is split along the context axis" in each for each in messages)


@ranks.case(sizes=(2,), each=on("tensor=2"))
def test_the_log_names_a_fused_layer_whose_output_is_gathered(rt):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.c_attn, self.c_proj = nn.Linear(12, 36), nn.Linear(12, 12)

        def forward(self, x):
            mixed = F.scaled_dot_product_attention(*map(heads, self.c_attn(x).split(12, 2)), is_causal=True)
            return self.c_proj(mixed.transpose(1, 2).flatten(2))

    model = rt.prepare(nn.Sequential(Attention()), plan={"0.c_attn": "column", "0.c_proj": "row"})
    with gathers() as logged:
        model(torch.ones(1, 3, 12))
    assert logged
    assert all("0.c_attn" in each for each in logged)


def use_on_rank_zero(rt, steps_before):
    model, _ = prepared_source(rt)
    for step in range(steps_before + 2):
        output = model(torch.arange(14).view(2, 7) % 9, 1, lambda x, _: x)
        rt.backward(output.square().mean())
        if rt.is_global_zero and step == steps_before:
            print(output.mean().item() if steps_before % 2 else output.argmax(-1).tolist())


@pytest.mark.fsdp
@pytest.mark.parametrize(("mesh", "steps_before"), [("context=2", 0), ("tensor=2", 4), ("tensor=2", 3)])
def test_a_rank_that_reads_a_split_output_alone_is_stopped(mesh, steps_before):
    with pytest.raises(core.CoreError, match=r"Only some ranks use an output.*full_tensor"):
        core.launch(use_on_rank_zero, steps_before, mesh=mesh, timeout=60)
