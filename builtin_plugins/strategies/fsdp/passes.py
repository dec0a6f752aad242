"""Keep the ranks' gathers in step, through a forward and a backward that `fully_shard` alone would get wrong.

`fully_shard` pairs the ranks' collectives by their order, and frees a block's weights once it sees no more use for
them. So before each block the ranks tell each other where they are. If they are at different blocks, or a pass needs
weights that `fully_shard` would have freed, the model is *held*: all its blocks are gathered at once, and their
gradients are reduced at the end of the backward, in a fixed order.

A backward begins with the weights that are in no block, so those are *kept* from the forward, out of sight.
"""

from __future__ import annotations

import numbers
import struct
import warnings
import weakref
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from attrs import define, field
from torch import Tensor, nn

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.stand_ins import Use

# A model's number, a place in it, and whether this is a backward, this rank wants the model held, and has kept weights.
_PLACE = struct.Struct("<ii???")
_NO_MODEL, _STRAY = -1, -1
_REASONS = {
    "order": "The ranks run different blocks of {name}, so all its blocks are gathered at once, which takes more "
    "memory. With the fsdp option blocks=, choose modules that every rank runs; or prepare it with plan='whole'.",
    "double": "A backward through {name} has create_graph=True, so from now on its whole weights stay in memory. "
    "For such a model, plan='whole' is faster.",
    "hidden": "A block of {name} returns its tensors in an object that fully_shard cannot look into, so from now on "
    "its whole weights stay in memory. Return tensors, tuples or dicts; or prepare it with plan='whole'.",
}


@define(eq=False)
class Tree:
    """The blocks of one model, inner ones first, and what is known of its passes.

    Attributes:
        reason: Why this rank wants each backward held, as a key of the warnings.
        hold: Ends the hold, while there is one.
        may_keep: The user has not said when weights are freed.
    """

    number: int
    name: str
    blocks: list[Any] = field(factory=list)
    uses: list[Use] = field(factory=list)
    reason: str | None = None
    hold: ExitStack | None = None
    has_warned: bool = False
    may_keep: bool = False
    is_kept: bool = False

    def drop_kept(self) -> None:
        if self.is_kept:
            self.is_kept = False
            self.blocks[-1].reshard()


