"""What a checkpoint's records cost on thousands of simulated ranks, for a Llama of 8B weights with AdamW.

The ranks' tensors are meta tensors, and the store is a dict, so only the records are timed. One ordinary rank runs the
real code. Rank 0 gets the others' receipts and indexes made up from that one's, each with its own boxes.
"""

import json
import statistics
import time
import tracemalloc
from types import SimpleNamespace

import torch

from core._checkpoint.holders import index_name, merge
from core._checkpoint.manifests import read_sealed, sealed
from core._checkpoint.reader import Reader
from core._checkpoint.stores import Store
from core._checkpoint.transfers import Fetcher
from core._checkpoint.writer import Writer

LAYER = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096), "norm1": (4096,), "norm2": (4096,)}
LAYER |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
WEIGHTS = {f"layers.{at}.{name}": shape for at in range(32) for name, shape in LAYER.items()}
WEIGHTS |= {"embedding": (128256, 4096), "head": (128256, 4096), "norm": (4096,)}
SHAPES = {f"{kind}/{name}": shape for kind in ("model", "exp_avg", "exp_avg_sq") for name, shape in WEIGHTS.items()}
TENSORS = {key: torch.empty(shape, device="meta") for key, shape in SHAPES.items()}


class Memory(Store):
    def __init__(self):
        super().__init__("memory", None)
        self.files = {}

    def write(self, name, chunks, is_synced=True):
        self.files[name] = b"".join(chunks)

    def read(self, name):
        return self.files[name]


def box_of(shape, rank, ranks):
    """Cut the rows as `fully_shard` does."""
    each = -(-shape[0] // ranks)
    first = min(each * rank, shape[0])
    return (first, *[0] * len(shape[1:])), (min(each, shape[0] - first), *shape[1:])


def save(store, rank, ranks, holdings):
    """Do what a rank does for a save, but for its data. Returns its receipt as it goes to the store."""
    places = {shape: box_of(shape, rank, ranks) for shape in set(SHAPES.values())}
    boxes = {shape: [(torch.empty(size, device="meta"), start)] for shape, (start, size) in places.items()}
    shards = SimpleNamespace(is_sharded=lambda tensor: True, boxes=lambda tensor: boxes[tensor.shape])
    shards.counted = shards.boxes
    writer = Writer(shards, rank, is_lazy=False)
    for key, tensor in TENSORS.items():
        writer.add("", key, tensor, counts=False)
    rows = [holdings[at : at + 32] for at in range(0, len(holdings), 32)]  # as the exchange returns them
    rows[rank] = writer.holdings()
    writer.plan(rows, store.file_bytes)
    return json.dumps(writer.write_index(store, "data", {}))


def commit(store, receipts, ranks):
    """Do what rank 0 does besides."""
    content = merge(
        list(map(json.loads, receipts)), lambda some: [read_sealed(store, f"data/{index_name(each)}") for each in some]
    )
    layout = {"data": list(range(ranks)), "model": [0] * ranks}
    store.write("manifest.json", [sealed({"folder": "data", "layout": layout, **content})])


def load(store, rank, ranks):
    """Find a rank's parts, without reading them."""
    with Fetcher(store) as fetcher:
        reader = Reader(read_sealed(store, "manifest.json"), fetcher)
        reader.own(rank)
        for key, shape in SHAPES.items():
            if (box := box_of(shape, rank, ranks))[1][0]:
                assert list(reader.boxes(reader.find(key, False), [box]))


def measured(work):
    """Return the seconds of seven runs, and the peak bytes of Python's objects in another."""
    seconds = []
    for _ in range(7):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def run(ranks):
    store, holdings = Memory(), b"".join((rank + 1).to_bytes(32, "little") for rank in range(ranks))
    first = json.loads(save(store, 0, ranks, holdings))
    keys = read_sealed(store, f"data/{index_name(0)}")["groups"]
    receipts = []
    for rank in range(ranks):
        boxes = [[group, *box_of(SHAPES[keys[group][0]], rank, ranks)] for group, _, _ in first["boxes"]]
        receipts.append(json.dumps(first | {"boxes": [each for each in boxes if each[2][0]]}))
    assert json.loads(save(store, 1, ranks, holdings))["boxes"] == json.loads(receipts[1])["boxes"]
    # Rank 0 reads the index of the first and of the last rank.
    store.files[f"data/{index_name(ranks - 1)}"] = store.files[f"data/{index_name(0)}"]
    steps = {
        "a rank's save": lambda: save(store, 1, ranks, holdings),
        "rank 0's commit": lambda: commit(store, receipts, ranks),
        "a rank's load": lambda: load(store, 1, ranks),
    }
    for name, work in steps.items():
        seconds, peak = measured(work)
        print(f"{ranks:5} ranks, {name:16} {statistics.median(seconds) * 1e3:7.1f} ms {peak / 1e6:6.2f} MB")
    print(f"{ranks:5} ranks, the manifest has {len(store.files['manifest.json']) / 1e3:.0f} kB")


for count in (64, 512, 4096):
    run(count)
