"""Where the launcher's ranks meet."""

from __future__ import annotations

import uuid

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from builtin_plugins.distributed.arrival import LOOPBACK, serve_store


class OneMachine(RendezvousHandler):
    """A free port on loopback. torch's own handlers listen on every interface."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._run = timeout, uuid.uuid4().hex

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        store = serve_store(LOOPBACK, 0, self._timeout)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, store.port))

    def get_backend(self) -> str:
        return "core"

    def get_run_id(self) -> str:
        return self._run

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other machine can join, so there is nobody to turn away."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True
