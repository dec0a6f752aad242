"""Each collective against what one process computes from all ranks' inputs."""

import collections
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy
import pytest
import torch
from support import Ranks

import core

ranks = Ranks(1, 2, 3)
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
]
REDUCTIONS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0) if rows.is_floating_point() or rows.is_complex() else rows.sum(0) / len(rows),
    "min": lambda rows: rows.amin(0),
    "max": lambda rows: rows.amax(0),
    "product": lambda rows: rows.prod(0),
}
Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Box:
    content: object


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def tensors(rank):
    """A scalar, an empty, a plain and three non-contiguous tensors of each dtype."""
    generator = torch.Generator().manual_seed(rank)
    for dtype in DTYPES:
        base = torch.randint(0, 2 if dtype == torch.bool else 5, (6, 6), generator=generator).to(dtype)
        yield from (base[0, 0], base[:0], base, base.T, base[::2, 1], base[:1, 1])


def of_all_ranks(rt):
    for rows in zip(*map(tensors, range(rt.world_size)), strict=True):
        yield rows[rt.global_rank], torch.stack(rows)


@ranks.case
def test_all_gather(rt):
    for ours, rows in of_all_ranks(rt):
        same(result := rt.all_gather(ours), rows)
        assert not ours.numel() or result.data_ptr() != ours.data_ptr()
    same(rt.all_gather(list(tensors(rt.global_rank))), [rows for _, rows in of_all_ranks(rt)])


@ranks.case(each=[{"op": op} for op in REDUCTIONS])
def test_all_reduce(rt, op):
    cases = [(ours, rows) for ours, rows in of_all_ranks(rt) if not (ours.is_complex() and op in ("min", "max"))]
    for ours, rows in cases:
        same(rt.all_reduce(ours, op), REDUCTIONS[op](rows))
        same(ours, rows[rt.global_rank])
    same(rt.all_reduce([ours for ours, _ in cases], op), [REDUCTIONS[op](rows) for _, rows in cases])


@ranks.case
def test_broadcast(rt):
    src = rt.world_size - 1
    for ours, rows in of_all_ranks(rt):
        same(rt.broadcast(ours if rt.global_rank == src else None, src), rows[src])
        same(rt.broadcast(ours, src), rows[src])
        same(ours, rows[rt.global_rank])
    ours = list(tensors(rt.global_rank))
    assert rt.broadcast_(ours, src) is ours
    same(ours, list(tensors(src)))


@ranks.case
def test_all_to_all(rt):
    for ours, rows in of_all_ranks(rt):
        for split, cat in [(0, 0), (0, 1), (-1, 0)] if ours.dim() == 2 else ():
            parts = [row.tensor_split(rt.world_size, split)[rt.global_rank] for row in rows]
            same(rt.all_to_all(ours, split, cat), torch.cat(parts, cat))


@ranks.case
def test_ragged_lengths_and_their_gradients(rt):
    for seed in range(20):
        chance = random.Random(seed)
        dim, size = chance.choice([0, 1, -1]), rt.world_size
        torch.manual_seed(seed)
        trees = [
            [
                torch.randn(chance.randrange(3), 2).movedim(0, dim).to(dtype).requires_grad_()
                for dtype in DTYPES[-4:-1] * 2
            ]
            for _ in range(size)
        ]
        expected = [torch.cat(parts, dim) for parts in zip(*trees, strict=True)]
        same(result := rt.all_gather(trees[rt.global_rank], sync_grads=True, cat_dim=dim), expected)
        sum((rt.global_rank + 1) * each.sum() for each in result).backward()
        for leaf in trees[rt.global_rank]:
            same(leaf.grad, torch.full_like(leaf, size * (size + 1) / 2))


