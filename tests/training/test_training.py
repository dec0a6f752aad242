"""N ranks with batch b against plain PyTorch with batch N·b."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from support import Ranks, adamw, assert_parity, assert_ranks_equal, assert_same, mlp, plain_loss, regression
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import LBFGS, SGD
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import core

ranks = Ranks(1, 2, 3, slow=[3])
# Without options a small model is reduced in one exchange. With a bucket size, torch's DDP does it during the backward.
OVERLAP = {"options": {"ddp": {"bucket_cap_mb": 0.0001}}}
BOTH_WAYS = [{}, OVERLAP]


def pair(rt, optimizer=adamw, data=None):
    """Ours and theirs: a model, its optimizer and its loader."""
    model, data = mlp(), data or regression(13)
    reference = deepcopy(model)
    ours = rt.prepare(model, optimizer(model.parameters()), DataLoader(data, 2))
    return ours, (reference, optimizer(reference.parameters()), DataLoader(data, 2 * rt.world_size))


@ranks.case(each=[{"samples": samples, **way} for samples in (1, 12, 13, 14, 17) for way in BOTH_WAYS], precision="64")
def test_ranks_match_one_process(rt, samples):
    assert_parity(rt, mlp(), regression(samples))


@ranks.case(
    sizes=[2],
    each=[
        {"options": {"ddp": options}}
        for options in (
            {"find_unused_parameters": True},
            {"find_unused_parameters": True, "bucket_cap_mb": 1},
            {"static_graph": True},
            {"gradient_as_bucket_view": True},
        )
    ],
)
def test_ddp_options_keep_the_result(rt):
    assert_parity(rt, mlp())


@ranks.case(sizes=[2], **OVERLAP)
def test_ddp_options_reach_ddp_and_close_lets_it_go(rt):
    import gc

    def found():
        return [each for each in gc.get_objects() if type(each) is nn.parallel.DistributedDataParallel]

    model = assert_parity(rt, mlp())
    assert [each.bucket_bytes_cap for each in found()] == [int(0.0001 * 2**20)]
    rt.close()
    assert not found()
    model(torch.ones(4, dtype=torch.float64)).backward()  # no hook of DDP's is left to wait for another rank


@ranks.case(sizes=[2], each=[{"compiled": "nothing"}, {"compiled": "blocks"}, {"compiled": "all"}])
def test_a_large_model_is_left_to_ddp(rt, compiled):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1900), nn.Linear(1900, 1900), nn.Linear(1900, 1)).double()
    torch.compiler.reset()  # or the earlier cases use up the recompilations
    if compiled == "all":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif compiled == "blocks":
        model = nn.Sequential(*(torch.compile(each, backend="aot_eager") for each in model))
    assert_parity(rt, model, regression(5), optimizer=lambda parameters: SGD(parameters, 1e-3), epochs=1)
    [overlap] = rt.strategy._overlaps.values()
    assert overlap._ddp is not None


class Branches(nn.Module):
    """Each sample picks a branch, so a rank may use one that the others do not. Nobody uses `never`."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.never = mlp(1), mlp(2), mlp(3)

    def forward(self, x):
        return torch.stack([(self.left if row[0] > 0.5 else self.right)(row) for row in x])


@ranks.case(each=BOTH_WAYS)
def test_unused_parameters_and_branches_that_differ_by_rank(rt):
    assert_parity(rt, Branches())


class Layouts(nn.Module):
    """Gradients that are not contiguous, that only seem not to be, that are complex, and that some ranks lack."""

    def __init__(self):
        super().__init__()
        self.branches = Branches()
        self.convolutions = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Conv2d(3, 4, 3, padding=1)).double()
        self.convolutions.to(memory_format=torch.channels_last)
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex128))

    def forward(self, x):
        return self.branches((self.convolutions(x[..., None, None]).flatten(1) * self.phase.conj()).abs() + x)


@ranks.case(sizes=[2], each=[{"limit": limit} for limit in (0, 60, 300)])
def test_gradients_of_any_layout_are_averaged_in_packs_of_any_size(rt, limit):
    torch.manual_seed(0)
    with patch("core._training.reducer.PACK_BYTES", limit):
        assert_parity(rt, Layouts(), optimizer=lambda parameters: SGD(parameters, 0.05, weight_decay=0.1))


