"""Take each call on a split tensor to its rule, or gather the tensor for it. Importing this makes `Split` work."""

from __future__ import annotations

import logging
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

import core
from builtin_plugins import compat
from builtin_plugins.splits import SplittingAxis, attention, losses, shapes  # noqa: F401
from builtin_plugins.splits.calls import RULES, Call, Unfit, map_results, tensors_in
from builtin_plugins.splits.cuts import Cut
from builtin_plugins.splits.rules import is_pointwise, pointwise, stand_in
from builtin_plugins.splits.split import Split, conform, cuts_of, gradient_of_part, recut

# These concern the wrapper itself, as do the names that begin with `is_`.
_OWN = {"__get__", "__set__", "__delete__", "__len__", "__hash__", "requires_grad_", "detach_", "untyped_storage"}
_OWN |= {"dim", "ndimension", "size", "numel", "nelement", "stride", "element_size", "storage_offset", "get_device"}
_OWN |= {"result_type", "_is_view", "register_post_accumulate_grad_hook"}
_READ_NUMBERS = {"is_nonzero", "H", "mH", "real", "imag"}
# These take only the shape, the dtype or the device of their second tensor.
_LIKE_ANOTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_LEAST_BYTES_FOR_WARNING = 2**20


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    subject = function.__self__.__name__ if name == "__get__" else name
    if (name in _OWN or name.startswith("is_")) and subject not in _READ_NUMBERS:
        with compat.without_subclasses():
            return function(*args, **kwargs)
    if function in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
        return _differentiate(function, args, dict(kwargs))
    call = Call(function, args, kwargs)
    if call.name in _LIKE_ANOTHER or (call.name.partition("_")[0] == "new" and not _is_buffer(call)):
        kept = int(call.name in _LIKE_ANOTHER)
        call = call.on(
            [*call.tensors[:kept], *(stand_in(each) if cuts_of(each) else each for each in call.tensors[kept:])]
        )
        if not any(map(cuts_of, call.tensors)):
            return call.run(call.tensors)
        if call.name in ("to", "type_as") and len(call.tensors) > 1:
            call = Call(Tensor.to, (call.tensors[0], call.tensors[1].device, call.tensors[1].dtype), {})
    return _by_rule(call)


def _is_buffer(call: Call) -> bool:
    is_method = call.function in (Tensor.new_empty, Tensor.new_zeros)
    return is_method and len(call.tensors) == 1 and all(0 not in cut.lengths for cut in cuts_of(call.tensors[0]))


def _by_rule(call: Call) -> Any:
    """Try the rule, and gather along one axis after another until it fits."""
    # An operator that autograd or compiled code calls may have other arguments than the function of its name.
    is_function = not hasattr(call.function, "overloadpacket") or call.name in ("detach", "view", "alias")
    known = RULES.get(call.name) if is_function else None
    rule = known or (pointwise if is_pointwise(call.name) and (is_function or call.name not in RULES) else None)
    held = [cut for tensor in call.tensors for cut in cuts_of(tensor)]
    if not held:  # they lie deeper in the arguments
        args, kwargs = compat.tree_map_only(Split, Split.full_tensor, (call.args, call.kwargs))
        return call.function(*args, **kwargs)
    # No rule has to reckon with a rank whose part is empty.
    if call.name != "detach" and any(0 in cut.lengths for cut in held):
        return _gathered(call, lambda cut: 0 in cut.lengths)
    try:
        if rule and call.kwargs.get("out") is None:
            return rule(call)
        axis = None
    except Unfit as unfit:
        axis = unfit.axis
    return _gathered(call, lambda cut: axis is None or cut.axis is axis)


def _gathered(call: Call, is_gathered: Any) -> Any:
    """Run a function on copies that lack some cuts, and carry its writes and its views back to the originals."""
    copies: dict[int, Tensor] = {}
    for tensor in call.tensors:
        if id(tensor) not in copies:
            copies[id(tensor)] = recut(tensor, [cut for cut in cuts_of(tensor) if not is_gathered(cut)])
    pairs = [(tensor, copies[id(tensor)]) for tensor in {id(each): each for each in call.tensors}.values()]
    changed = [(old, new, compat.version_of(new)) for old, new in pairs if isinstance(old, Split) and new is not old]
    source = max((old for old, _, _ in changed), key=Tensor.numel)
    _report(call.name, source, next(filter(is_gathered, source.cuts)))
    result = call.run(copies[id(each)] for each in call.tensors)
    # A collective leaves no trace of its write.
    may_write = str(getattr(call.function, "__module__", "")).startswith("torch.distributed")
    outputs = [call.written, *tensors_in([call.kwargs.get("out")])]
    for old, new, version in changed:
        if may_write or compat.version_of(new) != version or any(old is each for each in outputs):
            _write_back(old, new, call.name)

    def restored(output: Tensor) -> Tensor:
        if output.layout is not torch.strided:
            return output
        for old, new, _ in changed:
            if call.name in _MAY_COPY and not _is_view_in_one_process(call, old):
                break
            if output is new and call.name != "cpu":
                return old
            if _memory(output) is _memory(new):
                old.note_view(output)
                return output
        # The ranks go on with their parts, so that one unknown function does not make all that follows whole.
        is_alike = (
            output.shape == source.shape
            and output.device == source.device
            and not any(output is each for each in call.tensors)
        )
        is_fresh = is_alike and all(_memory(output) is not _memory(each) for each in call.tensors)
        return recut(output, source.cuts) if is_fresh and all(0 not in cut.lengths for cut in source.cuts) else output

    return map_results(restored, result)


