"""A step on XLA's CPU runtime, beside hand-written torch_xla."""

import torch
import torch.nn.functional as F
import torch_xla
from measure import in_turns, record
from torch import nn
from torch_xla.debug import metrics

import core

rt = core.Runtime(accelerator="xla")
x, y = rt.to_device((torch.randn(32, 64), torch.randint(10, [32])))


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


theirs, ours = network().to(rt.device), rt.prepare(network())
their_optimizer, our_optimizer = (torch.optim.SGD(model.parameters(), 0.001) for model in (theirs, ours))


def by_hand() -> None:
    F.cross_entropy(theirs(x), y).backward()
    their_optimizer.step()
    torch_xla.sync()
    their_optimizer.zero_grad()


def with_core() -> None:
    rt.backward(F.cross_entropy(ours(x), y))
    rt.optimizer_step(our_optimizer)
    our_optimizer.zero_grad()


def graphs(step) -> int:
    torch_xla.sync(wait=True)
    metrics.clear_all()
    for _ in range(10):
        step()
    torch_xla.sync(wait=True)
    assert not metrics.counter_value("UncachedCompile")
    return metrics.metric_data("ExecuteTime")[0]


record("xla step", in_turns({"plain": by_hand, "core": with_core}, 150, 10, lambda: torch_xla.sync(wait=True)))
assert graphs(with_core) == graphs(by_hand) == 10
torch.testing.assert_close([each.cpu() for each in ours.parameters()], [each.cpu() for each in theirs.parameters()])