class Shared(nn.Module):
    """Autograd gives its two shifts views of one gradient."""

    def __init__(self):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(2, 2, dtype=torch.float64) for _ in range(2))
        self.last = nn.Linear(4, 1).double()

    def forward(self, x):
        return self.last(x * (self.shifts[0].view(4) + self.shifts[1].view(4)))


class TwoTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.idle = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.layers(x) + 0 * self.idle.sum()


@ranks.case(sizes=[2, 3], each=[{"kind": kind, "limit": limit} for kind in ("usual", "shared") for limit in (1, 60)])
def test_gradients_of_two_dtypes_or_in_one_tensor_are_averaged_in_packs_of_any_size(rt, kind, limit):
    torch.manual_seed(0)
    model = {"usual": TwoTypes, "shared": Shared}[kind]()
    with patch("core._training.reducer.PACK_BYTES", limit):
        assert_parity(rt, model, optimizer=lambda parameters: SGD(parameters, 0.05, weight_decay=0.1))


LOSSES = {
    "twice": lambda model, x, y: mse_loss(model(x) + model(-x), y),
    "parts": lambda model, x, y: mse_loss(model[2](model[0](x)), y),
    "decay": lambda model, x, y: plain_loss(model, x, y) + sum(each.square().sum() for each in model.parameters()),
    "checkpoint": lambda model, x, y: mse_loss(checkpoint(model, x, use_reentrant=False), y),
    "reentrant": lambda model, x, y: sum(
        mse_loss(checkpoint(model, each.requires_grad_(), use_reentrant=True), y) for each in (x + 1, x - 1)
    ),
    "penalty": lambda model, x, y: (
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().mean()
    ),
}


@ranks.case(sizes=[2], each=[{"loss": name, **way} for name in LOSSES for way in BOTH_WAYS])
def test_what_works_on_one_device_works_on_two(rt, loss):
    assert_parity(rt, mlp(), loss=LOSSES[loss])


@ranks.case(sizes=[2], each=BOTH_WAYS)
def test_sparse_gradients(rt):
    torch.manual_seed(0)
    model = nn.EmbeddingBag(10, 1, sparse=True).double()

    def loss(model, x, y):
        return mse_loss(model((x.abs() * 3).long()), y)

    assert_parity(rt, model, loss=loss, optimizer=lambda parameters: torch.optim.SparseAdam(parameters, 0.1))


@ranks.case(sizes=[2], each=BOTH_WAYS)
def test_complex_parameters(rt):
    torch.manual_seed(0)
    model = nn.Linear(4, 1, dtype=torch.complex128)
    assert_parity(rt, model, loss=lambda model, x, y: mse_loss(model(x.to(torch.complex128)).abs(), y))


@ranks.case(sizes=[2], each=[{"frozen": frozen, **way} for frozen in ("layer", "all") for way in BOTH_WAYS])
def test_unfreezing_after_prepare(rt, frozen):
    model, reference, data = mlp(), mlp(), regression(13)
    for each in (model, reference):
        (each[0] if frozen == "layer" else each).requires_grad_(False)
    model, ours, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(data, 2))
    theirs = adamw(reference.parameters())
    for step, ((x, y), whole) in enumerate(zip(loader, DataLoader(data, 4), strict=True)):
        for each in (model, reference):
            (each if step > 1 else each[2]).requires_grad_(True)
        rt.backward(plain_loss(model, x, y))
        rt.optimizer_step(ours)
        plain_loss(reference, *whole).backward()
        theirs.step()
        ours.zero_grad(), theirs.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(each=[{"quiet": quiet, **way} for quiet in ("never", "first", "always") for way in BOTH_WAYS])
def test_accumulation_and_clipping(rt, quiet):
    (model, ours, loader), (reference, theirs, whole) = pair(rt, data=regression(8 * rt.world_size - 1))
    for step, ((x, y), batch) in enumerate(zip(loader, whole, strict=True)):
        with rt.no_sync(model, enabled=quiet == "always" or (quiet == "first" and step % 2 == 0)):
            rt.backward(plain_loss(model, x, y))
        plain_loss(reference, *batch).backward()
        if step % 2:
            assert_same(rt.clip_grad_norm(model, 0.3), nn.utils.clip_grad_norm_(reference.parameters(), 0.3))
            rt.optimizer_step(ours), theirs.step()
            ours.zero_grad(set_to_none=False), theirs.zero_grad(set_to_none=False)
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(sizes=[2], each=BOTH_WAYS)
def test_rank_zero_alone_may_evaluate_and_accumulate(rt):
    model = assert_parity(rt, mlp())
    if rt.is_global_zero:
        with torch.no_grad():
            assert model(torch.ones(1, 4).double()).shape == (1, 1)
        with rt.no_sync(model):
            rt.backward(model(torch.ones(1, 4).double()).sum())
    assert rt.all_reduce(1) == 2


