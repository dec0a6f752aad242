"""A socket between each two ranks of one machine, for the few bytes on which they agree at every step.

gloo hands each call to a thread of its own, which takes ten times as long as the exchange itself.
"""

from __future__ import annotations

import socket
from collections import Counter

import torch.distributed as dist

from builtin_plugins.distributed.network import LOOPBACK

MOST_RANKS = 16
MOST_BYTES = 4096  # all ranks send before any reads, so it has to fit into a socket's buffer


class Lines:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.calls: Counter[str] = Counter()  # by group
        self._rank, self._all = rank, tuple(range(size))
        self._peers: dict[int, socket.socket] = {}
        with socket.create_server((LOOPBACK, 0), backlog=size) as listener:
            listener.settimeout(timeout)
            store.set(f"line/{rank}", str(listener.getsockname()[1]))
            for other in range(rank):
                self._peers[other] = socket.create_connection((LOOPBACK, int(store.get(f"line/{other}"))), timeout)
                self._peers[other].sendall(bytes([rank]))
            for _ in range(rank + 1, size):
                line = listener.accept()[0]
                line.settimeout(timeout)
                self._peers[_receive(line, 1)[0]] = line
        for line in self._peers.values():
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def all_gather(self, data: bytes, ranks: tuple[int, ...] | None) -> list[bytes]:
        self.calls[f"lines {ranks}" if ranks else "lines"] += 1
        rows, length = dict.fromkeys(ranks or self._all, data), len(data).to_bytes(2, "big")
        peers = [(rank, self._peers[rank]) for rank in rows if rank != self._rank]
        try:
            for _, line in peers:
                line.sendall(length + data)
            for rank, line in peers:
                if _receive(line, 2) != length:
                    raise RuntimeError(f"Rank {rank} makes another collective call than this one. --debug shows them.")
                rows[rank] = _receive(line, len(data))
        except OSError as error:  # in the words of the back ends, by which a lost rank is known
            raise RuntimeError(f"Failed to recv from another rank: {error}") from None
        return list(rows.values())

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()


def _receive(line: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := line.recv(count - len(data))):
            raise ConnectionResetError("it has closed the connection")
        data += more
    return data
