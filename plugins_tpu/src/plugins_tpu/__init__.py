"""TPUs for `core`, through TorchTPU. No hook here imports torch, which would load TorchTPU."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata

import core
from plugins_tpu import host, slices
from plugins_tpu.accelerator import Tpu
from plugins_tpu.environment import Pod


@core.hookimpl
def create_accelerator(config: core.Config) -> core.Offer | core.Decline:
    try:
        found = host.find_tpus()
    except host.NoTpu as error:
        return core.Decline("tpu", str(error), warn=error.is_present)
    try:
        metadata.version("torch_tpu")
    except metadata.PackageNotFoundError:
        cure = "in a clone of core, run: pip install . './plugins_tpu[tpu]'"
        return core.Decline("tpu", f"this machine has a TPU, but TorchTPU is not installed; {cure}", warn=True)
    return core.Offer("tpu", 75, lambda: Tpu(config, found), f"{found.count} {found.generation.name} device(s)")


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    if not isinstance(accelerator, Tpu):
        return core.Decline("tpu", "it is for the tpu accelerator")
    if len(hosts := slices.listed(environ, slices.HOSTS)) < 2:
        if sign := slices.sign_of_a_pod(environ, accelerator.tpus):
            reason = f"{sign} shows a TPU pod, but {slices.HOSTS} names no other host, so this one would train alone"
            return core.Decline("tpu", f"{reason}. {slices.HOW_TO_JOIN}", stop=config.strategy != "single")
        return core.Decline("tpu", f"{slices.HOSTS} names no other host")
    if environ.get("RANK", "").strip():
        return core.Decline("tpu", "RANK is set, so a launcher has numbered this process")
    return core.Offer("tpu", 45, lambda: Pod(environ), f"this is one of the {len(hosts)} hosts of a TPU pod")
