"""Runs on ranks where the local-SGD example is installed, and compares it with DiLoCo written out in plain PyTorch."""

import itertools
import warnings
from copy import deepcopy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core
from builtin_plugins import compat

INNER, BATCH, STEPS = 3, 2, 9
warnings.simplefilter("error", core.CoreWarning)
torch.manual_seed(0)
FIRST = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
X, Y = torch.randn(100, 4).double(), torch.randn(100, 1).double()


def by_hand(ranks):
    start, copies = deepcopy(FIRST), [deepcopy(FIRST) for _ in range(ranks)]
    inner = [torch.optim.AdamW(each.parameters(), 0.05) for each in copies]
    outer = torch.optim.SGD(start.parameters(), 0.7, 0.9, nesterov=True)
    batches = zip(X.split(BATCH), Y.split(BATCH), strict=True)
    for step in range(1, STEPS + 1):
        for model, optimizer, (x, y) in zip(copies, inner, batches, strict=False):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if step % INNER == 0:
            for old, *new in zip(start.parameters(), *(each.parameters() for each in copies), strict=True):
                old.grad = (old - torch.stack(new).mean(0)).detach()
            outer.step()
            for model in copies:
                model.load_state_dict(start.state_dict())
    return start.state_dict()


def exchanges():
    """Of every process group."""
    return sum(compat.count_collectives().values())


def train(steps, load=False, save=False):
    with core.Runtime(strategy="local_sgd", seed=0, options={"local_sgd": {"inner_steps": INNER}}) as rt:
        model = deepcopy(FIRST)
        objects = rt.prepare(model, torch.optim.AdamW(model.parameters(), 0.05), DataLoader(TensorDataset(X, Y), BATCH))
        state = dict(zip(("model", "optimizer", "loader"), objects, strict=True)) | {"step": 0}
        if load:
            rt.load("local-sgd", state)
        for x, y in itertools.islice(state["loader"], steps):
            before = exchanges()
            state["optimizer"].zero_grad()
            rt.backward(nn.functional.mse_loss(state["model"](x), y), count=len(x))
            rt.clip_grad_norm(state["model"], 1.0)
            rt.optimizer_step(state["optimizer"])
            state["step"] += 1
            assert (exchanges() > before) == (state["step"] % INNER == 0)
        if save:
            rt.save("local-sgd", state)
        return rt.world_size, state["model"].state_dict()


ranks, unbroken = train(STEPS)
torch.testing.assert_close(unbroken, by_hand(ranks), rtol=0, atol=1e-12)
for stop in (1, 3, 5):
    train(stop, save=True)
    torch.testing.assert_close(train(STEPS - stop, load=True)[1], unbroken, rtol=0, atol=0)
print("all equal")
