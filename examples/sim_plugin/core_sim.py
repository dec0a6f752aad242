"""A whole accelerator plugin. `sim_device` plays the vendor's library."""

import core


class Sim(core.Accelerator):
    name = "sim"
    precisions = ("32", "64", "bf16-mixed", "bf16-true")
    distributed_backend = "gloo"
    fork_safe = True

    def device_count(self):
        return 2

    def device(self, index):
        import torch

        import sim_device

        sim_device.register()
        return torch.device("sim", 0)  # each process simulates a device of its own


@core.hookimpl
def create_accelerator():
    return core.Offer("sim", priority=60, build=Sim, reason="2 simulated devices")
