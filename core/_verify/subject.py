"""The run under test. Its rank 0 sends whole tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from core._checkpoint.parts import Parts
from core._contracts.config import Launch, resolve
from core._contracts.errors import UsageError
from core._contracts.values import StepResult
from core._data.loader import Loader
from core._data.workers import is_variant
from core._distributed.objects import gather_objects
from core._model.placement import parameters_of
from core._verify.evidence import on_host
from core._verify.trails import Trail
from core._verify.watched import Side, gradients_in, settings_of

_DATA_AXES = ("replicate", "shard")  # they leave the work of a layer as it is


class Subject(Side):
    _reads_unprepared = False

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        seed = resolve({"seed": given.get("seed")}, os.environ, Launch.read(os.environ)).seed
        return {**given, "seed": seed or 0, "exact": True}

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        if parts.comm.world_size > 1:
            self.trail = Trail(self.folder, parts.comm.rank, self.step)
            hooks.enter_context(self.trail.tracing())
            parts.comm.on_any_rank([False])  # the command looks for the trails once the first message is there
        super().attach(parts, hooks)

    def note_draw(self, line: str, operator: str, values: Tensor) -> None:
        self.recording.add(line, values, self.is_filler)

    def _draws(self) -> list[Any]:
        """Gather what the data ranks have drawn since the last time. It is a collective."""
        return gather_objects(self.parts.groups.data, self.recording.take())

    def begin(self) -> None:
        groups, strategy, iterate = self.parts.groups, self.parts.comm.strategy, DataLoader.__iter__

        def noted(loader: DataLoader[Any]) -> Any:
            self._reads_unprepared |= not is_variant(loader)
            return iterate(loader)

        DataLoader.__iter__ = noted  # type: ignore[method-assign]
        if len(set(groups.layout.model)) > 1:
            raise UsageError(
                f"The ranks of {strategy.name} train apart by design, so one process is no reference for them. Verify "
                "the script with another strategy."
            )
        self.channel.mark("started")
        config = strategy.config
        if groups.data.world_size > 1 and self.parts.exact:
            self.parts.exact.ignore_order()
        self._send(
            "start",
            **{name: getattr(config, name) for name in ("precision", "seed", "memory_format", "recompute")},
            accelerator=strategy.accelerator.name,
            strategy=strategy.name,
            ranks=groups.world.world_size,
            parts=groups.data.world_size,
            replicas=groups.data.world_size * groups.layout.batches_per_rank,
            axes=[name for name, size in (config.mesh or {}).items() if size != 1 and name not in _DATA_AXES],
        )

    def _send(self, kind: str, **content: Any) -> None:
        if self.parts.comm.rank == 0:
            self.channel.send(kind, **content)

    def _whole(self, tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
        """Gather whole tensors to rank 0's host. It is a collective."""
        shards, is_first = self.parts.models.shards, self.parts.comm.rank == 0
        wholes = (shards.whole(each) if each is not None and shards.is_sharded(each) else each for each in tensors)
        to_host = self.parts.comm.strategy.to_host
        return [on_host(to_host(each.detach())) if is_first and each is not None else None for each in wholes]

    def _named(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        return dict(zip(tensors, self._whole(tensors.values()), strict=True))

    def prepared(self, models: Sequence[nn.Module], loaders: Sequence[Loader]) -> None:
        if models or loaders:
            sizes = [getattr(each.batch_sampler, "batch_size", None) for each in loaders]
            weights = self._named(dict(self.tensors(models)))
            self._send("prepare", weights=weights, sizes=sizes, draws=self._draws() if models else [])

    def optimizer_step(self, run: Callable[[], StepResult]) -> StepResult:
        if (result := run()).skipped:
            self.stepping = None
            self._send("skipped", draws=self._draws())
            self._go_on()
        return result

    def before_update(self, optimizer: Optimizer) -> None:
        self._run_graph()
        own = self.evidence.summary() | {"untied": self.refusals}
        ranks = gather_objects(self.parts.groups.data, own)
        gradients = self._whole(gradients_in(optimizer))
        self._send(
            "gradients",
            ranks=ranks,
            gradients=gradients,
            unheld=self._named(self.unheld()),
            draws=self._draws(),
            reads_unprepared=self._reads_unprepared,
        )

    def after_update(self, optimizer: Optimizer) -> None:
        self._run_graph()
        weights, buffers = self._whole(parameters_of(optimizer)), self._named(self.buffers())
        self._send("weights", weights=weights, buffers=buffers, settings=settings_of(optimizer), draws=self._draws())
        self._go_on()

    def _run_graph(self) -> None:
        """Run a lazy device's graph, which would otherwise be compiled once more for each tensor that is read."""
        if (accelerator := self.parts.comm.strategy.accelerator).lazy:
            accelerator.mark_step()

    def _go_on(self) -> None:
        if self.parts.comm.rank == 0:
            (self.channel.folder / "steps").write_text(str(self.step))
        self.next_step(self.parts.comm.on_any_rank([self.channel.has("judged")])[0])
