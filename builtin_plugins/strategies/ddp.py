"""The `ddp` strategy: a process and a whole model for each device, with averaged gradients."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import core
from builtin_plugins.distributed import ProcessGroupStrategy

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from builtin_plugins.strategies.overlap import Overlap

# The runtime places the model, starts the ranks alike and casts; these arguments would do that a second time.
_NOT_FOR_USERS = {
    *("self", "module", "device_ids", "output_device", "dim", "init_sync", "process_group", "device_mesh"),
    *("mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce", "check_reduction"),
}
_BUFFER_OPTIONS = ("broadcast_buffers", "forward_sync_buffers")


class Ddp(ProcessGroupStrategy):
    name = "ddp"

    def __init__(self, config: core.Config, accelerator: core.Accelerator, environment: core.Environment) -> None:
        super().__init__(config, accelerator, environment)
        self.syncs_buffers = all(self.options.get(name) is not False for name in _BUFFER_OPTIONS)
        self.broadcasts_buffers = any(self.options.get(name) for name in _BUFFER_OPTIONS)
        self._overlaps: WeakKeyDictionary[Module, Overlap] = WeakKeyDictionary()

    def option_names(self) -> Collection[str]:
        from torch.nn.parallel import DistributedDataParallel

        return [
            name
            for name in inspect.signature(DistributedDataParallel.__init__).parameters
            if name not in _NOT_FOR_USERS
        ]

    def backward(self, loss: Tensor, models: Sequence[Module], kwargs: Mapping[str, Any]) -> Collection[Module]:
        # Which of several models this loss trains is known only afterwards, too late to overlap.
        if len(models) != 1 or self.accelerator.collectives_on_cpu or kwargs.get("create_graph"):
            return super().backward(loss, models, kwargs)
        if (overlap := self._overlaps.get(models[0])) is None:
            from builtin_plugins.strategies.overlap import Overlap

            options = {name: value for name, value in self.options.items() if name not in _BUFFER_OPTIONS}
            overlap = self._overlaps[models[0]] = Overlap(options, self)
        self.count_collective()
        return models if overlap.backward(models[0], loss, kwargs) else ()

    def teardown(self) -> None:
        while self._overlaps:  # a reducer that outlives its process group can hang when it is freed
            self._overlaps.popitem()[1].release()
        super().teardown()


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    return Ddp.offer(10, "a process and a whole model for each device", config, accelerator, environment)
