"""A transformer's step on the mesh of `core run --mesh`, beside the same mesh written by hand in torch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import handed_over, in_turns, record
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import core

WIDTH, HEAD, DEPTH, EXPERTS = 512, 64, 4, 8
SPLIT = {"*.q": "column", "*.k": "column", "*.v": "column", "*.out": "row"}
DENSE = {"*.mlp.0": "column", "*.mlp.2": "row"}


def swap(x: torch.Tensor, split: int, join: int, group) -> torch.Tensor:
    parts = all_to_all_single_autograd(torch.stack(x.chunk(group.size(), split)), None, None, group)
    return torch.cat(parts.unbind(), join)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH)

    def each(self, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        order = chosen.argsort(stable=True)
        groups = rows[order].split(chosen.bincount(minlength=len(self.up)).tolist())
        outputs = [F.gelu(x @ up) @ down for x, up, down in zip(groups, self.up, self.down, strict=True)]
        return torch.cat(outputs)[order.argsort()]

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        rows = self.each(x.repeat_interleave(chosen.size(1), 0), chosen.flatten())
        return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1)


class RoutedExperts(Experts):
    """Expert parallelism by hand."""

    def each(self, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        order, counts, own = chosen.argsort(stable=True), chosen.bincount(minlength=EXPERTS), len(self.up)
        dist.all_to_all_single(arrived := torch.empty_like(counts), counts, group=self.group)
        sent, received = (each.view(-1, own).sum(1).tolist() for each in (counts, arrived))
        rows = all_to_all_single_autograd(rows[order], received, sent, self.group)
        rows = super().each(rows, torch.arange(own).repeat(self.group.size()).repeat_interleave(arrived))
        return all_to_all_single_autograd(rows, sent, received, self.group)[order.argsort()]


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(tokens := x.flatten(0, 1)).softmax(-1).topk(2)
        return self.experts(tokens, chosen, weights).view_as(x)


class Layer(nn.Module):
    """It leaves the number of heads to `view`, as torch's own styles need. `context` is a group, if split by hand."""

    context = None

    def __init__(self, has_experts: bool) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        dense = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.mlp = Mixture() if has_experts else nn.Sequential(*dense)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first(x)
        heads = [each(normed).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for each in (self.q, self.k, self.v)]
        heads = [swap(each, 1, 2, self.context) for each in heads] if self.context else heads
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        mixed = swap(mixed, 2, 1, self.context) if self.context else mixed
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def new(sizes) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Identity(), *(Layer(sizes["expert"] > 1) for _ in range(DEPTH)))


def by_hand(mesh, sizes) -> nn.Module:
    model, experts = new(sizes), set()
    if sizes["tensor"] > 1:
        styles = {"column": ColwiseParallel, "row": RowwiseParallel}
        for layer in model[1:]:
            plan = {path[2:]: styles[style]() for path, style in (SPLIT | DENSE).items()}
            parallelize_module(layer, mesh["tensor"], plan)
    for layer in model[1:]:
        layer.context = mesh["context"].get_group() if sizes["context"] > 1 else None
        if sizes["expert"] > 1:
            module = layer.mlp.experts
            module.__class__, module.group = RoutedExperts, mesh["expert"].get_group()
            for name, weight in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(weight.chunk(sizes["expert"])[module.group.rank()].clone()))
                getattr(module, name).register_hook(lambda gradient: gradient / sizes["expert"])
            experts.update(module.parameters())
    if names := tuple(name for name in sizes if name != "tensor" and sizes[name] > 1):
        for module in (*model[1:], model):  # gloo cannot average
            fully_shard(module, mesh=mesh[names], ignored_params=experts).set_force_sum_reduction_for_comms(True)
    return model


torch.set_num_threads(1)
with core.Runtime(accelerator="cpu") as rt:
    sizes = rt.strategy.config.mesh
    plain, ours = by_hand(rt.mesh, sizes), new(sizes)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), 1e-4)
    plan = SPLIT | {"0": "sequence"} | ({"*.mlp.experts": "experts"} if sizes["expert"] > 1 else DENSE)
    ours, optimizer = rt.prepare(ours, torch.optim.AdamW(ours.parameters(), 1e-4), plan=plan)
    shape = (1, 1024, WIDTH) if sizes["context"] > 1 else (4, 128, WIDTH)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(rt.data_rank))

    def own_part(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.chunk(sizes["context"], 1)[rt.mesh["context"].get_local_rank()]

    def plain_step() -> None:
        plain(own_part(x)).square().mean().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    def step() -> None:
        rt.backward(ours(x).square().mean())
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()

    name, steps = (
        ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1),
        {"plain": plain_step, "core": step},
    )
    with torch.no_grad():
        output = ours(x)
        torch.testing.assert_close(
            own_part(getattr(output, "full_tensor", output.clone)()), plain(own_part(x)) + 0, rtol=0, atol=1e-3
        )
    record(name, in_turns(steps, rounds=20, before=rt.barrier))
    record(f"sent, {name}", {who: [sum(size for _, size, _ in handed_over(each))] for who, each in steps.items()}, "B")
