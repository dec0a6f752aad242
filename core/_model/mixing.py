"""Let a library's model compute a loss that mixes samples over the global batch, as its `Description` says."""

from __future__ import annotations

from typing import Any

import torch
from attrs import define
from torch import Tensor, nn

from core._contracts.description import Description
from core._distributed.layout import Groups
from core._exact.norms import summed
from core._model.forwards import WrappedForward
from core._model.sync_norm import Fillers


@define(eq=False)
class MixedLosses:
    """Wraps the forward of each such module in a prepared model. A hook would miss peft's direct call of it."""

    _groups: Groups
    _fillers: Fillers

    def describe(self, module: nn.Module) -> Description:
        return self._groups.world.strategy.describe_model(module) or Description()

    def adopt(self, model: nn.Module) -> None:
        for module in model.modules() if self._groups.gradients.world_size > 1 else ():
            if self.describe(module).mixes_samples:
                _Forward.put_on(module, self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add_up(self, flat: Tensor) -> Tensor:
        if (fillers := self._fillers()) is None:
            return flat
        self._groups.mixes_gradients = True
        return summed(flat * (self._groups.data.rank not in fillers), self._groups.gradients)


class _Forward(WrappedForward[MixedLosses]):
    _description: Description | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # one rank may evaluate alone
            return self.__wrapped__(*args, **kwargs)
        return self._described().call(self.__wrapped__, args, kwargs, self.owner.add_up)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _described(self) -> Description:
        self._description = self._description or self.owner.describe(self.module)
        return self._description
