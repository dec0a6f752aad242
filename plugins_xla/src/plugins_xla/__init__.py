"""TPUs and other XLA devices for `core`. No hook here imports torch_xla, whose import may use the network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import core
from plugins_xla import host
from plugins_xla.accelerator import Xla
from plugins_xla.environment import XlaEnvironment, in_worker
from plugins_xla.parallel import XlaParallel
from plugins_xla.strategies import XlaSingle, XlaSpmd

if TYPE_CHECKING:
    from torch.optim import Optimizer


@core.hookimpl
def create_accelerator() -> core.Offer | core.Decline:
    runtime, tpus = host.runtime_name(), host.tpu_devices()
    wanted = bool(tpus or host.requested_runtime())
    if problem := host.problem(runtime, tpus):
        return core.Decline("xla", problem, warn=wanted)
    if runtime == "TPU":
        return core.Offer("xla", 70, lambda: Xla(runtime), f"{tpus} TPU device(s)")
    if host.requested_runtime():
        return core.Offer("xla", 55, lambda: Xla(runtime), f"PJRT_DEVICE={runtime} is set")
    return core.Offer("xla", -1, lambda: Xla(runtime), "no TPU here, so it would use XLA's CPU runtime")


@core.hookimpl
def detect_environment(environ: Mapping[str, str], accelerator: core.Accelerator) -> core.Offer | core.Decline:
    if not isinstance(accelerator, Xla):
        return core.Decline("xla", "it is for the xla accelerator")
    if in_worker(environ):
        return core.Offer("xla", 90, lambda: XlaEnvironment(worker=True), "torch_xla's launcher started this process")
    if host.is_pod():  # above the schedulers: they start a launcher on each host, and XLA numbers the ranks
        return core.Offer("xla", 70, lambda: XlaEnvironment(worker=False), "this host is one of a TPU pod")
    return core.Offer("xla", 10, lambda: XlaEnvironment(worker=False), "ranks come from XLA's runtime once launched")


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> list[core.Offer | core.Decline]:
    def refuse_all(reason: str) -> list[core.Offer | core.Decline]:
        return [core.Decline(name, reason) for name in Xla.strategies]

    def offer(kind: type[core.Strategy], priority: int, reason: str) -> core.Offer:
        return core.Offer(kind.name, priority, lambda: kind(config, accelerator, environment), reason)

    if not isinstance(accelerator, Xla):
        return refuse_all("it is for the xla accelerator")
    if environment.creates_processes_externally and not isinstance(environment, XlaEnvironment):
        if environment.world_size > 1:
            return refuse_all(
                f"{environment.name} started {environment.world_size} ranks, but to XLA each would be a world of its "
                "own, and gradients would not be averaged. Start one `core run` on each host; on a pod, give it "
                "`--environment xla --strategy xla_parallel`"
            )
    elif environment.creates_processes_externally:
        alone = "this process is one of several replicas"
        parallel = offer(XlaParallel, 20, "one replica for each device")
        return [parallel, core.Decline("xla_single", alone), core.Decline("xla_spmd", alone)]
    devices = config.device_count or 1
    return [
        offer(XlaSingle, 40, "one device")
        if devices == 1
        else core.Decline("xla_single", f"it drives one device, and {devices} were asked for"),
        offer(XlaSpmd, 30, "one process, with each batch sharded over all devices of this host"),
        offer(XlaParallel, 50 if host.is_pod() and devices > 1 else 20, "one replica for each device"),
    ]


@core.hookimpl
def optimizer_step(optimizer: Optimizer) -> None:
    """Pass to the default, which steps and cuts the graph. `xm.optimizer_step` would average a second time."""
    if optimizer.defaults.get("fused"):
        raise core.CoreError("XLA has no fused optimizer kernels; its compiler fuses the step. Leave out fused=True.")
