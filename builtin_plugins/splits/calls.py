"""One call of a torch function on split tensors, and the rule that most of the others are cases of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from builtin_plugins.splits import SplittingAxis, cuts
from builtin_plugins.splits.cuts import Cut
from builtin_plugins.splits.split import Split, conform, cuts_of, wrap

Labels = Sequence[Hashable]  # a name for each dimension, as in einsum

_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")}
_AUGMENTED |= {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"}


class Unfit(Exception):
    """A rule cannot run on the parts along an axis, or with `None` along any. It has changed nothing."""

    def __init__(self, axis: SplittingAxis | None = None) -> None:
        self.axis = axis


class Call:
    """A function and its arguments.

    Attributes:
        name: The function's name, without the underscores at its ends.
        tensors: The tensors among the arguments, which nest one level deep.
        written: The one that it writes to, if its name or its arguments say so.
    """

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        full = getattr(function, "__name__", "").partition(".")[0]
        self.name, self.tensors = full.strip("_"), tensors_in([*args, *kwargs.values()])
        in_place = (full.endswith("_") and not full.endswith("__")) or full in _AUGMENTED or kwargs.get("inplace")
        self.written = self.tensors[0] if in_place and self.tensors else None

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        """Return an argument, whether it was given by position or by one of these names."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def dims(self, position: int, default: int | None = None) -> list[int]:
        """Return the argument `dim` as a list. Without one, that is all dimensions."""
        given, count = self.get(position, "dim", "axis", "dims", default=default), self.tensors[0].dim()
        dims = [given] if isinstance(given, int) else given or range(count)
        if not all(type(dim) is int and -count <= dim < count for dim in dims):
            raise Unfit
        return [dim % count for dim in dims]

    def on(self, tensors: Iterable[Tensor]) -> Call:
        """Return the same call with other tensors."""
        return Call(self.function, *self._replaced(tensors))

    def run(self, tensors: Iterable[Tensor]) -> Any:
        args, kwargs = self._replaced(tensors)
        return self.function(*args, **kwargs)

    def _replaced(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        others = iter(tensors)

        def replace(value: Any) -> Any:
            if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
                items = [next(others) if isinstance(each, Tensor) else each for each in value]
                return items if isinstance(value, list) else tuple(items)
            return next(others) if isinstance(value, Tensor) else value

        return tuple(map(replace, self.args)), {name: replace(value) for name, value in self.kwargs.items()}


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enter a rule for the functions and methods with these names."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (inner for each in values for inner in (each if isinstance(each, list | tuple) else (each,)))
    return [each for each in flat if isinstance(each, Tensor)]


def map_results(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    """Change a function's result, which is a tensor or a sequence of them, such as values and indices."""
    if isinstance(result, list | tuple) and result and all(isinstance(each, Tensor) for each in result):
        return type(result)(list(map(function, result)))
    return function(result) if isinstance(result, Tensor) else result


def from_the_end(tensor: Tensor) -> Labels:
    """Label the dimensions as broadcasting lines them up."""
    return range(-tensor.dim(), 0)


def by_labels(
    call: Call,
    labels: Sequence[Labels],
    result: Labels | Callable[[Tensor], Labels],
    whole: Collection[Hashable] = (),
    adds_up: bool = False,
) -> Any:
    """Run a function that treats each index of the split dimensions alone. The first split operand says how to split.

    Args:
        call: The call.
        labels: For each of its tensors, in order.
        result: The labels of each result, or a function from a result to them.
        whole: The labels along which the function needs all indices.
        adds_up: The function is a sum over the labels that its result lacks.
    """
    if len(labels) != len(call.tensors):
        raise Unfit
    chosen: dict[Hashable, Cut] = {}
    for tensor, names in zip(call.tensors, labels, strict=True):
        if len(names) != tensor.dim():
            raise Unfit
        for cut in cuts_of(tensor):
            if all(cut.axis is not each.axis for each in chosen.values()):
                if (label := names[cut.dim]) in whole or label in chosen:
                    raise Unfit(cut.axis)
                chosen[label] = cut
    wanted = [_cuts_for(tensor, names, chosen) for tensor, names in zip(call.tensors, labels, strict=True)]
    if call.written is not None and (set(wanted[0]) != set(cuts_of(call.written)) or len(wanted[0]) < len(chosen)):
        raise Unfit
    axes = [cut.axis for cut in chosen.values()]
    summed = [] if callable(result) else [cut.axis for label, cut in chosen.items() if label not in result]
    if summed and not adds_up:
        raise Unfit(summed[0])
    output = call.run([conform(tensor, own, axes) for tensor, own in zip(call.tensors, wanted, strict=True)])
    if isinstance(call.written, Split):
        call.written.note_write()
        return call.written

    def as_whole(part: Tensor) -> Tensor:
        names = result(part) if callable(result) else result
        for axis in summed:
            part = cuts.add_up(part, axis)
        own, first = [cut.moved(names.index(label)) for label, cut in chosen.items() if label in names], call.tensors[0]
        if summed or not isinstance(first, Split) or part.untyped_storage() is not first.to_local().untyped_storage():
            return wrap(part, own)
        if part is first.to_local():
            return first
        strides = dict(zip(labels[0], first.stride(), strict=True))
        first.note_view(
            view := wrap(part, own, [strides[label] for label in names] if set(names) <= set(strides) else None)
        )
        return view

    return map_results(as_whole, output)


def _cuts_for(tensor: Tensor, names: Labels, chosen: dict[Hashable, Cut]) -> list[Cut]:
    found = []
    for label, cut in chosen.items():
        if label in names and ((size := tensor.size(dim := names.index(label))) != 1 or cut.size == 1):
            if size != cut.size or names.count(label) > 1:
                raise Unfit(cut.axis)
            found.append(cut if cut.dim == dim else cut.moved(dim))
    return found
