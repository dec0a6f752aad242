"""What a rank notes during one step, to compare its samples and to explain a difference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import define, field
from torch import Tensor

from core._utils.events import FetchedBatch
from core._utils.trees import flatten


def on_host(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True)
    return copy if copy.layout == torch.strided else copy.to_dense()


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether one rank can compute with a tensor alone. With a split one, that may be a collective."""
    return not hasattr(tensor, "full_tensor") and tensor.layout == torch.strided and not tensor.is_nested


@define
class Evidence:
    """Collects what one rank has done in one step.

    Attributes:
        batches: For each that was trained on: how many samples this rank had, and a number for each in each tensor.
        losses: Each backward's, with what it is a mean over.
        inputs: For each backward with no batch: the shape of the first input of a model, and the sum of its magnitudes.
        outputs: By module, in the order of their first calls, a corner of what each gave for the first samples.
        classes: The names of those modules' classes.
        gathers: `all_gather` was given what needs gradients, without `sync_grads`.
    """

    batches: list[dict[str, Any]] = field(factory=list)
    losses: list[tuple[Tensor, Any]] = field(factory=list)
    inputs: list[tuple[list[int], float]] = field(factory=list)
    outputs: dict[str, Tensor] = field(factory=dict)
    classes: dict[str, str] = field(factory=dict)
    is_counted: bool = False
    gathers: bool = False

    def note_batch(self, batch: FetchedBatch, data_rank: int) -> None:
        rows, sums = batch.sizes[data_rank % len(batch.sizes)], []
        for leaf in flatten(batch.content):
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                is_by_row = rows and leaf.shape[:1] == (rows,) and not leaf.is_complex()
                values = (
                    on_host(leaf).double().reshape(rows, -1).nan_to_num()
                    if is_by_row
                    else torch.zeros(0, 0, dtype=torch.float64)
                )
                weights = torch.linspace(1, 2, values.shape[1], dtype=torch.float64)
                sums.append((list(leaf.shape[1:]), values.abs() @ weights))
        self.batches.append({"rows": rows, "sums": sums, "is_split": len(batch.sizes) > 1})

    def note_output(self, name: str, module: object, output: Any) -> None:
        self.classes[name] = type(module).__name__
        for each in flatten(output):
            if isinstance(each, Tensor) and not _is_plain(each):
                return
            if isinstance(each, Tensor) and each.is_floating_point() and each.dim():
                self.outputs[name] = each.detach()[(*[slice(2)] * (each.dim() - 1), slice(1024))].clone()
                return

    def note_input(self, inputs: Sequence[Tensor]) -> None:
        """Note what the first call of a model for the next backward was given, in a way that ignores its order."""
        found = (each for each in inputs if _is_plain(each) and each.dim())
        if len(self.inputs) <= len(self.losses) and (first := next(found, None)) is not None:
            values = on_host(first)
            self.inputs.append((list(first.shape), float((values * 1).abs().double().nan_to_num().sum())))

    def summary(self) -> dict[str, Any]:
        weighed = [(float(on_host(loss).double().mean()), float(weight)) for loss, weight in self.losses]
        return {
            "batches": self.batches,
            "inputs": self.inputs,
            "backwards": len(weighed),
            "loss": sum(loss * weight for loss, weight in weighed if weight),
            "weight": sum(weight for _, weight in weighed),
            "outputs": {name: on_host(each) for name, each in self.outputs.items()},
            "classes": self.classes,
            "is_counted": self.is_counted,
            "gathers": self.gathers,
        }
