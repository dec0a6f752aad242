"""`nn.SyncBatchNorm` equals batch norm on the global batch, on CPU ranks too."""

import copy
import pickle

import pytest
import torch
from support import Ranks, assert_same, plain_loss, regression, whole
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import core

ranks = Ranks(2, 3, slow=[3])


class Activated(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


def models():
    """One with both kinds of synchronized layer, and the same for plain PyTorch."""
    found = []
    for first, second, last in ((nn.SyncBatchNorm, Activated, nn.Identity), (nn.BatchNorm1d, nn.BatchNorm1d, nn.Tanh)):
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), first(2), nn.Softplus(), second(2, momentum=None), last()
        found.append(nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 1)).double())
    return found


@ranks.case(
    each=[
        *({"way": "plain", **layout} for layout in ({"strategy": "ddp"}, {"strategy": "fsdp"}, {"mesh": "tensor=2"})),
        *({"way": way} for way in ("counted", "recomputed")),
    ]
)
def test_it_trains_as_batch_norm_on_the_global_batch_without_fillers(rt, way):
    (model, reference), data = models(), regression(13)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    model, ours, loader = rt.prepare(model, ours, DataLoader(data, 6 // rt.data_world_size), plan={"0": "column"})

    def loss(module, x, y):
        return (
            checkpoint(plain_loss, module, x, y, use_reentrant=False)
            if way == "recomputed"
            else plain_loss(module, x, y)
        )

    for x, y in loader:
        with rt.no_sync(model, way == "counted"):
            rt.backward(loss(model, x, y), count=len(x) if way == "counted" else None)
        rt.optimizer_step(ours)
        ours.zero_grad()
    for x, y in DataLoader(data, 6):
        loss(reference, x, y).backward()
        theirs.step()
        theirs.zero_grad()
    assert_same(whole(model.state_dict()), reference.state_dict())


@ranks.case
def test_the_model_can_be_copied_pickled_and_used_alone_and_after_close(rt):
    (model, reference), x = models(), regression(6).tensors[0]
    model, expected = rt.prepare(model), reference(x)
    with rt.unsharded(model):
        if rt.is_global_zero:
            assert_same(model(x), expected)
    assert_same(
        copy.deepcopy(model)(x.chunk(rt.world_size)[rt.global_rank]), expected.chunk(rt.world_size)[rt.global_rank]
    )
    restored = pickle.loads(pickled := pickle.dumps(model))
    assert (type(restored[2]), type(restored[4]), b"core" in pickled) == (nn.SyncBatchNorm, Activated, False)
    assert_same(restored.state_dict(), model.state_dict())
    rt.close()
    assert_same(model(x), expected)


@ranks.case
def test_it_stops_where_it_cannot_tell_whether_a_batch_is_a_filler(rt):
    model, loader = rt.prepare(models()[0], DataLoader(regression(2 * rt.world_size + 1), 2))
    batches = list(loader)
    with pytest.raises(core.CoreError, match="drop_last=True"):
        model(batches[0][0])


@ranks.case
def test_layers_that_are_converted_later_count_once_the_model_is_prepared_again(rt):
    reference, x = nn.Sequential(nn.BatchNorm1d(4)).double(), regression(2 * rt.world_size).tensors[0]
    model = rt.prepare(nn.SyncBatchNorm.convert_sync_batchnorm(rt.prepare(copy.deepcopy(reference))))
    assert_same(model(x.chunk(rt.world_size)[rt.global_rank]), reference(x).chunk(rt.world_size)[rt.global_rank])
