"""Between a column layer and its row layer, an activation stays split among the ranks of a tensor group.

It is a `Split` there: a DTensor with the shape that it has on one device. So the model's code needs no change. An
operation that is not known to work on the parts gets the gathered tensor: a poor plan is slow, and never wrong. The
tensor itself carries these rules, so they also hold when a checkpoint runs a part of the code again.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.tensors import UNSHARDED, as_base_class, gathered, share_memory, tensors_in


def _names(text: str) -> frozenset[str]:
    """List names of torch's functions and methods, without the underscores at their ends."""
    return frozenset(text.split())


# These only look at a tensor.
_LOOKS = _names("""
    dim ndimension size numel nelement stride element_size storage_offset data_ptr untyped_storage
    get set delete len hash requires_grad retain_grad detach get_device
""")
# On a plain tensor, these return views, the second lot only where they can.
_VIEWS = _names("""
    view view_as unflatten transpose permute movedim swapaxes t squeeze unsqueeze expand expand_as
    getitem narrow select split chunk unbind
""")
_MAY_COPY = _names("reshape reshape_as flatten contiguous to type type_as float double half bfloat16")
# DTensor's own rules serve these, and all pointwise operators.
_ON_PARTS = (
    _VIEWS
    | _MAY_COPY
    | _names("""
    repeat repeat_interleave clone cat concat stack zeros_like ones_like empty_like new_zeros new_ones new_full
    new_empty sum mean var amax softmax log_softmax layer_norm rms_norm linear matmul einsum masked_fill where
    gelu silu relu leaky_relu elu mish softplus tril triu
    radd rsub rmul truediv rtruediv rdiv rpow invert and or iadd isub imul itruediv idiv
""")
)
# These treat each index of their leading dimensions alone, such as each head.
_ATTENTION = "scaled_dot_product_attention"
_BY_HEAD = {_ATTENTION, "matmul", "dropout"}
_AUGMENTED = {f"__i{name}__" for name in _names("add sub mul truediv div floordiv mod pow and or xor")}


