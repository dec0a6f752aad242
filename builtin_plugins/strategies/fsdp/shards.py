"""The class of sharded parameters, of their gradients, and of what is computed from those alone.

It makes a DTensor act as the whole tensor would, or refuse. Other DTensors in the process are left as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.tensors import UNSHARDED, as_base_class, gathered, share_memory, tensors_in


class Sharded(DTensor):
    """A tensor of which each rank holds a part.

    Attributes:
        origin: A slice across the ranks' parts is a copy. So that a write reaches the tensor that it was cut from, it
            keeps the operator that cut it, that one's arguments, which of the results it is, and an alias of that.
    """

    origin: tuple[Any, tuple[Any, ...], int, DTensor] | None = None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        inputs = tensors_in(args, kwargs)
        result = as_base_class([each for each in inputs if type(each) is cls], _run, operator, args, kwargs or {})
        if DTensor in map(type, inputs):  # an activation of a split layer
            return result
        for at, output in enumerate(map(mark, tensors_in([result]))):
            if operator.is_view and share_memory(output, args[0]):
                output.origin = args[0].origin
            elif operator.is_view:  # the alias keeps the slice from referring to itself
                output.origin = operator, args, at, as_base_class([output], output.detach)
        for written in tensors_in(args[:1]) if compat.writes_in_place(operator) else ():
            _write_back(written)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        if torch.is_grad_enabled() and self.requires_grad:
            return super().__setitem__(index, value)
        (whole := self.full_tensor().detach().clone())[compat.tree_map(gathered, index)] = gathered(value)
        _fill(self, whole.detach())
        return _write_back(self)

    def _get_grad(self) -> Any:
        """Return the gradient, laid out as this tensor is. autograd may leave a partial sum, or a whole copy."""
        if _is_laid_out_otherwise(self, gradient := mark(super().grad)):
            self.grad = gradient = gradient.redistribute(placements=self.placements)
        return gradient

    def _set_data(self, value: Tensor) -> None:
        """Take the memory of another tensor. torch would ignore this assignment."""
        if not isinstance(value, DTensor) or (value.shape, value.dtype) != (self.shape, self.dtype):
            raise core.CoreError(
                f"The .data of a sharded tensor can only be set to a sharded one of its shape and dtype. {UNSHARDED}"
            )
        compat.set_local_tensor(self, compat.local_tensor(value.redistribute(placements=self.placements)).contiguous())

    grad = property(_get_grad, lambda self, value: Tensor.grad.__set__(self, mark(value)), Tensor.grad.__delete__)  # type: ignore[union-attr]
    data = property(Tensor.data.__get__, _set_data)  # type: ignore[attr-defined]

    def full_tensor(self, **options: Any) -> Tensor:
        """Gather the tensor. Each rank's loss may use it in its own way, so its gradient is their mean."""
        if _is_offloaded(self):
            return self.to(self.device_mesh.device_type).full_tensor(**options).cpu()  # type: ignore[attr-defined,no-any-return]
        if (whole := super().full_tensor(**options)).requires_grad and not options:
            whole.register_hook(functools.partial(_mean_over, self.device_mesh))
        return whole

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        """Register a hook that is spared the empty gradient by which a block's output is linked to its shards."""
        return super().register_hook(lambda gradient: None if gradient is None else hook(gradient))  # type: ignore[no-untyped-call]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise core.CoreError(
            "A sharded tensor cannot be saved with torch.save, pickled or made an array or a list, since this rank "
            f"holds only a part of it. {UNSHARDED} For a checkpoint, use rt.save."
        )

    __reduce_ex__ = numpy = tolist = _refuse


def mark(tensor: Any) -> Any:
    """Make a DTensor a `Sharded`, in place."""
    if type(tensor) is DTensor:
        tensor.__class__ = Sharded
    return tensor


def boxes_of(tensor: Tensor) -> tuple[Sequence[tuple[Tensor, tuple[int, ...]]], bool] | None:
    """Answer `Strategy.local_shard`."""
    if not isinstance(tensor, DTensor):
        return None
    if (place := _place(tensor.device_mesh, tensor.placements, tensor.shape)) is None:
        summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
        return boxes_of(tensor.redistribute(placements=summed))
    return [(compat.local_tensor(tensor), place[0])], place[1]


def _fill(tensor: Tensor, whole: Tensor) -> None:
    """Give this rank's box its numbers."""
    for local, start in (boxes_of(tensor) or ((), True))[0]:
        local.copy_(whole[tuple(slice(at, at + size) for at, size in zip(start, local.shape, strict=True))])


