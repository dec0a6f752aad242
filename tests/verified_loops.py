"""Loops for `core verify`, as people write them. The first argument names one, and the second a variant."""

import copy
import sys

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import core

LOOP, WAY = [*sys.argv[1:], ""][:2]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def step(rt, optimizer, loss, count=None):
    rt.backward(loss, count=count)
    rt.optimizer_step(optimizer)
    optimizer.zero_grad()


def language_model():
    return nn.Sequential(nn.Embedding(50, 8), nn.Dropout(0.2), nn.Linear(8, 50))


def diffusion(rt):
    """Its batches have 8 samples, 8 and 1. It draws before the call and in the loss, and keeps a moving average."""
    model = nn.Sequential(nn.Linear(5, 16), nn.SiLU(), nn.Dropout(0.1), nn.Linear(16, 4))
    loader = DataLoader(torch.randn(17, 4), 8 // rt.data_world_size, shuffle=True)
    average = copy.deepcopy(model).requires_grad_(False)
    model, average, optimizer, loader = rt.prepare(model, average, adamw(model), loader)
    for _ in range(4):
        for clean in loader:
            noise, time = torch.randn_like(clean), torch.randint(10, (len(clean), 1), device=rt.device) / 10
            time = time * torch.rand(()) if WAY == "coin" else time  # a draw for the batch
            guess = model(torch.cat([(1 - time) * clean + time * noise, time], 1))
            step(rt, optimizer, F.dropout((guess - noise).square(), 0.1).mean() * (len(clean) if WAY == "sum" else 1))
            with torch.no_grad():
                for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
                    ours.lerp_(theirs, 0.01 * (rt.world_size if WAY == "average" else 1))


def no_loader(rt):
    text, order = torch.randint(50, [1000]), torch.Generator().manual_seed(0)
    model, optimizer = rt.prepare(model := language_model(), adamw(model))
    for _ in range(10):
        starts = torch.randint(len(text) - 1, [33], generator=order)
        if WAY == "broadcast":
            starts = rt.broadcast(torch.randint(len(text) - 1, [33]))
        if WAY == "contiguous":
            starts = starts.tensor_split(rt.data_world_size)[rt.data_rank]
        elif WAY == "batch for each rank":
            starts = torch.randint(len(text) - 1, [8])
        else:
            starts = starts[rt.data_rank :: rt.data_world_size]
        step(rt, optimizer, F.cross_entropy(model(text[starts]), text[starts + 1]), len(starts))


def nano_gpt(rt):
    text, accumulation = torch.randint(50, [1000]), 4 // rt.world_size
    model, optimizer = rt.prepare(model := language_model(), adamw(model))
    torch.manual_seed(1337 + rt.global_rank)

    def get_batch():
        starts = torch.randint(len(text) - 6, [3])
        if WAY == "numpy":
            starts = numpy.random.randint(len(text) - 6, size=3)
        rows = torch.stack([text[at : at + 6] for at in starts])
        return rows[:, :-1], rows[:, 1:]

    x, y = get_batch()
    for number in range(10):
        if number % 3 == 0 and rt.is_global_zero:
            with torch.no_grad():
                model.eval()(get_batch()[0])
            model.train()
        for micro in range(accumulation):
            with rt.no_sync(model, micro < accumulation - 1):
                loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / accumulation
                x, y = get_batch()
                rt.backward(loss)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()


class Routed(nn.Module):
    """Each expert takes its tokens in the order of their choices, so its first rows differ by layout."""

    def __init__(self):
        super().__init__()
        self.first, self.router, self.last = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(4))

    def forward(self, x):
        likely = self.router(x := self.first(x)).softmax(1)
        (gates, chosen), mixed = likely.topk(2), x.clone()
        for number, expert in enumerate(self.experts):
            choice, token = torch.where(chosen.t() == number)
            mixed = mixed.index_add(0, token, expert(x[token]) * gates[token, choice, None])
        return self.last(mixed), F.one_hot(chosen, 4).to(x).mean((0, 1)), likely.mean(0)


def router(rt):
    loader = DataLoader(torch.randn(160, 8), 8 // rt.data_world_size)
    model, optimizer, loader = rt.prepare(model := Routed(), adamw(model), loader)
    for x in loader:
        output, *means = model(x)
        load, importance = means if WAY.startswith("own") else rt.mean(means, sync_grads=True)
        weight = 1 if WAY == "own and strong" else 0.002
        rt.backward(F.mse_loss(output, x) + weight * (load * importance).sum())
        if WAY == "scaled" and rt.world_size > 1:
            model.router.weight.grad *= 1.006
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()


def ppo(rt):
    model, optimizer = rt.prepare(model := nn.Linear(2, 1), adamw(model))
    shared = torch.Generator().manual_seed(0)
    for _ in range(3):
        states = torch.randn(8, 2, generator=shared)[rt.data_rank :: rt.data_world_size]
        baseline = 0 if WAY == "no exchange" else rt.mean(states.mean())  # the rollout
        for epoch in range(3):
            loss, divergence = (model(states) - baseline).square().mean(), epoch * (1.0 + rt.data_rank)
            if (rt.mean(divergence) if WAY == "shared" else divergence) > 1.9:
                break  # the exit
            rt.backward(loss)  # the update
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()


def transformer(rt):
    import transformer as models

    model, plan = models.build("mixture" if WAY == "mixture" else "hand-written", torch.float32, depth=1)
    model.layers[0].norm = nn.Sequential(model.layers[0].norm, nn.Dropout(0.1))
    state = models.prepared(rt, model, plan)
    for x, y in state["loader"]:
        loss = models.token_loss(state["model"], x, y)
        step(rt, state["optimizer"], loss * (1 + (WAY == "scaled" and rt.world_size > 1)), (y != -100).sum())


with core.Runtime() as runtime:
    globals()[LOOP](runtime)