class Passes:
    def __init__(self, strategy: core.Strategy, fills_unused: bool) -> None:
        self._strategy, self._fills_unused = strategy, fills_unused
        self._has_peers = strategy.environment.world_size > 1
        self._is_told = bool(strategy.options.get("same_blocks"))
        self._path = 0  # a digest of the places, where they are not exchanged one by one
        self._trees: dict[int, Tree] = {}  # that the pass under way has reached, on any rank
        self._known: list[Any] = []
        self._in_backward = False

    def new_tree(self, name: str) -> Tree:
        self._known.append(weakref.ref(tree := Tree(len(self._known), name)))
        return tree

    def reach(self, tree: Tree, place: int, is_last: bool = False) -> None:
        """This rank has come to a place where `fully_shard` would begin a collective, or the forward ends."""
        if compat.current_backward() == -1:
            self._forget_backward()
            tree.drop_kept()  # a step may have come since
        else:
            self._begin_backward(tree)
        if tree.hold is None:
            self._meet(tree, place, is_last)
        if tree.is_kept:
            tree.is_kept = False
            compat.show_gathered(tree.blocks[-1])

    def _meet(self, tree: Tree | None, place: int, is_last: bool) -> None:
        wants = bool(tree and tree.reason and self._in_backward)
        has_kept = bool(tree and tree.is_kept and compat.is_gathered(tree.blocks[-1]))  # `state_dict` frees them
        ours = _PLACE.pack(tree.number if tree else _NO_MODEL, place, self._in_backward, wants, has_kept)
        if self._is_told:
            self._trust(ours, is_last)
        while tree is None or tree.hold is None:
            rows = self._strategy.all_gather_bytes(ours, None) if self._has_peers and not self._is_told else [ours]
            if not wants and all(row == ours for row in rows):
                return
            places = [_PLACE.unpack(row) for row in rows]
            self._check(places)
            for number in sorted({number for number, *_ in places} - {_NO_MODEL}):
                self._hold(self._known[number]())

    def _trust(self, place: bytes, is_last: bool) -> None:
        self._path = zlib.crc32(place, self._path)
        if is_last and self._has_peers:
            path, self._path = self._path.to_bytes(4, "little"), 0
            if any(row != path for row in self._strategy.all_gather_bytes(path, None)):
                raise core.CoreError(
                    "The ranks have run different blocks, so this pass is wrong. Leave out the fsdp option same_blocks."
                )

    def _check(self, places: list[tuple[Any, ...]]) -> None:
        if len({backward for _, _, backward, *_ in places}) > 1 or (
            not self._in_backward and len({number for number, *_ in places}) > 1
        ):
            raise core.CoreError(
                "The ranks call different sharded models, or only some of them run a backward. Make each call on every "
                "rank; a model that one rank uses alone needs plan='whole', or rt.unsharded."
            )
        if len({place[:2] for place in places}) > 1 and not self._fills_unused:
            raise core.CoreError(
                f"The ranks run different blocks, which fully_shard of torch {torch.__version__} cannot reduce. With "
                "the fsdp option blocks=, choose modules that every rank runs; or prepare the model with plan='whole'."
            )

    def _hold(self, tree: Tree) -> None:
        if tree.hold is not None:
            return
        if not tree.has_warned and self._strategy.environment.global_rank == 0:
            warnings.warn(_REASONS[tree.reason or "order"].format(name=tree.name), core.CoreWarning, stacklevel=2)
        tree.has_warned = True
        if self._in_backward:
            self._begin_backward(tree)
            compat.expect_end_of_backward(tree.blocks[-1])
        elif torch.is_grad_enabled():  # fully_shard would prefetch for the backward by each rank's own order
            tree.reason = tree.reason or "order"
        tree.drop_kept()
        tree.hold = ExitStack()
        for block in tree.blocks:
            block.unshard()
            tree.hold.enter_context(compat.neither_freed_nor_reduced(block))

    def end_forward(self, tree: Tree) -> None:
        """Of a model's outermost call, before `fully_shard` frees the model's own weights."""
        if tree.hold is not None and not self._in_backward:
            self._release(tree)
            for block in tree.blocks[:-1]:
                block.reshard()

    def keep(self, tree: Tree, output: Any) -> None:
        """After `end_forward`, if a backward can follow."""
        is_recorded = torch.is_grad_enabled() and compat.tensors_that_fsdp_sees(output)
        if tree.may_keep and is_recorded and not (tree.reason or self._in_backward):
            tree.is_kept = True
            compat.keep_after_this_forward(tree.blocks[-1])

    def _release(self, tree: Tree) -> None:
        hold, tree.hold = tree.hold, None
        if hold is not None:
            hold.close()

    def follow(self, tree: Tree, place: int, output: Any) -> None:
        """Called with a block's output, before `fully_shard` puts its own hooks on that."""
        if not torch.is_grad_enabled():
            return
        if not (tensors := compat.tensors_that_fsdp_sees(output)) and _may_hide_tensors(output):
            self._keep_weights(tree, "hidden", [tree.blocks[place]])
        last = -1

        def on_gradient(gradient: Tensor) -> None:
            nonlocal last
            if last != compat.current_backward():
                last = compat.current_backward()
                if torch.is_grad_enabled():
                    self._keep_weights(tree, "double", tree.blocks)
                self.reach(tree, place)

        for tensor in tensors:
            tensor.register_hook(on_gradient)

    def on_stand_in(self, tree: Tree) -> None:
        """A weight's gradient may come by a way that passes no block's output, as a double backward's does."""
        if tree.number not in self._trees:
            tree.reason = tree.reason or "hidden"
            self.reach(tree, _STRAY)

    def _keep_weights(self, tree: Tree, reason: str, blocks: Iterable[nn.Module]) -> None:
        tree.reason = tree.reason or reason
        for block in blocks:
            compat.never_free(block)

    def _begin_backward(self, tree: Tree) -> None:
        if not self._in_backward:
            self._in_backward = True
            compat.queue_callback(self._end_backward)
        if tree.number not in self._trees:
            self._trees[tree.number] = tree
            for use in tree.uses:
                use.begin()

    def _forget_backward(self) -> None:
        """It has ended in an exception."""
        self._in_backward = False
        while self._trees:
            self._release(self._trees.popitem()[1])

    def _end_backward(self) -> None:
        """This comes before `fully_shard`'s own callbacks, which reduce the blocks that it has not reduced yet."""
        self._meet(None, 0, is_last=True)
        trees = [self._trees[number] for number in sorted(self._trees)]
        for tree in trees:
            if tree.hold is not None:
                self._release(tree)
                for block in tree.blocks:
                    compat.reduce_and_free(block)
        self._forget_backward()
        if self._has_peers:
            settle = self._drop_zeros if self._fills_unused else self._check_used
            compat.queue_callback(lambda: settle([use for tree in trees for use in tree.uses]))

    def _check_used(self, uses: list[Use]) -> None:
        """Gradients of different parameters that happen to be of one size would have been averaged with each other."""
        ours = bytes(at in use.used for use in uses for at in range(len(use.shards)))
        if ours and any(row != ours for row in self._strategy.all_gather_bytes(ours, None)):
            raise core.CoreError(
                f"The ranks have used different parameters, which fully_shard of torch {torch.__version__} cannot "
                "reduce. Install a newer torch, such as 2.13, or prepare the model with plan='whole'."
            )

    def _drop_zeros(self, uses: list[Use]) -> None:
        """A parameter that no rank has used gets zeros from `fully_shard`, where one process would leave `None`."""
        shards = [(shard, at in use.used or at in use.earlier) for use in uses for at, shard in enumerate(use.shards)]
        rows = self._strategy.all_gather_bytes(bytes(used for _, used in shards), None) if shards else []
        for (shard, _), *used in zip(shards, *rows, strict=True):
            if not any(used):
                shard.grad = None


def _may_hide_tensors(output: Any) -> bool:
    leaves = [each for each in compat.tree_leaves(output) if not isinstance(each, numbers.Number | str | None)]
    return not leaves or not all(isinstance(each, Tensor) for each in leaves)