@functools.lru_cache(4096)
def _place(mesh: DeviceMesh, placements: tuple[Any, ...], shape: torch.Size) -> tuple[tuple[int, ...], bool] | None:
    """Return where the box starts, and whether it counts. A partial sum, as an optimizer may keep, has no box.

    torch splits along the mesh's dimensions in turn, as `chunk` does, and `fully_shard` comes after a tensor split.
    The copy that counts is the first along each replicated dimension, in the one mesh that holds rank 0.
    """
    if any(each.is_partial() for each in placements):
        return None
    start, sizes = [0] * len(shape), list(shape)
    splits = list(zip(placements, mesh.shape, mesh.get_coordinate() or (), strict=True))
    for placement, parts, at in sorted(splits, key=lambda each: hasattr(each[0], "split_factor")):
        if (dim := getattr(placement, "dim", None)) is not None:
            each = -(-sizes[dim] // parts)
            skipped = min(sizes[dim], each * at)
            start[dim], sizes[dim] = start[dim] + skipped, min(each, sizes[dim] - skipped)
    return tuple(start), bool((mesh.mesh == 0).any()) and not any(at for each, _, at in splits if each.is_replicate())


def _run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operator.__name__
    if name.startswith(("_foreach_", "_fused_")) and isinstance(args[0], list):
        return _run_by_mesh(operator, args, kwargs)
    if any(map(_is_offloaded, tensors_in(args))) and _may_exchange(operator, args):
        return _run_on_device(operator, args, kwargs)
    # `item()` would give this rank's part of a sum. torch's clipping stacks the norms of whole and sharded gradients.
    meshes = {getattr(each, "device_mesh", None) for each in args[0]} if name == "stack.default" else ()
    if (len(meshes) > 1 and not args[0][0].dim()) or name == "_local_scalar_dense.default":
        return operator(*compat.tree_map(gathered, args), **kwargs)
    is_draw = torch.Tag.nondeterministic_seeded in operator.tags and len(tensors_in(args)) == 1
    if is_draw and ("_like." in name or compat.writes_in_place(operator)):
        # Ranks with one seed would each draw the same box. So each draws the whole tensor, and keeps its own.
        whole = operator(torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        _fill(result := torch.empty_like(args[0], dtype=whole.dtype) if "_like." in name else args[0], whole)
        return result
    if compat.writes_in_place(operator) and _is_laid_out_otherwise(*args[:2]):  # torch fails with fewer rows than ranks
        args = (args[0], args[1].redistribute(placements=args[0].placements), *args[2:])
    try:
        return operator(*args, **kwargs)
    except NotImplementedError as error:
        raise core.CoreError(f"torch cannot run {name} on a sharded tensor. {UNSHARDED}") from error


def _is_offloaded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.is_cpu and tensor.device_mesh.device_type != "cpu"


def _may_exchange(operator: Any, args: tuple[Any, ...]) -> bool:
    """Say whether DTensor may run a collective for an operator that makes a new tensor. A step runs none."""
    if operator.is_view or compat.writes_in_place(operator) or operator.__name__ == "_to_copy.default":
        return False
    placements = {each.placements for each in tensors_in(args) if isinstance(each, DTensor)}
    is_local = torch.Tag.pointwise in operator.tags or "_like." in operator.__name__
    return not is_local or len(placements) > 1 or any(each.is_partial() for each in placements.pop())


def _run_on_device(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on copies of offloaded shards, since the device's back end takes no tensor of the host."""
    device = next(each.device_mesh.device_type for each in tensors_in(args) if isinstance(each, DTensor))
    result = _run(operator, compat.tree_map_only(Tensor, lambda each: each.to(device), args), kwargs)
    return compat.tree_map_only(Tensor, Tensor.cpu, result)


def _mean_over(mesh: Any, gradient: Tensor) -> Tensor:
    core.Accelerator().synchronize(gradient.device)  # `fully_shard` adds to `.grad` on a stream of its own
    return DTensor.from_local(gradient / mesh.size(), mesh, [Partial()] * mesh.ndim).full_tensor()


def _is_laid_out_otherwise(target: Any, source: Any = None) -> bool:
    are_alike = isinstance(source, DTensor) and isinstance(target, DTensor) and source.shape == target.shape != ()
    return are_alike and source.placements != target.placements


def _run_by_mesh(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on lists once for the plain tensors, and once for those of each mesh. torch takes no mixture."""
    if compat.writes_in_place(operator):  # torch would leave no trace, by which the runtime sees an edit
        torch.autograd.graph.increment_version(args[0])
    meshes, results = [getattr(each, "device_mesh", None) for each in args[0]], dict[int, Any]()
    for mesh in dict.fromkeys(meshes):
        chosen = [at for at, each in enumerate(meshes) if each == mesh]
        ours = [[each[at] for at in chosen] if isinstance(each, list) and each else gathered(each) for each in args]
        run = functools.partial(_run_on_parts, operator) if _is_local(operator, ours) else operator
        results |= dict(zip(chosen, run(*ours, **kwargs) or (), strict=False))
    return [results[at] for at in sorted(results)] or None


def _is_local(operator: Any, args: Sequence[Any]) -> bool:
    """Say whether an operator on lists works number by number, on DTensors that are laid out alike."""
    single = getattr(torch.ops.aten, operator.__name__.partition(".")[0].removeprefix("_foreach_"), None)
    if not single or not any(torch.Tag.pointwise in getattr(single, each).tags for each in single.overloads()):
        return False
    lists = [each for each in args if isinstance(each, list) and each and isinstance(each[0], Tensor)]
    return all(
        all(isinstance(each, DTensor) for each in row)
        and len({(each.device_mesh, each.placements, each.shape) for each in row}) == 1
        and not any(each.is_partial() for each in row[0].placements)
        for row in zip(*lists, strict=False)
    )


def _run_on_parts(operator: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Run such an operator without DTensor, which works out every tensor's layout anew whenever a scalar changes."""
    parts = operator(
        *[list(map(compat.local_tensor, each)) if isinstance(each, list) else each for each in args], **kwargs
    )
    results = []
    for part, like in zip(parts or (), args[0], strict=False):  # `from_local` would move an offloaded part
        results.append(torch.empty_like(like, dtype=part.dtype))
        compat.set_local_tensor(results[-1], part)
    return results


def _write_back(written: Tensor) -> None:
    """Carry a write to a slice on to the tensor that it was cut from."""
    if origin := getattr(written, "origin", None):
        operator, (source, *rest), at, part = origin
        whole = source.full_tensor().detach().clone()
        tensors_in([operator(whole, *rest)])[at].copy_(part.full_tensor())
        _fill(source, whole)
        _write_back(source)
