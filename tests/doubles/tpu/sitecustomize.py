"""A host of TPU chips, made of real torch_xla on its CPU runtime. Python loads this from its path.

torch_xla starts a process for each chip, in its own pool, and each has one CPU device. An all-reduce gets its numbers
from the other processes through files, and is then recorded in the graph as the real, lazy operation. XLA's own log of
the graphs that it has run shows whether each collective ran exactly once, and a replica fails if not. What a TPU
refuses is refused.

STRICT_XLA names a folder for the exchange, and STRICT_XLA_CHIPS the number of chips.
"""

import collections
import functools
import itertools
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace


def refuse(what):
    raise RuntimeError(f"strict XLA: {what}")


class Replica:
    def __init__(self, folder, chips):
        self.folder, self.chips = folder / f"launch-{os.getppid()}", chips
        self.log, self.read = folder / f"graphs-{os.getpid()}", 0
        self.begun, self.runs = 0, []  # since the last cut: the collectives, and how many of them each graph has held
        self.turns, self.exchanging = collections.Counter(), threading.Lock()

    @property
    def rank(self):
        return int(os.environ.get("PJRT_LOCAL_PROCESS_RANK", 0))

    @property
    def size(self):
        return self.chips if "PJRT_LOCAL_PROCESS_RANK" in os.environ else 1

    def new_graphs(self):
        text = b"".join(path.read_bytes()[self.read :] for path in self.log.parent.glob(f"{self.log.name}.*"))
        self.read += len(text)
        return [count for graph in text.split(b"## BEGIN_GRAPH") if (count := graph.count(b"xla::cross_replica_sum"))]

    def all_reduce(self, real, op, tensor, scale=1.0, groups=None, pin_layout=True):
        import torch

        groups = groups or [list(range(self.size))]
        if len(set(map(len, groups))) > 1 or sorted(itertools.chain(*groups)) != list(range(self.size)):
            refuse(f"the replica groups {groups} are not of one size, or leave a replica out")
        if tensor.dtype in (torch.int64, torch.float64) and op != "sum":
            refuse(f"{op} of {tensor.dtype} is not lowered")
        self.runs += self.new_graphs()
        numbers = tensor.cpu()
        self.new_graphs()  # that run was ours
        parts = self.exchange(next(group for group in groups if self.rank in group), op, numbers)
        join = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "mul": torch.mul}[op]
        self.begun += 1
        result = functools.reduce(join, parts)
        wide = result.float() if result.element_size() == 2 else result  # the CPU runtime lacks the half precisions
        return real("sum", wide.to(tensor.device), scale, [], pin_layout).to(tensor.dtype)

    def exchange(self, members, op, numbers):
        self.turns[name := "-".join(map(str, members))] += 1
        paths = {rank: self.folder / f"{name}.{self.turns[name]}.{rank}" for rank in members}
        self.folder.mkdir(exist_ok=True)
        (draft := self.folder / f"draft.{self.rank}").write_bytes(pickle.dumps((op, numbers)))
        draft.replace(paths[self.rank])
        with self.exchanging:
            while not all(path.exists() for path in paths.values()):  # for ever, as a TPU would
                time.sleep(0.001)
        theirs = [pickle.loads(path.read_bytes()) for path in paths.values()]
        if len(kinds := {(op, each.dtype, each.shape) for op, each in theirs}) > 1:
            refuse(f"the replicas run different sequences of collectives: {kinds}")
        return [each for _, each in theirs]

    def cut(self, real, *arguments, **keywords):
        real(*arguments, **keywords)
        (begun, runs), self.begun, self.runs = (self.begun, self.runs + self.new_graphs()), 0, []
        if len(runs) > 1:  # each collective hangs on the one before, so every graph holds the first
            refuse(f"replica {self.rank} has run a collective {len(runs)} times")
        if sum(runs) != begun:
            refuse(f"the replicas run different sequences of collectives: replica {self.rank} has dropped one")

    def wait(self, real, *arguments, **keywords):
        with self.exchanging:
            real(*arguments, **keywords)


def install():
    assert (os.environ["PJRT_DEVICE"], os.environ["TPU_SKIP_MDS_QUERY"]) == ("CPU", "1")
    replica = Replica(Path(os.environ["STRICT_XLA"]), int(os.environ["STRICT_XLA_CHIPS"]))
    os.environ.update(XLA_SAVE_TENSORS_FILE=str(replica.log), XLA_SAVE_TENSORS_FMT="text")
    import torch_xla
    from torch_xla import runtime
    from torch_xla._internal import pjrt
    from torch_xla.core import xla_model

    from plugins_xla import host

    native = torch_xla._XLAC
    xla_model.all_reduce = functools.partial(replica.all_reduce, xla_model.all_reduce)
    native._xla_get_device_ordinal = lambda _: replica.rank
    native._xla_step_marker = functools.partial(replica.cut, native._xla_step_marker)
    native._xla_wait_device_ops = functools.partial(replica.wait, native._xla_wait_device_ops)
    xla_model.get_memory_info = lambda *_: (
        refuse("SPMD:0 has no memory figures") if runtime.is_spmd() else {"bytes_used": 1, "peak_bytes_used": 1}
    )
    runtime.world_size = runtime.local_device_count = lambda: replica.size
    runtime.global_ordinal = runtime.local_ordinal = lambda: replica.rank
    chips = SimpleNamespace(physical_chip_count=lambda: replica.chips, configure_multiprocess=lambda *_: None)
    pjrt.plugins = SimpleNamespace(using_dynamic_plugins=lambda: True, default=lambda: chips)

    # Only our plugin believes in the TPU. torch_xla goes on seeing PJRT_DEVICE=CPU.
    host.PCI, host.requested_runtime, host.find_spec = replica.log.parent / "pci", lambda: "TPU", lambda _: True


if "STRICT_XLA" in os.environ and "resource_tracker" not in " ".join(sys.orig_argv):
    install()
