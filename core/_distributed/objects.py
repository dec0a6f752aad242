"""Exchange picklable values. Their device tensors land on the receiver's device, never on the sender's."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from attrs import frozen
from torch import Tensor

from core._contracts.errors import CoreError, describe
from core._contracts.values import Group
from core._distributed.communicator import Communicator


@frozen
class _Slot:
    """A tensor that was taken out of a pickle."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    trainable: bool | None  # None: not a Parameter

    @classmethod
    def of(cls, tensor: Tensor) -> _Slot:
        trainable = tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device.type == "cpu", trainable)

    def place(self, content: Tensor, device: torch.device) -> Tensor:
        content = content if self.on_cpu else content.to(device)
        return content if self.trainable is None else torch.nn.Parameter(content, self.trainable)


@frozen
class _Message:
    body: bytes
    slots: Sequence[_Slot] = ()
    error: str = ""

    def check(self) -> None:
        if self.error:
            raise CoreError(self.error)

    def open(self, contents: Sequence[Tensor], device: torch.device) -> Any:
        self.check()
        tensors = [slot.place(content, device) for slot, content in zip(self.slots, contents, strict=True)]
        return _Unpickler(self.body, tensors).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(body))
        self._tensors = tensors

    def persistent_load(self, position: int) -> Tensor:
        return self._tensors[position]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    found: dict[int, tuple[int, Tensor]]

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, Tensor) and item.layout == torch.strided and not item.is_meta:
            return self.found.setdefault(id(item), (len(self.found), item))[0]
        return None


def _seal(value: Any, rank: int) -> tuple[_Message, list[Tensor]]:
    """Pickle a value without its tensors. A failure travels as a message too, so that nobody is left waiting."""
    pickler = _Pickler(body := io.BytesIO())
    pickler.found = {}
    try:
        pickler.dump(value)
    except Exception as error:
        return _Message(b"", error=f"Rank {rank}'s value cannot be pickled ({describe(error)}). Send plain data."), []
    tensors = [tensor for _, tensor in pickler.found.values()]
    return _Message(body.getvalue(), [_Slot.of(tensor) for tensor in tensors]), [each.detach() for each in tensors]


def _padded(data: bytes, size: int, comm: Communicator) -> Tensor:
    if comm.strategy.accelerator.lazy:  # it compiles a graph for each length, so there have to be few
        size = max(4096, 1 << (size - 1).bit_length())
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8).to(comm.device)


def gather_objects(comm: Communicator, value: Any, group: Group | None = None) -> list[Any]:
    """Gather each member's `value`, in rank order."""
    if comm.size(group) == 1:
        return [value]
    message, tensors = _seal(value, comm.rank)
    data = pickle.dumps((message, [tensor.to("cpu", copy=True) for tensor in tensors]))
    longest = max(size for (size,) in comm.gather_integers([len(data)], group))
    rows = comm.gather(_padded(data, longest, comm), group).cpu().numpy()
    return [message.open(contents, comm.device) for message, contents in map(pickle.loads, rows)]


def first_problem(comm: Communicator, problem: str | None) -> tuple[str | None, list[int]]:
    """Return the problem of the first rank that has one, and all such ranks. Without any, each sends one byte."""
    ranks = [rank for rank, row in enumerate(comm.gather_bytes(bytes([problem is not None]))) if row[0]]
    return broadcast_object(comm, problem, ranks[0]) if ranks else None, ranks


def broadcast_object(comm: Communicator, value: Any, src: int = 0, group: Group | None = None) -> Any:
    """Copy `src`'s value to all members. Its tensors travel as tensors, in one exchange for each dtype."""
    message, tensors = _seal(value if comm.rank == src else None, comm.rank)
    if comm.size(group) > 1:
        data = pickle.dumps(message) if comm.rank == src else b""
        size = int(comm.broadcast(torch.tensor([len(data)]).to(comm.device), src, group))
        message = pickle.loads(comm.broadcast(_padded(data, size, comm), src, group).cpu().numpy().data)
    message.check()
    if comm.rank == src:
        contents = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    else:
        contents = [
            torch.zeros(slot.shape, dtype=slot.dtype, device="cpu" if slot.on_cpu else comm.device)
            for slot in message.slots
        ]
    if comm.size(group) > 1:
        comm.broadcast_into(contents, src, group)
    return message.open(contents, comm.device)
