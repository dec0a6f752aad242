"""The check of exact mode, which needs runtimes of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from core._exact import noise
from core._runtime import Runtime
from core.testing._probe import Probe, Problem
from core.testing._problem import Network, batch, gradients, replicas

LOOK_AT = "the device's kernels for int32, which have to wrap around; Strategy.layout and all_reduce"


class _Random(nn.Module):
    def __init__(self, rt: Runtime) -> None:
        super().__init__()
        self.norm, self.network = nn.BatchNorm1d(4), Network(rt)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        mask = nn.functional.dropout(torch.ones_like(x)) if mask is None else mask
        return self.network(self.norm(x) * mask), mask


def _backward(rt: Runtime, is_split: bool) -> tuple[Tensor, Tensor]:
    """Return the masks and the gradients of a global batch that is one sample short."""
    data = TensorDataset(*batch(4 * replicas(rt) - 1))
    model, loader = rt.prepare(_Random(rt), DataLoader(data, 4 if is_split else 4 * rt.data_world_size), shard=is_split)
    for x, y in loader:
        output, mask = model(x)
        rt.backward((output - y).square().mean() / 64)  # small enough for the first loss scale
        mask = rt.gather_samples(mask)
    rt.clip_grad_norm(model, float("inf"))
    rt.mark_step()
    return mask.cpu(), gradients(model)


def check(settings: Mapping[str, Any], problems: list[Problem]) -> None:
    settings = {**settings, "exact": True, "seed": 0}
    with Runtime(**settings) as rt:
        expected, _ = _backward(rt, is_split=False)
    with Runtime(**settings) as rt:
        probe, (mask, found) = Probe(rt, problems), _backward(rt, is_split=True)
        ours = noise.bits(0, (8, 8), None, lambda words: rt.accelerator.transfer(words, rt.device))
        probe.expect("the device's random bits", ours, noise.bits(0, (8, 8), None, Tensor.cpu))
        probe.expect("the masks of a batch that is split among the ranks", mask, expected)
        plain, (x, y) = _Random(rt).double(), batch(len(mask))
        torch.autograd.backward((plain(x.double(), mask.double())[0] - y).square().mean() / 64)
        probe.expect_near("the gradients through batch norm", found, gradients(plain))
