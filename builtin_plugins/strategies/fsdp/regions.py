"""Between a column layer and its row layer, an activation stays split among the ranks of a tensor group.

It is a DTensor there, with the shape that it has on one device. So the model's code needs no change, and whatever it
does with the activation gives the result of one device. An operation that is not known to work on the parts gets the
gathered tensor: a poor plan is slow, and never wrong.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.overrides import TorchFunctionMode

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.mirrors import Mirrors, gathered, share_memory, written_by


def _names(text: str) -> frozenset[str]:
    """Of torch's functions and methods, without the underscores at their ends."""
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
_BY_HEAD = {_ATTENTION, "matmul"}


@functools.cache
def _is_pointwise(name: str) -> bool:
    overloads: list[str] = getattr(operator := getattr(torch.ops.aten, name, None), "overloads", list)()
    tags = {tag for each in overloads for tag in getattr(operator, each).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    values = [*args, *kwargs.values()]
    values += [inner for each in values if isinstance(each, list | tuple) for inner in each]
    return [each for each in values if isinstance(each, Tensor)]


def _mapped(function: Callable[[Tensor], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def visit(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        return function(value) if isinstance(value, Tensor) else value

    return visit(args), {key: visit(value) for key, value in kwargs.items()}


def _drops(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == _ATTENTION:
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    given = dict(zip(("p", "training"), args[1:], strict=False)) | kwargs
    return bool(name == "dropout" and given.get("p", 0.5) and given.get("training", given.get("train", True)))


class Region(TorchFunctionMode):
    """It is entered around the call of a module that holds both layers.

    That call is not compiled: `torch.compile` fails on such DTensors as soon as a batch has another size.
    """

    def __init__(self, mesh: DeviceMesh, strategy: core.Strategy) -> None:
        super().__init__()
        self._mesh, self._strategy = mesh, strategy
        self.is_open = False
        self.in_layer = False  # a split layer is running, which torch sees to
        self._last_input: tuple[Tensor, tuple[int, bool], DTensor] | None = None
        self._mirrors, self._is_listening = Mirrors(self.replicated), False
        self._copying: set[tuple[Any, ...]] = set()  # calls whose result has turned out to be no view
        self._told: set[str] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._is_listening:
            yield
            return
        self._is_listening = True
        try:
            with self:
                yield
        finally:
            self._is_listening = False
            self._mirrors.pairs.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_open:
            return forward(*args, **kwargs)
        self.is_open, self.in_layer = True, False
        try:
            with self.listening():
                result = forward(*args, **kwargs)
        finally:
            self.is_open, self._last_input = False, None
            self._mirrors.pairs.clear()
        is_split = any(isinstance(each, DTensor) for each in compat.tree_leaves(result))
        return compat.tree_map(gathered, result) if is_split else result

    def column_input(self, tensor: Tensor) -> Tensor:
        """Layers with one input, such as query, key and value, then add up its gradient in one exchange."""
        if isinstance(tensor, DTensor) or not self.is_open or tensor.is_inference():
            return tensor
        state = compat.version_of(tensor), torch.is_grad_enabled()
        if self._last_input is None or self._last_input[0] is not tensor or self._last_input[1] != state:
            self._last_input = tensor, state, self.replicated(tensor)
        return self._last_input[2]

    def replicated(self, tensor: Tensor) -> DTensor:
        """The backward of this adds up the ranks' parts of its gradient, as a norm's weight inside a region needs."""
        if isinstance(tensor, DTensor):
            return tensor
        return DTensor.from_local(tensor, self._mesh, [Replicate()], run_check=False)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = self._call(function, args, kwargs := kwargs or {})
        if self._mirrors.pairs and not self.in_layer and (written := written_by(function, args, kwargs)) is not None:
            self._mirrors.follow(written)
        return result

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [] if self.in_layer else _tensors(args, kwargs)
        split = [each for each in tensors if isinstance(each, DTensor)]
        if not split:
            return function(*args, **kwargs)
        full = getattr(function, "__name__", "")
        name, is_private = full.strip("_"), full.startswith("_") and not full.endswith("__")
        if name in _LOOKS or is_private or name.startswith(("is_", "register_")):
            return function(*args, **kwargs)
        # A layer that a ParallelStyle has split gets its input as a DTensor, and its hook expects one back.
        is_layer = len(split) == len(tensors) > 1 and any(isinstance(each, torch.nn.Parameter) for each in split)
        if is_layer or any(each.device_mesh != self._mesh for each in split):
            return function(*args, **kwargs)
        if name == "cat" and args and args[0][0].shape == (0,):  # a cache of keys starts so, and DTensor refuses it
            args = (args[0][1:], *args[1:])
        if self._strategy.config.exact and _drops(name, args, kwargs):
            return self._on_whole(function, args, kwargs)  # a mask follows from each element's place in the whole
        if name in _BY_HEAD and (dim := self._head_dimension(tensors)):
            return self._by_head(function, args, kwargs, dim)
        if name == "dropout" and args and args[0] is split[0] and isinstance(split[0].placements[0], Shard):
            return self._dropout(function, args, kwargs)
        writes_to_plain = (written := written_by(function, args, kwargs)) is not None and written is not split[0]
        if (name in _ON_PARTS or _is_pointwise(name)) and not writes_to_plain:
            try:
                if (result := self._on_parts(name, function, args, kwargs)) is not None:
                    return result
            except (RuntimeError, IndexError, AssertionError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                    raise
        return self._on_whole(function, args, kwargs)

    def _on_parts(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`None` if DTensor gathers for it, and so returns a copy where there has to be a view."""
        first = args[0] if args and isinstance(args[0], DTensor) and name in _VIEWS | _MAY_COPY else None
        if first is not None:
            words = [each for each in (*args[1:], *kwargs.values()) if not _tensors((each,), {})]
            if (call := (name, first.dim(), first.placements, repr(words))) in self._copying:
                return None
        args, kwargs = _mapped(self.replicated, args, kwargs)
        result = function(*args, **kwargs)
        sample = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(sample, DTensor):
            return result
        is_gathered = name in _VIEWS or (first is not None and sample.placements[0].is_replicate())
        if first is not None and is_gathered and not share_memory(sample, first):
            self._copying.add(call)
            return None
        return gathered(result) if sample.placements[0].is_partial() else result

    def _on_whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (name := getattr(function, "__name__", "")) not in self._told:
            self._told.add(name)
            logging.getLogger("core").info("%s gets a split tensor, which is gathered for it", name)
        wholes, named = _mapped(
            lambda each: self._mirrors.of(each) if isinstance(each, DTensor) else each, args, kwargs
        )
        result = function(*wholes, **named)
        written = written_by(function, wholes, named)
        if written is not None and written is not written_by(function, args, kwargs):  # it is one of the copies
            self._mirrors.follow(written)
        return args[0] if args and result is wholes[0] and written is not None else result

    def _head_dimension(self, tensors: list[Tensor]) -> int | None:
        """The one leading dimension, counted from the end, along which the split ones among these are split."""
        placed = [(each.placements[0], each.dim()) for each in tensors if isinstance(each, DTensor)]
        dims = {getattr(placement, "dim", 0) - dims for placement, dims in placed if not placement.is_replicate()}
        if (
            len(dims) != 1
            or (dim := dims.pop()) >= -2
            or any(type(each) not in (Shard, Replicate) for each, _ in placed)
        ):
            return None
        sizes = [each.shape[dim] for each in tensors if each.dim() >= -dim]
        is_even = all(size == 1 or size % self._mesh.size() == 0 for size in sizes) and max(sizes) > 1
        return dim if is_even and all(each.dim() > 1 for each in tensors) else None

    def _by_head(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Tensor:
        def own_heads(tensor: Tensor) -> Tensor:
            if tensor.dim() >= -dim and tensor.shape[dim] > 1:
                return self.replicated(tensor).redistribute(placements=[Shard(tensor.dim() + dim)]).to_local()
            if not isinstance(tensor, DTensor) and not tensor.requires_grad:
                return tensor
            shared = self.replicated(tensor).redistribute(placements=[Replicate()])
            return shared.to_local(grad_placements=[Partial()])

        args, kwargs = _mapped(own_heads, args, kwargs)
        with self._own_draws(_drops(function.__name__, args, kwargs)):
            result = function(*args, **kwargs)
        return DTensor.from_local(result, self._mesh, [Shard(result.dim() + dim)], run_check=False)

    def _dropout(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensor = args[0]
        if not _drops("dropout", args, kwargs):
            return tensor  # type: ignore[no-any-return]
        with self._own_draws(True):
            local = function(tensor.to_local().clone(), *args[1:], **kwargs).contiguous()
        stride = torch.empty(tensor.shape, device="meta").stride()
        result = DTensor.from_local(local, self._mesh, tensor.placements, shape=tensor.shape, stride=stride)
        return tensor.copy_(result) if kwargs.get("inplace") else result

    @contextmanager
    def _own_draws(self, draws: bool) -> Iterator[None]:
        """The group shares its random stream, yet the masks of different heads have to be independent."""
        if not draws:
            yield
            return
        accelerator, device = self._strategy.accelerator, self._strategy.device
        seed = int(torch.randint(2**62, (), device="cpu")) + self._mesh.get_local_rank()
        on_host, on_device = torch.get_rng_state(), accelerator.get_rng_state(device)
        torch.default_generator.manual_seed(seed)
        accelerator.manual_seed(device, seed)
        try:
            yield
        finally:
            torch.set_rng_state(on_host)
            if on_device is not None:
                accelerator.set_rng_state(device, on_device)
