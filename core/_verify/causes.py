"""From what the two runs have noted, the likely cause of a difference, with its cure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from core._verify.errors import Tolerance, relative

Run = Mapping[str, Any]  # the settings of the run under test

WHOLE_MODEL = "the model"
GATHER = (
    "The loss uses what rt.all_gather has collected without sync_grads, so no gradient flows back through it. Pass "
    "sync_grads=True; or, if that is meant, detach the tensor before you gather it."
)
NOT_FINITE = (
    "This gradient is NaN or infinite in one process too, so there is nothing to compare. The fault is the script's or "
    "its data's, and not the layout's. torch.autograd.set_detect_anomaly(True) finds the operation."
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
        theirs, ours = sum(each["loss"] for each in self.ranks) / weight, self.ours["loss"] / self.ours["weight"]
        if self.ours["is_counted"] or self.ours["batches"] or len(set(self.backwards)) == 1:
            return theirs, ours
        return theirs * self.backwards[0], ours * self.backwards[1]  # the script has divided each by their number

    @property
    def backwards(self) -> tuple[int, int]:
        return self.ranks[0]["backwards"], self.ours["backwards"]

    def has_other_inputs(self) -> bool:
        """Whether the models got other inputs, in any order, where no loader gave them. Padding leaves that open."""
        theirs, ours = [each for rank in self.ranks for each in rank["inputs"]], self.ours["inputs"]
        if not theirs or not ours:
            return False
        counts = {sum(math.prod(shape) for shape, _ in inputs) for inputs in (theirs, ours)}
        is_comparable = len(counts) == 1 or len({tuple(shape[1:]) for shape, _ in (*theirs, *ours)}) == 1
        sums = [sum(total for _, total in inputs) for inputs in (theirs, ours)]
        return is_comparable and not _are_close(sums[0], sums[1], self.tolerance.closest / 100)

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
        """Find the first module whose output differs, as do those of the modules around it.

        Where one around it agrees, it has only had its rows in another order, as an expert does.
        """
        differs = {}
        for name, ours in self.ours["outputs"].items():
            if (theirs := self.ranks[0]["outputs"].get(name)) is not None and theirs.dim() == ours.dim():
                sizes = list(map(min, theirs.shape, ours.shape))
                if not self.ours["batches"] and self.run["parts"] > 1:  # only the first sample's place is known
                    sizes = [*[1] * (len(sizes) - 1), sizes[-1] if len(sizes) > 1 else 1]
                corner = tuple(map(slice, sizes))
                differs[name] = relative([theirs[corner]], [ours[corner]]).errors[0] > self.tolerance.closest
        for name in differs:
            if all(differs[other] for other in differs if _encloses(other, name)):
                return f"{name} ({self.ours['classes'][name]})"
        return None


def _encloses(outer: str, inner: str) -> bool:
    if outer.endswith(WHOLE_MODEL):
        return outer.removesuffix(WHOLE_MODEL) == "".join(inner.rpartition("].")[:2])
    return f"{inner}.".startswith(f"{outer}.")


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


def _of_inputs(step: Step) -> str:
    """Explain why the ranks gave their models other samples, with no prepared loader."""
    (theirs, ours), cure = step.backwards, "Draw the global batch from a generator that is seeded alike on all ranks"
    rows = [sum(shape[0] for rank in ranks for shape, _ in rank["inputs"]) for ranks in (step.ranks, [step.ours])]
    if theirs != ours:
        return (
            f"The script's accumulation depends on the number of ranks: a step has {theirs} backward(s) on each rank "
            f"and {ours} on one process, and their samples are not the same. {cure}, and take this rank's part; or "
            "draw each rank's batches with torch, seeded by rank."
        )
    if rows[0] != rows[1]:
        return (
            f"The ranks give the model {rows[0]} samples in a step, and one process gives it {rows[1]}. No prepared "
            "loader makes its batch the global one, so divide the script's batch size by rt.data_world_size."
        )
    if step.ours["joined"]:
        return (
            f"The model gets other inputs than on one process. One process has got the ranks' draws at "
            f"{step.ours['joined'][0]} in rank order, so give each rank consecutive samples, as "
            "batch.tensor_split(rt.data_world_size)[rt.data_rank] does, or use a prepared loader."
        )
    return f"The ranks give the model other samples than one process does. {cure}, and take this rank's part."


def _of_draws(step: Step) -> str | None:
    if untied := [each for rank in step.ranks for each in rank["untied"]]:
        return str(untied[0])
    if step.ours["apart"] and len(set(step.backwards)) == 1:
        return (
            f"The draw at {step.ours['apart'][0]} is neither the same on all ranks, nor one for each sample. Draw "
            "what the whole batch shares from a generator that is seeded alike on all ranks. Code that mixes samples "
            "has to gather them first."
        )
    return None


def of_gradients(step: Step, scale: float, alone: str | None) -> str:
    """Explain other gradients by the earliest thing in the step that differs.

    `alone` is the parameter that agrees least, if others agree far better.
    """
    run, losses, parts = step.run, step.losses, step.run["parts"]
    if step.has_other_inputs():
        return _of_inputs(step)
    module, has_other_loss = step.first_other_output(), not losses or not _are_close(*losses, 1e-6)
    if (module or (has_other_loss and not step.has_scaled_loss())) and (cause := _of_draws(step)):
        return cause
    if step.has_other_samples():
        return (
            "The ranks read other samples than one process does. Build the data alike on every rank, and let it draw "
            "from the global generators, which are seeded for each sample, and neither from one of its own nor in "
            "collate_fn."
        )
    if module:
        return _of_forward(run, module)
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
    if alone and parts > 1 and losses and not _are_close(*losses, 3e-7) and run["accelerator"] == "cpu":
        return f"The outputs and some gradients agree, but the loss and the gradient of {alone} do not. {_TERM}"
    if parts > 1 and not step.ours["is_counted"] and run["accelerator"] == "cpu" and not _are_close(ratio, 1, 1e-6):
        return _TOKEN_MEAN
    if run["accelerator"] != "cpu":
        also = f" Or: {_TOKEN_MEAN}" if parts > 1 and not step.ours["is_counted"] else ""
        also = f" Or: {_TERM}" if parts > 1 and alone else also
        return f"The model's outputs agree, but the loss or the backward does not. {_kernel(run)}{also}"
    suspects = (
        [_TERM] * bool(alone and parts > 1)
        + [_CHECKS] * (parts > 1)
        + _of_axes(run)
        + [_RECOMPUTE] * bool(run["recompute"])
    )
    what = f"the gradient of {alone} does" if alone else "the gradients do"
    return f"The model's outputs agree, but {what} not. {' Or: '.join(suspects or [_CHECKS])}"


_TOKEN_MEAN = (
    "The ranks' losses do not average to one process's, as with a mean by hand over tokens, of which the ranks have "
    "different numbers. Say how many: rt.backward(loss, count=tokens). A loss that compares samples with each other "
    "has to gather them first."
)
_TERM = (
    "A term of the loss that reaches it is no mean over the rank's samples. A router's balancing loss, for one, "
    "multiplies two means: take each over all ranks first, with rt.mean(..., sync_grads=True). For a mean by hand over "
    "tokens, say how many: rt.backward(loss, count=tokens)."
)
_CHECKS = (
    "Check that count= is what the loss is the mean of, that the loss does not compare a rank's samples with each "
    "other, and that nothing which changes gradients, such as a hook or a clipping threshold, depends on the ranks."
)
_RECOMPUTE = "A block computes something else when it runs again. Verify without recompute to rule that out."
_MIXES = (
    "It, its weights or its input depend on the ranks, or on the other samples of the batch. Gather those with "
    "rt.all_gather(..., sync_grads=True)."
)
_FEWER_BITS = "But first take out any setting that lets the device multiply float32 with fewer bits, such as TF32."
_PLAN = (
    "The plan splits a layer whose parts the model's code then takes for the whole, as with a fused projection. Leave "
    "that layer out of the plan, or use 'column' and 'row' in place of torch's styles."
)


def _of_axes(run: Run) -> list[str]:
    """Name the axes that change how a layer computes. Of several, the evidence cannot tell which is at fault."""
    if run["axes"] == ["tensor"]:
        return [_PLAN]
    return [
        f"The mesh's {axis} axis splits the model where its code does not allow it. Verify without that axis to rule "
        "it out, and check the plan."
        for axis in run["axes"]
    ]


def of_unheld(run: Run) -> str:
    shards = "" if run["strategy"] == "ddp" else " Give it the same plan as the model that it follows."
    return (
        "No optimizer holds this weight, and the script has changed it otherwise than on one process. Let the update "
        "of a moving average, a target network or a teacher depend neither on the number of ranks nor on a rank's own "
        f"samples, in its rate as in how often it is made.{shards}"
    )


def _kernel(run: Run) -> str:
    alone = " With --devices 1 you can rule out the ranks." if run["ranks"] > 1 else ""
    cause = f"A kernel of the device {run['accelerator']!r} is likely wrong: tell its plugin's authors.{alone}"
    return f"{cause} {_FEWER_BITS}" if run["precision"] == "32" else cause


def _of_forward(run: Run, module: str) -> str:
    suspects = _of_axes(run) + [_kernel(run)] * (run["accelerator"] != "cpu") + [_MIXES] * (run["parts"] > 1)
    return f"The forward first differs at the output of {module}. {' Or: '.join(suspects or [_MIXES])}"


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
