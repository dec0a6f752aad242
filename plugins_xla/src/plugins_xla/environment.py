"""The `xla` environment: the ranks of a TPU host or pod, as XLA's runtime numbers them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import core
from plugins_xla import host


def in_worker(environ: Mapping[str, str]) -> bool:
    return "PJRT_LOCAL_PROCESS_RANK" in environ


class XlaEnvironment(core.Environment):
    """Asks XLA's runtime for the ranks, in a worker only: asking starts it, and then torch_xla cannot launch."""

    name = "xla"

    def __init__(self, worker: bool) -> None:
        self.creates_processes_externally, self.has_other_machines = worker, host.is_pod()

    def _ask(self, function: str, alone: int) -> int:
        if not self.creates_processes_externally:
            return alone
        from torch_xla import runtime

        return int(getattr(runtime, function)())

    @cached_property
    def world_size(self) -> int:  # type: ignore[override]
        return self._ask("world_size", 1)

    @cached_property
    def global_rank(self) -> int:  # type: ignore[override]
        return self._ask("global_ordinal", 0)

    @cached_property
    def local_rank(self) -> int:  # type: ignore[override]
        return self._ask("local_ordinal", 0)

    @cached_property
    def local_world_size(self) -> int:  # type: ignore[override]
        return self._ask("local_device_count", 1)

    @cached_property
    def node_rank(self) -> int:  # type: ignore[override]
        return self._ask("host_index", 0)
