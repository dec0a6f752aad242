"""Make `nn.SyncBatchNorm` normalize over the global batch, on any device and without the fillers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from attrs import define
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core._distributed.layout import Groups
from core._exact import norms

# Returns the data ranks that hold fillers now, or `None` if this rank is to normalize its own samples alone.
Fillers = Callable[[], tuple[int, ...] | None]


@define(eq=False)
class SyncNorms(TorchFunctionMode):
    """Gives each `SyncBatchNorm` of a prepared model a subclass whose forward comes here."""

    _groups: Groups
    _fillers: Fillers
    _is_filler: bool = False

    def adopt(self, model: nn.Module) -> None:
        for norm in model.modules():
            if isinstance(norm, nn.SyncBatchNorm):
                plain = norm.core_plain_class if isinstance(norm, _Synchronized) else type(norm)
                # Ours comes after a subclass of the user's, whose forward may add an activation.
                bases = (_Synchronized,) if plain is nn.SyncBatchNorm else (plain, _Synchronized)
                norm.__class__ = type(plain.__name__, bases, {"core_plain_class": plain, "core_norms": self})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def normalize(self, norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        """Run a layer in training mode. It is a collective of the ranks that average their gradients."""
        groups, ranks = self._groups, self._groups.gradients.world_size
        if ranks == 1 or (fillers := self._fillers()) is None:
            return _normalize_alone(norm, input)
        groups.mixes_gradients = True
        is_subgroup = norm.process_group is not None and norm.process_group.size() < ranks
        if is_subgroup or (not fillers and groups.gradients is groups.world and _torch_can_synchronize(input)):
            return nn.SyncBatchNorm.forward(norm, input)
        self._is_filler = groups.data.rank in fillers
        with self:
            return _normalize_alone(norm, input)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm:
            return norms.batch_norm(self._groups.gradients, self._is_filler, *args, **kwargs)
        return function(*args, **(kwargs or {}))


def _normalize_alone(norm: Any, input: Tensor) -> Tensor:
    """Run the forward of torch's other batch norms, which keeps the counter and calls `F.batch_norm`."""
    return nn.BatchNorm1d.forward(norm, input)


def _torch_can_synchronize(input: Tensor) -> bool:
    """Whether torch's own layer, whose fused kernels are faster, works on this device."""
    try:
        return torch.distributed.is_initialized() and bool(torch.batch_norm_stats(input.new_ones(2, 1), 1e-5))
    except RuntimeError:
        return False


class _Synchronized(nn.SyncBatchNorm):
    """A base of each adopted layer's class. A copy keeps that class, and a pickle holds the plain one."""

    core_plain_class: ClassVar[type[nn.SyncBatchNorm]]
    core_norms: ClassVar[SyncNorms]

    def forward(self, input: Tensor) -> Tensor:
        return self.core_norms.normalize(self, input) if self.training else _normalize_alone(self, input)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self.core_plain_class,), vars(self)
