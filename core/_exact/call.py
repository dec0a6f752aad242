"""One call of a prepared model under `exact`, and its repetition by activation checkpointing.

During the call, torch's CPU generator has the same seed on all ranks, and each random operator takes one key from it.
Checkpointing puts that generator back before it repeats a part of the forward, so the same keys come again.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from attrs import define, field
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.randomness import shared_by_threads
from core._distributed.shards import Shards
from core._exact import noise, norms, operators, recurrent
from core._exact.axes import Axes, Axis, Kind, Tag, tensors_in
from core._utils import compat
from core._utils.seeds import derive

BY_SAMPLE = (
    "Give the model the batch as the loader yields it, and draw in a shape that keeps the batch as a dimension, as "
    "torch.rand_like(x) does."
)


@define(eq=False)
class Rows:
    """This rank's samples of one global batch.

    Attributes:
        source: What tells this batch's pass from others, on any layout.
        start: The number of the global batch's first sample.
        first: That of this rank's first.
        count: How many it has. `None` if no loader has said so: then all ranks are taken to have equally many.
        is_split: The other ranks have other samples.
        stride: What a sample's number is above that of the one before. With 0, all get the same draws.
    """

    source: object = None
    start: int = 0
    first: int = 0
    count: int | None = None
    is_filler: bool = False
    is_split: bool = True
    stride: int = 1
    calls: tuple[int, int] = (0, 0)  # a step, and how many calls have drawn for these samples in it


@define(eq=False)
class Call:
    """Replaces the random operators and batch norm during one call.

    Attributes:
        comm: The ranks whose samples batch norm covers, if there are others.
        refuse: Takes the fact and the cure for something that would depend on the number of ranks.
        drawn: By each draw's key, the key of its bits and where its samples lie.
        is_repeated: A part that draws or normalizes may run again in the backward.
    """

    model: nn.Module
    seed: int
    rows: Rows
    shards: Shards
    world: Communicator
    comm: Communicator | None
    refuse: Callable[[str, str], None]
    axes: Axes | None = None
    drawn: dict[int, tuple[int, noise.Samples | None]] = field(factory=dict)
    has_normalized: bool = False
    is_repeated: bool = False
    needs_gradients: bool = field(factory=torch.is_grad_enabled)
    _input_dim: int = 0
    _keys: torch.Generator | None = None  # in place of the global one, which threads share

    def find_samples(self, inputs: Sequence[Tensor]) -> None:
        """Tag each input with the dimension that holds the samples."""
        self.axes = axes = Axes(count := self.rows.count or 0, self.world.strategy.accelerator.lazy)
        inputs = [compat.as_dispatched(each) for each in inputs]
        for each in self.model.parameters() if self.world.strategy.accelerator.lazy else ():
            axes[compat.as_dispatched(each)] = Kind.WEIGHTS
        for tensor in inputs:
            dims = [dim for dim, size in enumerate(tensor.shape) if size == count]
            if count > 1 and dims[:2] == [0, 1] and tensor.stride(0) >= tensor.stride(1) and self._is_sequence_first():
                axes[tensor] = Kind.LOST
            elif dims:
                self._input_dim = max(dims[:2], key=tensor.stride) if dims[:2] == [0, 1] else dims[0]
                axes[tensor] = Axis(self._input_dim if count > 1 else 0)
        if not any(isinstance(axes[each], Axis) for each in inputs):
            for tensor in inputs:
                axes[tensor] = Kind.LOST

    def _is_sequence_first(self) -> bool:
        return any(vars(each).get("batch_first") is False for each in self.model.modules())

    @contextmanager
    def intercepting(self, is_innermost: Callable[[], bool]) -> Iterator[None]:
        with ExitStack() as modes:
            if self.comm or self.world.device.type != "cpu":
                modes.enter_context(_Functions(self, is_innermost))
            modes.enter_context(_Operators(self, is_innermost))
            yield

    def refuse_in(self, fact: str, cure: str, module: nn.Module | None = None) -> None:
        """Refuse what a module does, by default the one that is running."""
        module = _running_module(self.model) if module is None else module
        path = next((path for path, each in self.model.named_modules() if vars(each) is vars(module)), "")
        name = f"{type(self.model).__name__}.{path} ({type(module).__name__})" if path else type(module).__name__
        self.refuse(f"{name} {fact}", cure)

    def look_for_checkpointing(self) -> None:
        """Set `is_repeated` inside a checkpoint, which either turns gradients off or hooks into what autograd saves."""
        if self.is_repeated or not self.needs_gradients:
            return
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks(""):
                self.is_repeated = not torch.is_grad_enabled()
        except RuntimeError:
            self.is_repeated = True

    def draw(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a random operator on bits that follow from each element's place in the global batch."""
        name, given = (
            compat.operator_name(operator),
            dict(zip(compat.argument_names(operator), args, strict=False)) | kwargs,
        )
        if operators.is_idle(given) or ("attention" in name and "dropout_p" not in given):
            return operator(*args, **kwargs)
        if given.get("generator") is not None:
            self.refuse_in("draws from a generator of its own", "Leave out generator=.")
            return operator(*args, **kwargs)
        self.look_for_checkpointing()
        key = self._next_key()
        if not operators.is_known(name, given) or "out" in given:
            self.refuse_in(f"draws with {name}", "Build that from rand, randn, randint, bernoulli or exponential_.")
            self.drawn[key] = key, None
            return operator(*args, **kwargs)
        blank = operators.blank_for(name, given)
        if key not in self.drawn:
            self.drawn[key] = self._place(key, blank, [blank, *tensors_in(args)])
        own_key, samples = self.drawn[key]
        accelerator = self.world.strategy.accelerator
        move = accelerator.transfer if blank.device == self.world.device else Tensor.to
        bits = noise.bits(own_key, blank.shape, samples, lambda words: move(words, blank.device))
        result = operators.draw(name, given, blank, bits, self.shards.fill)
        if self.axes is not None and name != "multinomial":
            for output in tensors_in([result]):
                self.axes[output] = self.axes[blank]
        return result

    def _next_key(self) -> int:
        if not self.world.strategy.ranks_share_process:
            return int(torch.randint(2**62, (), device="cpu"))
        if self.axes is None:
            raise CoreError(
                "exact=True cannot repeat a draw under activation checkpointing: "
                f"{shared_by_threads(self.world.strategy)}."
            )
        self._keys = self._keys or torch.Generator().manual_seed(self.seed)
        return int(torch.randint(2**62, (), device="cpu", generator=self._keys))

    def _place(self, key: int, blank: Tensor, operands: Sequence[Tensor]) -> tuple[int, noise.Samples | None]:
        """Return the key of a draw's bits, and where its samples lie."""
        rows, tag = self.rows, self._tag_of(blank, operands)
        if self.axes is not None:
            self.axes[blank] = tag
        if isinstance(tag, Axis) and rows.count:
            return key, noise.Samples(tag.dim, tag.outer, rows.count, rows.first, rows.stride)
        if tag is Kind.WEIGHTS:
            return derive(key, rows.start), None
        self.refuse_in("draws random numbers that cannot be tied to their samples", BY_SAMPLE)
        return derive(key, "apart", rows.first), None

    def _tag_of(self, blank: Tensor, operands: Sequence[Tensor]) -> Tag:
        """Find where a draw has its samples, or guess that from its sizes. `WEIGHTS` means one draw for all."""
        if self.axes is None:  # the backward itself draws
            return Kind.LOST
        tags = [self.axes[each] for each in operands if each.shape == blank.shape]
        if known := next(filter(None, tags), None):
            return Kind.LOST if isinstance(known, Axis) and known.dim >= blank.dim() else known
        if dims := [dim for dim, size in enumerate(blank.shape) if size == self.rows.count]:
            dim = self._input_dim if self._input_dim in dims else dims[0]
            return Axis(dim, guessed_in=_running_module(self.model))
        sizes = {size for each in _running_module(self.model).parameters() for size in each.shape}
        is_for_all = blank.numel() == 1 or blank.shape[0] == 1 or sizes >= set(blank.shape) - {1}
        return Kind.WEIGHTS if is_for_all and (self.rows.count or blank.numel() == 1) else Kind.LOST