@ranks.case(sizes=[2], each=[{"by_hand": by_hand, **way} for by_hand in (False, True) for way in BOTH_WAYS])
def test_plain_backward_and_plain_step_keep_the_ranks_together(rt, by_hand):
    (model, ours, loader), (reference, theirs, whole) = pair(rt, data=regression(12))
    for (x, y), batch in zip(loader, whole, strict=True):
        if by_hand:
            gradients = torch.autograd.grad(plain_loss(model, x, y), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
        else:
            rt.backward(plain_loss(model, x, y) / 2)
            (plain_loss(model, x, y) / 2).backward()
        plain_loss(reference, *batch).backward()
        ours.step(), theirs.step()
        ours.zero_grad(), theirs.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(each=BOTH_WAYS)
def test_two_models_and_a_loose_parameter(rt):
    def train(backward, step, generator, critic, scale, optimizers, loader):
        for x, y in loader:
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                backward(sign * mse_loss(critic(x + generator(x)) * scale, y))
                step(optimizer)
        return generator.state_dict(), critic.state_dict(), scale

    def make(seed):
        generator, critic, scale = mlp(1), mlp(2), nn.Parameter(torch.tensor(1.0 + seed).double())
        return generator, critic, scale, [adamw(generator.parameters()), adamw([*critic.parameters(), scale])]

    generator, critic, scale, optimizers = make(rt.global_rank)
    *optimizers, generator, critic, loader = rt.prepare(*optimizers, generator, critic, DataLoader(regression(13), 2))
    ours = train(rt.backward, rt.optimizer_step, generator, critic, scale, optimizers, loader)
    whole = DataLoader(regression(13), 2 * rt.world_size)
    assert_same(ours, train(torch.Tensor.backward, lambda optimizer: optimizer.step(), *make(0), whole))


@ranks.case(each=[{"samples": samples, **way} for samples in (6, 5) for way in BOTH_WAYS])
def test_contrastive_loss_on_gathered_features(rt, samples):
    def loss(features):
        return cross_entropy(features @ features.T, torch.arange(len(features)))

    model, reference, data = mlp()[:2], mlp()[:2], regression(samples)
    model, loader = rt.prepare(model, DataLoader(data, 6 // rt.world_size))
    for x, _ in loader:
        rt.backward(loss(rt.all_gather(model(x), sync_grads=True, cat_dim=0)))
    loss(reference(data.tensors[0])).backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])


@ranks.case(each=[{"samples": samples, **way} for samples in (1, 7) for way in BOTH_WAYS])
def test_lbfgs_follows_the_path_of_one_process(rt, samples):
    def train(backward, step, model, optimizer, loader):
        losses = []
        for x, y in loader:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                backward(loss := plain_loss(model, x, y) + model[0].weight.square().mean())
                losses.append(None)
                return loss

            losses.append(step(optimizer, closure).detach())
        return losses, model.state_dict()

    ours, theirs = pair(rt, lambda each: LBFGS(each, max_iter=4, line_search_fn="strong_wolfe"), regression(samples))
    ours = train(rt.backward, lambda optimizer, closure: rt.optimizer_step(optimizer, closure).loss, *ours)
    assert_same(ours, train(torch.Tensor.backward, LBFGS.step, *theirs))


@ranks.case(sizes=[2])
def test_a_filler_adds_exact_zeros_even_if_its_loss_is_nan(rt):
    def loss(model, x, y):
        is_filler = rt.global_rank == 1 and len(x) == 1 and type(model) is not nn.Sequential
        return plain_loss(model, x, y) * (torch.nan if is_filler else 1)

    assert_parity(rt, mlp(), loss=loss)


@ranks.case(sizes=[2])
def test_batch_norm_survives_a_lone_sample_and_its_buffers_agree(rt):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    model, optimizer, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(regression(10), 4))
    for x, y in loader:
        rt.backward(plain_loss(model, x, y))
        rt.optimizer_step(optimizer)
        assert_ranks_equal(rt, model.state_dict().values())
    assert len(x) == 1
    assert model[1].training
    assert model[1].running_mean.abs().sum() > 0
    with pytest.raises(ValueError, match="more than 1 value"):
        model(x)


