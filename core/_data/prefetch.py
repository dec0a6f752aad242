"""Copy a loader's batches to the device, one ahead where that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import attrs
import torch

from core._contracts.strategy import Strategy
from core._data.batches import Batch


class Prefetcher:
    def __init__(self, strategy: Strategy, to_device: Callable[[Any], Any]) -> None:
        self._accelerator, self._device, self._to_device = strategy.accelerator, strategy.device, to_device
        self._module: Any = getattr(torch, self._device.type, None)

    @cached_property
    def _stream(self) -> Any:
        """For copies from pinned memory, which run beside the step. One for all loaders, since each keeps memory."""
        has_streams = all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        return self._module.Stream() if self._accelerator.pin_memory and has_streams else None

    def moved(self, batches: Iterator[Batch], has_workers: bool) -> Iterator[Batch]:
        """Move the batches. Without workers none is loaded early, which would draw from the script's generators early.

        A lazy device, which computes while the host goes on, has its batches seeded apart for that reason.
        """
        if self._accelerator.lazy:
            return _one_ahead(map(self._move, batches))
        if has_workers and self._stream is not None:
            return _one_ahead(self._on_stream(batches))
        return map(self._move, batches)

    def _move(self, batch: Batch) -> Batch:
        content = self._to_device(batch.content)
        return batch if content is batch.content else attrs.evolve(batch, content=content)

    def _on_stream(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Copy batches on the second stream. One is ready for the script's stream once the next has been asked for."""
        module, stream = self._module, self._stream
        for batch in batches:
            # The script's stream waits for the last copy alone. This copy waits for the steps so far, because it may
            # get the memory of a batch that they still use.
            module.current_stream().wait_stream(stream)
            stream.wait_stream(module.current_stream())
            with module.stream(stream):
                moved = self._move(batch)
            yield moved
        module.current_stream().wait_stream(stream)


def _one_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    ready = next(batches, None)
    while ready:
        following = next(batches, None)
        yield ready
        ready = following
