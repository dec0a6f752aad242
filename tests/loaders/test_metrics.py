"""What a loop reports: `rt.mean`, `pad_value=` and `loader.position`."""

import itertools
import math
import random

import pytest
import torch
from support import Ranks, assert_same, mlp, plain_loss, regression, shared_folder
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import core

ranks = Ranks(1, 3)


@ranks.case(each=[{"when": when} for when in ("before", "after", "without")])
def test_the_mean_is_that_of_the_global_batch(rt, when):
    for samples in (13, 16):  # a last batch with fillers, and an uneven one
        data, reference = regression(samples), mlp()
        model, loader = rt.prepare(mlp(), DataLoader(data, 2))
        for (x, y), whole in zip(loader, DataLoader(data, 2 * rt.world_size), strict=True):
            loss, expected = plain_loss(model, x, y), plain_loss(reference, *whole)
            if when == "after":
                rt.backward(loss)
            found = rt.mean({"tensor": loss, "number": loss.item(), "columns": x.mean(0)})
            if when == "before":
                rt.backward(loss)
            assert_same(found, {"tensor": expected, "number": expected.item(), "columns": whole[0].mean(0)})
            assert not found["tensor"].requires_grad
            expected.backward()
        if when != "without":
            assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])


@ranks.case
def test_a_counted_mean_leaves_out_fillers_and_empty_ranks(rt):
    values = torch.tensor([1, 2, -1, -1, 5, -1, 7, -1, -1, -1, -1, -1, 4], dtype=torch.float64)
    for batch, whole in zip(rt.prepare(DataLoader(values, 2)), values.split(2 * rt.world_size), strict=True):
        mean, count, expected = batch[batch > 0].mean(), (batch > 0).sum(), whole[whole > 0].mean()
        torch.testing.assert_close(rt.mean(mean, count), expected, equal_nan=True)
        torch.testing.assert_close(rt.mean(mean.item(), count.item()), expected.item(), equal_nan=True)
    assert rt.mean(torch.tensor(rt.global_rank)) == (rt.world_size - 1) / 2  # no batch is current
    assert math.isnan(rt.mean(1.0, count=0))
    with pytest.raises(core.CoreError, match="count=-1 is not valid"):
        rt.mean(1.0, count=-1)


@ranks.case(sizes=[3])
def test_a_mean_after_several_unlike_batches_is_a_stop(rt):
    first, *_ = rt.prepare(DataLoader(range(7), 2))
    with pytest.raises(core.CoreError, match="This mean may be about several batches"):
        rt.mean(first.double().mean())


@ranks.case(sizes=[3], each=[{"count": None}, {"count": 1}])
def test_a_mean_after_a_pass_that_ended_unevenly_is_a_stop(rt, count):
    model, loader = rt.prepare(mlp(), DataLoader(regression(7), 2))
    for x, y in loader:
        rt.backward(loss := plain_loss(model, x, y))
    with pytest.raises(core.CoreError, match="Call it inside the loop"):
        rt.mean(loss, count)


@ranks.case(sizes=[3])
def test_a_running_mean_that_ends_in_a_filler_is_a_stop(rt):
    model, loader, total, seen = *rt.prepare(mlp(), DataLoader(regression(13), 2)), 0, 0
    for x, y in loader:
        rt.backward(loss := plain_loss(model, x, y))
        total, seen = total + loss.item() * len(x), seen + len(x)
        if loader.position == len(loader):
            with pytest.raises(core.CoreError, match="may cover several"):
                rt.mean(total / seen, count=seen)
    for x, y in loader:
        rt.backward(loss := plain_loss(model, x, y), count=len(x))
        if loader.position == len(loader):
            assert_same(rt.mean(loss.item(), count=len(x)), plain_loss(mlp(), *regression(13)[12:]).item())


@ranks.case(sizes=[3])
def test_an_inner_loop_that_was_left_does_not_hide_the_outer_batch(rt):
    outer, inner = rt.prepare(DataLoader([90.0], 2), DataLoader(torch.arange(12.0), 2))
    for x in outer:
        assert rt.mean(x.mean()) == 90
        for batch in inner:
            assert rt.mean(batch.mean()) == 2.5
            break
        assert rt.gather_samples(x).tolist() == [90]
        assert rt.mean(x.mean()) == 90


