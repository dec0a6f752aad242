"""Gather a block's weights for each call that needs them, and follow them through the backward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import core
from builtin_plugins import compat
from builtin_plugins.distributed import ProcessGroupStrategy
from builtin_plugins.splits.cuts import refuse_double_backward
from builtin_plugins.strategies.fsdp import order, shards

AVERAGED = "_core_averaged"  # on the gathered weights


class Block:
    """Runs the steps of `fully_shard` around the calls of a module, of its submodules and of its methods.

    `slots` has each sharded parameter's module, and its name there. `earlier_hooks` has the gradient hooks of the
    parameters that the shards have replaced.
    """

    def __init__(
        self,
        module: Any,
        root: nn.Module,
        slots: Sequence[tuple[nn.Module, str]],
        earlier_hooks: Sequence[Mapping[int, Any]],
        backward: Backward,
    ) -> None:
        self.module, self._root, self._slots, self._backward = module, root, slots, backward
        # From the first call on, `_weights` are the gathered ones.
        self.shards = self._weights = list(map(shards.mark, self._shown()))
        self._unhooked = dict(zip(self.shards, earlier_hooks, strict=True))  # their gathered weights lack our hook
        self._depth = self._calls = 0
        self._stamps: list[Any] | None = None  # of the weights, as the running call found them
        self._number = backward.blocks = backward.blocks + 1
        module.set_custom_all_gather(self._collective(dist.all_gather_single))
        if all(mesh.size(-1) == 1 for mesh in compat.data_meshes_of(module)):  # torch may then allocate nothing
            compat.before_post_backward(module, self._before_reducing_whole)
        else:
            module.set_custom_reduce_scatter(self._collective(dist.reduce_scatter_single))
        compat.remove_fsdp_hooks(module)
        module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._leave, always_call=True)
        for inner in list(module.modules())[1:]:
            if not self._unhooked.keys().isdisjoint(inner.parameters()):
                core.Axis.wrap_forward(inner, self.run)

    def _collective(self, function: Callable[..., Any]) -> Any:
        """Make the object by which `fully_shard` gathers or reduces, so that each collective is announced first."""

        def run(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
            with self._backward.strategy.waiting():
                return function(output_tensor, input_tensor, **options)

        vars(run)["allocate"] = functools.partial(self._allocate, function is dist.reduce_scatter_single)
        return run

    def _allocate(self, reduces: bool, size: Sequence[int], **options: Any) -> Tensor:
        self._announce(reduces, size)
        return torch.empty(size, **options)

    def _before_reducing_whole(self) -> None:
        """Announce the reduction of a block that has one shard, which goes straight to an all-reduce, if to any."""
        if self.module in self._backward.reached and (trained := sum(each.requires_grad for each in self.shards)):
            self._announce(True, [trained])

    def _announce(self, reduces: bool, size: Sequence[int]) -> None:
        self._backward.order.announce(hash((self._number, reduces, *size, compat.current_backward() == -1)))
        self._backward.strategy.count_collective()
        for shard in self.shards if reduces else ():
            self._backward.had_gradient.setdefault(shard, shard.grad is not None)

    def _shown(self) -> list[Any]:
        return [getattr(module, name, None) for module, name in self._slots]

    def _show(self, parameters: Sequence[Tensor]) -> None:
        for (module, name), tensor in zip(self._slots, parameters, strict=True):
            setattr(module, name, tensor)

    def _is_gathered(self) -> bool:
        return bool(self._slots) and getattr(*self._slots[0], None) is not self.shards[0]

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a submodule's forward, or a method of the model, with the block's whole weights."""
        if self._is_gathered():
            return function(*args, **kwargs)
        output = None
        try:
            args, kwargs = self._enter(self.module, args, kwargs)
            output = function(*args, **kwargs)
        finally:
            output = self._leave(self.module, args, output)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if is_first_run := compat.current_backward() == -1:
            self._backward.recover()
        else:  # a checkpoint runs it again, and may do so in a backward of its own, which must not count as the end
            self._backward.reach(self.module)
        for (owner, name), *known in zip(self._slots, self.shards, self._weights, strict=True):
            if id(getattr(owner, name, None)) not in map(id, known):
                raise core.CoreError(
                    f"The sharded parameter {type(owner).__name__}.{name} has been replaced, and fsdp would go on with "
                    "the old one. Replace it before prepare, or its whole layer; or set it inside rt.unsharded."
                )
        if not self._is_gathered():
            self.module.reshard()  # weights that were kept for a backward may be out of date
            compat.refresh_shards(self.module)
        inputs = compat.begin_forward(self._root, self.module, args, kwargs)
        self._weights = self._shown()
        for shard, weight in zip(self.shards, self._weights, strict=True):
            vars(weight)[AVERAGED] = True
            if weight.requires_grad and (hooks := self._unhooked.pop(shard, None)) is not None:
                # The garbage collector cannot see through a hook, so a strong reference would keep the model.
                weight.register_hook(functools.partial(Block._on_weight_gradient, weakref.proxy(self), shard, hooks))
        if is_first_run and self._depth == 1:
            self._calls += 1
            self._stamps = self._stamp()
        return inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._depth -= 1
        before, self._stamps = (None, self._stamps) if self._depth else (self._stamps, None)
        stamps = zip(self._slots, before, self._stamp(), strict=True) if before else ()
        written = [name for (_, name), old, new in stamps if old != new]
        output = _link_to_shards(output, self.shards)
        for tensor in (recorded := compat.tensors_with_gradients(output) if torch.is_grad_enabled() else ()):
            tensor.register_hook(self._begin_backward)
        output = compat.end_forward(self.module, output)
        torch.clear_autocast_cache()  # it would keep a cast copy of every block's whole weights until the model returns
        if self._depth:  # a method that has called its own model needs the weights afterwards too
            self.module.unshard()
        elif self._is_gathered() and compat.current_backward() == -1:
            # They are kept for the backward, out of the script's sight.
            self._show(self.shards) if recorded else self.module.reshard()
        if written:
            raise core.CoreError(
                f"{type(module).__name__.removeprefix('FSDP')} wrote to its sharded weight {written[0]!r} while it "
                "ran, and that would be lost. Make the write outside the model's calls on every rank, or before "
                "prepare; or use plan='whole'."
            )
        return output

    def _stamp(self) -> list[Any]:
        """Describe each gathered weight in a way that a write changes.

        One through `.data` shows only in the numbers. Reading those waits for the device, so that is done at the calls
        1, 2, 4, 8 and so on, and then at every 256th.
        """
        is_due = self._calls & (self._calls - 1) == 0 or self._calls % 256 == 0
        return [
            (compat.version_of(weight), local.untyped_storage(), is_due and _sums(local))
            for weight, local in zip(self._weights, map(compat.local_tensor, self._weights), strict=True)
        ]

    def _begin_backward(self, gradient: Tensor) -> None:
        """Gather the weights, and have `fully_shard` reduce their gradients before the backward ends."""
        refuse_double_backward()
        compat.begin_backward(self.module)
        self._stamps = None  # a method may run a whole step
        if not self._is_gathered():
            pairs = zip(self._weights, self.shards, strict=True)  # the script may have frozen some since the forward
            self._show([weight.requires_grad_(shard.requires_grad) for weight, shard in pairs])
        self._backward.reach(self.module)

    def _on_weight_gradient(self, shard: Tensor, earlier_hooks: Mapping[int, Any], gradient: Tensor) -> Tensor:
        """Note that a weight is used, and run the script's hooks. This gradient may have passed no output."""
        self._begin_backward(gradient)
        self._backward.used.add(shard)
        for hook in (*earlier_hooks.values(), *compat.gradient_hooks(shard).values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient


class Backward:
    """Ends each backward so that a parameter which no rank has used has no gradient, as in one process.

    `fully_shard` sends zeros for what a rank has not used, so that all ranks reduce the same parameters.

    Attributes:
        blocks: How many blocks have been made, in all models.
        reached: The modules of the blocks that the running backward has come to.
        used: The shards whose gathered weights have got a gradient on this rank.
        had_gradient: For each shard that has been reduced, whether it had a gradient before.
    """

    def __init__(self, strategy: ProcessGroupStrategy, order: order.Order) -> None:
        self.strategy, self.order, self.blocks = strategy, order, 0
        self.reached: set[Any] = set()
        self.used, self.had_gradient = set[Tensor](), dict[Tensor, bool]()

    def reach(self, module: Any) -> None:
        """Note that the running backward has come to a block. One that it does not come to has nothing to send."""
        if not self.reached:  # the second callback comes after those of `fully_shard`, which reduce the last blocks
            compat.queue_callback(lambda: compat.queue_callback(self._end))
        self.reached.add(module)
        module.set_reduce_scatter_unused_params(True, recurse=False)

    def _end(self) -> None:
        """Make the one exchange of a backward. Only where the ranks' digests differ do the flags themselves travel."""
        # A gradient that has been added to since its reduction holds a term that was computed from the shard itself.
        needed = [
            had_gradient or shard in self.used or shard.grad is None or compat.version_of(shard.grad) > 0
            for shard, had_gradient in self.had_gradient.items()
        ]
        if len(set(self.strategy.all_gather_bytes(hash(tuple(needed)).to_bytes(8, "big", signed=True), None))) > 1:
            flags = torch.tensor(needed, dtype=torch.int64, device=self.strategy.device)
            needed = self.strategy.all_reduce(flags, "max", None).cpu().tolist()
        self.order.announce(order.END_OF_BACKWARD)
        self._finish(needed)

    def recover(self) -> None:
        """Drop what is left of a backward that has raised."""
        for module in self.reached:
            compat.reset_after_error(module)
        self._finish(self.had_gradient.values())

    def _finish(self, needed: Iterable[bool]) -> None:
        for shard, is_needed in zip(self.had_gradient, needed, strict=True):
            shard.grad = shard.grad if is_needed else None
        for module in self.reached:
            module.set_reduce_scatter_unused_params(False, recurse=False)
        self.reached, self.used, self.had_gradient = set(), set(), {}


class _Link(torch.autograd.Function):
    """Passes a tensor on, and makes it depend on others, to which it gives no gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)


def _link_to_shards(output: Any, parameters: Sequence[Tensor]) -> Any:
    """Give each tensor of a block's output a node of its own, which leads to the block's shards.

    A hook on the output gathers the weights for the backward, so it has to run, and to run first. Changing a view in
    place would drop the hook. And autograd runs the newest nodes first, so a loss that the block has computed after its
    output, and keeps in an attribute, would come before it. The way to the shards shows who asks for their gradients.
    """
    outputs = [each for each in compat.tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
    if not (outputs and parameters and torch.is_grad_enabled()):
        return output
    if node := (anchor := _Link.apply(torch.empty(0, device=outputs[0].device), *parameters)).grad_fn:  # type: ignore[no-untyped-call]
        node.register_prehook(_refuse_chosen_inputs)
    linked = {id(each): _Link.apply(each, anchor) for each in outputs}  # type: ignore[no-untyped-call]
    return compat.tree_map(lambda leaf: linked.get(id(leaf), leaf), output)


def _refuse_chosen_inputs(gradients: Any) -> None:
    if compat.has_chosen_inputs():
        raise core.CoreError(
            "torch.autograd.grad and backward(inputs=...) cannot give the gradients of sharded weights. Use a plain "
            "backward and read .grad, or prepare this model with plan='whole'."
        )


def _sums(tensor: Tensor) -> list[float]:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return torch.stack([tensor.detach().sum(dtype=wide), tensor.detach().norm(dtype=wide)]).nan_to_num().cpu().tolist()
