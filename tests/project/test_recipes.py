"""The manual's recipes for kinds of training end on two ranks as plain PyTorch does on the global batch."""

import copy
import functools
import re
from unittest import mock

import pools
import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same
from torch import nn

import core

ENDING = """
    with rt.unsharded(model):
        weights = {name: each.clone() for name, each in model.state_dict().items()}
    draws = [rt.all_gather(each, cat_dim=0) for each in draws]
"""


def step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def balancing(recipe):
    data, model = torch.randn(49, 8), recipe["Mixture"]()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for x in data.split(16):
        output, likely, chosen = model(x)
        step(optimizer, F.mse_loss(output, x) + 0.04 * likely.mean(0) @ chosen.bincount(minlength=4).double() / len(x))
    return model


def diffusion(recipe):
    """Train on the times and the noise that the ranks have drawn."""
    data, model, draws = torch.randn(51, 2) + 3, recipe["Denoiser"](), recipe["draws"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    assert len(torch.cat(draws[::2]).unique()) == len(data)
    for clean, time, noise in zip(data.split(16), draws[::2], draws[1::2], strict=True):
        noisy = (time * torch.pi / 2).cos() * clean + (time * torch.pi / 2).sin() * noise
        step(optimizer, F.mse_loss(model(noisy, time), noise))
    return model


def dpo(recipe):
    data, model = torch.randint(20, (21, 2, 6)), nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    frozen, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.01)

    def surprise(model, texts):
        return F.cross_entropy(model(texts[:, 1:-1]).mT, texts[:, 2:], reduction="none").sum(1)

    for pairs in data.split(8):
        preferred, rejected = (surprise(frozen, texts).detach() - surprise(model, texts) for texts in pairs.unbind(1))
        step(optimizer, F.softplus(0.1 * (rejected - preferred)).mean())
    return model


def ppo(recipe):
    model, shared = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2)), torch.Generator().manual_seed(0)
    optimizer, exits = torch.optim.AdamW(model.parameters(), 0.02), 0

    def policy(states):
        mean, value = model(states[..., None]).unbind(-1)
        return torch.distributions.Normal(mean, 1), value

    for _ in range(3):
        states, actions = [torch.randn(15, generator=shared)], []
        with torch.no_grad():
            for _ in range(8):
                actions.append(policy(states[-1])[0].mean + torch.randn(15, generator=shared))
                states.append(0.5 * states[-1] + 0.2 * actions[-1])
            states, actions = torch.stack(states), torch.stack(actions)
            old, values = policy(states[:-1])
        returns = torch.stack([-states[at + 1 :].square().sum(0) for at in range(8)])
        advantages = returns - values
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        for steps in torch.cat([torch.randperm(8, generator=shared) for _ in range(4)]).split(4):
            new, value = policy(states[steps])
            ratio = (new.log_prob(actions[steps]) - old.log_prob(actions)[steps]).exp()
            if (ratio - 1 - ratio.log()).mean() > 0.02:
                exits += 1
                break
            gain = torch.minimum(ratio * advantages[steps], ratio.clamp(0.8, 1.2) * advantages[steps])
            step(optimizer, F.mse_loss(value, returns[steps]) / 2 - gain.mean())
    assert exits
    return model


REFERENCES = {"A router's balancing loss": balancing, "Diffusion": diffusion, "DPO": dpo, "PPO": ppo}


def compare(title, strategy):
    source = re.search(f"## {title}\n.*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[1]
    recipe = {"__name__": "recipe", "draws": []}

    def recorded(draw):
        return lambda like: recipe["draws"].append(result := draw(like)) or result

    torch.set_default_dtype(torch.float64)
    try:
        with (
            mock.patch.object(core, "Runtime", functools.partial(core.Runtime, strategy=strategy, timeout=20)),
            mock.patch.multiple(torch, rand_like=recorded(torch.rand_like), randn_like=recorded(torch.randn_like)),
        ):
            exec(source + ENDING, recipe)
        torch.manual_seed(0)
        assert_same(recipe["weights"], REFERENCES[title](recipe).state_dict())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("title", REFERENCES)
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=[pytest.mark.slow, pytest.mark.fsdp])])
def test_two_ranks_end_as_plain_pytorch(title, strategy):
    pools.run(2, {}, compare, title, strategy)
