"""How memory and time grow: a loader with the number of ranks, and a checkpoint with its size."""

import tempfile
import threading
import time
from collections.abc import Callable

import psutil
import torch
from measure import record
from torch.utils.data import DataLoader

import core


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most bytes that the process grew by. Mapped files, which the system can drop, do not count."""
    process, done, sizes = psutil.Process(), threading.Event(), []

    def sample() -> None:
        memory = process.memory_info()
        sizes.append(memory.rss - memory.shared)

    def watch() -> None:
        while not done.wait(0.005):
            sample()

    sample()
    (watcher := threading.Thread(target=watch)).start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    return seconds, max(sizes) - sizes[0]


class Crowd:
    """One real rank among many that all say what it says."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    @core.hookimpl
    def detect_environment(self) -> core.Offer:
        return core.Offer("crowd", 99, type("Crowd", (core.Environment,), {"world_size": self.ranks}))

    @core.hookimpl
    def make_strategy(self, config, accelerator, environment) -> core.Offer:
        kind = type("Echo", (core.Strategy,), {"all_gather": lambda _, flat, group: flat.expand(self.ranks, -1)})
        return core.Offer("echo", 99, lambda: kind(config, accelerator, environment))


def loader_bytes(outer: core.Runtime, ranks: int) -> float:
    outer.close()
    with core.Runtime(plugins=[Crowd(ranks)], environment="crowd", strategy="echo") as rt:
        loader = rt.prepare(DataLoader(range(10**7), 32, shuffle=True))
        return cost(lambda: sum(1 for _ in loader))[1]


def checkpoint_costs(rt: core.Runtime, megabytes: int, folder: str) -> list[float]:
    model = rt.prepare(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(megabytes // 16))))
    weight = model[-1].weight.clone()
    saving = cost(lambda: rt.save(folder, {"model": model}))
    torch.nn.init.zeros_(model[-1].weight)
    loading = cost(lambda: rt.load(folder, {"model": model}))
    assert torch.equal(model[-1].weight, weight)
    return [*saving, *loading]


if __name__ == "__main__":
    sizes = {f"{ranks} ranks": core.launch(loader_bytes, ranks, accelerator="cpu") for ranks in (8, 256, 4096)}
    record("loader memory", sizes, unit="B")
    costs = {}
    for megabytes in (128, 256, 512, 1024):
        with tempfile.TemporaryDirectory() as folder:
            runs = [core.launch(checkpoint_costs, megabytes, folder, accelerator="cpu")[0] for _ in range(3)]
        costs[f"{megabytes} MB"] = runs
    for at, (case, unit) in enumerate([("save", "s"), ("save memory", "B"), ("load", "s"), ("load memory", "B")]):
        record(case, {size: [each[at] for each in runs] for size, runs in costs.items()}, unit)