def _running_module(model: nn.Module) -> nn.Module:
    """Find the innermost module whose method is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), nn.Module):
            return found
        frame = frame.f_back
    return model


class _Operators(compat.TorchDispatchMode):
    """Follows the samples through every operator, and replaces the random ones."""

    def __init__(self, call: Call, is_innermost: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self._is_innermost = call, is_innermost

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call, kwargs = self._call, kwargs or {}
        if not self._is_innermost():
            return operator(*args, **kwargs)
        draws = _draws(operator)
        result = call.draw(operator, args, kwargs) if draws else operator(*args, **kwargs)
        if call.axes is not None and not (draws and any(call.axes[each] for each in tensors_in([result]))):
            call.axes.follow(operator, args, kwargs, result)
        return result


@functools.cache
def _draws(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and "backward" not in operator.__name__


class _Functions(TorchFunctionMode):
    """Replaces what has to change above autograd: batch norm, and the dropout inside fused kernels."""

    def __init__(self, call: Call, is_innermost: Callable[[], bool]) -> None:
        super().__init__()
        self._call, self._is_innermost = call, is_innermost

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call, kwargs = self._call, kwargs or {}
        if not self._is_innermost():
            return function(*args, **kwargs)
        if function is F.batch_norm or function is torch.batch_norm:
            names = _NORM_ARGUMENTS if function is F.batch_norm else _KERNEL_ARGUMENTS
            given = dict(zip(names, args, strict=False)) | kwargs
            # XLA's own kernel keeps the biased variance in its running statistics.
            if given.get("training") and (call.comm or call.world.strategy.accelerator.lazy):
                call.look_for_checkpointing()
                call.has_normalized = call.comm is not None
                given.pop("cudnn_enabled", None)
                return norms.batch_norm(call.comm, call.rows.is_filler and call.has_normalized, **given)
        elif function is F.instance_norm:
            if kwargs.get("running_mean") is not None and kwargs.get("use_input_stats"):
                call.refuse_in("keeps running statistics of this rank's samples", "Set track_running_stats=False.")
        elif function in recurrent.KERNELS and len(args) == recurrent.ARGUMENTS:
            return recurrent.run_by_layer(function, args)
        elif (at := _DROPOUT_AT.get(function)) and kwargs.get("dropout_p", args[at] if at < len(args) else 0):
            with sdpa_kernel(SDPBackend.MATH):  # a fused kernel draws inside itself
                return function(*args, **kwargs)
        return function(*args, **kwargs)


_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_KERNEL_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
_DROPOUT_AT: dict[Any, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