@ranks.case(each=[{}, {"mesh": "tensor=3"}])
def test_padded_samples_are_those_of_one_process(rt):
    def collate(rows):
        return pad_sequence(rows, batch_first=True, padding_value=-100)

    draw = random.Random(0)
    for samples in (7, 8, 10):
        rows = [torch.full([draw.randint(1, 9)], 2**60 + at) for at in range(samples)]
        theirs = DataLoader(rows, 2 * rt.data_world_size, collate_fn=collate)
        for batch, whole in zip(rt.prepare(DataLoader(rows, 2, collate_fn=collate)), theirs, strict=True):
            assert torch.equal(rt.gather_samples({"ids": batch}, pad_value=-100)["ids"], whole)
            assert_same(rt.mean((batch[:, 0] - 2**60).double().mean()), (whole[:, 0] - 2**60).double().mean())


@ranks.case(debug=True)
def test_all_gather_pads_each_dimension_and_lets_gradients_through(rt):
    size, rank = rt.world_size, rt.global_rank
    mine = torch.full((rank + 1, size - rank), float(rank), requires_grad=True)
    expected = torch.full((size, size, size), -1.0)
    for each in range(size):
        expected[each, : each + 1, : size - each] = each
    stacked = rt.all_gather(mine, sync_grads=True, pad_value=-1)
    assert torch.equal(stacked, expected)
    stacked.sum().backward()
    assert torch.equal(mine.grad, torch.full_like(mine, size))
    joined = torch.cat([expected[each, :, : size - each] for each in range(size)], 1)
    assert torch.equal(rt.all_gather(mine, cat_dim=-1, pad_value=-1), joined)


@ranks.case(sizes=[3])
def test_what_cannot_be_padded_is_named(rt):
    ragged = torch.ones(1, rt.global_rank + 1, dtype=torch.uint8)
    with pytest.raises(core.CoreError, match="Give pad_value="):
        rt.all_gather(ragged, cat_dim=0)
    with pytest.raises(core.CoreError, match="uint8 tensor cannot hold pad_value=-100"):
        rt.all_gather(ragged, pad_value=-100)
    with pytest.raises(core.CoreError, match="pad_value='<pad>' is not valid"):
        rt.all_gather(ragged, pad_value="<pad>")
    with pytest.raises(core.CoreError, match="differ in how many they have"):
        rt.all_gather(ragged.squeeze(), pad_value=0)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(self.samples)[worker.id :: worker.num_workers] if worker else range(self.samples))


@ranks.case
def test_the_position_counts_this_epochs_batches_across_a_resume(rt):
    own = 9 if rt.global_rank == 0 else 2
    for make, shard in [
        (lambda: DataLoader(range(23), 2, shuffle=True), True),
        (lambda: DataLoader(range(23), 2, drop_last=True), True),
        (lambda: DataLoader(range(23), batch_sampler=[[at] for at in range(23)]), True),
        (lambda: DataLoader(range(own), 2), "already"),
        (lambda: DataLoader(Stream(23), 2, num_workers=2), "same"),
        (lambda: DataLoader(Stream(own), 2), "already"),
    ]:
        first, second = rt.prepare(make(), make(), shard=shard)
        assert first.position == 0
        batches = iter(first)
        assert [first.position for _ in itertools.islice(batches, 3)] == [1, 2, 3]
        with shared_folder(rt) as folder:
            rt.save(folder, {"loader": first})
            rest = [first.position for _ in batches]
            rt.load(folder, {"loader": second})
            assert (first.position, second.position) == (0, 3)
            assert [second.position for _ in second] == rest
            rt.load(folder, {"loader": second})
            second.set_epoch(5)
            assert second.position == 0


def test_the_position_follows_another_batch_size_and_needs_no_stored_count():
    with core.Runtime(accelerator="cpu") as rt:
        first, second = rt.prepare(DataLoader(range(20), 2), DataLoader(range(20), 4))
        list(itertools.islice(first, 3))
        second.load_state_dict({key: each for key, each in first.state_dict().items() if key != "batches"})
        assert [second.position, *(second.position for _ in second)] == [1, 2, 3, 4, len(second)]


@ranks.case(sizes=[3])
def test_a_mean_after_a_step_on_two_unlike_batches_is_a_stop(rt):
    model, *loaders = rt.prepare(mlp(), DataLoader(regression(4), 2), DataLoader(regression(12), 2))
    for first, second in zip(*loaders, strict=False):
        rt.backward(loss := plain_loss(model, *first), count=len(first[0]))
        rt.backward(plain_loss(model, *second), count=len(second[0]))
        with pytest.raises(core.CoreError, match="This mean may be about several batches"):
            rt.mean(loss)


@ranks.case(sizes=[3])
def test_gathering_a_whole_pass_that_ended_in_a_filler_is_a_stop(rt):
    model, loader = rt.prepare(mlp(), DataLoader(regression(13), 2))
    outputs = torch.cat([model(x) for x, _ in loader])
    with pytest.raises(core.CoreError, match="may cover a whole pass"):
        rt.gather_samples(outputs)
