"""The `tpu` environment: one process on each host of a pod, which is usually `core run`."""

from __future__ import annotations

from collections.abc import Mapping

import core
from plugins_tpu import slices


class Pod(core.Environment):
    name = "tpu"
    creates_processes_externally = True

    def __init__(self, environ: Mapping[str, str]) -> None:
        hosts = slices.listed(environ, slices.HOSTS)
        if (index := slices.host_index(environ)) is None:
            raise core.CoreError(
                f"{slices.HOSTS} names {len(hosts)} hosts, but no variable says which of them this is. Set "
                f"TPU_WORKER_ID on each to its place in that list, from 0 to {len(hosts) - 1}."
            )
        self.world_size, self.global_rank, self.node_rank = len(hosts), index, index
        self.main_address = environ.get("MASTER_ADDR", "").strip() or hosts[0]
        self.main_port = slices.number(environ, "MASTER_PORT", 1, 65535) or 29500
