"""`recompute` saves memory, and gives what plain PyTorch gives without it."""

import copy
import gc
import itertools
import pickle
import random
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import Ranks, assert_parity, assert_same, regression, told, whole
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from transformer import from_transformers

import core

ranks = Ranks(2, defaults={"recompute": True})
STRATEGIES = [{"strategy": "ddp"}, {"strategy": "fsdp"}]
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
PENALTIES = []


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu", recompute=True) as runtime:
        yield runtime


class Block(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), *middle, nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x):
        return x + self.layers(x)


def stack(make=Block):
    torch.manual_seed(0)
    return nn.Sequential(*(make() for _ in range(3)), nn.Linear(4, 1)).double()


def seed_all():
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(1)


def backward(model):
    model(X).square().mean().backward()


def outcome(model, program):
    seed_all()
    results = [program(model) for _ in range(2)]
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return results, gradients, model.state_dict(), random.random(), numpy.random.rand(), torch.rand(1)


def assert_as_plain(rt, make, program=backward, change=lambda model: model, atol=1e-12):
    """Run a program twice on each of two equal models, and compare all that it leaves behind."""
    assert_same(outcome(change(rt.prepare(make())), program), outcome(make(), program), atol)


def saved_bytes(model, *inputs):
    """Measure the memory that is still held when the forward has ended."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = model(*inputs)
    assert result.requires_grad
    return sum(each.self_cpu_memory_usage for each in profile.events())


def test_only_the_inputs_of_the_blocks_are_kept(rt):
    x, model = X.repeat(100, 1), rt.prepare(stack())
    assert saved_bytes(stack(), x) > 3 * 8 * x.nbytes
    for each in (model, copy.deepcopy(model), rt.prepare(model)):
        assert saved_bytes(each, x) < 5 * x.nbytes
    assert list(model.state_dict()) == list(stack().state_dict())
    pickled = pickle.dumps(model)
    assert b"core._" not in pickled
    rt.close()
    for each in (model, pickle.loads(pickled)):
        assert saved_bytes(each, x) > 3 * 8 * x.nbytes


def test_a_block_runs_twice_however_often_it_is_prepared_and_a_copy_runs_its_own_weights(rt):
    model, runs = stack(), itertools.count()
    model[0].layers.register_forward_hook(lambda _, x, y: y + 0 * next(runs))
    backward(twin := copy.deepcopy(rt.prepare(rt.prepare(model))))
    assert next(runs) == 2
    assert all(each.grad is None for each in model.parameters())
    assert all(each.grad is not None for each in twin.parameters())
    with torch.no_grad():
        model(X)
    assert next(runs) == 4


class Meter:
    def __init__(self):
        self.values = []

    def note(self, module, inputs, output):
        self.values.append(output.sum().item())


class Stateful(Block):
    """Reads and changes every kind of state."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(32, momentum=None), nn.Dropout(0.3))
        nn.utils.parametrizations.spectral_norm(self.layers[0])
        self.register_buffer("large", torch.ones(2**18))
        self.calls, self.meter, self.generator = 0, Meter(), torch.Generator().manual_seed(0)
        self.rng, self.total = numpy.random.default_rng(0), torch.zeros(2)
        self.layers.register_forward_hook(self.meter.note)

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.large.data.mul_(0.9)
        noise = random.random() + numpy.random.rand() + self.rng.random() + torch.rand(4, generator=self.generator)
        x = super().forward((x * noise * self.total[0].item() * self.large[0].item()).sin()) / self.calls
        self.aux_loss = x.square().mean() * len(self.meter.values)
        PENALTIES.append(x.cos().mean())
        return x


def test_the_second_run_sees_the_old_state_and_changes_none(rt):
    def program(model):
        features = []
        with model.train()[1].layers[1].register_forward_hook(lambda _, x, y: features.append(y) or y * 2):
            loss = model(X).mean() + model(X * 2).mean()
        losses = [each.aux_loss for each in model[:3]]
        loss = loss + sum(losses) + sum(PENALTIES) + features[0].square().mean()
        PENALTIES.clear()
        model.eval()
        loss.backward(retain_graph=True)
        loss.backward()
        assert all(each.aux_loss is old and not each.training for each, old in zip(model, losses, strict=False))
        return [(each.calls, each.meter.values[:], each.total + 0) for each in model[:3]], len(PENALTIES), len(features)

    assert_as_plain(rt, lambda: stack(Stateful), program)


