"""Let torch's DistributedDataParallel average a model's gradients while its backward is still running.

DDP does not wrap the model here. It wraps a carrier of the same parameters, and is armed just before the backward by
passing the loss through it. So it does not matter how often, or through which methods, the model was called.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import core
from builtin_plugins import compat

# DDP's own bucket size. A model that fits in one bucket has nothing to overlap, and one plain exchange is faster.
BUCKET_BYTES = 25 * 2**20


class _Carrier(nn.Module):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.carried = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Overlap:
    def __init__(self, options: Mapping[str, Any], strategy: core.Strategy) -> None:
        self._options, self._strategy = options, strategy
        self._is_asked_for = any(name != "find_unused_parameters" for name in options)
        self._parameters: list[Tensor] = []
        self._ddp: DistributedDataParallel | None = None
        self._fired: set[int] = set()
        self._hooks: list[Any] = []

    def release(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._ddp, self._parameters, self._hooks = None, [], []

    def backward(self, model: nn.Module, loss: Tensor, kwargs: Mapping[str, Any]) -> bool:
        """Run the backward. Returns whether it has reduced the gradients."""
        parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if list(map(id, parameters)) != list(map(id, self._parameters)):  # the first call, or a layer was (un)frozen
            self.release()
            self._parameters = parameters
            if self._pays(model) and self._suits(loss):
                self._build()
            when = "during" if self._ddp else "after"
            logging.getLogger("core").info(
                "The gradients of %s are reduced %s the backward", type(model).__name__, when
            )
        if self._ddp is None:
            loss.backward(**kwargs)
            return False
        self._fired.clear()
        try:
            with torch.enable_grad(), ExitStack() as tail:
                # This callback comes before DDP's own, which waits for the last buckets.
                begin = functools.partial(tail.enter_context, self._strategy.waiting())
                with (armed := self._ddp(loss)).register_hook(lambda _: compat.queue_callback(begin)):
                    armed.backward(**kwargs)
            if self._hooks:
                self._finish()
        except BaseException:
            self.release()
            raise
        return True

    def _pays(self, model: nn.Module) -> bool:
        if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in model.modules()):
            return False
        return self._is_asked_for or sum(each.numel() * each.element_size() for each in self._parameters) > BUCKET_BYTES

    def _suits(self, loss: Tensor) -> bool:
        """Tell whether DDP can reduce every rank's graph."""
        nodes, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [following for following, _ in node.next_functions]
        # Reentrant checkpointing can hand a parameter several gradients in one backward, which DDP refuses.
        may_repeat = any("CheckpointFunction" in node.name() for node in nodes)
        return not self._strategy.all_reduce(torch.tensor([int(may_repeat)]).to(self._strategy.device), "max", None)

    def _build(self) -> None:
        if self._options.get("find_unused_parameters") or self._options.get("static_graph"):  # DDP sees to them itself
            self._ddp = DistributedDataParallel(_Carrier(self._parameters), init_sync=False, **self._options)
            return
        kept = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:  # DDP would move them into buckets, which are overwritten below
            parameter.grad = None
        self._ddp = DistributedDataParallel(_Carrier(self._parameters), init_sync=False, **self._options)
        for position, parameter in enumerate(self._parameters):
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            self._hooks.append((node, node.register_prehook(lambda _, at=position: self._fired.add(at))))
        # DDP lays out its buckets by the first backward that it sees, and the layout decides the order of additions.
        # An empty backward in a fixed order gives a resumed run the same layout, and so the same bits.
        with torch.enable_grad():
            self._ddp(self._parameters[0])
        for parameter in reversed(self._parameters):
            parameter.backward(torch.zeros_like(parameter))
        for parameter, gradient in zip(self._parameters, kept, strict=True):
            parameter.grad = gradient

    def _finish(self) -> None:
        """DDP waits for every parameter, so give it zeros for those that this rank did not use."""
        have = bytes(parameter.grad is not None for parameter in self._parameters)
        if idle := [each for position, each in enumerate(self._parameters) if position not in self._fired]:
            torch.autograd.backward(idle, list(map(torch.zeros_like, idle)))
        for parameter, *used in zip(self._parameters, *self._strategy.all_gather_bytes(have, None), strict=True):
            if not any(used):  # as in one process
                parameter.grad = None