def _is_view_in_one_process(call: Call, source: Tensor) -> bool:
    """Ask the whole tensor's strides, which a gathered copy does not have."""
    blank = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")
    return bool(call.run([blank, *call.tensors[1:]]).untyped_storage() is blank.untyped_storage())


def _write_back(original: Split, copy: Tensor, name: str) -> None:
    if copy.shape != original.shape or name in ("t", "transpose", "as_strided", "set", "swapaxes", "swapdims"):
        raise core.CoreError(
            f"{name}_ changes the shape of a tensor in place, and this one is split along the mesh's "
            f"{original.cuts[0].axis.name} axis. Use {name}, which returns a new tensor."
        )
    original.to_local().copy_(conform(copy, original.cuts))
    original.note_write()


def _memory(tensor: Tensor) -> Any:
    return (tensor.to_local() if isinstance(tensor, Split) else tensor).untyped_storage()


def _report(name: str, tensor: Split, cut: Cut) -> None:
    """Log each place at which a tensor is gathered. Warn of the first one that the backward keeps a large one for."""
    axis, (origin, usual) = cut.axis, cut.origin
    fact = f"{name} in {_running_layer(axis)} gets a tensor that is split along the {axis.name} axis since {origin}"
    if fact not in axis.reported:
        axis.reported.add(fact)
        logging.getLogger("core").info("%s, which is gathered for it", fact)
    is_large = tensor.nbytes >= _LEAST_BYTES_FOR_WARNING and 4 * tensor.numel() >= usual
    if is_large and tensor.requires_grad and torch.is_grad_enabled() and not axis.has_warned:
        axis.has_warned = True
        if not axis.strategy.config.exact:
            axis.warn(
                f"{fact}, and cannot work on its parts. So each rank gathers all {tensor.nbytes / 2**20:.0f} MiB of "
                "it, and the axis saves less memory and time. The result is right. With recompute, such tensors are "
                "not kept for the backward. The logger 'core' lists all of these places at the level INFO."
            )


def _running_layer(axis: SplittingAxis) -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(module := frame.f_locals.get("self"), nn.Module) and module in axis.paths:
            return axis.paths[module]
        frame = frame.f_back
    return "the script"


def _differentiate(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `backward` or `grad` on the parts."""
    name = {torch.autograd.grad: "grad_outputs", Tensor.backward: "gradient"}.get(function, "grad_tensors")
    outputs, given = _listed(args[0]), kwargs.pop(name, None)
    gradients = [
        gradient if gradient is None else gradient_of_part(gradient, cuts_of(output))
        for output, gradient in zip(outputs, _listed(given) or [None] * len(outputs), strict=True)
    ]
    if any(cuts_of(output) and gradient is None for output, gradient in zip(outputs, gradients, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    outputs = [each.to_local() if isinstance(each, Split) else each for each in outputs]
    inputs = _listed(args[1] if len(args) > 1 else kwargs.pop("inputs", None))
    targets = [_target(each) for each in inputs]
    if function is not torch.autograd.grad:
        for each in (each for each in inputs if isinstance(each, Split)):
            each.to_local().retain_grad()
        return torch.autograd.backward(outputs, gradients, inputs=targets or None, **kwargs)
    found = torch.autograd.grad(outputs, targets, gradients, **kwargs)
    return tuple(
        each.gradient_from(gradient)
        if isinstance(each, Split) and type(target) is type(gradient) is Tensor
        else gradient
        for each, target, gradient in zip(inputs, targets, found, strict=True)
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _target(tensor: Any) -> Any:
    if not isinstance(tensor, Split):
        return tensor
    if tensor.in_graph() is not tensor or not tensor.requires_grad:
        return tensor.to_local()
    return GradientEdge(*tensor.to_local().grad_fn.next_functions[0])  # type: ignore[union-attr]


Split.run = staticmethod(run)
