"""`backward(count=)` gives the mean over all tokens, as plain PyTorch does on the whole batch."""

import random
from copy import deepcopy

import pytest
import torch
from support import Ranks, adamw, assert_same, mlp, plain_loss, regression, shared_folder, whole
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import core

ranks = Ranks(1, 2, 3)
STRATEGIES = [{"strategy": "ddp"}, {"strategy": "fsdp"}]


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 9)).double()


def sentences(number):
    generator = random.Random(number)
    return [torch.tensor(generator.choices(range(9), k=generator.randint(1, 12))) for _ in range(number)]


def padded(samples):
    return pad_sequence(samples, batch_first=True, padding_value=-100)


def token_loss(model, tokens):
    return cross_entropy(model(tokens.clamp(min=0)).flatten(0, 1), tokens.flatten())


def gradients(model):
    return whole({name: each.grad for name, each in model.named_parameters() if each.grad is not None})


@ranks.case(
    each=[
        *({**one, "accumulate": steps, "quiet": quiet} for one in STRATEGIES for steps, quiet in [(1, 0), (3, 2)]),
        {"accumulate": 3, "quiet": 0},
        {"accumulate": 3, "quiet": 3},
        {"accumulate": 3, "quiet": 2, "options": {"ddp": {"gradient_as_bucket_view": True}}},
    ]
)
def test_batches_of_any_length_match_one_process(rt, accumulate, quiet):
    data, model = sentences(31), tagger()
    reference = deepcopy(model)
    theirs = adamw(reference.parameters())
    model, ours, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(data, 2, collate_fn=padded))
    for index, tokens in enumerate(loader):
        with rt.no_sync(model, index % accumulate < quiet):
            rt.backward(token_loss(model, tokens), count=(tokens != -100).sum())
        if (index + 1) % accumulate == 0 or index + 1 == len(loader):
            rt.clip_grad_norm(model, 0.3)
            rt.optimizer_step(ours)
            ours.zero_grad(set_to_none=index % 2 == 0)
    for tokens in DataLoader(data, 2 * rt.world_size * accumulate, collate_fn=padded):
        token_loss(reference, tokens).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        theirs.step()
        theirs.zero_grad()
    assert_same(whole(model.state_dict()), reference.state_dict())


def parts(rt, call):
    """Every rank's samples for one call. Some have none."""
    sizes = random.Random(call).choices([0, 1, 2, 5], k=rt.world_size)
    return [regression(size, seed=100 * call + rank).tensors for rank, size in enumerate(sizes)]


def count_in(rt, model, call):
    x, y = parts(rt, call)[rt.global_rank]
    rt.backward(mse_loss(model(x), y), count=len(x))


def plain_mean(rt, reference, calls):
    x, y = map(torch.cat, zip(*(part for call in calls for part in parts(rt, call)), strict=True))
    (mse_loss(reference(x), y) if len(x) else reference(x).sum()).backward()


@ranks.case(each=STRATEGIES)
def test_optimizers_that_step_at_different_times_each_get_their_own_mean(rt):
    reference, model = mlp(), rt.prepare(mlp())
    optimizers = rt.prepare(*(torch.optim.SGD(model[layer].parameters(), lr=0) for layer in (0, 2)))
    generator, since = random.Random(1), [[], []]
    for call in range(30):
        with rt.no_sync(model, generator.random() < 0.5):
            count_in(rt, model, call)
        for layer, optimizer, calls in zip((0, 2), optimizers, since, strict=True):
            calls.append(call)
            if (action := generator.choice(["wait", "wait", "step", "drop"])) == "step":
                rt.optimizer_step(optimizer)
                reference.zero_grad()
                plain_mean(rt, reference, calls)
                assert_same(gradients(model[layer]), gradients(reference[layer]))
            if action != "wait":
                optimizer.zero_grad(set_to_none=generator.random() < 0.5)
                calls.clear()


@ranks.case(each=STRATEGIES)
def test_a_call_without_a_count_adds_to_the_mean_before_or_after_it(rt):
    reference, model = mlp(), rt.prepare(mlp())
    x = regression(3).tensors[0]
    with rt.no_sync(model):
        rt.backward(model(x).mean() * (rt.global_rank + 1))
        count_in(rt, model, 5)
        count_in(rt, model, 6)
    rt.backward(model(x).square().mean())
    (reference(x).mean() * (rt.world_size + 1) / 2 + reference(x).square().mean()).backward()
    plain_mean(rt, reference, [5, 6])
    assert_same(gradients(model), gradients(reference))
    with pytest.raises(core.CoreError, match="without count= has come between"):
        count_in(rt, model, 7)