class Dense(nn.Linear):
    def forward(self, earlier, *, notes):
        notes.loss += (result := super().forward(sum(earlier)).tanh() * len(earlier)).mean().square()
        earlier.append(result)


def test_arguments_that_the_blocks_change(rt):
    def program(model):
        earlier, notes = [X], SimpleNamespace(loss=torch.zeros((), dtype=torch.float64))
        for block in model[:3]:
            block(earlier, notes=notes)
        (earlier[-1].mean() + notes.loss).backward()
        return earlier, notes.loss

    assert_as_plain(rt, lambda: stack(lambda: Dense(4, 4)), program)


def penalized(model):
    (slope,) = torch.autograd.grad(model(x := X.clone().requires_grad_()).sum(), x, create_graph=True)
    slope.square().mean().backward()


def frozen_meanwhile(model):
    loss = model.requires_grad_(False)(x := X.clone().requires_grad_()).sum()
    model.requires_grad_(True)
    loss.backward()
    return x.grad


def with_other_weights(model):
    weights = {name: each * 2 for name, each in model.named_parameters()}
    torch.func.functional_call(model, weights, X).square().mean().backward()


def transformed(model):
    return torch.func.grad(lambda x: model(x).sum())(X)


@pytest.mark.parametrize("program", [penalized, frozen_meanwhile, with_other_weights, transformed])
def test_other_kinds_of_backward(rt, program):
    assert_as_plain(rt, stack, program)


def test_blocks_that_are_lazy_or_checkpointed_already(rt):
    assert_as_plain(rt, lambda: stack(lambda: checkpoint_wrapper(Block(nn.Dropout()))))
    assert_as_plain(rt, lambda: stack(lambda: Block(nn.LazyBatchNorm1d())))


def test_no_graph_outlives_its_use(rt):
    class Keeps(Block):
        def forward(self, x, cache):
            self.unused = [x.exp()]
            cache.append(result := super().forward(x))
            return result

    block, first = rt.prepare(stack(Keeps))[0], X.clone().requires_grad_()
    block(first, [])
    watched, first = weakref.ref(first), None
    for _ in range(2):
        block(X.clone().requires_grad_(), [])
    gc.collect()
    assert watched() is None


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= 0.5
        return super().forward(x)


class Uncopyable:
    def __reduce__(self):
        raise TypeError("no copies")


class Attends(nn.Linear):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*[super().forward(x)[None, None]] * 3)[0, 0]


def test_what_cannot_run_again_stops_with_the_cure(rt):
    with pytest.raises(core.CoreError, match=r"writes in place to an input of shape \(6, 4\).*inplace=False"):
        rt.prepare(stack(lambda: nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 4))))(X.clone())
    with pytest.raises(core.CoreError, match=r"Masked writes to one of its parameters.*buffer"):
        rt.prepare(stack(lambda: Masked(4, 4)))(X)
    model = rt.prepare(stack())
    for written, words in ((x := X.clone(), "an input"), (model[0].layers[0].bias, "a weight")):
        loss = model(x).sum()
        written.detach().add_(1)
        with pytest.raises(core.CoreError, match=f"Block has read {words} .* before the backward"):
            rt.backward(loss)
    model[0].helper = Uncopyable()
    with pytest.raises(core.CoreError, match=r"cannot be copied \(TypeError: no copies\)"):
        model(X)
    with sdpa_kernel(SDPBackend.MATH):
        loss = rt.prepare(stack(lambda: Attends(4, 4)))(X).sum()
    with pytest.raises(core.CoreError, match=r"rt\.backward inside that context"):
        rt.backward(loss)


def test_a_model_without_blocks_gets_one_warning_and_a_new_layer_none(rt):
    with told() as messages:
        rt.prepare(rt.prepare(nn.Linear(4, 4)))
        (model := rt.prepare(stack())).insert(0, Block().double())
        rt.prepare(model)
    assert ["saves no memory in Linear" in each for each in messages] == [True]
    assert saved_bytes(model, x := X.repeat(100, 1)) < 6 * x.nbytes


def test_a_strategy_with_several_devices_in_one_process_is_refused():
    class Wide(core.Strategy):
        name, devices_per_rank = "wide", 2

    @core.hookimpl
    def make_strategy(config, accelerator, environment):
        return core.Offer("wide", 1, lambda: Wide(config, accelerator, environment))

    with pytest.raises(core.CoreError, match=r"under wide.*one process for each device"):
        core.Runtime(strategy="wide", recompute=True, plugins=[SimpleNamespace(make_strategy=make_strategy)])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(precision):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16 if precision == "bf16-mixed" else torch.float16):
            result = model(X.float())
        result.float().square().mean().backward()

    with core.Runtime(accelerator="cpu", recompute=True, precision=precision) as rt:
        model = rt.prepare(stack().float())
        rt.backward(model(X.float()).square().mean() / 64)
    program(reference := stack().float())
    assert_same([each.grad * 64 for each in model.parameters()], [each.grad for each in reference.parameters()], 1e-3)


