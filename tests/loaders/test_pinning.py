"""Pinned memory. No GPU is at hand, so `pin_memory` is a double that refuses what torch's refuses."""

import pytest
import torch
from support import assert_same
from torch.utils.data import DataLoader, IterableDataset

import core
from builtin_plugins.accelerators.cpu import Cpu
from core._checkpoint import staging


class Pinning(Cpu):
    pin_memory = True

    @core.hookimpl
    def create_accelerator(self):
        return core.Offer("pinning", 99, Pinning)


@pytest.fixture
def rt():
    with core.Runtime(plugins=[Pinning()]) as runtime:
        yield runtime


@pytest.fixture
def torch_pins(rt, monkeypatch):
    def pin_memory(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        copy.was_pinned = True
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(6))


def collate(samples):
    mask, on_device = torch.ones(3).expand(len(samples), 3), torch.empty(len(samples), device="meta")
    return {"x": torch.tensor(samples), "rest": (mask, on_device, "text")}


@pytest.mark.parametrize("data", [range(6), Numbers()], ids=["indexed", "stream"])
@pytest.mark.parametrize("workers", [0, 1])
def test_what_cannot_be_pinned_passes_and_the_rest_is_pinned(rt, torch_pins, data, workers):
    batches = list(rt.prepare(DataLoader(data, 2, collate_fn=collate, num_workers=workers)))
    assert [each["x"].tolist() for each in batches] == [[0, 1], [2, 3], [4, 5]]
    for batch in batches:
        mask, on_device, text = batch["rest"]
        assert (batch["x"].was_pinned, mask.tolist(), on_device.is_meta, text) == (True, [[1] * 3] * 2, True, "text")


def test_a_subclass_that_iterates_by_itself_sees_its_own_batches(rt, torch_pins):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * self.collate_fn(indices) for indices in self.batch_sampler)

    assert [each.tolist() for each in rt.prepare(Doubling(range(4), 2))] == [[0, 2], [4, 6]]


def test_a_save_in_the_background_pins_little_more_than_it_holds(rt, monkeypatch, tmp_path):
    pinned, empty = [], torch.empty

    def allocate(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        pinned.extend([1 << (tensor.nbytes - 1).bit_length()] * pin_memory)  # it rounds up, and gives nothing back
        return tensor

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(staging, "BLOCK_BYTES", block := 2**14)
    state = {"one row": torch.randn(1, 2**15 + 1), "transposed": torch.randn(33, 70).double().T}
    state |= {"flags": torch.rand(4099) < 0.5, "half": torch.randn(7).bfloat16(), "scalar": torch.tensor(3)}
    for more in ({}, {}, {"complex": torch.randn(1500, dtype=torch.complex128).conj()}):
        state |= more
        saving, expected = (
            rt.save(tmp_path / "run", state, wait=False),
            {key: each.clone() for key, each in state.items()},
        )
        state["one row"].add_(1)
        saving.result()
        assert 0 <= sum(pinned) - sum(each.nbytes for each in state.values()) < block
        rt.load(tmp_path / "run", loaded := dict.fromkeys(state))
        assert_same(loaded, expected, atol=0)
