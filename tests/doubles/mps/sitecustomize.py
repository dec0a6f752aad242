"""A Mac with Apple silicon, as far as our code can tell: one device, which has no float64.

The simulated device plays MPS. The built-in plugin is told that its type is `mps`, since torch has the real one's name.
"""

import platform
import selectors
from types import SimpleNamespace

import torch

import sim_device
from builtin_plugins.accelerators import torch_device

sim_device.register()
make = sim_device.SimTensor.__new__


def without_doubles(cls, inner):
    if inner.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    return make(cls, inner)


sim_device.SimTensor.__new__ = without_doubles
torch_device.sys, platform.machine = SimpleNamespace(platform="darwin"), lambda: "arm64"
torch.accelerator.current_accelerator = lambda check_available=False, real=torch.accelerator.current_accelerator: (
    torch.device("mps") if check_available else real()
)
torch_device.TorchDevice.device = lambda self, index: torch.device("sim", index)
selectors.PollSelector = selectors.SelectSelector
