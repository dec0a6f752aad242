"""A small regression that every rank can build alike, without the global generators."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from core._runtime import Runtime

PLAN = {"0": ("column", "sequence"), "2": "row"}


class Network(nn.Sequential):
    def __init__(self, rt: Runtime) -> None:
        width = math.lcm(8, (rt.strategy.config.mesh or {}).get("tensor", 1))
        super().__init__(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5, generator)


def replicas(rt: Runtime) -> int:
    """Return how many times `batch_size` the global batch has."""
    return rt.data_world_size * rt.strategy.layout().batches_per_rank


def batch(samples: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(samples)
    return torch.randn(samples, 4, generator=generator), torch.randn(samples, 2, generator=generator) + 1


def loss_of(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    loss: Tensor = (model(x) - y).square().mean()
    return loss


def whole(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU. For a sharded tensor this is a collective."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to("cpu", copy=True)


def weights(model: nn.Module) -> Tensor:
    return torch.cat([whole(each).reshape(-1).double() for each in model.parameters()])


def gradients(model: nn.Module) -> Tensor:
    parts = [torch.zeros(each.shape) if each.grad is None else whole(each.grad) for each in model.parameters()]
    return torch.cat([part.reshape(-1).double() for part in parts])
