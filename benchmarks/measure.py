"""Time contenders in turns, so that a change in the machine's speed falls on all of them alike."""

import itertools
import json
import os
import random
import statistics
import threading
import time
from collections.abc import Callable, Mapping

import psutil


def in_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1, before: Callable[[], object] = tuple
) -> dict[str, list[float]]:
    """The median seconds of a call, in each round. A first round warms up, and is left out."""
    order, generator = list(contenders), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds + 1):
        generator.shuffle(order)
        for name in order:
            run = contenders[name]
            before()
            moments = [time.perf_counter()]
            for _ in range(calls):
                run()
                moments.append(time.perf_counter())
            times[name].append(statistics.median(end - start for start, end in itertools.pairwise(moments)))
    return {name: values[1:] for name, values in times.items()}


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


def record(case: str, samples: Mapping[str, list[float]], unit: str = "s") -> None:
    if os.environ.get("RANK", "0") == "0":
        with open(os.environ["BENCH_RESULTS"], "a") as file:
            print(json.dumps({"case": case, "unit": unit, "samples": samples}), file=file)