@ranks.case
def test_trees_keep_their_types_whatever_the_order_of_keys(rt):
    rank, size = rt.global_rank, rt.world_size
    entries = [("a", torch.tensor(1)), ("b", torch.tensor(10)), ("c", Point([Box(torch.tensor(100))], None))]
    result = rt.all_reduce(dict(entries[rank:] + entries[:rank]))
    assert list(result) == [key for key, _ in entries[rank:] + entries[:rank]]
    assert result == {"a": size, "b": 10 * size, "c": Point([Box(100 * size)], None)}
    assert type(result["c"]) is Point
    assert rt.all_gather({}) == rt.all_reduce({}) == {}


@ranks.case
def test_python_numbers(rt):
    rank, size = rt.global_rank, rt.world_size
    result = rt.all_reduce([2**60 + 1, 0.1, True, 0.5 if rank else 0, numpy.float32(1)])
    assert result == [(2**60 + 1) * size, sum([0.1] * size), size, 0.5 * (size - 1), size]
    assert [type(each) for each in result[:3]] == [int, float, int]
    assert rt.all_reduce(rank + 1, "mean") == (size + 1) / 2
    assert rt.all_reduce(rank == 0, "max") is True
    same(rt.all_gather([rank, 0.1]), [torch.arange(size), torch.full([size], 0.1, dtype=torch.float64)])


@ranks.case
def test_reductions_round_once_keep_nan_and_detach(rt):
    values = torch.tensor([256.0, 1, 1], dtype=torch.bfloat16)[: rt.world_size]
    assert rt.all_reduce(values[rt.global_rank]) == values.sum()
    for op in ("min", "max"):
        for rank in range(rt.world_size):
            assert rt.all_reduce(torch.tensor(torch.nan if rt.global_rank == rank else 1.0), op).isnan()
    leaf = torch.ones(2, requires_grad=True)
    assert not any(each.requires_grad for each in (rt.all_reduce(leaf), rt.all_gather(leaf), rt.broadcast(leaf)))


@ranks.case
def test_in_place_forms_write_through_views(rt):
    base = torch.ones(2, 2, dtype=torch.int32)
    column = base[:, 0]
    assert rt.all_reduce_(column) is column
    assert base.tolist() == [[rt.world_size, 1]] * 2


@ranks.case
def test_broadcast_of_objects(rt):
    value = {"text": "hé", "box": Box(torch.arange(3)), "layer": torch.nn.Linear(1, 1), "call": lambda: 5}
    result = rt.broadcast(value if rt.is_global_zero else None)
    assert (result["text"], result["box"].content.tolist(), result["call"]()) == ("hé", [0, 1, 2], 5)
    assert result["layer"].weight.requires_grad
    assert rt.broadcast(None) is None
    with pytest.raises(core.CoreError, match="Rank 0's value cannot be pickled"):
        rt.broadcast((each for each in ()) if rt.is_global_zero else None)


@ranks.case(sizes=[3])
def test_groups(rt):
    outer, alone, rank = rt.new_group([2, 0]), rt.new_group([1]), rt.global_rank
    value = torch.tensor([rank + 1.0, rank + 11], requires_grad=True)
    if rank == 1:
        same(rt.all_gather(value, alone), value[None].detach())
        with pytest.raises(core.CoreError, match=r"Rank 1 is not in the group \[0, 2\]"):
            rt.all_reduce(value, group=outer)
        return
    assert rt.all_reduce(value, "mean", outer).tolist() == [2, 12]
    assert rt.broadcast(f"from {rank}", 2, outer) == "from 2"
    assert rt.all_to_all(value, group=outer).tolist() == ([11, 13] if rank else [1, 3])
    rows = rt.all_gather(value, outer, sync_grads=True)
    assert rows.tolist() == [[1, 11], [3, 13]]
    (rows * torch.tensor([[1], [10]])).sum().backward()
    assert value.grad.tolist() == [20 if rank else 2] * 2