@functools.cache
def _is_pointwise(name: str) -> bool:
    overloads: list[str] = getattr(operator := getattr(torch.ops.aten, name, None), "overloads", list)()
    tags = {tag for each in overloads for tag in getattr(operator, each).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _drops(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == _ATTENTION:
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    given = dict(zip(("p", "training"), args[1:], strict=False)) | kwargs
    return bool(name == "dropout" and given.get("p", 0.5) and given.get("training", given.get("train", True)))


def _written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor that a call of one of torch's functions writes to, if any."""
    name = getattr(function, "__name__", "")
    by_name = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    in_place = by_name or name in _AUGMENTED or name == "__setitem__" or kwargs.get("inplace")
    target = kwargs.get("out", next(iter((*args, *kwargs.values())), None) if in_place else None)
    return target if isinstance(target, Tensor) and target.layout is torch.strided else None


def _whole_copy(tensor: DTensor) -> Tensor:
    return tensor.full_tensor().clone()


class Split(DTensor):
    """An activation that the ranks of a tensor group hold between them. Its region runs each function on it."""

    region: Region

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        ours = [each for each in tensors_in(args, kwargs) if type(each) is cls]
        return ours[0].region.mark(as_base_class(ours, ours[0].region.call, function, args, kwargs or {}))


class Region:
    """Runs torch's functions on the split activations of one tensor group."""

    def __init__(self, mesh: DeviceMesh, strategy: core.Strategy) -> None:
        self.mesh, self._strategy, self._log_once = mesh, strategy, functools.cache(logging.getLogger("core").info)
        self._last_input: tuple[Tensor, tuple[int, bool], DTensor] | None = None
        # While a module runs: the copies that stand for views, and their sources, each with its version at that time.
        self._read_only: list[tuple[Tensor, int]] | None = None

    def __reduce__(self) -> Any:
        raise core.CoreError(f"A split model cannot be copied or pickled. {UNSHARDED}")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a module that holds both layers, and gather what it returns.

        The call is not compiled: `torch.compile` fails on such DTensors as soon as a batch has another size.
        """
        outer, self._read_only = self._read_only, []
        try:
            result = forward(*args, **kwargs)
        finally:
            read_only, self._read_only, self._last_input = self._read_only, outer, None
        if any(compat.version_of(tensor) != version for tensor, version in read_only):
            raise core.CoreError(
                "The code between a column and a row layer takes a slice across the ranks' parts of an activation, "
                "and writes to one of the two in place. That slice is a copy, so the other would miss the write. "
                "Write to a .clone(), compute out of place, or leave the column layer out of the plan."
            )
        is_split = any(isinstance(each, DTensor) for each in compat.tree_leaves(result))
        return compat.tree_map(gathered, result) if is_split else result

    def mark(self, result: Any) -> Any:
        """Make each DTensor in a function's result a `Split`."""
        for tensor in tensors_in([result]):
            if type(tensor) is DTensor:
                tensor.__class__, tensor.region = Split, self  # type: ignore[attr-defined]
        return result

    def column_input(self, tensor: Tensor) -> DTensor:
        """Convert an input once for query, key and value, which then add up its gradient in one exchange."""
        if isinstance(tensor, DTensor) or tensor.is_inference():
            return self.replicated(tensor)
        state = compat.version_of(tensor), torch.is_grad_enabled()
        if self._last_input is None or self._last_input[0] is not tensor or self._last_input[1] != state:
            self._last_input = tensor, state, self.replicated(tensor)
        return self._last_input[2]

    def replicated(self, tensor: Tensor) -> DTensor:
        """Make a plain tensor a DTensor, whose backward adds up the ranks' parts of the gradient."""
        if isinstance(tensor, DTensor):
            return tensor
        return DTensor.from_local(tensor, self.mesh, [Replicate()], run_check=False)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args, kwargs)
        split = [each for each in tensors if isinstance(each, DTensor)]
        full = getattr(function, "__name__", "")
        name, is_private = full.strip("_"), full.startswith("_") and not full.endswith("__")
        # A layer that a ParallelStyle has split gets its input as a DTensor, and its hook expects one back.
        is_layer = len(split) == len(tensors) > 1 and any(isinstance(each, torch.nn.Parameter) for each in split)
        if name in _LOOKS or is_private or name.startswith(("is_", "register_")) or is_layer:
            return function(*args, **kwargs)
        if self._strategy.config.exact and _drops(name, args, kwargs):
            return self._on_whole(function, args, kwargs)  # a mask follows from each element's place in the whole
        written = _written_by(function, args, kwargs)
        if name in _BY_HEAD and written is None and (dim := self._head_dimension(tensors, name == "dropout")):
            return self._by_head(function, args, kwargs, dim)
        if (name in _ON_PARTS or _is_pointwise(name)) and (written is None or written is split[0]):
            try:
                return self._on_parts(name, function, args, kwargs)
            except (RuntimeError, IndexError, AssertionError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                    raise
        return self._on_whole(function, args, kwargs)

    def _on_parts(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a function by DTensor's rules. They may gather, and so give a copy where there has to be a view."""
        first = args[0] if args and isinstance(args[0], DTensor) and name in _VIEWS | _MAY_COPY else None
        args, kwargs = compat.tree_map_only(Tensor, self.replicated, (args, kwargs))
        result = function(*args, **kwargs)
        if not isinstance(sample := next(iter(tensors_in([result])), None), DTensor):
            return result
        is_view = name in _VIEWS or sample.placements[0].is_replicate()
        if first is not None and is_view and not share_memory(sample, first):
            result = compat.tree_map(_whole_copy, result)
            self._note_gather(name, [first, *tensors_in([result])])
            return result
        return gathered(result) if sample.placements[0].is_partial() else result

    def _on_whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wholes, named = compat.tree_map_only(DTensor, _whole_copy, (args, kwargs))
        result = function(*wholes, **named)
        if isinstance(written := _written_by(function, args, kwargs), DTensor):
            return written.copy_(self.replicated(_written_by(function, wholes, named)))  # type: ignore[arg-type]
        views = [
            each
            for each in tensors_in([result])
            if args and isinstance(args[0], DTensor) and share_memory(each, wholes[0])
        ]
        self._note_gather(getattr(function, "__name__", ""), views and [args[0], *views])
        return result

    def _note_gather(self, name: str, read_only: list[Tensor]) -> None:
        self._log_once("%s gets a split tensor, which is gathered for it", name)
        if self._read_only is not None:
            self._read_only += [(each, compat.version_of(each)) for each in read_only]

    def _head_dimension(self, tensors: list[Tensor], may_be_last: bool) -> int | None:
        """Find the one leading dimension, counted from the end, along which the split ones among these are split."""
        placed = [(each.placements[0], each.dim()) for each in tensors if isinstance(each, DTensor)]
        dims = {getattr(placement, "dim", 0) - dims for placement, dims in placed if not placement.is_replicate()}
        if (
            len(dims) != 1
            or ((dim := dims.pop()) >= -2 and not may_be_last)
            or any(type(each) not in (Shard, Replicate) for each, _ in placed)
        ):
            return None
        sizes = [each.shape[dim] for each in tensors if each.dim() >= -dim]
        is_even = all(size == 1 or size % self.mesh.size() == 0 for size in sizes) and max(sizes) > 1
        return dim if is_even and all(each.dim() > 1 for each in tensors) else None

    def _by_head(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Tensor:
        def own_heads(tensor: Tensor) -> Tensor:
            if tensor.dim() >= -dim and tensor.shape[dim] > 1:
                return self.replicated(tensor).redistribute(placements=[Shard(tensor.dim() + dim)]).to_local()
            shared = self.replicated(tensor).redistribute(placements=[Replicate()])
            return shared.to_local(grad_placements=[Partial()])

        args, kwargs = compat.tree_map_only(Tensor, own_heads, (args, kwargs))
        with self._own_draws() if _drops(function.__name__, args, kwargs) else nullcontext():
            result = function(*args, **kwargs)
        return DTensor.from_local(result, self.mesh, [Shard(result.dim() + dim)], run_check=False)

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Draw apart for a while. The group shares its random stream, yet the heads' masks have to be independent."""
        accelerator, device = self._strategy.accelerator, self._strategy.device
        seed = int(torch.randint(2**62, (), device="cpu")) + self.mesh.get_local_rank()
        on_host, on_device = torch.get_rng_state(), accelerator.get_rng_state(device)
        torch.default_generator.manual_seed(seed)
        accelerator.manual_seed(device, seed)
        try:
            yield
        finally:
            torch.set_rng_state(on_host)
            if on_device is not None:
                accelerator.set_rng_state(device, on_device)
