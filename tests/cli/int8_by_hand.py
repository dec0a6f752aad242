"""Runs on two ranks where the int8 example is installed, and compares it with torch's own fake quantization."""

from copy import deepcopy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core

torch.manual_seed(0)
FIRST = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
DATA = TensorDataset(torch.randn(11, 4), torch.randn(11, 2))


def quantized(layer, x):
    steps = layer.weight.detach().abs().amax(1) / 127
    weight = torch.fake_quantize_per_channel_affine(layer.weight, steps, steps.int() * 0, 0, -128, 127)
    return nn.functional.linear(x, weight, layer.bias)


expected = deepcopy(FIRST)
optimizer = torch.optim.SGD(expected.parameters(), 0.1)
for x, y in DataLoader(DATA, 4):
    optimizer.zero_grad()
    nn.functional.mse_loss(quantized(expected[2], quantized(expected[0], x).tanh()), y).backward()
    optimizer.step()

for precision, mesh in [
    ("32", "replicate=2"),
    *(("int8-qat", f"{axis}=2") for axis in ("replicate", "shard", "tensor")),
]:
    with core.Runtime(precision=precision, mesh=mesh) as rt:
        model, loader = deepcopy(FIRST), DataLoader(DATA, 4 // rt.data_world_size)
        model, optimizer, loader = rt.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader, plan={"0": "column", "2": "row"}
        )
        for x, y in loader:
            optimizer.zero_grad()
            rt.backward(nn.functional.mse_loss(model(x), y))
            rt.optimizer_step(optimizer)
        with rt.unsharded(model):
            error = max((a - b).abs().max() for a, b in zip(model.parameters(), expected.parameters(), strict=True))
        assert (error < 1e-6) == (precision != "32"), (mesh, error)
print("all equal")
