"""Time contenders in turns, so that a change in the machine's speed falls on all of them alike."""

import ctypes
import gc
import itertools
import json
import os
import random
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's malloc
Builder = Callable[[], Callable[[], object]]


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


def peak_memory(warm_ups: Iterable[Builder], builders: Mapping[str, Builder], device) -> tuple[dict, dict[str, int]]:
    """Build each contender's step. Returns the steps, and the most bytes that each holds during its second one.

    The `warm_ups` pay for what is loaded or compiled only once.
    """
    import torch

    libc, steps, peaks = ctypes.CDLL(None), {}, {}

    def held(what: str) -> int:
        if device.type != "cpu":
            return (torch.accelerator.memory_allocated if what == "RSS" else torch.accelerator.max_memory_allocated)()
        return 1024 * int(re.findall(rf"Vm{what}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def start_anew() -> int:
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        if device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        return held("RSS")

    libc.mallopt(_MMAP_THRESHOLD, 2**16)  # a freed tensor goes back to the system at once
    for build in warm_ups:
        build()()
    for name, build in builders.items():
        before = start_anew()
        steps[name] = step = build()
        step()
        start_anew()
        step()
        peaks[name] = held("HWM") - before
    # Where glibc itself arrives in a long run.
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_TRIM_THRESHOLD, 2**26)
    return steps, peaks


def record(case: str, samples: Mapping[str, list[float]], unit: str = "s") -> None:
    if os.environ.get("RANK", "0") == "0":
        with open(os.environ["BENCH_RESULTS"], "a") as file:
            print(json.dumps({"case": case, "unit": unit, "samples": samples}), file=file)


def handed_over(step: Callable[[], object]) -> list[tuple[str, int, bool]]:
    """Run a step. For each tensor given to a collective, list the operator, the bytes, and if it has floats."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if any(kind.__name__ not in ("Tensor", "FakeTensor") for kind in types):
                return NotImplemented  # a DTensor's own collectives come back here
            if "c10d" in operator.namespace and "wait" not in str(operator) and "wrap" not in str(operator):
                named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
                sent = next(value for name, value in named.items() if "input" in name or name.startswith("tensor"))
                sizes.extend((str(operator), each.nbytes, each.is_floating_point()) for each in tree_leaves(sent))
            return operator(*args, **(kwargs or {}))

    with Counting():
        step()
    return sizes
