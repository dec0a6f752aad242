"""Checks of the device itself."""

from __future__ import annotations

import torch
from torch import nn

from core._contracts.accelerator import Accelerator
from core._contracts.config import PRECISIONS
from core._contracts.errors import nearest
from core.testing._probe import Check, Probe
from core.testing._problem import PLAN, Network, batch, whole


def placement(probe: Probe) -> None:
    rt = probe.rt
    for dtype in (torch.float32, torch.int64, torch.bool):
        moved = rt.to_device(tensor := (torch.arange(6).reshape(2, 3) / 3 + 257 * (dtype != torch.bool)).to(dtype))
        probe.expect("the device of a moved tensor", moved.device.type, rt.device.type, "Accelerator.transfer")
        probe.expect("a moved tensor", moved, tensor, "Accelerator.transfer")
    model = Network(rt)
    model.append(nn.Linear(8, 4, bias=False)).append(nn.Linear(8, 4, bias=False))
    model[-1].weight = model[-2].weight
    model = rt.prepare(model)
    probe.expect("the devices of the weights", {each.device.type for each in model.parameters()}, {rt.device.type})
    probe.expect("the sharing of tied weights", model[-1].weight is model[-2].weight, True)
    rt.accelerator.synchronize(rt.device)
    figures = rt.accelerator.memory_stats(rt.device)
    wrong = {key: figure for key, figure in figures.items() if not figure >= 0}
    probe.expect("memory figures that are not byte counts", wrong, {}, "Accelerator.memory_stats")


def precision(probe: Probe) -> None:
    rt, seen = probe.rt, []
    if rt.precision not in PRECISIONS:  # a plugin's, of which only the result can be checked
        return
    inner = {"32": torch.float32, "64": torch.float64}.get(rt.precision)
    inner = inner or (torch.bfloat16 if rt.precision.startswith("bf16") else torch.float16)
    outer = torch.float32 if rt.precision.endswith("mixed") else inner
    model = Network(rt)
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    model = rt.prepare(model)
    with torch.no_grad():
        output = model(batch(2 * rt.strategy.devices_per_rank)[0])
    probe.expect(
        "the dtype that a linear layer computes in",
        set(seen),
        {inner},
        "Accelerator.autocast; or take the precision out of Accelerator.precisions",
    )
    probe.expect("the dtype of the weights", next(model.parameters()).dtype, outer)
    probe.expect("the dtype of the output", output.dtype, outer)


def random_state(probe: Probe) -> None:
    rt, accelerator = probe.rt, probe.rt.accelerator
    if rt.strategy.ranks_share_process and accelerator.get_rng_state(rt.device) is None:
        return  # the host's generator is all there is, and other threads draw from it

    def draw(seed: int | None = None) -> torch.Tensor:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            accelerator.manual_seed(rt.device, seed)
        return torch.rand(4, device=rt.device).cpu()

    first = draw(seed=1)
    probe.expect("a draw after the same seed", draw(seed=1), first, "Accelerator.manual_seed")
    probe.expect(
        "the sameness of draws after two seeds", torch.equal(draw(seed=2), first), False, "Accelerator.manual_seed"
    )
    host, device = torch.get_rng_state(), accelerator.get_rng_state(rt.device)
    first = draw()
    torch.set_rng_state(host)
    if device is not None:
        probe.expect("the device of the random state", device.device.type, "cpu", "Accelerator.get_rng_state")
        accelerator.set_rng_state(rt.device, device)
    probe.expect(
        "a draw after the state was put back", draw(), first, "Accelerator.get_rng_state and Accelerator.set_rng_state"
    )


def declarations(probe: Probe) -> None:
    """Find the mistakes that would otherwise show only on a cluster, or never: a default stands in for them."""
    accelerator = probe.rt.accelerator
    members = {name: each for name, each in vars(Accelerator).items() if not name.startswith("_")}
    own = {name for base in type(accelerator).__mro__ if base is not Accelerator for name in vars(base)}
    for name in sorted(own - set(members)):
        if not name.startswith("_") and (meant := nearest(name, set(members) - own, cutoff=0.95)):
            probe.expect(f"the name of the attribute {name}", name, meant, f"Accelerator.{meant}")
    for name in (name for name, default in members.items() if isinstance(default, bool)):
        probe.expect(f"that {name} is a method", callable(getattr(accelerator, name)), False, f"Accelerator.{name}")
    meaning = accelerator.explain(ValueError("a mistake in the script"))
    probe.expect("the meaning of a script's own exception", meaning, None, "Accelerator.explain")


def teardown(probe: Probe) -> None:
    rt = probe.rt
    try:
        model = rt.prepare(Network(rt), plan=PLAN)
        weight, sharded = whole(first := next(model.parameters())), hasattr(first, "full_tensor")
        rt.barrier()
    finally:
        rt.close()
    if not sharded:
        probe.expect("the device of the weights after close", model[0].weight.device.type, "cpu")
        probe.expect("the weights after close", model[0].weight, weight)
    probe.expect("a process group after close", torch.distributed.is_initialized(), False)


CHECKS = (
    Check(placement, "Accelerator.device, Accelerator.transfer and Strategy.prepare_model"),
    Check(precision, "Accelerator.precisions and Accelerator.autocast", precisions=None),
    Check(random_state, "Accelerator.manual_seed, Accelerator.get_rng_state and Accelerator.set_rng_state"),
    Check(declarations, "Accelerator.explain"),
)
