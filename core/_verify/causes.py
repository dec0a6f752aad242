"""From what the two runs have noted, the likely cause of a difference, with its cure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from core._verify.errors import Tolerance, relative

Run = Mapping[str, Any]  # the settings of the run under test

GATHER = (
    "The loss uses what rt.all_gather has collected without sync_grads, so no gradient flows back through it. Pass "
    "sync_grads=True; or, if that is meant, detach the tensor before you gather it."
)
OTHER_MODEL = (
    "The script builds another model or optimizer on one process. Let neither depend on the ranks or the device."
)
BUFFER = (
    "This buffer follows each rank's own samples, and not the global batch. Update it from values that are reduced "
    "over the ranks, with rt.all_reduce."
)


@frozen
class Step:
    """Holds the summaries of one step's `Evidence`: each data rank's in `ranks`, and the reference's in `ours`."""

    run: Run
    ranks: Sequence[Mapping[str, Any]]
    ours: Mapping[str, Any]
    tolerance: Tolerance

    @property
    def samples(self) -> tuple[int, int]:
        return _samples(self.ranks), _samples([self.ours])

    @property
    def losses(self) -> tuple[float, float] | None:
        weight = sum(each["weight"] for each in self.ranks)
        if not weight or not self.ours["weight"]:
            return None
        return sum(each["loss"] for each in self.ranks) / weight, self.ours["loss"] / self.ours["weight"]

    def has_scaled_loss(self) -> bool:
        """Whether the loss is scaled by the number of ranks, which clipping would hide from the gradients."""
        parts, (theirs, ours) = self.run["parts"], self.losses or (0, 0)
        is_telling = parts > 1 and abs(ours) > self.tolerance.closest
        return is_telling and any(_are_close(theirs, ours * factor, 0.02) for factor in (parts, 1 / parts))

    def has_other_samples(self) -> bool:
        """Whether the runs read other samples. Tensors that the ranks have padded differently are left out."""
        for at, batch in enumerate(self.ours["batches"]):
            parts = [rank["batches"][at]["sums"] for rank in self.ranks if rank["batches"][at]["rows"]]
            for (shape, ours), *theirs in zip(batch["sums"], *parts, strict=False):
                joined = torch.cat([sums for _, sums in theirs])
                is_comparable = all(each == shape for each, _ in theirs) and len(joined) == len(ours)
                if is_comparable and not torch.allclose(joined.sort().values, ours.sort().values, rtol=1e-5):
                    return True
        return False

    def first_other_output(self) -> str | None:
        for name, ours in self.ours["outputs"].items():
            if (theirs := self.ranks[0]["outputs"].get(name)) is not None and theirs.dim() == ours.dim():
                corner = tuple(slice(min(sizes)) for sizes in zip(theirs.shape, ours.shape, strict=True))
                if relative([theirs[corner]], [ours[corner]]).errors[0] > self.tolerance.closest:
                    return f"{name} ({self.ours['classes'][name]})"
        return None


def _samples(ranks: Sequence[Mapping[str, Any]]) -> int:
    return sum(each["rows"] for rank in ranks for each in rank["batches"])


def other_path(theirs: str, ours: str) -> str:
    return (
        f"The run under test {theirs} where one process {ours}. Let the script's control flow depend neither on the "
        "number of ranks nor on one rank's own loss."
    )


def of_samples(step: Step, reads_unprepared: bool) -> str | None:
    batches, (theirs, ours) = step.ranks[0]["batches"], step.samples
    if step.run["parts"] > 1 and not any(each["is_split"] for each in batches) and (batches or reads_unprepared):
        return (
            "The step's samples come from a loader that was not prepared, or has shard=False, so the runtime does not "
            "split them among the ranks. Iterate over what rt.prepare(loader) returns."
        )
    if theirs != ours or any(len(rank["batches"]) != len(step.ours["batches"]) for rank in step.ranks):
        return (
            f"The step has {theirs} samples, and {ours} on one process with the global batch. The script splits its "
            "data, or chooses how many batches to accumulate, by the number of ranks. Give every rank the whole "
            "dataset, and a fixed number of batches for each step."
        )
    return None