@ranks.case(sizes=[2])
def test_a_tree_costs_one_exchange_for_each_dtype(rt):
    calls, reduce = [], rt.strategy.all_reduce
    rt.strategy.all_reduce = lambda tensor, *rest: calls.append(tensor.dtype) or reduce(tensor, *rest)
    rt.all_reduce([torch.tensor(1.0) if index % 2 else torch.tensor([1]) for index in range(100)])
    assert calls == [torch.int64, torch.float32]


@ranks.case(sizes=[2])
def test_rank_zero_goes_first(rt):
    import time

    with rt.rank_zero_first():
        time.sleep(0.1 * rt.is_global_zero)
        moment = time.time()
    first, second = rt.all_gather(moment)
    assert first < second


@ranks.case(sizes=[2])
def test_bad_calls_name_the_cure(rt):
    one = torch.ones(3)
    for call, message in [
        (lambda: rt.all_reduce(one, "avg"), "Choose one of: sum, mean"),
        (lambda: rt.all_reduce("text"), "found a str"),
        (lambda: rt.all_reduce_(one.long(), "mean"), "cannot hold its own mean"),
        (lambda: rt.all_reduce(one, group=[0, 1]), "rt.new_group"),
        (lambda: rt.broadcast(one, src=2), "Give a global rank: 0 to 1"),
        (lambda: rt.broadcast_(None), "use broadcast"),
        (lambda: rt.all_to_all(one), "Pad it to a multiple of 2"),
        (lambda: rt.all_gather(one, cat_dim=1), "cat_dim=1 is out of range"),
        (lambda: rt.all_gather(torch.ones(1, 1 + rt.global_rank), cat_dim=0), "differ in dimension 0 only"),
        (lambda: rt.new_group([0, 2]), "from 0 to 1"),
        (lambda: rt.gather_samples(one.mean()), "reduction='none'"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            call()


@ranks.case(sizes=(2,))
def test_a_gather_allocates_its_result_and_no_copy(rt):
    def allocated(call):
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
        return sum(max(each.self_cpu_memory_usage, 0) for each in profile.events() if each.name.startswith("aten::"))

    tensor, result = torch.ones(256, 1024), torch.empty(2 * 256 * 1024)
    gather = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    assert (
        allocated(lambda: rt.all_gather(tensor)) - allocated(lambda: gather(result, tensor.view(-1))) == result.nbytes
    )


@ranks.case
def test_reductions_agree_on_both_sides_of_the_size_where_their_method_changes(rt):
    for size in (2**10, 2**17):
        rows = torch.randint(1, 9, (rt.world_size, size), generator=torch.Generator().manual_seed(size)).double()
        for op, expected in {
            "sum": rows.sum(0),
            "min": rows.amin(0),
            "max": rows.amax(0),
            "product": rows.prod(0),
        }.items():
            assert torch.equal(rt.all_reduce(rows[rt.global_rank], op), expected)


@ranks.case
def test_a_dict_of_scalars_keeps_its_order_whichever_way_a_rank_reduces_it(rt):
    keys = ["b", "a", 3][:: -1 if rt.global_rank else 1]
    values = {key: torch.tensor(float(ord(str(key)))) for key in keys}
    result = rt.all_reduce(collections.OrderedDict(values) if rt.global_rank == 1 else values)
    assert list(result.items()) == [(key, values[key] * rt.world_size) for key in keys]


@ranks.case(sizes=[2])
def test_a_gather_with_gradients_stops_at_once_if_the_last_batch_will_have_fillers(rt):
    model, data = rt.prepare(torch.nn.Linear(4, 2)), torch.ones(9, 4)
    for x in rt.prepare(torch.utils.data.DataLoader(data, 2, drop_last=True)):
        rt.backward(rt.all_gather(model(x), sync_grads=True, cat_dim=0).sum())
    batches = iter(rt.prepare(torch.utils.data.DataLoader(data, 2)))
    with pytest.raises(core.CoreError, match=r"fillers.*drop_last=True"):
        rt.all_gather(model(next(batches)), sync_grads=True, cat_dim=0)
