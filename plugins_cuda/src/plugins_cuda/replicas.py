"""A model under DataParallel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class _InBfloat16(nn.Module):
    """DataParallel's threads take over whether autocast is on, but not its dtype, and would compute in float16."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(*args, **kwargs)


def replicated(model: nn.Module, indices: Sequence[int], bf16: bool) -> nn.Module:
    return nn.DataParallel(_InBfloat16(model) if bf16 else model, list(indices))
