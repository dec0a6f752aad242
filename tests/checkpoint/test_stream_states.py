"""Streams that have a state of their own."""

import itertools
import random

import pytest
import torch
from support import Ranks, shared_folder
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import core

ranks = Ranks(2)


class Counting(IterableDataset):
    """Each worker has its own numbers, of which the first has fewer. It counts how often that one began anew."""

    def __init__(self, offset, size):
        self.offset, self.size, self.position, self.firsts = offset, size, 0, torch.zeros(()).share_memory_()

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        self.firsts += self.position == worker == 0
        while self.position < self.size + 9 * worker:
            self.position += 1
            yield self.offset + 1000 * worker + self.position + torch.rand(()).item()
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
        return [rt.gather_samples(x).tolist() for x in batches]

    for stop in (4, 5, 17) if workers else (1, 3, 5):
        batches = iter(first := loader())
        samples(itertools.islice(batches, stop))
        with shared_folder(rt) as folder:
            rt.save(folder, {"loader": first})
            rest = samples(batches)
            rt.load(folder, {"loader": (second := loader())})
        assert samples(second) == rest
        assert stop not in (17, 3) or not second.dataset.firsts


def test_a_worker_that_has_run_out_does_not_start_again(tmp_path):
    with core.Runtime(accelerator="cpu") as rt:
        for workers, stop in ((0, 2), (2, 3), (2, 5)):
            first, second = (rt.prepare(DataLoader(Counting(0, 3), 2, num_workers=workers)) for _ in range(2))
            list(itertools.islice(batches := iter(first), stop))
            rt.save(tmp_path, {"loader": first})
            rt.load(tmp_path, {"loader": second})
            assert [x.tolist() for x in second] == [x.tolist() for x in batches]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("batches_read", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_stream_of_datasets_goes_on_without_reading_what_it_has_yielded(tmp_path, workers, batches_read):
    import datasets

    def loader():
        stream = rows.to_iterable_dataset(num_shards=2).map(note, batched=True, batch_size=100)
        return rt.prepare(
            DataLoader(stream, 100, num_workers=workers, multiprocessing_context="fork" if workers else None)
        )

    def note(batch):
        read[0] += len(batch["at"])
        return batch

    rows, read = datasets.Dataset.from_dict({"at": range(200 * batches_read + 2000)}), torch.zeros(1).share_memory_()
    with core.Runtime(accelerator="cpu") as rt:
        list(itertools.islice(batches := iter(first := loader()), batches_read))
        rt.save(tmp_path, {"loader": first})
        expected = [each["at"].tolist() for each in itertools.islice(batches, 3)]
        del batches
        rt.load(tmp_path, {"loader": (second := loader())})
        read.zero_()
        assert [each["at"].tolist() for each in itertools.islice(second, 3)] == expected
        assert read < 2500
        assert next(iter(second))["at"][0] == 0


@ranks.case(sizes=(1, 2), each=[{"workers": n} for n in (0, 2)])
def test_the_rows_in_a_shuffle_buffer_of_datasets_come_once(rt, workers):
    import datasets

    def loader():
        stream = (
            datasets.Dataset.from_dict({"at": range(60)}).to_iterable_dataset(num_shards=3).shuffle(1, buffer_size=10)
        )
        return rt.prepare(
            DataLoader(stream, 4, num_workers=workers, multiprocessing_context="fork" if workers else None)
        )

    def rows(batches):
        return [at for batch in batches for at in rt.gather_samples(batch["at"]).tolist()]

    for stop in (1, 3, 7):
        seen = rows(itertools.islice(batches := iter(first := loader()), stop))
        with shared_folder(rt) as folder:
            rt.save(folder, {"loader": first})
            rest = rows(batches)
            rt.load(folder, {"loader": (second := loader())})
        assert rows(second) == rest
        assert sorted(seen + rest) == list(range(60))


class Shuffled(IterableDataset):
    """Shuffles as WebDataset does by default: by the time, or here by any seed. It ends after `size` samples."""

    def __init__(self, seed, size=24):
        self.seed, self.size = seed, size

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(24), 24)[: self.size])


@ranks.case(sizes=(1, 2), each=[{"shard": True}, {"shard": "already"}])
def test_a_stream_that_gives_other_samples_when_it_is_read_again_stops(rt, shard):
    def resumed(dataset, **options):
        rt.load(folder, {"loader": (loader := rt.prepare(DataLoader(dataset, 2), shard=shard))}, **options)
        return [x.tolist() for x in loader]

    list(itertools.islice(batches := iter(first := rt.prepare(DataLoader(Shuffled(0), 2), shard=shard)), 3))
    with shared_folder(rt) as folder:
        rt.save(folder, {"loader": first})
        rest = [x.tolist() for x in batches]
        assert resumed(Shuffled(0)) == rest
        for dataset in (Shuffled(1), Shuffled(0, size=4)):
            with pytest.raises(core.CoreError, match="Shuffled yields other samples than it did before the save"):
                resumed(dataset)
        with pytest.warns(core.CoreWarning, match="all the same"):
            assert len(resumed(Shuffled(1), strict=False)) == len(rest)


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ({"read": [4, 2]}, [[1003, 1004], [5], [1005, 1006]]),
        (
            {
                "read": [4, 2],
                "next": 1,
                "states": [{"state": {"position": at}, "read": at, "seed": 0} for at in (4, 2)],
            },
            [[1003, 1004], [5], [1005, 1006]],
        ),
    ],
)
def test_a_position_of_format_2_resumes(position, expected):
    with core.Runtime(accelerator="cpu") as rt:
        loader = rt.prepare(DataLoader(Counting(0, 5), 2, num_workers=2))
        loader.load_state_dict(loader.state_dict() | {"position": position})
        assert [x.long().tolist() for x in loader][:3] == expected
