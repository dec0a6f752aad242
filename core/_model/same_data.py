"""The ranks of a replica compute one call together, so they need the same inputs and the same random numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.randomness import Randomness
from core._model.calls import Calls
from core._utils.checksums import checksum, is_due
from core._utils.trees import flatten


class SameData:
    """Checks each call of a split model, which is a collective anyway, and hands it on to `Calls`.

    The random streams are aligned at every call. Reading the inputs waits for the device, so they are compared now and
    then, and whenever the streams had differed.
    """

    def __init__(self, comm: Communicator, calls: Calls, randomness: Randomness) -> None:
        self._comm, self._calls, self._randomness, self._count = comm, calls, randomness, 0
        self.zeroed = calls.zeroed
        self.is_paused = False  # a rank may call a model alone
        self._compare = torch.compiler.disable(self._compare_inputs)

    def call(self, model: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._compare((args, kwargs))
        return self._calls.call(model, function, args, kwargs)

    def call_method(self, model: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._compare((args, kwargs))
        return self._calls.call_method(model, name, method, args, kwargs)

    def _compare_inputs(self, inputs: Any) -> None:
        tensors = [each for each in flatten(inputs) if isinstance(each, Tensor) and not hasattr(each, "device_mesh")]
        if self.is_paused or self._calls.is_closed or not tensors:
            return
        self._count += 1
        had_parted = self._randomness.align()
        if not (had_parted or is_due(self._count) or self._comm.strategy.config.debug):
            return
        if not self._comm.are_equal(hash(tuple((*each.shape, int(checksum(each))) for each in tensors))):
            ranks = self._comm.group.ranks if self._comm.group else range(self._comm.world_size)
            cure = (
                "One of them has seeded or drawn random numbers alone. Seed by rt.data_rank, and draw on all ranks or "
                "from a generator of your own."
                if had_parted
                else "Use a prepared loader, or split your data and seed its generators by rt.data_rank and "
                "rt.data_world_size, in place of the global rank and the world size."
            )
            raise CoreError(
                f"Ranks {', '.join(map(str, ranks))} compute each call of this model together, but they were given "
                f"different inputs. {cure}"
            )
