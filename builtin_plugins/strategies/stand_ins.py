"""While a block runs, `fully_shard` gives it whole stand-ins for its weights. This follows what happens to them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat

Slots = Sequence[tuple[nn.Module, str]]


class Use:
    """Which of a block's parameters have got a gradient on this rank. That gradient also passes the user's hooks."""

    def __init__(self, slots: Slots, earlier_hooks: Sequence[Mapping[int, Any]]) -> None:
        self._earlier_hooks = earlier_hooks  # of the parameters that the shards have replaced
        self.shards: list[Tensor] = [getattr(module, name) for module, name in slots]
        self.used: set[int] = set()
        self._waiting = dict(enumerate(slots))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def listen(self, *_: Any) -> None:
        for position, (module, name) in list(self._waiting.items()):
            if (stand_in := getattr(module, name)).requires_grad and not isinstance(stand_in, DTensor):
                stand_in.register_post_accumulate_grad_hook(lambda _, at=position: self.used.add(at))
                stand_in.register_hook(functools.partial(self._run_hooks, position))
                del self._waiting[position]

    def _run_hooks(self, position: int, gradient: Tensor) -> Tensor:
        for hook in (*self._earlier_hooks[position].values(), *compat.gradient_hooks(self.shards[position]).values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient


class Unused:
    """A parameter that no rank has used gets zeros from `fully_shard`, where one process would leave `None`."""

    def __init__(self, uses: Sequence[Use], strategy: core.Strategy) -> None:
        self._uses, self._strategy, self._backward = uses, strategy, -1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def follow(self, output: Any) -> Any:
        """Called with the model's output, after `fully_shard` has put its own hooks on that."""
        for leaf in compat.tree_leaves(output) if any(use.shards for use in self._uses) else ():
            for tensor in vars(leaf).values() if hasattr(leaf, "__dataclass_fields__") else [leaf]:
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(self._begin)
        return output

    def _begin(self, gradient: Tensor) -> None:
        if self._backward != compat.current_backward():
            self._backward = compat.current_backward()
            for use in self._uses:
                use.used.update(at for at, shard in enumerate(use.shards) if shard.grad is not None)
            compat.queue_callback(self._end)

    def _end(self) -> None:
        shards = [(shard, at in use.used) for use in self._uses for at, shard in enumerate(use.shards)]
        rows = self._strategy.all_gather_bytes(bytes(used for _, used in shards))
        for (shard, _), *used in zip(shards, *rows, strict=True):
            if not any(used):
                shard.grad = None
        for use in self._uses:
            use.used.clear()


class Writes:
    """What a block writes to its stand-ins would be lost with them. Its calls 1, 2, 4, 8 and so on are looked at."""

    def __init__(self, name: str, slots: Slots, strategy: core.Strategy) -> None:
        self._name, self._slots, self._strategy = name, slots, strategy
        self._shards: list[Tensor] = [getattr(module, name) for module, name in slots]
        self._calls, self._has_warned = 0, False
        self._before: Tensor | None = None

    def _sums(self) -> Tensor:
        """A write through `.data` shows only in the numbers."""
        stand_ins = [getattr(module, name).detach() for module, name in self._slots]
        wide = torch.promote_types(stand_ins[0].dtype, torch.float32)
        return (
            torch.stack([part for each in stand_ins for part in (each.sum(dtype=wide), each.norm(dtype=wide))])
            .nan_to_num()
            .view(-1, 2)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, *_: Any) -> None:
        if self._slots and self._before is None and compat.current_backward() == -1:  # not a checkpoint's second run
            self._calls += 1
            self._before = self._sums() if self._calls & (self._calls - 1) == 0 else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def after(self, *_: Any) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        rows = self._strategy.all_gather_bytes(bytes((self._sums() != before).any(1).tolist()))
        for (module, name), shard, *wrote in zip(self._slots, self._shards, *rows, strict=True):
            if any(wrote):
                self._keep(getattr(module, name), shard, name, wrote.index(1))

    def _keep(self, stand_in: Tensor, shard: Tensor, name: str, rank: int) -> None:
        self._calls = 0  # it may write again
        whole = self._strategy.broadcast(stand_in.detach().reshape(-1).clone(), rank, None).view(stand_in.shape)
        stand_in.data.copy_(whole)
        local, start = self._strategy.shard_of(shard) or (shard, 0)
        local.copy_(whole[start : start + len(local)])
        environment = self._strategy.environment
        if not self._has_warned and environment.global_rank == 0 and environment.world_size > 1:
            self._has_warned = True
            warnings.warn(
                f"{self._name} wrote to its sharded weight {name!r} while it ran. All ranks go on from what rank "
                f"{rank} wrote. A later write may be lost, so set such weights before prepare, with one batch.",
                core.CoreWarning,
                stacklevel=2,
            )
