"""The `env` environment: plain RANK and WORLD_SIZE, or a process group that the script has already made."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import core
from builtin_plugins.environments.launched import LOOPBACK_NAMES, Launched, process_group
from builtin_plugins.environments.variables import Variables


class Env(Launched):
    def __init__(self, variables: Variables, config: core.Config, accelerator: core.Accelerator, group: Any) -> None:
        self._accelerator = accelerator
        if found := variables.first("RANK", "WORLD_SIZE", "LOCAL_RANK") if not group else None:
            variables.require("RANK", "WORLD_SIZE", because=found)
            self.global_rank, self.world_size = variables.rank("RANK", "WORLD_SIZE")
            if self.world_size > 1:
                variables.require("MASTER_ADDR", "MASTER_PORT", because="WORLD_SIZE")
        else:
            self.global_rank, self.world_size = group.get_rank(), group.get_world_size()
        self.main_address, self.main_port = variables.address(), variables.port()
        self.creates_processes_externally = self.world_size > 1
        self._place(variables, config)

    def _place(self, variables: Variables, config: core.Config) -> None:
        """Read this rank's place on its machine. The device is bound before `locate`, so the rest is guessed."""
        one_machine = self.main_address in (None, *LOOPBACK_NAMES)
        unknown = ["node_rank", "local_rank", "local_world_size"]
        self.local_rank = self.global_rank if one_machine else 0
        if variables.text("LOCAL_RANK"):
            self.local_rank = variables.number("LOCAL_RANK", most=self.global_rank)
            unknown.remove("local_rank")
        guess = self.world_size if one_machine else min(config.device_count or 1, self.world_size)
        self.local_world_size = max(self.local_rank + 1, guess if "local_rank" not in unknown or one_machine else 1)
        if variables.text("LOCAL_WORLD_SIZE") and variables.text("LOCAL_RANK"):
            self.local_world_size = variables.rank("LOCAL_RANK", "LOCAL_WORLD_SIZE")[1]
            variables.number("LOCAL_WORLD_SIZE", most=self.world_size)
            unknown.remove("local_world_size")
        if name := variables.first("NODE_RANK", "GROUP_RANK"):
            self.node_rank = variables.number(name, most=self.world_size - 1)
            unknown.remove("node_rank")
        self.unknown = tuple(unknown)

    def locate(self, hosts: Sequence[str]) -> None:
        super().locate(hosts)
        devices = len(self._accelerator.select_devices(None))
        if "local_rank" in self.unknown and self.global_rank == 0 and self.local_world_size == 1 and devices > 1:
            warnings.warn(
                f"This machine has {devices} devices and one rank, so the others are idle: WORLD_SIZE seems to count "
                "machines, as under Kubeflow. Start `core run SCRIPT` on each in place of `python SCRIPT`.",
                core.CoreWarning,
                stacklevel=2,
            )


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables, group = Variables(environ), process_group()
    found = variables.first("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if not found and not group:
        return core.Decline("env", "RANK and WORLD_SIZE are not set")
    reason = "a process group exists" if group else f"{found} is set"
    return core.Offer("env", 20, lambda: Env(variables, config, accelerator, group), reason)
