"""Average gradients over the ranks, whatever produced them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from core._contracts.strategy import Strategy
from core._distributed.communicator import PACK_BYTES, Communicator, packs
from core._distributed.objects import gather_objects
from core._distributed.reductions import reduce_flat
from core._model.models import Models
from core._training.states import States
from core._utils import compat


class GradientReducer:
    """Averages whole gradients. Reducing once too often changes nothing, since equal values are their own mean.

    No decision here depends on which parameters this rank happened to use.

    Attributes:
        has_peers: There are other ranks to average with.
        pauses: How many `no_sync` blocks are open.
        may_overlap: The strategy may reduce during the backward. When it does depends on which parameters a rank has
            used, so those exchanges would get mixed up with a router's.
    """

    def __init__(
        self, comm: Communicator, models: Models, states: States, on_plain_backward: Callable[[], None]
    ) -> None:
        self._comm, self._models, self._states, self._on_plain_backward = comm, models, states, on_plain_backward
        self._hooks: dict[int, RemovableHandle] = {}  # by the id of the parameter
        self._strategy_reduces = type(comm.strategy).reduce_gradients is not Strategy.reduce_gradients
        has_own_line = type(comm.strategy).all_gather_bytes is not Strategy.all_gather_bytes
        self._has_host_line = comm.device.type != "cpu" and has_own_line
        self._inside = False
        self._backwards: set[int] = set()  # a plain one, and those nested in it, which have not ended
        self.has_peers, self.pauses, self.may_overlap = comm.world_size > 1, 0, True

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Listen for gradients on those of the parameters that train now."""
        for parameter in (each for each in parameters if each.requires_grad and not each.is_meta):
            # An id may be used again. The handle of a parameter that has gone has lost its dict.
            if (handle := self._hooks.get(id(parameter))) is None or handle.hooks_dict_ref() is None:
                self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._notice)

    def _notice(self, parameter: Tensor) -> None:
        self._states.reached.add(id(parameter))
        if not self._inside and (backward := compat.current_backward()) not in self._backwards:
            self._backwards.add(backward)
            compat.after_backward(self._end_plain_backward)

    def _end_plain_backward(self) -> None:
        if self._backwards:
            self._backwards.clear()
            self._on_plain_backward()

    def backward(self, loss: Tensor, kwargs: Mapping[str, Any]) -> None:
        """Run a backward, and reduce unless `no_sync` holds that back."""
        owners = self._models.by_owner()
        self.watch([each for parameters in owners.values() for each in parameters])
        due = {owner: self._whole([each for each in owners[owner] if each.requires_grad]) for owner in owners}
        models = [model for model in due if model is not None and due[model] and not self.pauses]
        # The strategy may reduce these on the way. An average or a teacher, which nothing steps, would hinder that.
        offered = [model for model in models if any(each in self._states.set_of for each in due[model])]
        self._inside = True
        try:
            done = self._comm.strategy.backward(loss, (offered or models) if self.may_overlap else [], kwargs)
        finally:
            self._inside = False
        if not self.pauses:
            self.reduce([each for owner in due if owner not in done for each in due[owner]])

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _whole(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [each for each in parameters if not self._models.shards.is_sharded(each)]

    @torch.no_grad()
    def reduce(self, parameters: Sequence[Tensor]) -> None:
        """Average the gradients of those parameters that are whole. One that no rank has stays `None`."""
        comm, parameters = self._comm, self._whole(parameters)
        if not self.has_peers or not parameters:
            return
        self._models.shards.separate(parameters)
        # An exchange between the hosts saves sending the zeros of an idle model, and reading the marks from a device.
        pays = (self._has_host_line or len(list(self._models)) > 1) and not self._models.shards.in_use
        if asks := pays or self._strategy_reduces or not all(each.requires_grad for each in parameters):
            used = comm.on_any_rank([each.grad is not None for each in parameters])
            parameters = [each for each, anywhere in zip(parameters, used, strict=True) if anywhere]
        embeddings = (each for each in self._models.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(each.weight) for each in embeddings if each.sparse}
        dense = [each for each in parameters if id(each) not in sparse]
        for positions in () if self._by_strategy(dense) else packs(dense, PACK_BYTES):
            self._average([dense[position] for position in positions], are_all_used=asks)
        if len(dense) < len(parameters):
            self._average_sparse([each for each in parameters if id(each) in sparse])

    def _by_strategy(self, parameters: Sequence[Tensor]) -> bool:
        if not (self._strategy_reduces and parameters):
            return False
        for each in parameters:
            each.grad = _dense_gradient(each)
        return self._comm.strategy.reduce_gradients(parameters, self._comm.group)

    def _average(self, parameters: Sequence[Tensor], are_all_used: bool) -> None:
        """Send a mark for each parameter along, which tells a rank without its gradient whether another has one."""
        have = [are_all_used or each.grad is not None for each in parameters]
        parts = list(map(_dense_gradient, parameters))
        like = [*parts, parts[0].new_ones(len(have)) if all(have) else torch.tensor(have, device="cpu").to(parts[0])]
        *means, marks = self._comm.unpack(reduce_flat(self._comm, self._comm.pack(like), "mean", None), like)
        # Reading the marks waits for the device, so a rank that knows the answer does not.
        used = have if all(have) else (marks != 0).cpu().tolist()
        for parameter, part, mean, anywhere in zip(parameters, parts, means, used, strict=True):
            if anywhere and part.copy_(mean) is not parameter.grad:
                parameter.grad = part

    def _average_sparse(self, parameters: Sequence[Tensor]) -> None:
        ours = [None if each.grad is None else each.grad.cpu() for each in parameters]
        for parameter, *theirs in zip(parameters, *gather_objects(self._comm, ours), strict=True):
            if parts := sorted((each for each in theirs if each is not None), key=lambda each: each.is_sparse):
                total = sum(parts[1:], parts[0]) / self._comm.world_size
                parameter.grad = (total.coalesce() if total.is_sparse else total).to(parameter.device)


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
