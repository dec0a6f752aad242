"""timm, and the torchvision that it needs. `make` keeps that off the path, where it would break transformers.

torchvision's compiled operators do not load with a CPU build of torch, and it does not start without the names of two.
Its models and transforms need none of them.
"""

import os
import sys
from importlib import import_module

import torch

sys.path.append(folder := os.path.join(sys.prefix, "vision"))
try:
    import_module("torchvision")
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    for name in [name for name in sys.modules if name.startswith("torchvision.")]:
        del sys.modules[name]
    import_module("torchvision")
sys.path.remove(folder)

timm = import_module("timm")
for part in ("optim", "scheduler"):
    import_module(f"timm.{part}")
