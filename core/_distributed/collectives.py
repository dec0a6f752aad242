"""The collectives that users call, on trees and ragged lengths, for any strategy."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from core._contracts.errors import CoreError
from core._contracts.values import Group
from core._distributed.layout import Groups
from core._distributed.objects import broadcast_object
from core._distributed.padding import pad_alike
from core._distributed.parts import exchange_parts
from core._distributed.reductions import check_op, reduce_flat, reduce_numbers
from core._utils.seeds import derive
from core._utils.trees import flatten, unflatten

GatherHook = Callable[[Tensor, Group | None, bool], Tensor]


def as_tensor(leaf: Any, call: str) -> Tensor:
    if isinstance(leaf, Tensor):
        if leaf.layout != torch.strided:
            raise CoreError(f"{call} takes dense tensors, not {leaf.layout}. Call .to_dense() first.")
        return leaf
    if isinstance(leaf, numbers.Number) or (
        isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype.kind in "biufc"
    ):
        return torch.from_numpy(numpy.array(leaf))
    raise CoreError(
        f"{call} takes tensors and numbers, in any nesting, but found a {type(leaf).__name__}. "
        "For other values use broadcast, or gather_samples with a list."
    )


def _dimension(tensor: Tensor, dim: int, name: str) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise CoreError(f"{name}={dim} is out of range for a tensor of shape {tuple(tensor.shape)}.")
    return dim % tensor.dim()


class Collectives:
    def __init__(self, groups: Groups, gather_hook: GatherHook, check_no_fillers: Callable[[], None]) -> None:
        self._groups, self.comm, self._gather_hook = groups, groups.world, gather_hook
        self._check_no_fillers = check_no_fillers
        self._mixes_in_subgroup = False

    def _check_no_repeats(self, call: str, group: Group | None) -> None:
        """Stop a call that joins or adds up the ranks' values if several of them have the same batch."""
        if group is None and (repeats := self._groups.same_data.world_size) > 1:
            raise CoreError(
                f"{call} goes over all ranks, and with this mesh {repeats} of them have the same batch, so it would "
                f"take each sample {repeats} times. Give it group=rt.data_group. If you do mean all ranks, give it "
                "group=rt.new_group(range(rt.world_size))."
            )

    def _note_mixing(self, group: Group | None, has_gradients: bool) -> None:
        """Note that gradients will flow among a group, and stop if a filler would be among its samples."""
        data = self._groups.layout.data
        parts = {data[rank] for rank in group.ranks} if group else set(data)
        if len(parts) == self._groups.data.world_size:
            self._groups.mixes_gradients = True
        elif len(parts) > 1:  # the other ranks may not know of it, so it cannot change what all of them exchange
            self._mixes_in_subgroup = True
        if has_gradients and len(parts) > 1:
            self._check_no_fillers()

    def check_counting_apart(self) -> None:
        """Stop a counted backward inside `no_sync`, whose unit differs by rank, if gradients flow in a subgroup."""
        if self._mixes_in_subgroup and not self._groups.mixes_gradients:
            raise CoreError(
                "Gradients flow within a group of only some ranks, by sync_grads=True, and inside no_sync each rank "
                "weighs a count= by its own total. Leave out no_sync, which changes no result."
            )

    def new_group(self, ranks: Iterable[int]) -> Group:
        size = self.comm.world_size
        try:
            members = tuple(sorted(map(operator.index, ranks)))
        except TypeError:
            members = ()
        if not members or len(set(members)) < len(members) or members[0] < 0 or members[-1] >= size:
            raise CoreError(f"new_group({ranks!r}) is not valid. Give different global ranks from 0 to {size - 1}.")
        return Group(members, self.comm.strategy.new_group(members) if len(members) > 1 else None)

    def _check(self, group: Group | None, src: int | None = None) -> None:
        if group is not None and not isinstance(group, Group):
            raise CoreError(f"group={group!r} is not a group. Make one with rt.new_group(ranks), on every rank.")
        if group and self.comm.rank not in group.ranks:
            raise CoreError(
                f"Rank {self.comm.rank} is not in the group {list(group.ranks)}. "
                "Only its members may call: test `rt.global_rank in group.ranks`."
            )
        if src is not None and src not in (members := group.ranks if group else range(self.comm.world_size)):
            among = list(members) if group else f"0 to {members[-1]}"
            raise CoreError(f"src={src!r} takes no part in this broadcast. Give a global rank: {among}.")

    def all_gather(
        self, tree: Any, group: Group | None, sync_grads: bool, cat_dim: int | None, pad_value: float | None
    ) -> Any:
        self._check(group)
        if sync_grads or cat_dim is not None:
            self._check_no_repeats("all_gather", group)
        tensors = [as_tensor(leaf, "all_gather") for leaf in flatten(tree)]
        if sync_grads:
            self._note_mixing(group, any(tensor.requires_grad for tensor in tensors))
        return unflatten(tree, self.gather_tensors(tensors, group, sync_grads, cat_dim, pad_value))

    def gather_tensors(
        self,
        tensors: Sequence[Tensor],
        group: Group | None,
        sync_grads: bool,
        cat_dim: int | None,
        pad_value: float | None,
    ) -> list[Tensor]:
        if not tensors:
            return []
        tensors = [tensor if sync_grads else tensor.detach() for tensor in tensors]
        if cat_dim is not None:
            tensors = [torch.atleast_1d(tensor) for tensor in tensors]
            for tensor in tensors:
                _dimension(tensor, cat_dim, "cat_dim")
        if pad_value is not None:
            tensors = pad_alike(self.comm, tensors, group, cat_dim, pad_value)
        if cat_dim is not None:
            return self._concatenate(tensors, group, sync_grads, cat_dim)
        return self._stack_each(tensors, group, sync_grads)

    def _stack_each(self, tensors: Sequence[Tensor], group: Group | None, sync_grads: bool) -> list[Tensor]:
        if len(tensors) == 1:  # no packing, so no copy
            return [self._stack(self.comm.outgoing(tensors[0]), group, sync_grads).to(tensors[0].device)]
        return self.comm.exchange(tensors, lambda flat: self._stack(flat, group, sync_grads))

    def _stack(self, tensor: Tensor, group: Group | None, sync_grads: bool) -> Tensor:
        result = self._gather_hook(tensor, group, sync_grads)
        if result.shape != (expected := (len(group.ranks) if group else self.comm.world_size, *tensor.shape)):
            raise CoreError(f"A plugin's all_gather returned the shape {tuple(result.shape)} in place of {expected}.")
        return result

    def _concatenate(self, tensors: Sequence[Tensor], group: Group | None, sync_grads: bool, dim: int) -> list[Tensor]:
        """Join tensors whose lengths along `dim` differ by rank. They travel padded to the longest."""
        tensors = [tensor.movedim(dim, 0) for tensor in tensors]
        kinds = [derive(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        rows = self.comm.gather_integers([len(tensor) for tensor in tensors] + kinds, group)
        for position, tensor in enumerate(tensors):
            if any(row[len(tensors) + position] != kinds[position] for row in rows):
                raise CoreError(
                    f"Gathered tensors may differ in dimension {dim} only, but rank {self.comm.rank}'s "
                    f"{tensor.dtype} tensor of shape {tuple(tensor.movedim(0, dim).shape)} differs from another "
                    "rank's in dtype or in another dimension. Give pad_value=, or use gather_samples with a list."
                )
        lengths = list(zip(*rows, strict=True))[: len(tensors)]
        padded = [
            torch.cat([tensor, tensor.new_zeros(max(own) - len(tensor), *tensor.shape[1:])])
            for tensor, own in zip(tensors, lengths, strict=True)
        ]
        return [
            torch.cat([part[:length] for part, length in zip(parts, own, strict=True)]).movedim(0, dim).contiguous()
            for parts, own in zip(self._stack_each(padded, group, sync_grads), lengths, strict=True)
        ]

    @torch.no_grad()
    def all_reduce(self, tree: Any, op: str, group: Group | None, in_place: bool = False) -> Any:
        self._check(group)
        op = check_op(op)
        if op in ("sum", "product"):
            self._check_no_repeats("all_reduce", group)
        leaves = flatten(tree)
        is_number = [not isinstance(leaf, Tensor) and isinstance(leaf, numbers.Real) for leaf in leaves]
        plain = [leaf for leaf, number in zip(leaves, is_number, strict=True) if number]
        tensors = [as_tensor(leaf, "all_reduce") for leaf, number in zip(leaves, is_number, strict=True) if not number]
        if in_place:
            _check_room(tensors, op)
        results = self.comm.exchange(tensors, lambda flat: reduce_flat(self.comm, flat, op, group))
        if in_place:
            results = [tensor.copy_(result) for tensor, result in zip(tensors, results, strict=True)]
        sources = iter(results), iter(reduce_numbers(self.comm, plain, op, group))
        return unflatten(tree, [next(sources[number]) for number in is_number])

    def broadcast(self, value: Any, src: int, group: Group | None) -> Any:
        self._check(group, src)
        return broadcast_object(self.comm, self.comm.plain(value), src, group)

    def broadcast_(self, tree: Any, src: int, group: Group | None) -> Any:
        self._check(group, src)
        leaves = flatten(tree)
        if tree is None or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise CoreError("broadcast_ fills tensors that every rank has. For None and other values use broadcast.")
        if self.comm.size(group) > 1:
            self.comm.broadcast_into([as_tensor(leaf, "broadcast_") for leaf in leaves], src, group)
        return tree

    def all_to_all(
        self, given: Tensor | Sequence[Tensor], split_dim: int, cat_dim: int, group: Group | None, sync_grads: bool
    ) -> Tensor | list[Tensor]:
        self._check(group)
        is_list, records = isinstance(given, list | tuple), sync_grads and torch.is_grad_enabled()
        tensors = [as_tensor(each, "all_to_all") for each in (given if is_list else [given])]
        if sync_grads:
            self._check_no_repeats("all_to_all", group)
        if records:
            self._note_mixing(group, any(each.is_floating_point() or each.is_complex() for each in tensors))
        with torch.set_grad_enabled(records):
            if is_list:
                return exchange_parts(self.comm, tensors, split_dim, group)
            return self._all_to_all_even(tensors[0], split_dim, cat_dim, group, sync_grads)

    def _all_to_all_even(
        self, tensor: Tensor, split_dim: int, cat_dim: int, group: Group | None, sync_grads: bool
    ) -> Tensor:
        ranks = self.comm.size(group)
        split_dim, cat_dim = _dimension(tensor, split_dim, "split_dim"), _dimension(tensor, cat_dim, "cat_dim")
        if tensor.shape[split_dim] % ranks:
            raise CoreError(
                f"all_to_all cannot split dimension {split_dim} of shape {tuple(tensor.shape)} evenly among {ranks} "
                f"ranks. Pad it to a multiple of {ranks}, or give a list with one part for each rank, such as "
                f"tensor.tensor_split({ranks}, {split_dim})."
            )
        pieces = tensor.tensor_split(ranks, split_dim)
        if sync_grads:  # in training, a short last batch gives the ranks different lengths
            return torch.cat(exchange_parts(self.comm, pieces, cat_dim, group), cat_dim)
        parts = torch.stack(pieces).to(self.comm.device)
        if ranks > 1 and parts.numel():
            parts = self.comm.strategy.all_to_all(parts.reshape(-1), group).reshape(parts.shape)
        return torch.cat(parts.unbind(), cat_dim).to(tensor.device)


def _check_room(tensors: Sequence[Tensor], op: str) -> None:
    for tensor in tensors:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if (op == "mean" and not is_float) or (op == "sum" and tensor.dtype == torch.bool):
            raise CoreError(f"A {tensor.dtype} tensor cannot hold its own {op}. Use all_reduce, which makes a new one.")
