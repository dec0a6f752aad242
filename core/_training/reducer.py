"""Average gradients over the ranks, whatever produced them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from core._contracts.strategy import Strategy
from core._distributed.communicator import PACK_BYTES, Communicator, packs
from core._distributed.objects import gather_objects
from core._distributed.shards import gradients_of
from core._model.models import Models
from core._utils import compat

Owners = Mapping[nn.Module | None, list[Tensor]]


class GradientReducer:
    """It keeps no state of the gradients. No decision here depends on which parameters this rank happened to use.

    Averaging leaves alone whatever is already equal on all ranks, so reducing once too often changes nothing.
    """

    def __init__(self, comm: Communicator, models: Models, on_plain_backward: Callable[[], None]) -> None:
        self._comm, self._models, self._on_plain_backward = comm, models, on_plain_backward
        self._paused: Counter[nn.Module] = Counter()
        self._hooks: dict[int, RemovableHandle] = {}  # by the id of the parameter
        # Which parameters were used can travel with the gradients, but to read that, the host has to wait for them.
        has_own_line = type(comm.strategy).all_gather_bytes is not Strategy.all_gather_bytes
        self._asks = comm.device.type != "cpu" and has_own_line
        self._strategy_reduces = type(comm.strategy).reduce_gradients is not Strategy.reduce_gradients
        self._inside = False
        self._backwards: set[int] = set()  # a plain one, and those nested in it, which have not ended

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

    def is_silent(self, owners: Owners) -> bool:
        """A backward now would exchange nothing."""
        return self.is_paused and all(model is None or model in self._paused for model in self.watch(owners))

    def watch(self, owners: Owners) -> dict[nn.Module | None, list[Tensor]]:
        """Listen for a plain backward on the parameters that train now. Returns those of them that are whole."""
        found, shards = {}, self._models.shards
        for owner, parameters in owners.items():
            parameters = [each for each in parameters if each.requires_grad and not each.is_meta]
            for parameter in parameters:
                # An id may be used again. The handle of a parameter that has gone has lost its dict.
                if (handle := self._hooks.get(id(parameter))) is None or handle.hooks_dict_ref() is None:
                    self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._notice)
            if whole := [each for each in parameters if not shards.is_sharded(each)] if shards.in_use else parameters:
                found[owner] = whole
        return found

    def _notice(self, parameter: Tensor) -> None:
        if not self._inside and (backward := compat.current_backward()) not in self._backwards:
            self._backwards.add(backward)
            compat.after_backward(self._end_plain_backward)

    def _end_plain_backward(self) -> None:
        if self._backwards:
            self._backwards.clear()
            self._on_plain_backward()

    def backward(self, loss: Tensor, kwargs: Mapping[str, Any], owners: Owners, stepped: Collection[int]) -> None:
        """Run a backward, and reduce what `no_sync` does not hold back. `stepped` has the ids that optimizers hold."""
        trained = self.watch(owners)
        due = {owner: each for owner, each in trained.items() if not self._paused or owner not in (None, *self._paused)}
        # The strategy may reduce these on the way. An average or a teacher, which nothing steps, would hinder that.
        offered = [
            model for model, each in due.items() if model is not None and any(id(one) in stepped for one in each)
        ]
        self._inside = True
        try:
            done = self._comm.strategy.backward(loss, offered or [each for each in due if each is not None], kwargs)
        finally:
            self._inside = False
        self.reduce(
            [each for owner in due if owner not in done for each in due[owner]], ask=len(trained) > 1 or self._asks
        )

    def reduce_all(self, owners: Owners) -> None:
        trained = self.watch(owners)
        self.reduce(
            [each for parameters in trained.values() for each in parameters], ask=len(trained) > 1 or self._asks
        )

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    @torch.no_grad()
    def reduce(self, parameters: list[Tensor], ask: bool) -> None:
        """Average the gradients of whole parameters. With `ask`, those that no rank has are not sent."""
        if self._comm.world_size == 1:
            return
        ask |= self._strategy_reduces
        if ask:
            used = self._comm.on_any_rank([each.grad is not None for each in parameters])
            parameters = [each for each, anywhere in zip(parameters, used, strict=True) if anywhere]
        embeddings = (each for each in self._models.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(each.weight) for each in embeddings if each.sparse} if parameters else set()
        dense = [each for each in parameters if id(each) not in sparse]
        for positions in () if self._by_strategy(dense) else packs(dense, PACK_BYTES):
            self._average_dense([dense[position] for position in positions], all_used=ask)
        if len(dense) < len(parameters):
            self._average_sparse([each for each in parameters if id(each) in sparse])

    def _by_strategy(self, parameters: Sequence[Tensor]) -> bool:
        if not (self._strategy_reduces and parameters):
            return False
        for each in parameters:
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        return self._comm.strategy.reduce_gradients(parameters, self._comm.group)

    def _average_dense(self, parameters: Sequence[Tensor], all_used: bool) -> None:
        have = [parameter.grad is not None for parameter in parameters]
        gradients = gradients_of(parameters)
        is_large = parameters[0].nbytes > PACK_BYTES  # then it is alone
        if all(have) and not is_large and all(map(self._is_plain, gradients)):
            self._average_all(gradients)
            return
        parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        # A mark for each parameter goes along: a gradient that no rank has must stay None, as in one process.
        marks = parts[0].new_ones(len(have)) if all_used or all(have) else parts[0].new_tensor(have)
        like = [*parts, marks]
        *means, marks = (
            map(self._average_in_place, like)
            if is_large
            else self._comm.unpack(self._mean(self._comm.pack(like)), like)
        )
        # Reading the marks waits for the device, so a rank that knows the answer does not.
        used = [True] * len(have) if all_used or all(have) else (marks != 0).tolist()
        for parameter, part, mean, anywhere in zip(parameters, parts, means, used, strict=True):
            if anywhere and part.copy_(mean) is not parameter.grad:
                parameter.grad = part

    def _is_plain(self, gradient: Tensor) -> bool:
        """torch's calls for lists refuse the lazy conjugate that `weight.conj()` leaves in a gradient."""
        is_lazy = gradient.is_conj() or gradient.is_neg()
        return gradient.layout is torch.strided and gradient.device == self._comm.device and not is_lazy

    def _average_all(self, gradients: list[Tensor]) -> None:
        """The usual case, in few calls. The same travels, and this rank needs no marks to know what was used."""
        like = [*gradients, gradients[0].new_ones(len(gradients))]
        compat.copy_each(gradients, compat.unflatten_tensors(self._mean(compat.flatten_tensors(like)), like)[:-1])

    def _average_in_place(self, tensor: Tensor) -> Tensor:
        """A contiguous tensor on our device is not copied, since `copy_` does nothing when both sides are the same."""
        whole = tensor.resolve_conj().contiguous()
        whole.view(-1).copy_(self._mean(self._comm.outgoing(whole.view(-1))))
        return tensor.copy_(whole)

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