@ranks.case(each=STRATEGIES)
def test_a_count_of_zero_adds_nothing_though_its_loss_is_nan(rt):
    reference, model = tagger(), rt.prepare(tagger())
    ignored, tokens = torch.full((2, 3), -100), padded(sentences(2))
    rt.backward(token_loss(model, ignored), count=0)
    assert all(not gradient.any() for gradient in gradients(model).values())
    count = (tokens != -100).sum() * rt.is_global_zero
    rt.backward(token_loss(model, tokens if rt.is_global_zero else ignored), count=count)
    token_loss(reference, tokens).backward()
    assert_same(gradients(model), gradients(reference))


@ranks.case(each=STRATEGIES, precision="16-mixed")
def test_large_counts_neither_overflow_nor_disturb_loss_scaling(rt):
    reference, model = mlp(dtype=torch.float32), rt.prepare(mlp(dtype=torch.float32))
    first, second = rt.prepare(*(torch.optim.SGD(model[layer].parameters(), lr=0) for layer in (0, 2)))
    x, y = regression(4, dtype=torch.float32).tensors
    for size in (1, 3):
        with rt.no_sync(model):
            rt.backward(mse_loss(model(x[:size]), y[:size]) / 64, count=size * 10**6)
        (mse_loss(reference(x[:size]), y[:size]) / 64 * size / 4).backward()
    assert [rt.optimizer_step(each).skipped for each in (first, second)] == [False, False]
    assert_same(gradients(model), gradients(reference), atol=1e-4)


@ranks.case
def test_a_closures_loss_is_the_mean_over_what_was_counted(rt):
    reference, model = mlp(), rt.prepare(mlp())
    data = [regression(rank + 1, seed=rank).tensors for rank in range(rt.world_size)]

    def closure(model, x, y, backward):
        model.zero_grad()
        backward(loss := mse_loss(model(x), y))
        return loss

    x, y = data[rt.global_rank]
    ours, theirs = (
        torch.optim.LBFGS(m.parameters(), max_iter=4, line_search_fn="strong_wolfe") for m in (model, reference)
    )
    loss = rt.optimizer_step(ours, lambda: closure(model, x, y, lambda loss: rt.backward(loss, len(x)))).loss
    everything = [torch.cat(column) for column in zip(*data, strict=True)]
    assert_same(loss, theirs.step(lambda: closure(reference, *everything, torch.Tensor.backward)).detach())
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("count", [-1, 1.5, float("nan"), "3", True, torch.ones(2)])
def test_a_count_has_to_be_a_whole_number(count):
    with core.Runtime() as rt, pytest.raises(core.CoreError, match=r"count=.* is not valid. Give the number"):
        rt.backward(torch.ones((), requires_grad=True), count)


@ranks.case(precision="16-mixed")
def test_an_overflow_stays_in_the_gradients_of_an_optimizer_that_was_never_prepared(rt):
    model, (x, y) = rt.prepare(mlp()), regression(2).tensors
    for factor in (torch.nan, 1):
        rt.backward(plain_loss(model, x, y) * factor, count=2)
        assert model[0].weight.grad.isnan().all()
    assert rt.optimizer_step(torch.optim.SGD(model.parameters(), 0.1)).skipped


@ranks.case(precision="16-mixed")
def test_a_save_meets_an_optimizer_that_was_never_prepared(rt):
    model, loose = rt.prepare(mlp()), nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer = torch.optim.SGD([*model.parameters(), loose], 0.1)
    for _ in range(2):
        rt.backward(plain_loss(model, *regression(2).tensors) * loose, count=2)
    with shared_folder(rt) as folder, pytest.raises(core.CoreError, match="is in no prepared model"):
        rt.save(folder, {"optimizer": optimizer})


@ranks.case(sizes=[3], strategy="fsdp")
def test_a_rank_with_empty_shards_does_not_take_an_edit_for_a_zeroing(rt):
    model, (x, y) = nn.Linear(4, 1).double(), regression(3).tensors
    model, _ = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    rt.backward(plain_loss(model, x, y), count=1)
    model.weight.grad.mul_(1), model.bias.grad.mul_(1)
    with pytest.raises(core.CoreError, match="has come between two calls"):
        rt.backward(plain_loss(model, x, -y), count=1)


@ranks.case(each=STRATEGIES)
def test_an_edit_before_the_mean_is_complete_is_a_stop_though_a_save_lies_between(rt):
    def new_state(runtime):
        model = mlp()
        return dict(zip(("model", "optimizer"), runtime.prepare(model, adamw(model.parameters())), strict=True))

    x, y = regression(4).tensors
    with shared_folder(rt) as folder:
        state = new_state(rt)
        rt.backward(plain_loss(state["model"], x, y), count=4)
        state["model"][0].weight.grad = torch.ones_like(state["model"][0].weight)
        rt.save(folder, state)  # a step may follow, and would be right
        with core.Runtime(strategy=rt.strategy.name) as resumed:
            resumed.load(folder, state := new_state(resumed))
            with pytest.raises(core.CoreError, match="has come between two calls"):
                resumed.backward(plain_loss(state["model"], x, y), count=4)
