"""A script for `core verify`. Its first argument names a fault to put in, or another way to write it."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core

WAY, PADDING = sys.argv[1] if len(sys.argv) > 1 else "", -100


class Gated(nn.Module):
    """One projection gives both the values and their gates."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x):
        values, gates = self.up(x).chunk(2, -1)
        return self.down(values * gates.sigmoid())


def network():
    random = [nn.BatchNorm1d(6), nn.Dropout(0.2)]
    return nn.Sequential(nn.Embedding(20, 16), Gated(), *random, nn.GELU(), nn.Linear(16, 20))


def texts():
    tokens = torch.randint(20, (75, 6))
    lengths = torch.randint(1, 7, (len(tokens), 1))
    return TensorDataset(tokens, tokens.roll(1, 1).masked_fill(torch.arange(6) >= lengths, PADDING))


def plan():
    if WAY != "wrong plan":
        return {"1.up": "column", "1.down": "row"}
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    return {"1.up": ColwiseParallel(), "1.down": RowwiseParallel()}


def backward(rt, model, x, y):
    logits = model(x)
    if WAY in ("noise", "idle noise"):
        logits = logits + torch.randn_like(logits) * random.random() * (WAY == "noise")
    loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum" if WAY == "sum" else "mean")
    if WAY == "token mean":  # by hand, where autograd shows no denominator
        loss = F.cross_entropy(logits[y != PADDING], y[y != PADDING], reduction="none").mean()
    if WAY in ("gather", "gather with gradients"):
        ours, keys = logits[:, 0], logits[:, 1]
        keys = rt.all_gather(keys, sync_grads=WAY != "gather", cat_dim=0)
        loss = F.cross_entropy(ours @ keys.T, torch.arange(len(x), device=rt.device) + rt.data_rank * len(x))
    loss = loss * 20 if WAY == "overflows" else loss
    is_counted = WAY not in ("sum", "token mean", "no count", "gather", "gather with gradients")
    rt.backward(loss, count=(y != PADDING).sum() if is_counted else None)
    return loss


def train(rt):
    model, plain = network(), DataLoader(texts(), 4, shuffle=True, drop_last="gather" in WAY)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01 * (rt.world_size if WAY == "rate" else 1))
    optimizer.param_groups[0]["weight_decay"] *= rt.world_size if WAY == "decay" else 1
    has_plan = WAY != "wrong plan" or rt.world_size > 1
    model, optimizer, loader = rt.prepare(model, optimizer, plain, plan=plan() if has_plan else None)
    state = {"model": model, "optimizer": optimizer}
    for _ in range(int(sys.argv[2]) if WAY == "epochs" else 2):
        for x, y in plain if WAY == "unprepared" else loader:
            optimizer.zero_grad()
            if WAY == "closure":
                rt.optimizer_step(optimizer, lambda x=x, y=y: backward(rt, model, x, y))
                continue
            backward(rt, model, x, y)
            rt.clip_grad_norm(model, 5.0)
            optimizer.step() if WAY == "bare step" else rt.optimizer_step(optimizer)
            if WAY == "saves":
                rt.save("checkpoint", state)
                rt.load("checkpoint", state)
            if WAY == "raises":
                raise ValueError("a fault of the script's")


if WAY == "launch":
    core.launch(train)
elif WAY != "no step":
    with core.Runtime() as runtime:
        train(runtime)
