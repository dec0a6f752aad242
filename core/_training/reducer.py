"""Average gradients over the ranks, whatever backward produced them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from core._distributed.communicator import PACK_BYTES, Communicator, packs
from core._distributed.objects import gather_objects
from core._distributed.shards import gradients_of
from core._model.models import Models


class GradientReducer:
    """Knows whether the gradients have met, and makes them.

    Averaging leaves alone whatever is already equal on all ranks, so reducer once too often changes nothing. What
    matters is that all ranks decide alike, so no decision depends on which parameters this rank happened to use.
    """

    def __init__(self, comm: Communicator, models: Models) -> None:
        self._comm, self._models = comm, models
        self._paused: Counter[nn.Module] = Counter()
        self._hooks: dict[int, tuple[Tensor, Any]] = {}
        self.count = 0
        self.pending = False
        self.bypassed = False  # a gradient came from somewhere other than `backward` below
        self._inside = False
        self._queued = -1

    @contextmanager
    def paused(self, model: nn.Module) -> Iterator[None]:
        self._paused[model] += 1
        try:
            yield
        finally:
            self._paused -= Counter([model])

    @property
    def is_paused(self) -> bool:
        return bool(self._paused)

    @property
    def is_silent(self) -> bool:
        """A backward now would exchange nothing."""
        return self.is_paused and all(model is None or model in self._paused for model in self.watch())

    def backward(self, loss: Tensor, kwargs: Mapping[str, Any]) -> None:
        trained = self.watch()
        due = [model for model in trained if model is not None and model not in self._paused]
        self._inside = True
        try:
            met = self._comm.strategy.backward(loss, due, kwargs)
        finally:
            self._inside = False
        self.pending = True
        if self._paused:  # loose parameters wait too
            self._average([trained[model] for model in due if model not in met])
        else:
            self._finish([parameters for model, parameters in trained.items() if model not in met])

    def meet(self) -> None:
        self._finish(list(self.watch().values()))

    def _finish(self, sets: list[list[Tensor]]) -> None:
        self._average(sets)
        self.pending = False
        self.count += 1

    def watch(self) -> dict[nn.Module | None, list[Tensor]]:
        """The whole parameters that train now, by model; the loose ones are under `None`."""
        found: dict[nn.Module | None, list[Tensor]] = {}
        seen: set[int] = set()
        for owner in (*self._models.modules, None):
            candidates = self._models.optimized() if owner is None else self._models.parameters_in(owner)
            if self._models.shards.in_use:
                candidates = [each for each in candidates if not self._models.shards.is_sharded(each)]
            parameters: list[Tensor] = [each for each in candidates if each.requires_grad and id(each) not in seen]
            for parameter in parameters:
                seen.add(id(parameter))
                if id(parameter) not in self._hooks and not parameter.is_meta:
                    self._hooks[id(parameter)] = parameter, parameter.register_post_accumulate_grad_hook(self._notice)
            if parameters:
                found[owner] = parameters
        return found

    def _notice(self, parameter: Tensor) -> None:
        """A plain `loss.backward()` ends with a reducer, as under DDP, so that torch's own clipping sees the mean."""
        if self._inside:
            return
        self.pending = self.bypassed = True
        task = torch._C._current_graph_task_id()
        if task != self._queued and not self._paused and not self._comm.strategy.accelerator.lazy:
            self._queued = task
            torch.autograd.Variable._execution_engine.queue_callback(self.meet)

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()

    @torch.no_grad()
    def _average(self, sets: list[list[Tensor]]) -> None:
        if len(sets) > 1:  # a GAN or a teacher: ask first, so that a model without gradients is not sent
            rows = self._comm.gather_integers([any(each.grad is not None for each in one) for one in sets])
            sets = [one for one, *used in zip(sets, *rows, strict=True) if any(used)]
        sparse = self._models.sparse_weights
        parameters = [parameter for one in sets for parameter in one if id(parameter) not in sparse]
        for positions in packs(parameters, PACK_BYTES):
            self._average_dense([parameters[position] for position in positions])
        if sparse:
            self._average_sparse([parameter for one in sets for parameter in one if id(parameter) in sparse])

    def _average_dense(self, parameters: Sequence[Tensor]) -> None:
        have = [parameter.grad is not None for parameter in parameters]
        gradients, device = gradients_of(parameters), self._comm.device
        if all(have) and all(each.layout is torch.strided and each.device == device for each in gradients):
            self._average_all(gradients)
            return
        parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        # A mark for each parameter goes along: a gradient that no rank has must stay None, as in one process.
        marks = parts[0].new_ones(len(have)) if all(have) else parts[0].new_tensor(have)
        *means, marks = self._comm.unpack(self._mean(self._comm.pack([*parts, marks])), [*parts, marks])
        # Reading the marks waits for the device, so a rank that has every gradient itself does not.
        used = have if all(have) else (marks != 0).tolist()
        for parameter, part, mean, anywhere in zip(parameters, parts, means, used, strict=True):
            if anywhere and part.copy_(mean) is not parameter.grad:
                parameter.grad = part

    def _average_all(self, gradients: list[Tensor]) -> None:
        """The usual case, in few calls. The same travels, and this rank needs no marks to know what was used."""
        like = [*gradients, gradients[0].new_ones(len(gradients))]
        means = _unflatten_dense_tensors(self._mean(_flatten_dense_tensors(like)), like)
        torch._foreach_copy_(gradients, means[:-1])

    def _average_sparse(self, parameters: Sequence[Tensor]) -> None:
        ours = [None if each.grad is None else each.grad.cpu() for each in parameters]
        for parameter, *theirs in zip(parameters, *gather_objects(self._comm, ours), strict=True):
            if parts := sorted((each for each in theirs if each is not None), key=lambda each: each.is_sparse):
                total = sum(parts[1:], parts[0]) / self._comm.world_size
                parameter.grad = (total.coalesce() if total.is_sparse else total).to(parameter.device)

    def _mean(self, flat: Tensor) -> Tensor:
        if flat.is_complex():
            return torch.view_as_complex(self._mean(torch.view_as_real(flat).reshape(-1)).view(-1, 2))
        return self._comm.reduce(flat.div_(self._comm.world_size), "sum", None)
