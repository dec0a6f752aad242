"""Recurrent layers under `exact`, on a double of a fused kernel that draws its dropout inside itself."""

import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

import core
from core._exact.recurrent import KERNELS, run_by_layer

LAYERS = {
    "lstm": lambda **options: nn.LSTM(4, 5, 3, **options),
    "projected": lambda **options: nn.LSTM(4, 5, 2, proj_size=3, bidirectional=True, **options),
    "gru": lambda **options: nn.GRU(4, 5, 2, bias=False, bidirectional=True, **options),
    "tanh": lambda **options: nn.RNN(4, 5, 2, **options),
    "relu": lambda **options: nn.RNN(4, 5, 2, nonlinearity="relu", **options),
}


class Replacing(TorchFunctionMode):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.run(function, args) if function in KERNELS else function(*args, **kwargs or {})


def fused(kernel, args):
    if not args[5]:
        return kernel(*args)
    with _disable_current_modes():
        return kernel(*args)


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.dropout = LAYERS[kind](dropout=0.4, batch_first=True), nn.Dropout(0.2)

    def forward(self, x):
        output, final = self.layer(x)
        return output.mean((1, 2)) + self.dropout(final[0] if isinstance(final, tuple) else final).mean((0, 2))


def train_each(rt):
    results = {}
    for kind in LAYERS:
        for dtype in (torch.float32, torch.float64):
            torch.manual_seed(0)
            model, data = Tagger(kind).to(dtype), torch.randn(11, 7, 4, dtype=dtype)
            loader = DataLoader(data, 4 // rt.world_size)
            model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.5), loader)
            for x in loader:
                with Replacing(fused) if rt.world_size > 1 else Replacing(lambda kernel, args: kernel(*args)):
                    loss = (model(x) - 1).square().mean()
                rt.backward(loss)
                rt.optimizer_step(optimizer)
                optimizer.zero_grad()
            results[kind, dtype] = model.state_dict()
    return results


def test_ranks_with_a_fused_kernel_end_as_one_process_without():
    alone, two = (core.launch(train_each, accelerator="cpu", devices=ranks, exact=True, seed=0) for ranks in (1, 2))
    assert_same(two, alone * 2, atol=1e-5)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("way", ["sequence first", "batch first", "packed", "one sample", "eval"])
def test_layer_by_layer_gives_what_torch_gives(kind, way):
    layer = LAYERS[kind](dropout=0.4, batch_first=way == "batch first").double().train(way != "eval")
    x = torch.randn(6, 3, 4).double()
    x = {"packed": pack_padded_sequence(x, [2, 6, 3], enforce_sorted=False), "one sample": x[:, 0]}.get(way, x)

    def results():
        torch.manual_seed(0)
        output, final = layer(x, layer(x)[1])
        return output.data, final

    expected = results()
    with Replacing(run_by_layer):
        assert_same(results(), expected)
