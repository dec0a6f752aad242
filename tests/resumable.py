"""A script that resumes by itself: `resumable.py NAME [STEP ...]`. Its last rank is killed once at each STEP."""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import core

name, deaths = sys.argv[1], sys.argv[2:]
with core.Runtime(seed=0) as rt:
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    data = DataLoader(TensorDataset(torch.randn(19, 4), torch.randn(19, 1)), 2, shuffle=True)
    model, optimizer, loader = rt.prepare(model, torch.optim.AdamW(model.parameters()), data)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0, "step": 0}
    rt.load(name, state, missing_ok=True)
    print("from step", state["step"], "on", rt.world_size)
    while state["epoch"] < 2:
        for x, y in loader:
            rt.backward(torch.nn.functional.mse_loss(model(x), y))
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
            state["step"] += 1
            died = Path(f"{name}.died-{state['step']}")
            if str(state["step"]) in deaths and rt.global_rank == rt.world_size - 1 and not died.exists():
                died.touch()
                os.kill(os.getpid(), 9)
            if state["step"] % 2 == 0:
                rt.save(name, state)
        state["epoch"] += 1
    if rt.is_global_zero:
        torch.save(model.state_dict(), f"{name}.pt")
