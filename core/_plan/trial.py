"""Watch a script on one layout, until it has made enough steps to show its peak."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from core._checkpoint.parts import Parts
from core._contracts.errors import CoreError
from core._distributed.shards import gradients_of
from core._model.plans import resolve_plans
from core._plan.ledger import HOST, Ledger
from core._plan.skipping import Skipping
from core._utils import compat
from core._utils.events import FetchedBatch
from core._utils.trees import flatten

_MOST_STEPS = 16  # in which a trial waits for an optimizer that steps less often


class Trial:
    """Writes what it finds to `path`, and ends the process.

    A step is what lies between two steps of the optimizer that steps first. The last one gives the FLOPs and the bytes.
    """

    def __init__(self, path: Path, ledger: Ledger, skipping: Skipping) -> None:
        self._path, self._ledger, self._skipping = path, ledger, skipping
        self._optimizers: dict[Optimizer, int] = {}  # how often each has stepped
        self._first: Optimizer | None = None
        self._steps, self._samples, self._resident = 0, 0, 0
        self._before: tuple[int, Counter[tuple[int, ...]]] = (0, Counter())
        self._fetched: int | None = None  # the size of the global batch that a loader has handed out
        self._rows: int | None = None  # the length of the first model input since the last backward
        self._weights = 0
        self._axes: dict[str, dict[str, Any]] = {}
        self._found: dict[str, Any] | None = None

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        self._parts, self._strategy, self._hooks = parts, parts.comm.strategy, hooks
        parts.events.batch_fetched.append(self._on_batch)
        parts.events.backward.append(self._on_backward)
        parts.events.registered.append(self._watch)
        parts.events.stepped.append(self._after_step)
        hooks.enter_context(register_module_forward_pre_hook(self._on_call))

    def survey(self, models: Sequence[nn.Module], plan: Any, sizes: Sequence[int]) -> None:
        """Note, before `prepare` changes them, how large the models are, and which of `sizes` each axis could have."""
        self._weights += sum(each.nbytes for model in models for each in model.parameters() if not is_lazy(each))
        for axis in self._strategy.mesh_axes if sizes else ():
            facts = {"same_data": axis.same_data, "shards_weights": axis.shards_weights or not axis.same_data}
            known = self._axes.setdefault(axis.name, facts | {"sizes": list(sizes), "is_used": False, "split": 0})
            planned: list[nn.Module] = []
            for size in list(known["sizes"]):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    axis.size = size
                    try:
                        plans = resolve_plans(plan, models, self._strategy)
                        planned = [model.get_submodule(path) for model in models for path in plans[model] or ()]
                    except CoreError:
                        known["sizes"].remove(size)
                    finally:
                        axis.size = 1
            known["is_used"] |= bool(planned)
            if not (axis.same_data and axis.shards_weights):  # such an axis splits activations
                known["split"] += sum(each.nbytes for each in {p for module in planned for p in module.parameters()})

    def _begin(self) -> None:
        if not self._ledger.has_begun and (models := list(self._parts.models)):
            self._ledger.has_begun = self._skipping.balances = True
            self._mark_state()
            parts = (self._strategy.config.mesh or {}).get("tensor", 1)
            widths = {
                each.num_embeddings for model in models for each in model.modules() if isinstance(each, nn.Embedding)
            }
            layers = [each for model in models for each in model.modules() if isinstance(each, nn.Linear)]
            widths &= {each.out_features for each in layers} - {each.in_features for each in layers}
            self._ledger.vocabularies = widths | {width // parts for width in widths}

    def _mark_state(self) -> None:
        models, offloads = self._parts.models, self._strategy.config.offload
        states = [each for optimizer in models.optimizers for each in flatten(list(optimizer.state.values()))]
        for kind, tensors in (
            ("weights", [*models.parameters(), *(each for model in models for each in model.buffers())]),
            ("gradients", gradients_of(models.parameters())),
            ("optimizer", [each for each in states if isinstance(each, Tensor)]),
        ):
            for tensor in tensors:
                is_offloaded = offloads and models.shards.is_sharded(tensor)
                self._ledger.mark(models.shards.local([tensor]), HOST if is_offloaded else kind)

    def _on_batch(self, batch: FetchedBatch) -> None:
        self._begin()
        self._ledger.is_in_backward = False
        self._fetched = sum(batch.sizes)

    def _on_call(self, module: nn.Module, inputs: Any) -> None:
        # In a backward it is a recomputed block, or a module of the strategy's.
        if self._ledger.is_in_call_of_backward or compat.current_backward() != -1:
            return
        self._begin()
        self._ledger.is_in_backward = False
        if self._rows is None and torch.is_grad_enabled():
            self._rows = next((len(each) for each in flatten(inputs) if isinstance(each, Tensor) and each.dim()), None)

    def _on_backward(self, *_: object) -> None:
        self._ledger.is_in_backward = True
        by_hand = (self._rows or 0) * self._parts.groups.data.world_size
        self._samples += by_hand if self._fetched is None else self._fetched
        self._rows, self._fetched = None, None if self._fetched is None else 0

    def _watch(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, 0)
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        self._begin()
        self._ledger.settle()
        self._mark_state()
        self._ledger.is_stepping = True

    def _after_step(self, optimizer: Optimizer, _: bool) -> None:
        self._ledger.is_stepping = False
        self._mark_state()
        self._resident = max(self._resident, self._ledger.held())
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + 1
        self._first = self._first or optimizer
        if optimizer is not self._first:
            return
        if not self._samples:  # the script has called `loss.backward()`
            self._on_backward()
        self._steps += 1
        self._found, self._samples, self._ledger.is_in_backward = self._summary(), 0, False
        # An optimizer's second step has its state. Only a third shows the final buckets of `ddp`.
        has_all = min(self._optimizers.values()) >= 2 and (self._steps >= 3 or self._strategy.shards_models)
        if has_all or self._steps == _MOST_STEPS:
            self.end()

    def _summary(self) -> dict[str, Any]:
        strategy, (flops, sent) = self._strategy, self._before
        self._before = self._skipping.flops, Counter(getattr(strategy, "sent", {}))
        ranks, config = strategy.environment.world_size, strategy.config
        names = ("replicate", "shard", *(axis.name for axis in strategy.mesh_axes))
        mesh = config.mesh or dict.fromkeys(names, 1) | {"shard" if strategy.shards_models else "replicate": ranks}
        by_axis, between = Counter[str](), 0.0
        for group, size in (self._before[1] - sent).items():
            by_axis[_axes_of(group, mesh)] += size
            between += size * (max(group) >= strategy.environment.local_world_size)
        parts = self._ledger.at_peak()
        return {
            "mesh": dict(mesh),
            "recompute": config.recompute,
            "peak_bytes": sum(parts.values()),
            "peak_parts": parts,
            "flops": self._skipping.flops - flops,
            "exchanged_bytes": round(sum(by_axis.values())),
            "exchanged_by_axis": {name: round(size) for name, size in by_axis.items()},
            "exchanged_between_machines": round(between),
            "global_batch": self._samples,
            "steps": min(self._optimizers.values()),
            "resident": self._resident,
            "weights": self._weights,
            "axes": {name: facts for name, facts in self._axes.items() if facts["is_used"]},
        }

    def end(self) -> None:
        """End the process, if there has been a step. The script must not go on, nor run its `finally` blocks."""
        if self._found is None:
            return
        self._path.write_text(json.dumps(self._found))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(0)


def _axes_of(group: Sequence[int], mesh: Mapping[str, int]) -> str:
    """Name the axes along which a group's ranks differ."""
    sizes, names = list(mesh.values()), []
    for at, (name, size) in enumerate(mesh.items()):
        if any(rank // math.prod(sizes[at + 1 :]) % size for rank in group):
            names.append(name)
    return "+".join(names)
