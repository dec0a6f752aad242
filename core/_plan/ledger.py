"""Follow the memory that a device would hold, and say what it holds at its peak."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from attrs import define
from torch import Tensor, nn

from core._utils import compat

KINDS = ("weights", "gradients", "optimizer", "activations", "logits")
HOST = "host"  # offloaded, and so not counted
# The operators of `fully_shard`, all of whose tensors are of one kind.
_KIND_BY_OPERATOR = {"all_gather_copy_in": "weights", "split_with_sizes_copy": "weights", "chunk_cat": "gradients"}


@define(eq=False)
class _Entry:
    """One storage. Its kind may become known only after it has been freed."""

    kind: str
    nbytes: int
    reference: Any
    is_from_backward: bool = False


class Ledger:
    """Counts the storages that operators make once training has begun, and those that it is given.

    Attributes:
        has_begun: Before this is set, tensors are taken to be the host's, as a dataset is.
        is_in_backward: A backward has begun, and no forward since.
        is_in_call_of_backward: `rt.backward` is running. What it makes outside autograd is for averaging.
        is_stepping: What is made now is the optimizer's.
        vocabularies: The widths that make a tensor logits.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._changes: list[tuple[_Entry, int]] = []
        self.has_begun = self.is_in_backward = self.is_in_call_of_backward = self.is_stepping = False
        self.vocabularies: Collection[int] = ()

    def follow_resizing(self) -> None:
        """Wrap the method by which `fully_shard` frees a storage and takes it again, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def noted(storage: torch.UntypedStorage, size: int) -> Any:
            if entry := self._entries.get(id(storage)):
                self._resize(entry, size)
            return resize(storage, size)

        torch.UntypedStorage.resize_ = noted  # type: ignore[method-assign,assignment]

    def _resize(self, entry: _Entry, size: int) -> None:
        self._changes.append((entry, size - entry.nbytes))
        entry.nbytes = size

    def _entry(self, tensor: Tensor, kind: str) -> _Entry:
        if (key := id(storage := tensor.untyped_storage())) not in self._entries:
            reference = weakref.ref(storage, lambda _: self._resize(self._entries.pop(key), 0))
            self._entries[key] = _Entry(kind, 0, reference, self.is_in_backward or compat.current_backward() != -1)
            self._resize(self._entries[key], storage.nbytes())
        return self._entries[key]

    def mark(self, tensors: Iterable[Any], kind: str) -> None:
        """Count these from now on, if they are not yet, and give them their kind."""
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
                self._entry(tensor, kind).kind = kind

    def note(self, operator: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if not self.has_begun:
            return
        for weight in (each for each in operands if isinstance(each, nn.Parameter)):
            self._entry(weight, "weights")  # it may be a model's that was never prepared
        for result in results:
            if result.layout is torch.strided and not any(result is each for each in operands):
                is_logits = result.dim() > 1 and any(size in self.vocabularies for size in result.shape[1:])
                is_cast = operator == "_to_copy" and isinstance(operands[0], nn.Parameter)
                kind = "weights" if is_cast else "logits" if is_logits else "activations"
                kind = "gradients" if self.is_in_call_of_backward and compat.current_backward() == -1 else kind
                self._entry(result, "optimizer" if self.is_stepping else kind)
        if operator in _KIND_BY_OPERATOR:
            entries = (self._entries.get(id(each.untyped_storage())) for each in operands)
            for entry in (each for each in entries if each and each.kind != HOST):
                entry.kind = _KIND_BY_OPERATOR[operator]

    def settle(self) -> None:
        """At a step, take what the backward has made and kept for gradients, as the buckets of `ddp` are."""
        for entry in self._entries.values():
            if entry.is_from_backward and entry.kind == "activations":
                entry.kind = "gradients"

    def held(self) -> int:
        """Return the bytes of weights, gradients and optimizer state that there are now."""
        return sum(entry.nbytes for entry in self._entries.values() if entry.kind in KINDS[:3])

    def at_peak(self) -> dict[str, int]:
        changes = [(entry.kind, change) for entry, change in self._changes if entry.kind != HOST]
        totals = [0, *itertools.accumulate(change for _, change in changes)]
        parts = dict.fromkeys(KINDS, 0)
        for kind, change in changes[: totals.index(max(totals))]:
            parts[kind] += change
        return parts
