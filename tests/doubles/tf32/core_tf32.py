"""The CUDA plugin's accelerator on the CPU, with convolutions that round as cuDNN's do while torch's switch is on."""

import functools
from unittest import mock

import core
from plugins_cuda import Cuda, cards


def rounded(tensor):
    """Keep 10 of float32's 23 bits of mantissa, as TF32 does."""
    import torch

    if torch.backends.cudnn.conv.fp32_precision != "tf32" or tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def convolve(plain, x, weight, *rest):
    """Round the operands of the forward and of the backward. The sums stay in float32."""
    output = plain(*(each + (rounded(each.detach()) - each.detach()) for each in (x, weight)), *rest)
    if output.requires_grad:
        output.register_hook(rounded)
    return output


class Ampere(Cuda):
    distributed_backend = "gloo"
    pin_memory = False

    def device(self, index):
        import torch

        return torch.device("cpu")

    def setup(self, device, environment):
        import torch

        card = {"get_device_name": lambda _: "A100", "get_device_capability": lambda _: (8, 0)}
        with mock.patch.multiple(torch.cuda, **card), mock.patch("plugins_cuda.accelerator.built_for", list):
            super().setup(device, environment)
        self._plain = torch.nn.functional.conv2d
        torch.nn.functional.conv2d = functools.partial(convolve, self._plain)

    def teardown(self, device):
        import torch

        torch.nn.functional.conv2d = self._plain
        super().teardown(device)


@core.hookimpl
def create_accelerator(config):
    return core.Offer("cuda", 99, lambda: Ampere([cards.Card("A100", "GPU-0", (8, 0))], config))
