"""The host memory into which a save in the background copies its tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

BLOCK_BYTES = 64 * 2**20
_SMALLEST_BLOCK = 4096


class Staging:
    """Keeps its memory from one save to the next, since getting new memory takes longer than copying.

    torch rounds a request for pinned memory up to a power of two, and keeps what is freed. So this asks for blocks of
    such sizes, and grows by adding some.
    """

    def __init__(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._blocks: list[Tensor] = []

    def begin(self, size: int) -> Callable[[Tensor], list[Tensor]]:
        """Make room for `size` bytes, and return the function that copies one tensor after another into it.

        That returns flat pieces, which hold the tensor's numbers in order. A device may still be copying by then.
        """
        while (missing := size - sum(map(len, self._blocks))) > 0:
            length = min(BLOCK_BYTES, max(_SMALLEST_BLOCK, 1 << (missing - 1).bit_length()))
            self._blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned))
        free = self._blocks[::-1]

        def copy(tensor: Tensor) -> list[Tensor]:
            rest, pieces = tensor.reshape(-1), []
            while len(rest):
                block = free.pop()
                room = block[len(block) % rest.itemsize :]  # blocks end on a multiple of every dtype's size
                piece = room[: rest.nbytes].view(rest.dtype)
                pieces.append(piece.copy_(rest[: len(piece)], non_blocking=True))
                rest = rest[len(piece) :]
                if piece.nbytes < len(room):
                    free.append(room[piece.nbytes :])
            return [piece for piece in pieces if len(piece)]

        return copy