@pytest.mark.parametrize("kind", ["cache", "lora", "checkpointed"])
def test_transformers(rt, kind):
    import peft

    def make():
        torch.manual_seed(0)
        model = from_transformers(attention_dropout=0.2).double().train()
        if kind == "checkpointed":
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(model, config) if kind == "lora" else model

    def program(model):
        output = model(input_ids=(tokens := torch.arange(10).reshape(2, 5)), output_attentions=False)
        output.logits.square().mean().backward()
        caches = [each.get_seq_length() for each in output.values() if hasattr(each, "get_seq_length")]
        assert caches == [5] or kind == "checkpointed"
        return model.generate(input_ids=tokens, max_new_tokens=2)

    assert_as_plain(rt, make, program)


class Counts(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


@pytest.mark.parametrize(
    ("make", "is_compiled"),
    [
        (Block, True),
        pytest.param(Counts, False, marks=pytest.mark.slow),
        pytest.param(lambda: Block(nn.BatchNorm1d(32)), False, marks=pytest.mark.slow),
    ],
)
def test_compiled(rt, make, is_compiled):
    torch.compiler.reset()
    compiled = []

    def change(model):
        compiled.append(model)
        model.compile(backend="aot_eager", fullgraph=is_compiled)
        return rt.unwrap(model)

    with told() as messages:
        assert_as_plain(rt, lambda: stack(make), change=change)
    assert ["without being compiled" in each for each in messages] == [True] * (not is_compiled)
    compiled[0](x := X.repeat(100, 1))
    assert saved_bytes(compiled[0], x) < 8 * x.nbytes


class Breaks(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def test_a_compiled_block_with_a_graph_break_evaluates(rt):
    torch.compiler.reset()
    model = rt.prepare(stack(Breaks)).eval()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(rt.unwrap(model), backend="eager")(X), model(X))


@ranks.case(each=STRATEGIES)
def test_ranks_match_one_process(rt):
    for plan in (None, "whole"):
        model = assert_parity(rt, stack(Counts), plan=plan, epochs=1)
        assert saved_bytes(rt.prepare(model), x := X.repeat(100, 1)) < 8 * x.nbytes
    with rt.unsharded(model):
        assert_same(pickle.loads(pickle.dumps(model))(X), copy.deepcopy(model)(X))
    model, reference = (stack(lambda kind=kind: Block(kind(32))) for kind in (nn.SyncBatchNorm, nn.BatchNorm1d))
    rt.backward((model := rt.prepare(model))(X.chunk(2)[rt.global_rank]).square().mean())
    backward(reference)
    assert_same(*(whole({name: p.grad for name, p in each.named_parameters()}) for each in (model, reference)))
    assert_same(list(model.buffers()), list(reference.buffers()))


@ranks.case(strategy="fsdp", options={"fsdp": {"blocks": [Block, "*.layers.0"]}})
def test_blocks_inside_blocks_and_a_whole_model_that_has_none_of_them(rt):
    assert_parity(rt, stack(), epochs=1)
    assert_parity(rt, stack(lambda: nn.Linear(4, 4)), plan="whole", epochs=1)


class Noisy(Block):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(32), nn.Dropout(0.3))

    def forward(self, x):
        result = super().forward(x)
        self.aux_loss = result.square().mean()
        return result


def train_exactly(rt):
    model = nn.Sequential(*stack(Noisy)[:3])
    data = DataLoader(regression(15), 6 // rt.world_size)
    model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1), data)
    for x, _ in loader:
        rt.backward(mse_loss(model(x), x) + model[2].aux_loss)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()
    with rt.unsharded(model):
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=[pytest.mark.slow, pytest.mark.fsdp])])
def test_exact_mode_gives_what_it_gives_without_recompute(strategy):
    settings = {"accelerator": "cpu", "exact": True, "seed": 0}
    with core.Runtime(**settings) as rt:
        expected = train_exactly(rt)
    with core.Runtime(**settings, recompute=True) as rt:
        assert_same(train_exactly(rt), expected)
    assert_same(core.launch(train_exactly, **settings, recompute=True, devices=2, strategy=strategy), [expected] * 2)
