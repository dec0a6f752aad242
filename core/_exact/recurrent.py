"""torch's recurrent layers, run so that their dropout and their samples can be seen on any device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
ARGUMENTS = 9  # of each kernel, for padded sequences and for packed ones


def run_by_layer(kernel: Callable[..., Sequence[Tensor]], args: Sequence[Any]) -> tuple[Tensor, ...]:
    """Run a kernel with the dropout between its layers taken out of it, since a fused one draws inside itself.

    It gets the sequence first, as the CPU's has it inside. The output and the states then have their samples along
    the same dimension.
    """
    if isinstance(args[3], bool):
        data, start, weights, has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = args
        before, after = [], [False]
    else:
        data, batch_sizes, start, weights, has_biases, layers, dropout, is_training, is_bidirectional = args
        before, after, is_batch_first = [batch_sizes], [], False
    data, calls = data.transpose(0, 1) if is_batch_first else data, layers if dropout and is_training else 1
    options, finals = [has_biases, layers // calls, 0.0, is_training, is_bidirectional, *after], []
    with warnings.catch_warnings():
        if calls > 1:  # one layer's weights are a part of the flat buffer, so its advice to flatten them is no help
            warnings.filterwarnings("ignore", "RNN module weights")
        for at in range(calls):
            state = _part(start, at, calls) if isinstance(start, Tensor) else [_part(each, at, calls) for each in start]
            data = F.dropout(data, dropout) if at else data
            data, *final = kernel(data, *before, state, _part(weights, at, calls), *options)
            finals.append(final)
    return data.transpose(0, 1) if is_batch_first else data, *map(torch.cat, zip(*finals, strict=True))


def _part(whole: Any, at: int, parts: int) -> Any:
    size = len(whole) // parts
    return whole[at * size : (at + 1) * size]
