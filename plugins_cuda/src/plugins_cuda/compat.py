"""The private name of torch that this plugin uses. No other file touches one, and it has a test."""

from __future__ import annotations


def architecture_flags() -> str:
    """What torch was compiled for. The public `torch.cuda.get_arch_list` would start the driver."""
    import torch

    return torch._C._cuda_getArchFlags() or ""
