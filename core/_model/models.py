"""The models and optimizers of a runtime, and what they hold now. Scripts change both after `prepare`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._distributed.communicator import Communicator
from core._distributed.shards import Shards
from core._model.view import unwrap
from core._utils import compat
from core._utils.references import TensorMap


class Models:
    """Refers to everything weakly, and looks into a model each time that it is asked.

    Ranks collect garbage at different times, yet have to agree on what there is to exchange. So on several ranks
    models and parameters are pinned, and `release_dropped` lets go of them on all ranks at once.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.shards = comm, Shards(comm)
        # With its shards, by their place: between a forward and its backward a model shows whole stand-ins for them.
        self._models: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, str], Tensor]] = weakref.WeakKeyDictionary()
        self._optimized = TensorMap[None]()
        self._pinned: dict[int, object] = {}
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(list(self._models))

    def __contains__(self, model: nn.Module) -> bool:
        return unwrap(model) in self._models

    def add(self, model: nn.Module) -> None:
        self._models[model] = {
            (id(module), name): parameter
            for module in model.modules()
            for name, parameter in compat.own_parameters(module).items()
            if parameter is not None and self.shards.is_sharded(parameter)
        }
        self._pin([model])

    def add_parameters(self, parameters: Iterable[Tensor], replace: bool = False) -> None:
        """Parameters that train whether or not a model holds them, such as a learnt temperature."""
        added = list(parameters)
        if replace:
            self._optimized.clear()
            self._pinned = {id(each): each for each in self._models if self._comm.world_size > 1}
        for parameter in added:
            self._optimized[parameter] = None
        self._pin(added)

    def optimized(self) -> list[Tensor]:
        return self._optimized.tensors()

    def parameters_in(self, model: nn.Module) -> list[Tensor]:
        shards = self._models.get(unwrap(model), {})
        found = (
            shards.get((id(module), name), parameter) if shards else parameter
            for module in unwrap(model).modules()
            for name, parameter in compat.own_parameters(module).items()
        )
        return list({id(each): each for each in found if each is not None}.values())

    def by_owner(self) -> dict[nn.Module | None, list[Tensor]]:
        """List each parameter once, under the first model that holds it. Those of no model are under `None`."""
        found: dict[nn.Module | None, list[Tensor]] = {}
        seen: set[int] = set()
        for owner in (*self._models, None):
            parameters = self._optimized.tensors() if owner is None else self.parameters_in(owner)
            found[owner] = [each for each in parameters if id(each) not in seen]
            seen.update(map(id, found[owner]))
        return found

    def parameters(self) -> list[Tensor]:
        return [parameter for parameters in self.by_owner().values() for parameter in parameters]

    def modules(self) -> Iterator[nn.Module]:
        return (module for model in self._models for module in model.modules())

    def synced_buffers(self, modules: Iterable[nn.Module]) -> list[Tensor]:
        """List the buffers that the ranks keep equal. Non-persistent ones are caches, which may grow differently."""
        return [
            buffer
            for module in (modules if self._comm.strategy.syncs_buffers else ())
            for name, buffer in compat.own_buffers(module).items()
            if buffer is not None and buffer.layout is torch.strided
            if name not in compat.non_persistent_buffers(module)
        ]

    def _pin(self, added: Iterable[object]) -> None:
        self._pinned.update((id(each), each) for each in added if self._comm.world_size > 1)

    def release_dropped(self) -> None:
        """Forget what the script no longer holds. It is a collective."""
        models = [weakref.ref(each) for each in self._models]
        parameters = [(weakref.ref(each), each in self._optimized) for each in self.parameters()]
        owners = [{id(each) for each in self.parameters_in(model)} for model in self._models]
        self._pinned.clear()
        left: list[object] = [*(each() for each in models), *(each() for each, _ in parameters)]
        dropped = self._comm.on_any_rank([each is None for each in left])
        orphans = {key for keys, gone in zip(owners, dropped, strict=False) if gone for key in keys}
        for model, gone in zip(left[: len(models)], dropped, strict=False):
            if gone and isinstance(model, nn.Module):
                del self._models[model]
        # A script may drop a container and go on with its members.
        rows = zip(left[len(models) :], parameters, dropped[len(models) :], strict=True)
        kept = [each for each, (_, optimized), gone in rows if not gone and (optimized or id(each) in orphans)]
        self.add_parameters((each for each in kept if isinstance(each, Tensor)), replace=True)

    def clear(self) -> None:
        for held in (self._models, self._optimized, self._pinned, self.optimizers):
            held.clear()
