"""How long a save stops the training, and what memory it adds, beside torch's ways to save. All sync to the disk."""

import gc
import os
import random
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from measure import cost, record

import core

ROUNDS = {1: 7, 4: 3}  # by the size in GB


def compare(rt: core.Runtime, gigabytes: int, folder: Path) -> None:
    model = rt.prepare(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64 * gigabytes))))
    weights, copies, pending = model.state_dict(), [], []

    def copy() -> None:
        copies[:] = copies or map(torch.empty_like, weights.values())
        for target, source in zip(copies, weights.values(), strict=True):
            target.copy_(source)

    def torch_save() -> None:
        with (folder / "weights.pt").open("wb") as file:
            torch.save(weights, file)
            file.flush()
            os.fsync(file.fileno())

    contenders = {
        "copy": copy,
        "torch.save": torch_save,
        "dcp.save": lambda: dcp.save(weights, checkpoint_id=folder),
        "dcp.async_save": lambda: pending.append(dcp.async_save(weights, checkpoint_id=folder)),
        "core": lambda: rt.save(folder, {"model": model}),
        "core, wait=False": lambda: pending.append(rt.save(folder, {"model": model}, wait=False)),
    }
    order, generator = list(contenders), random.Random(0)
    stalls, totals, memory = defaultdict(list), defaultdict(list), defaultdict(list)

    def run(name: str) -> None:
        started = time.perf_counter()
        contenders[name]()
        stalls[name].append(time.perf_counter() - started)
        while pending:
            pending.pop().result()

    for _ in range(ROUNDS[gigabytes] + 1):
        generator.shuffle(order)
        for name in order:
            shutil.rmtree(folder)
            folder.mkdir()
            gc.collect()
            os.sync()
            seconds, size = cost(lambda name=name: run(name))
            totals[name].append(seconds)
            memory[name].append(size)
    record(f"first stall, {gigabytes} GB", {name: each[:1] * 2 for name, each in stalls.items()})
    record(f"stall, {gigabytes} GB", {name: each[1:] for name, each in stalls.items()})
    record(f"until synced, {gigabytes} GB", {name: each[1:] for name, each in totals.items()})
    record(f"most added memory, {gigabytes} GB", {name: [max(each)] for name, each in memory.items()}, "B")

    rt.save(folder, {"model": model}, wait=False).result()
    torch.nn.init.zeros_(model[-1].weight)
    loads = [cost(lambda: rt.load(folder, {"model": model})) for _ in range(3)]
    assert torch.equal(model[-1].weight, copies[-1])
    record(f"load, {gigabytes} GB", {"core": [seconds for seconds, _ in loads]})
    record(f"load memory, {gigabytes} GB", {"core": [size for _, size in loads]}, "B")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")
    for gigabytes in ROUNDS:
        with core.Runtime(accelerator="cpu", devices=1) as rt, tempfile.TemporaryDirectory() as folder:
            compare(rt, gigabytes, Path(folder))
