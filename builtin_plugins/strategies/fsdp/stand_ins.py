"""While a block runs, `fully_shard` gives it whole stand-ins for its weights. This follows what happens to them."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.boxes import Boxes
from builtin_plugins.strategies.fsdp.mirrors import as_plain

Slots = Sequence[tuple[nn.Module, str]]


class Use:
    """Which of a block's parameters have got a gradient on this rank. That gradient also passes the user's hooks."""

    def __init__(
        self, slots: Slots, earlier_hooks: Sequence[Mapping[int, Any]], on_gradient: Callable[[], None]
    ) -> None:
        self._on_gradient = on_gradient
        self._earlier_hooks = earlier_hooks  # of the parameters that the shards have replaced
        self.shards: list[Tensor] = [getattr(module, name) for module, name in slots]
        self.used: set[int] = set()
        self.earlier: set[int] = set()  # those that had a gradient before this backward
        self._waiting = dict(enumerate(slots))

    def begin(self) -> None:
        """A backward does."""
        self.used, self.earlier = set(), {at for at, shard in enumerate(self.shards) if shard.grad is not None}

    def listen(self) -> None:
        """The hooks refer to this weakly: the garbage collector cannot see through them, and would keep the model."""
        for position, (module, name) in list(self._waiting.items()):
            if (stand_in := getattr(module, name)).requires_grad and stand_in is not self.shards[position]:
                use = weakref.proxy(self)
                stand_in.register_post_accumulate_grad_hook(functools.partial(Use._note, use, position))
                stand_in.register_hook(functools.partial(Use._run_hooks, use, position))
                del self._waiting[position]

    def _note(self, position: int, stand_in: Tensor) -> None:
        self.used.add(position)

    def _run_hooks(self, position: int, gradient: Tensor) -> Tensor:
        self._on_gradient()
        for hook in (*self._earlier_hooks[position].values(), *compat.gradient_hooks(self.shards[position]).values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient


class Writes:
    """What a block writes to its stand-ins would be lost with them. Its calls 1, 2, 4, 8 and so on are looked at."""

    def __init__(self, name: str, slots: Slots, strategy: core.Strategy, boxes: Boxes) -> None:
        self._name, self._slots, self._strategy, self._boxes = name, slots, strategy, boxes
        self._shards: list[Tensor] = [getattr(module, name) for module, name in slots]
        self._calls, self._has_warned = 0, False
        self._before: Tensor | None = None

    def _sums(self) -> Tensor:
        """A write through `.data` shows only in the numbers."""
        stand_ins = [as_plain(getattr(module, name)).detach() for module, name in self._slots]
        wide = torch.promote_types(stand_ins[0].dtype, torch.float32)
        return (
            torch.stack([part for each in stand_ins for part in (each.sum(dtype=wide), each.norm(dtype=wide))])
            .nan_to_num()
            .view(-1, 2)
        )

    def before(self) -> None:
        if self._slots and self._before is None and compat.current_backward() == -1:  # not a checkpoint's second run
            self._calls += 1
            self._before = self._sums() if self._calls & (self._calls - 1) == 0 else None

    @torch.no_grad()
    def after(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        rows = self._strategy.all_gather_bytes(bytes((self._sums() != before).any(1).tolist()), None)
        for (module, name), shard, *wrote in zip(self._slots, self._shards, *rows, strict=True):
            if any(wrote):
                self._keep(getattr(module, name), shard, name, wrote.index(1))

    def _keep(self, stand_in: Tensor, shard: Tensor, name: str, rank: int) -> None:
        if isinstance(stand_in, DTensor):
            raise core.CoreError(
                f"{self._name} wrote to its split weight {name!r} while it ran, and that would be lost. Set it before "
                "prepare, or leave its layer out of the plan."
            )
        self._calls = 0  # it may write again
        whole = self._strategy.broadcast(stand_in.detach().reshape(-1).clone(), rank, None).view(stand_in.shape)
        stand_in.data.copy_(whole)
        self._boxes.fill(shard, whole)
        environment = self._strategy.environment
        if not self._has_warned and environment.global_rank == 0 and environment.world_size > 1:
            self._has_warned = True
            warnings.warn(
                f"{self._name} wrote to its sharded weight {name!r} while it ran. All ranks go on from what rank "
                f"{rank} wrote. A later write may be lost, so set such weights before prepare, with one batch.",
                core.CoreWarning,
                stacklevel=2,
            )


@contextmanager
def explaining_backwards(shards: Collection[int], has_tensor_axis: bool) -> Iterator[None]:
    """Name the cure for the kinds of backward that cannot work. `shards` has the ids of the sharded parameters."""

    def run(backward: Callable[[], Any], outputs: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> Any:
        if create_graph and has_tensor_axis and _passes_split_layer(outputs, inputs):
            raise core.CoreError(
                "A backward with create_graph=True, as for a gradient penalty, would be wrong through layers that are "
                "split along the tensor axis. Prepare this model with plan='whole'."
            )
        if any(id(each) in shards for each in inputs):  # the graph holds their stand-ins, so it would find nothing
            raise core.CoreError(
                "torch.autograd.grad and backward(inputs=...) cannot give the gradients of sharded weights. Use a "
                "plain backward and read .grad, or prepare this model with plan='whole'."
            )
        try:
            return backward()
        except RuntimeError as error:
            if not any(words in str(error) for words in ("storage of size 0", "data is not allocated")):
                raise
            raise core.CoreError(
                "This backward needs a sharded weight that has been freed. The loss has a tensor from inside a block, "
                "but not that block's output. Have the block return that tensor, or prepare it with plan='whole'."
            ) from error

    with compat.around_each_backward(run):
        yield


def _passes_split_layer(outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """torch's step from a plain tensor to a DTensor has a backward that autograd cannot follow."""
    seen = {getattr(each, "grad_fn", None) for each in inputs} | {None}
    waiting: list[Any] = [getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in outputs]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if compat.makes_dtensor(node):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


class _NoView(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def ready_for_hooks(output: Any) -> Any:
    """A hook on a block's output gathers the weights for the backward, so it has to run, and to run first.

    Changing a view in place drops its hooks. And autograd runs the newest nodes first, so what the block has computed
    after its output, such as a loss that it keeps in an attribute, would come before the hook.
    """
    tensors = [each for each in compat.tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
    is_late = not any(map(compat.is_newest_in_graph, tensors))
    renewed = {id(each): _NoView.apply(each) for each in tensors if is_late or compat.is_view(each)}  # type: ignore[no-untyped-call]
    return compat.tree_map(lambda leaf: renewed.get(id(leaf), leaf), output) if renewed else output
