"""A transformer's step on the mesh of `core run --mesh`, beside the same mesh written by hand in torch."""

import torch
import torch.nn.functional as F
from measure import in_turns, record
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import core

WIDTH, HEAD, DEPTH, BATCH, TOKENS = 512, 64, 4, 4, 128
PLAN = {"*.q": "column", "*.k": "column", "*.v": "column", "*.out": "row", "*.up": "column", "*.down": "row"}


class Layer(nn.Module):
    """It leaves the number of heads to `view`, as torch's own styles need."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first(x)
        heads = (each(normed).view(BATCH, TOKENS, -1, HEAD).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def new() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(DEPTH)))


def by_hand(mesh) -> nn.Module:
    model = new()
    if mesh["tensor"].size() > 1:
        styles = {"column": ColwiseParallel, "row": RowwiseParallel}
        parallelize_module(model, mesh["tensor"], {path: styles[style]() for path, style in PLAN.items()})
    data = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    for module in (*model, model) if data.size() > 1 else ():
        fully_shard(module, mesh=data).set_force_sum_reduction_for_comms(True)  # gloo cannot average
    return model


torch.set_num_threads(1)
with core.Runtime(accelerator="cpu") as rt:
    plain = by_hand(rt.mesh)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), 1e-4)
    ours, optimizer = rt.prepare(ours := new(), torch.optim.AdamW(ours.parameters(), 1e-4), plan=PLAN)
    x = torch.randn(BATCH, TOKENS, WIDTH, generator=torch.Generator().manual_seed(rt.data_rank))

    def plain_step() -> None:
        plain(x).square().mean().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    def step() -> None:
        rt.backward(ours(x).square().mean())
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()

    name = ",".join(f"{axis}={size}" for axis, size in rt.strategy.config.mesh.items() if size > 1)
    record(name, in_turns({"plain": plain_step, "core": step}, rounds=30, before=rt.barrier))
    with torch.no_grad():
        torch.testing.assert_close(ours(x), plain(x) + 0, rtol=0, atol=1e-2)
