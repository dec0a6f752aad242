"""Wraps both operations, and writes `rank-N.json` for Perfetto into the folder TRACE_DIR (default: `traces`)."""

import atexit
import json
import os
import time
from collections import defaultdict
from pathlib import Path

import core

_events_of_rank = defaultdict(list)  # by rank, because ranks may be threads of one process


def _timed(runtime, name, **details):
    start = time.time_ns()
    try:
        return (yield)
    finally:
        runtime.accelerator.synchronize(runtime.device)  # or we would time only the asking
        times = {"ts": start / 1000, "dur": (time.time_ns() - start) / 1000}
        rank = runtime.global_rank
        _events_of_rank[rank].append({"name": name, "ph": "X", "pid": rank, "tid": 0, "args": details, **times})


@core.hookimpl(wrapper=True)
def all_gather(runtime, tensor):
    return (yield from _timed(runtime, "all_gather", bytes=tensor.nbytes))


@core.hookimpl(wrapper=True)
def optimizer_step(runtime, optimizer):
    return (yield from _timed(runtime, "optimizer_step", optimizer=type(optimizer).__name__))


@atexit.register
def _write():
    folder = Path(os.environ.get("TRACE_DIR", "traces"))
    for rank, events in _events_of_rank.items():
        folder.mkdir(parents=True, exist_ok=True)
        title = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}}
        (folder / f"rank-{rank}.json").write_text(json.dumps({"traceEvents": [title, *events]}))
