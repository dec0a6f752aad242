"""Keep cuDNN from rounding float32 to TF32, as it does by default in convolutions and recurrent layers.

torch has an old switch, `allow_tf32`, and new ones, `fp32_precision`. Reading the old one raises once a new one
contradicts it, and `torch.backends.cudnn.flags` reads it. So this reads the new ones and writes the old, which
sets them all.
"""

from __future__ import annotations

import warnings
from typing import Any

_holders: set[object] = set()  # the switch belongs to the process, in which two runtimes may overlap


def turn_off(holder: object) -> None:
    """Turn TF32 off until `release`, unless the switches show a choice of the script's."""
    import torch

    backends: Any = torch.backends
    is_wanted = "tf32" in (backends.cudnn.fp32_precision, backends.cuda.matmul.fp32_precision)
    if _operators() == {"tf32"} and not is_wanted:
        _allow(False)
        _holders.add(holder)
    elif _holders:
        _holders.add(holder)


def release(holder: object) -> None:
    """Put torch's default back after the last holder, unless the script has made a choice since."""
    if holder in _holders:
        _holders.remove(holder)
        if not _holders and _operators() == {"none"}:
            _allow(True)


def _operators() -> set[str]:
    import torch

    cudnn: Any = torch.backends.cudnn
    return {cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision}


def _allow(is_allowed: bool) -> None:
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*TF32")  # torch 2.9 advertises the new switches
        torch.backends.cudnn.allow_tf32 = is_allowed
