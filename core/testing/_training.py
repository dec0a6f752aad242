"""Checks of the training step, against one process on the CPU with all ranks' batches."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from core.testing._probe import Check, Probe
from core.testing._problem import PLAN, Network, batch, gradients, loss_of, replicas, weights

_RATE = 0.25
_STEP = "the optimizer_step hook"
_MEETING = "Strategy.layout, backward, reduce_gradients and all_reduce"


class _Sgd(torch.optim.SGD):
    steps = 0
    word: str | None = None

    def step(self, closure: Callable[[], Any] | None = None, word: str | None = None) -> Any:
        self.steps, self.word = self.steps + 1, word
        return super().step(closure)


class _Pair:
    """The same model, optimizer and data twice: through the runtime, and plain."""

    def __init__(self, probe: Probe, batches: int = 1, extra: int = 0) -> None:
        self.probe, rt = probe, probe.rt
        size = 2 * replicas(rt)
        x, y = batch(batches * size + extra)
        model = Network(rt)
        self.model, self.optimizer, self.loader = rt.prepare(
            model, _Sgd(model.parameters(), _RATE), DataLoader(TensorDataset(x, y), 2), plan=PLAN
        )
        self.start = weights(self.model)
        self.plain = Network(rt).double()
        nn.utils.vector_to_parameters(self.start.clone(), self.plain.parameters())
        self.plain_optimizer = torch.optim.SGD(self.plain.parameters(), _RATE)
        self.plain_batches = list(zip(x.double().split(size), y.double().split(size), strict=True))

    def backward(self) -> Tensor:
        """Run both sides' backward over all batches, without a step. Returns plain PyTorch's last loss."""
        for number, ((x, y), theirs) in enumerate(zip(self.loader, self.plain_batches, strict=True), 1):
            with self.probe.rt.no_sync(self.model, number < len(self.plain_batches)):
                self.probe.rt.backward(loss_of(self.model, x, y) / 8)  # small enough for the first loss scale
            torch.autograd.backward(loss := loss_of(self.plain, *theirs) / 8)
        return loss

    def expect_same_gradients(self) -> None:
        self.probe.expect_near("the gradients", gradients(self.model), gradients(self.plain))

    def expect_same_weights(self) -> None:
        self.probe.expect_near(
            "the change of the weights", weights(self.model) - self.start, weights(self.plain) - self.start
        )


def backward(probe: Probe) -> None:
    (pair := _Pair(probe)).backward()
    pair.expect_same_gradients()


def accumulation(probe: Probe) -> None:
    (pair := _Pair(probe, batches=2, extra=1)).backward()
    pair.expect_same_gradients()


def clipping(probe: Probe) -> None:
    (pair := _Pair(probe)).backward()
    norm = probe.rt.clip_grad_norm(pair.model, 0.01)
    probe.expect_near("the norm", norm, nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.01))
    pair.expect_same_gradients()


def optimizer_step(probe: Probe) -> None:
    (pair := _Pair(probe)).backward()
    before = gradients(pair.model)
    result = probe.rt.optimizer_step(pair.optimizer, word="passed on")
    probe.expect("the number of calls of optimizer.step", pair.optimizer.steps, 1)
    probe.expect("a keyword argument of the step", pair.optimizer.word, "passed on")
    probe.expect("skipped", result.skipped, False)
    probe.expect_near("the gradients after the step", gradients(pair.model), before)


def closure(probe: Probe) -> None:
    pair, rt, calls = _Pair(probe), probe.rt, []

    def run() -> Tensor:
        calls.append(loss := loss_of(pair.model, x, y) / 8)
        rt.backward(loss)
        return loss

    x, y = next(iter(pair.loader))
    result = rt.optimizer_step(pair.optimizer, run)
    probe.expect("the number of calls of the closure", len(calls), 1)
    torch.autograd.backward(expected := loss_of(pair.plain, *pair.plain_batches[0]) / 8)
    probe.expect("that StepResult.loss is a tensor", isinstance(result.loss, Tensor), True)
    if not probe.problems:
        probe.expect_near("StepResult.loss", result.loss, expected)
    pair.expect_same_gradients()


def training(probe: Probe) -> None:
    pair, rt = _Pair(probe, batches=3, extra=1), probe.rt
    for (x, y), theirs in zip(pair.loader, pair.plain_batches, strict=True):
        for _ in range(20):  # until the loss scale has come down
            pair.optimizer.zero_grad()
            rt.backward(loss_of(pair.model, x, y))
            if not rt.optimizer_step(pair.optimizer).skipped:
                break
        pair.plain_optimizer.zero_grad()
        torch.autograd.backward(loss_of(pair.plain, *theirs))
        pair.plain_optimizer.step()
    pair.expect_same_weights()


def overflow(probe: Probe) -> None:
    pair, rt = _Pair(probe), probe.rt
    if rt.precision == "16-mixed":
        for x, y in pair.loader:
            loss = loss_of(pair.model, x, y)  # it stays finite, or the run would report it
            loss.register_hook(lambda gradient: gradient * (float("inf") if rt.is_global_zero else 1))
            rt.backward(loss)
            probe.expect("skipped, after an overflow on rank 0", rt.optimizer_step(pair.optimizer).skipped, True)
        probe.expect("the weights after a skipped step", weights(pair.model), pair.start)


def checkpoint(probe: Probe) -> None:
    rt = probe.rt

    def start() -> dict[str, Any]:
        model = Network(rt)
        data = DataLoader(TensorDataset(*batch(4 * replicas(rt))), 2, shuffle=True)
        prepared = rt.prepare(model, torch.optim.SGD(model.parameters(), _RATE / 64, momentum=0.9), data, plan=PLAN)
        return dict(zip(("model", "optimizer", "loader"), prepared, strict=True))

    def train(state: dict[str, Any], steps: int) -> Tensor:
        for x, y in itertools.islice(state["loader"], steps):
            noise = 1 if rt.strategy.ranks_share_process else torch.rand((), device=rt.device)
            state["optimizer"].zero_grad()
            rt.backward(loss_of(state["model"], x * noise, y) / 8)
            rt.optimizer_step(state["optimizer"])
        return weights(state["model"])

    # In the working directory, because several machines have to share it.
    alone = rt.environment.local_world_size == rt.world_size
    folder = rt.broadcast(tempfile.mkdtemp(".core-check", dir=None if alone else ".") if rt.is_global_zero else None)
    try:
        saved = train(unbroken := start(), steps=1)
        rt.save(folder, unbroken)
        rt.load(folder, unbroken)  # from here on, both go the same way
        expected = train(unbroken, steps=1)
        rt.load(folder, resumed := start())
        probe.expect("the loaded weights", weights(resumed["model"]), saved)
        probe.expect("the weights after one more step", train(resumed, steps=1), expected)
    finally:
        if rt.is_global_zero:
            shutil.rmtree(folder, ignore_errors=True)


CHECKS = (
    Check(backward, _MEETING),
    Check(accumulation, _MEETING),
    Check(clipping, _MEETING),
    Check(optimizer_step, _STEP),
    Check(closure, f"{_STEP}, which has to pass `closure` on and return its loss"),
    Check(training, f"the checks that failed before it; else Accelerator.autocast, {_STEP} and the kernels", None),
    Check(checkpoint, "Accelerator.get_rng_state, Strategy.local_shard, and whether all machines share this folder"),
    Check(overflow, "Precision.loss_scale and Strategy.all_reduce", ("16-mixed",), only=True),
)
# Ranks that train apart, as under local SGD, are not meant to equal one process.
FOR_ANY_LAYOUT = tuple(check for check in CHECKS if check.run in (optimizer_step, checkpoint))
