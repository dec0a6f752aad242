"""Copies on a second stream. No GPU is at hand, so the device's streams are doubles that note what they wait for."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import core
from builtin_plugins.accelerators.cpu import Cpu


class Stream:
    """Its work counts as done only for a stream that has waited for it since."""

    def __init__(self):
        self.work, self.awaited = set(), set()

    def wait_stream(self, other):
        self.awaited |= other.work


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("workers", [0, 1])
def test_with_workers_the_next_batch_is_copied_beside_the_step(monkeypatch, workers):
    streams, copies = [main := Stream()], []

    @contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    class Pinning(Cpu):
        pin_memory = True

        def transfer(self, tensor, device):
            assert streams[-1] is main or main.work <= streams[-1].awaited
            streams[-1].work.add(("copy", tensor.item()))
            copies.append(streams[-1])
            return tensor.clone()

    class Plugin:
        @core.hookimpl
        def create_accelerator(self):
            return core.Offer("pinning", 99, Pinning)

    for name, value in {"Stream": Stream, "stream": on, "current_stream": lambda: streams[-1]}.items():
        monkeypatch.setattr(torch.cpu, name, value)
    with core.Runtime(plugins=[Plugin()], memory_format="contiguous_format") as rt:
        for at, batch in enumerate(rt.prepare(DataLoader(range(4), num_workers=workers))):
            assert batch.item() == at
            assert ("copy", at) in main.work | main.awaited
            assert len(copies) == min(at + 1 + workers, 4)
            assert at == 3 or ("copy", at + 1) not in main.awaited
            main.work.add(("step", at))
    assert [each is main for each in copies] == [not workers] * 4
