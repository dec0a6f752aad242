"""The `fsdp` strategy: a process for each device, which holds some rows of each weight."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.distributed import ProcessGroupStrategy

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class Fsdp(ProcessGroupStrategy):
    name = "fsdp"
    shards_models = True

    def option_names(self) -> Collection[str]:
        return ("blocks", "methods", "mp_policy", "reshard_after_forward")

    def setup(self) -> None:
        from builtin_plugins.strategies.sharding import Sharding

        super().setup()
        try:
            self._sharding = Sharding(self)
        except BaseException:
            super().teardown()
            raise

    def teardown(self) -> None:
        self._sharding.release()
        super().teardown()

    def blocks(self, model: Module) -> Sequence[Module]:
        from builtin_plugins.strategies.blocks import choose_blocks

        return choose_blocks(model, self.options.get("blocks"))

    def shard_block(self, block: Module) -> None:
        self._sharding.shard(block)

    def prepare_model(self, model: Module) -> Module:
        self._sharding.shard_root(model)
        return model

    def shard_of(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        return self._sharding.rows(tensor)

    def wrap_method(self, model: Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        return self._sharding.with_whole_weights(model, name, method)


@core.hookimpl
def make_strategy(
    config: core.Config, accelerator: core.Accelerator, environment: core.Environment
) -> core.Offer | core.Decline:
    if accelerator.collectives_on_cpu:
        return core.Decline("fsdp", f"accelerator {accelerator.name} has no collective library of its own")
    return Fsdp.offer(-1, "a process and a part of the model for each device", config, accelerator, environment)
