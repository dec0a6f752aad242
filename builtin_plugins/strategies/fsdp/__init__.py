"""The `fsdp` strategy: a process for each device, which holds a part of each weight. It serves all axes of a mesh."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.distributed import ProcessGroupStrategy

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


class Fsdp(ProcessGroupStrategy):
    name = "fsdp"
    axes = ("replicate", "shard", "tensor")
    shards_models = True

    def option_names(self) -> Collection[str]:
        return ("blocks", "methods", "mp_policy", "reshard_after_forward", "same_blocks")

    def setup(self) -> None:
        from builtin_plugins.strategies.fsdp.sharding import Sharding

        super().setup()
        try:
            self._sharding = Sharding(self)
        except BaseException:
            super().teardown()
            raise

    def teardown(self) -> None:
        self._sharding.release()
        super().teardown()

    def use_plan(self, model: Module, plan: Mapping[str, Any] | None) -> None:
        self._sharding.begin(model, plan or {})

    def blocks(self, model: Module) -> Sequence[Module]:
        from builtin_plugins.strategies.fsdp.blocks import choose_blocks

        return choose_blocks(model, self.options.get("blocks"))

    def shard_block(self, block: Module) -> None:
        self._sharding.shard(block)

    def prepare_model(self, model: Module) -> Module:
        self._sharding.shard_root(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Its kernels for many tensors stay on: `dtensors.py` hands them one kind of tensor at a time."""

    def local_shard(self, tensor: Tensor) -> tuple[Sequence[tuple[Tensor, tuple[int, ...]]], bool] | None:
        return self._sharding.boxes(tensor)

    def suspend_sharding(self, model: Module) -> AbstractContextManager[Any]:
        return self._sharding.suspended(model)

    def wrap_method(self, model: Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        return self._sharding.with_whole_weights(model, name, method)


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    if accelerator.collectives_on_cpu:
        return core.Decline("fsdp", f"accelerator {accelerator.name} has no collective library of its own")
    reason = "a process and a part of the model for each device"
    return Fsdp.offer(5 if config.mesh else -1, reason, config, accelerator, environment)