@ranks.case(sizes=[3])
def test_a_scheduler_passes_through_and_one_call_is_one_step(rt):
    model = mlp()
    optimizer = SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    assert rt.prepare(model, optimizer, scheduler)[1:] == (optimizer, scheduler)
    rt.optimizer_step(optimizer)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


@ranks.case(sizes=[2])
def test_ranks_start_from_rank_zeros_weights_and_must_have_the_same_model(rt):
    assert_same(rt.prepare(mlp(seed=rt.global_rank)).state_dict(), mlp(seed=0).state_dict(), atol=0)
    with pytest.raises(core.CoreError, match=r"rank 0 has weight \(1, 4\) .* rank 1 has weight \(2, 4\)"):
        rt.prepare(nn.Linear(4, 1 + rt.global_rank))
    with pytest.raises(core.CoreError, match="Run one batch through the model before prepare"):
        rt.prepare(nn.LazyLinear(1))


@ranks.case(sizes=[2])
def test_an_evaluation_between_fetch_and_backward_does_not_lend_its_weights(rt):
    held_out = rt.prepare(DataLoader(regression(5), 2))

    def loss(model, x, y):
        with torch.no_grad():
            assert len(torch.cat([rt.gather_samples(y) for _, y in held_out])) == 5
        return plain_loss(model, x, y)

    assert_parity(rt, mlp(), regression(15), loss)


@ranks.case(sizes=[2])
def test_the_last_batch_of_a_finished_pass_does_not_weigh_a_later_loss(rt):
    model = assert_parity(rt, mlp())
    rt.backward(model[2].bias.sum() * (1 + rt.global_rank))
    assert model[2].bias.grad.item() == 1.5


@ranks.case(sizes=[2], each=[{"when": "before"}, {"when": "after"}, {"when": "in place"}], precision="bf16-mixed")
def test_compile(rt, when):
    model, reference, x = mlp(dtype=torch.float32), mlp(dtype=torch.float32), torch.ones(2, 4) * rt.global_rank
    plain, options = model, {"backend": "aot_eager", "fullgraph": True}
    model = rt.prepare(torch.compile(model, **options) if when == "before" else model)
    if when == "after":
        model = torch.compile(model, **options)
    elif when == "in place":
        model.compile(**options)
    with torch.autocast("cpu", torch.bfloat16):
        expected = reference(x)
    assert_same(output := model(x), expected.float())
    rt.backward(output.mean())
    assert_ranks_equal(rt, [each.grad for each in model.parameters()])
    assert rt.unwrap(model) is plain


@ranks.case(sizes=[2], precision="16-mixed")
def test_an_overflow_on_one_rank_skips_the_step_on_all(rt):
    model = mlp(dtype=torch.float32)
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    rt.backward(model(torch.ones(1, 4)).mean() * (torch.inf if rt.global_rank else 1e-3))
    assert rt.optimizer_step(optimizer).skipped
    assert_same(model.state_dict(), mlp(dtype=torch.float32).state_dict(), atol=0)


@ranks.case(sizes=[2])
def test_torchs_own_backward_clipping_and_step_match_one_process(rt):
    reference, data = mlp(), regression(8)
    model = deepcopy(reference)
    model, ours, loader = rt.prepare(model, adamw(model.parameters()), DataLoader(data, 2))
    for each, optimizer, batches in [
        (model, ours, loader),
        (reference, adamw(reference.parameters()), DataLoader(data, 4)),
    ]:
        for x, y in batches:
            plain_loss(each, x, y).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())


@ranks.case(each=[{}, {"options": {"ddp": {"bucket_cap_mb": 1}}}])
def test_a_branch_that_only_the_first_micro_batch_uses_is_still_reduced(rt):
    model, reference = rt.prepare(nn.ModuleList([mlp(0), mlp(1)])), nn.ModuleList([mlp(0), mlp(1)])
    x, y = regression(rt.world_size).tensors
    for branch in range(2):
        loss = plain_loss(model[branch], x[rt.global_rank], y[rt.global_rank])
        with rt.no_sync(model, enabled=branch == 0):  # around the backward alone
            rt.backward(loss)
        plain_loss(reference[branch], x, y).backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])