def of_gradients(step: Step, scale: float) -> str:
    """Explain other gradients by the earliest thing in the step that differs."""
    run, losses, parts = step.run, step.losses, step.run["parts"]
    if untied := [each for rank in step.ranks for each in rank["untied"]]:
        return str(untied[0])
    if step.has_other_samples():
        return (
            "The ranks read other samples than one process does. Build the data alike on every rank, and let it draw "
            "from the global generators, which are seeded for each sample, and neither from one of its own nor in "
            "collate_fn."
        )
    if module := step.first_other_output():
        return _of_forward(run, module, has_loader=bool(step.ours["batches"]))
    if step.ranks[0]["gathers"] and parts > 1 and (not losses or _are_close(*losses, step.tolerance.closest)):
        return GATHER
    if not losses and len({_samples([each]) for each in step.ranks}) > 1:
        return "loss.backward() weighs the ranks equally, but this batch is split unevenly. Use rt.backward(loss)."
    ratio = losses[0] / losses[1] if losses and losses[1] else scale
    if parts > 1 and _are_close(ratio, 1 / parts, 0.2):
        return (
            f"The loss is about 1/{parts} of one process's, so it is a sum over the batch, or is divided by the "
            "number of ranks. The runtime averages over the ranks: give rt.backward a mean."
        )
    if parts > 1 and _are_close(ratio, parts, 0.05):
        return f"The loss is {parts} times one process's. Neither scale it by the ranks, nor sum it over them."
    if parts > 1 and not step.ours["is_counted"] and run["accelerator"] == "cpu" and not _are_close(ratio, 1, 1e-6):
        return _TOKEN_MEAN
    if run["accelerator"] != "cpu":
        also = f" Or: {_TOKEN_MEAN}" if parts > 1 and not step.ours["is_counted"] else ""
        return f"The model's outputs agree, but the loss or the backward does not. {_kernel(run)}{also}"
    if run["tensor"] > 1:
        return f"The model's outputs agree, but its backward does not. {_PLAN}"
    return (
        "The model's outputs agree, but the gradients do not. Check that count= is what the loss is the mean of, that "
        "the loss does not compare a rank's samples with each other, and that nothing which changes gradients, "
        "such as a clipping threshold, depends on the ranks."
    )


_TOKEN_MEAN = (
    "The ranks' losses do not average to one process's, as with a mean by hand over tokens, of which the ranks have "
    "different numbers. Say how many: rt.backward(loss, count=tokens). A loss that compares samples with each other "
    "has to gather them first."
)
_FEWER_BITS = "But first take out any setting that lets the device multiply float32 with fewer bits, such as TF32."
_PLAN = (
    "The plan splits a layer whose parts the model's code then takes for the whole, as with a fused projection. Leave "
    "that layer out of the plan, or use 'column' and 'row' in place of torch's styles."
)


def _kernel(run: Run) -> str:
    alone = " With --devices 1 you can rule out the ranks." if run["ranks"] > 1 else ""
    cause = f"A kernel of the device {run['accelerator']!r} is likely wrong: tell its plugin's authors.{alone}"
    return f"{cause} {_FEWER_BITS}" if run["precision"] == "32" else cause


def _of_forward(run: Run, module: str, has_loader: bool) -> str:
    fact = f"The forward first differs at the output of {module}."
    if run["tensor"] > 1:
        return f"{fact} {_PLAN}"
    if run["accelerator"] != "cpu":
        return f"{fact} {_kernel(run)}"
    if not has_loader:
        return f"{fact} No prepared loader gave its input, so give one process all ranks' samples, in rank order."
    return (
        f"{fact} It, its weights or its input depend on the ranks, or on the other samples of the batch. Gather "
        "those with rt.all_gather(..., sync_grads=True)."
    )


def of_settings(run: Run, settings: Sequence[tuple[tuple[str, float], tuple[str, float]]]) -> str | None:
    for (name, theirs), (_, ours) in settings:
        if _are_close(theirs, ours, 1e-3):
            continue
        if name != "lr":
            return (
                f"The optimizer's {name} is {theirs:.3g}, and {ours:.3g} on one process with the same global batch. "
                "Let it depend neither on the rank nor on the number of ranks."
            )
        return (
            f"The learning rate is {theirs:.3g}, and {ours:.3g} on one process with the same global batch. If the "
            f"script scales the rate or its schedule by the world size ({run['ranks']}), derive it from the global "
            "batch instead; if it follows a rank's own loss, reduce that first."
        )
    return None


def of_update(run: Run, optimizer: str) -> str:
    fact = f"From equal gradients, {optimizer} gives other weights."
    if run["accelerator"] != "cpu":
        return f"{fact} {_kernel(run)}"
    if run["strategy"] == "ddp":
        return f"{fact} One of its settings depends on the rank or the number of ranks."
    return (
        f"{fact} One of its settings depends on the number of ranks, or it needs whole weights, which "
        f"{run['strategy']} does not give it: then use ddp, or plan='whole'."
    )


def _are_close(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance)
