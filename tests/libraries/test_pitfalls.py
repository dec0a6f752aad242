"""Where another library's habits meet those of a prepared loader."""

import itertools

import datasets
import pytest
import torch
import torchmetrics
from datasets.distributed import split_dataset_by_node
from support import Ranks, shared_folder, told
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from uses import Pictures
from vision import timm

import core

ranks = Ranks(2)


@ranks.case
def test_torchmetrics_counts_each_of_nine_samples_once(rt):
    accuracy = torchmetrics.Accuracy("binary", sync_on_compute=False)
    seen = torchmetrics.SumMetric(sync_on_compute=False)
    for batch in rt.prepare(DataLoader(TensorDataset(torch.ones(9), (torch.arange(9) < 8).long()), 2)):
        guess, label = rt.gather_samples(tuple(batch))
        accuracy.update(guess, label)
        seen.update(guess)
    assert (round(accuracy.compute().item(), 3), seen.compute()) == (0.889, 9)


@ranks.case
def test_timms_other_loaders_name_a_cure_that_works(rt):
    def loader(**options):
        return timm.data.create_loader(Pictures(), 16, 3, device=rt.device, **options)

    with pytest.raises(core.CoreError, match=r"PrefetchLoader is a wrapper.*use_prefetcher=False"):
        rt.prepare(loader())
    with pytest.raises(core.CoreError, match=r"MultiEpochsDataLoader ends its epochs.*persistent_workers=True"):
        rt.prepare(loader(use_prefetcher=False, use_multi_epochs_loader=True))
    cured = rt.prepare(loader(use_prefetcher=False, persistent_workers=True))
    assert torch.cat([rt.gather_samples(y) for _, y in cured]).tolist() == [at % 3 for at in range(14)]


@ranks.case
def test_a_stream_that_is_split_by_its_shards_is_mapped_once_and_resumes(rt):
    def stream():
        rows = datasets.Dataset.from_dict({"at": range(22)}).to_iterable_dataset(num_shards=4)
        return rows.map(lambda row: mapped.append(row["at"]) or row)

    def split():
        own = split_dataset_by_node(stream(), rt.data_rank, rt.data_world_size)
        return rt.prepare(DataLoader(own, 2), shard="already")

    def seen(batches):
        return [at for batch in batches for at in rt.gather_samples(batch["at"]).tolist()]

    mapped = []
    with told() as messages:
        assert seen(rt.prepare(DataLoader(stream(), 2))) == list(range(22))
    assert not rt.is_global_zero or "split_dataset_by_node" in messages[0]
    mapped.clear()
    start = seen(itertools.islice(batches := iter(first := split()), 3))
    with shared_folder(rt) as folder:
        rt.save(folder, {"loader": first})
        rest = seen(batches)
        assert sorted(start + rest) == sorted(rt.all_gather(torch.tensor(mapped), cat_dim=0).tolist()) == [*range(22)]
        rt.load(folder, {"loader": (second := split())})
    assert seen(second) == rest


@ranks.case
def test_a_subclass_that_changes_the_batches_of_a_stream_is_refused(rt):
    class Yields(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Returns(DataLoader):
        def __iter__(self):
            return map(dict, super().__iter__())

    for kind in (Yields, Returns):
        with pytest.raises(core.CoreError, match="has an __iter__ of its own"):
            list(rt.prepare(kind(datasets.Dataset.from_dict({"at": [1]}).to_iterable_dataset())))


@ranks.case
def test_a_stateful_loader_shuffles_alike_whatever_seeded_it(rt):
    torch.manual_seed(rt.global_rank)
    loader = rt.prepare(raw := StatefulDataLoader(range(9), 2, shuffle=True))
    assert sorted(at for batch in loader for at in rt.gather_samples(batch).tolist()) == list(range(9))
    with shared_folder(rt) as folder, pytest.raises(core.CoreError, match="Save the one that prepare returned"):
        rt.save(folder, {"loader": raw})
