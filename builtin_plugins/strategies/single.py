"""The `single` strategy: one process on one device."""

from __future__ import annotations

import core
from builtin_plugins.launcher import LAUNCH_OPTIONS


class Single(core.Strategy):
    name = "single"
    launch_options = LAUNCH_OPTIONS

    def launch(self, job: core.Job) -> None:
        if not any(getattr(job, name) for name in LAUNCH_OPTIONS):
            super().launch(job)  # in this very process
            return
        from builtin_plugins.launcher.agent import launch

        launch(job, self)


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    if (devices := config.device_count or 1) > 1:
        return core.Decline("single", f"it drives one device, and {devices} were asked for")
    if environment.world_size > 1:
        return core.Decline("single", f"it runs one rank, and {environment.name} started {environment.world_size}")
    return core.Offer("single", 20, lambda: Single(config, accelerator, environment), "one rank on one device")
