"""Streams that have a state of their own."""

import itertools

import pytest
import torch
from support import Ranks, shared_folder
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import core

ranks = Ranks(2)


class Counting(IterableDataset):
    """Each worker has its own numbers, of which the first has fewer. It notes whether it was read from its start."""

    def __init__(self, offset, size):
        self.offset, self.size, self.position, self.began_at = offset, size, 0, None

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        self.began_at = self.position
        while self.position < self.size + 9 * worker:
            self.position += 1
            yield self.offset + 1000 * worker + self.position + torch.rand(()).item(), self.began_at
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@ranks.case(sizes=(1, 2), each=[{"workers": n, "shard": shard} for n in (0, 3) for shard in ("same", "already")])
def test_a_stream_with_a_state_resumes_without_being_read_again(rt, workers, shard):
    def loader():
        own = rt.global_rank * (shard == "already")
        dataset, generator = Counting(10000 * own, 21 - 9 * own), torch.Generator().manual_seed(0)
        return rt.prepare(DataLoader(dataset, 2, num_workers=workers, generator=generator), shard=shard)

    def samples(batches):
        return [(rt.gather_samples(x).tolist(), began.max().item()) for x, began in batches]

    for stop in (4, 5, 17) if workers else (1, 3):
        batches = iter(first := loader())
        samples(itertools.islice(batches, stop))
        with shared_folder(rt) as folder:
            rt.save(folder, {"loader": first})
            rest = samples(batches)
            rt.load(folder, {"loader": (second := loader())})
        resumed = samples(second)
        assert [each for each, _ in resumed] == [each for each, _ in rest]
        assert stop == 1 or rt.all_reduce(max(began for _, began in resumed)) > 0


def test_a_worker_that_has_run_out_does_not_start_again(tmp_path):
    with core.Runtime(accelerator="cpu") as rt:
        for workers, stop in ((0, 2), (2, 3), (2, 5)):
            first, second = (rt.prepare(DataLoader(Counting(0, 3), 2, num_workers=workers)) for _ in range(2))
            list(itertools.islice(batches := iter(first), stop))
            rt.save(tmp_path, {"loader": first})
            rt.load(tmp_path, {"loader": second})
            assert [x.tolist() for x, _ in second] == [x.tolist() for x, _ in batches]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_of_datasets_goes_on_a_million_samples_in_without_reading_them(tmp_path, workers):
    import datasets

    def loader():
        stream = rows.to_iterable_dataset(num_shards=2).map(note, batched=True, batch_size=100)
        return rt.prepare(
            DataLoader(stream, 100, num_workers=workers, multiprocessing_context="fork" if workers else None)
        )

    def note(batch):
        read[0] += len(batch["at"])
        return batch

    rows, read = datasets.Dataset.from_dict({"at": range(2_002_000)}), torch.zeros(1).share_memory_()
    with core.Runtime(accelerator="cpu") as rt:
        list(itertools.islice(batches := iter(first := loader()), 10 * 1000))
        rt.save(tmp_path, {"loader": first})
        expected = [each["at"].tolist() for each in itertools.islice(batches, 3)]
        del batches
        rt.load(tmp_path, {"loader": (second := loader())})
        read.zero_()
        assert [each["at"].tolist() for each in itertools.islice(second, 3)] == expected
        assert read < 2000
        assert next(iter(second))["at"][0] == 0
