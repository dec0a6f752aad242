"""The simulated device, with the back end that behaves as NCCL does."""

import core
from core_sim import Sim


class SimWithStreams(Sim):
    name = "simccl"
    distributed_backend = "simccl"

    def __init__(self):
        import simccl
        import torch.distributed as dist

        if "simccl" not in dist.Backend.backend_list:
            dist.Backend.register_backend("simccl", simccl.Group, devices=["sim"])

    def device_count(self):
        return 4

    def select_devices(self, devices):
        return super().select_devices(devices or 2)

    def device(self, index):
        import simccl

        simccl.register()
        return super().device(index)


@core.hookimpl
def create_accelerator():
    return core.Offer("simccl", priority=60, build=SimWithStreams, reason="4 simulated devices")
