"""Remember all that a block's forward can read, so that a second run sees the same and leaves no trace.

That is the attributes of its modules, its arguments, and the variables that its forwards and hooks name. They are
pickled, with references in place of tensors and of whatever is not plain data. The second run gets fresh copies, which
are dropped afterwards.
"""

from __future__ import annotations

import dis
import enum
import functools
import io
import pickle
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from attrs import frozen
from torch import Tensor, nn

from core._distributed.shards import Shards
from core._utils import compat
from core._utils.seeds import GENERATOR_TYPES

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_NEVER_COPIED = (type, nn.Module, enum.Enum, random.SystemRandom)
_DATA = (
    *(tuple, list, dict, set, frozenset, bytearray, deque, UserDict, UserList, SimpleNamespace),
    *(MethodType, functools.partial, numpy.ndarray, numpy.random.BitGenerator, *GENERATOR_TYPES),
)
# Every module has these containers, for its hooks and its members. Most are empty, and need not be pickled.
_CONTAINERS = {name: type(value) for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
# The copy of a larger buffer is dropped if the first run has not changed it. Finding that out waits for the device.
_SMALL_BYTES = 2**20


class _HeldTensor:
    """A tensor as it was before the first run: as a copy if the block may write to it, and else by its version."""

    def __init__(self, tensor: Tensor, is_state: bool, is_input: bool, is_sharded: bool) -> None:
        is_plain, self.needs_gradient = type(tensor) is Tensor, tensor.requires_grad
        # Without its graph: a module that keeps a result would otherwise chain the graphs of all steps together.
        self.tensor = tensor.detach() if tensor.grad_fn and (is_plain or not is_input) else tensor
        self._attributes = dict(vars(tensor)) if is_plain and not is_sharded else {}
        self._version = None if is_sharded or tensor.is_inference() else compat.version_of(tensor)
        is_dense = is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        may_change = is_dense and ((is_state and not self.needs_gradient) or tensor.numel() == 1)
        self._copy = tensor.detach().clone() if may_change else None

    def _has_new_version(self) -> bool:
        return self._version is not None and self._version != compat.version_of(self.tensor)

    def is_lost(self) -> bool:
        return self._copy is None and self._has_new_version()

    def drop_needless_copy(self) -> None:
        is_large = self._copy is not None and self._copy.nbytes > _SMALL_BYTES
        if is_large and not self._has_new_version() and self.tensor.equal(self._copy):  # type: ignore[arg-type]
            self._copy = None

    def revive(self, undo: ExitStack) -> Tensor:
        """Return the tensor for a second run."""
        tensor = self.tensor
        if self._copy is not None:
            tensor = self._copy.detach().requires_grad_(self.needs_gradient).clone()
        elif tensor.requires_grad != self.needs_gradient:  # it has been detached here, or frozen by the script
            undo.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_(self.needs_gradient)
        if self._attributes:
            vars(tensor).update(self._attributes)
        return tensor


@frozen
class _Variable:
    """A global variable, or one of a closure."""

    home: dict[str, Any] | CellType
    name: str = ""

    def get(self) -> Any:
        return self.home.cell_contents if isinstance(self.home, CellType) else self.home[self.name]

    def set(self, value: Any) -> None:
        if isinstance(self.home, CellType):
            self.home.cell_contents = value
        else:
            self.home[self.name] = value


class Moment:
    """The state before one call of a block. Objects and functions of the packages in `machinery` are not looked into.

    Attributes:
        tensors: Those that the block can reach.
    """

    def __init__(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        shards: Shards,
        machinery: Collection[str],
    ) -> None:
        self._shards, self._machinery = shards, machinery
        inputs = [*args, *kwargs.values()]
        roots = [block, *(each for each in inputs if isinstance(each, nn.Module))]
        self._modules = list({id(vars(module)): module for root in roots for module in root.modules()}.values())
        self._references: list[Any] = []
        self.tensors: list[_HeldTensor] = []
        numbers: dict[int, tuple[int, object]] = {}  # with the object, so that its id stays its own
        is_copied, is_state = functools.cache(self._is_copied), True

        def refer(value: Any) -> int | None:
            kind: Any = type(value)
            if kind in _ATOMS or is_copied(kind):
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(self._references), value
                if isinstance(value, Tensor):
                    is_input = any(value is each for each in inputs)
                    self.tensors.append(value := _HeldTensor(value, is_state, is_input, shards.is_sharded(value)))
                self._references.append(value)
                return len(self._references) - 1
            return numbers[id(value)][0]

        pickler = _Pickler(body := io.BytesIO(), refer)
        pickler.dump([_attributes(module) for module in self._modules])
        self._variables = self._find_variables([each for each in self._references if isinstance(each, FunctionType)])
        pickler.dump([variable.get() for variable in self._variables])
        is_state = False
        pickler.dump((args, kwargs))
        self._pickled = body.getvalue()

    def _is_open(self, package: str) -> bool:
        """Tell whether a module of Python's belongs to the script or to a model's library."""
        top = package.partition(".")[0]
        return top not in self._machinery and top not in sys.stdlib_module_names

    def _is_copied(self, kind: type) -> bool:
        if issubclass(kind, _NEVER_COPIED) or issubclass(kind, _DATA):
            return not issubclass(kind, _NEVER_COPIED)
        is_ours = any(base.__module__.partition(".")[0] in self._machinery for base in kind.__mro__)
        has_attributes = bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
        return has_attributes and not is_ours and self._is_open(kind.__module__)

    def _find_variables(self, hooks: Iterable[FunctionType]) -> list[_Variable]:
        """Find the variables of the hooks, of the forwards, and of the methods and neighbours that those call."""
        waiting: list[tuple[Any, type | None]] = [(hook, None) for hook in hooks]
        waiting += {type(module): (type(module).forward, type(module)) for module in self._modules}.values()
        seen: set[tuple[FunctionType, type | None]] = set()
        found: dict[tuple[int, str], _Variable] = {}
        while waiting:
            function, kind = waiting.pop()
            if not isinstance(function, FunctionType) or (function, kind) in seen:
                continue
            seen.add((function, kind))
            waiting.append((getattr(function, "__wrapped__", None), kind))
            if not self._is_open((home := function.__globals__).get("__name__", "")):
                continue
            global_names, attributes = _names_in(function.__code__)
            waiting += [
                (vars(base).get(name), kind) for base in _bases(kind) for name in attributes & vars(base).keys()
            ]
            cells = map(_Variable, function.__closure__ or ())
            for variable in (*cells, *(_Variable(home, name) for name in global_names if name in home)):
                with suppress(ValueError):  # a cell may be empty
                    if isinstance(value := variable.get(), FunctionType):
                        waiting += [(value, kind)] * (not variable.name or value.__globals__ is home)
                    elif not isinstance(value, type | ModuleType):
                        found[id(variable.home), variable.name] = variable
        return list(found.values())

    @contextmanager
    def restored(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Put copies of the old state in place for a while, and yield those of the arguments."""
        with ExitStack() as undo:
            references = [each.revive(undo) if isinstance(each, _HeldTensor) else each for each in self._references]
            unpickler = _Unpickler(io.BytesIO(self._pickled), references)
            for module, attributes in zip(self._modules, unpickler.load(), strict=True):
                now, parameters = dict(vars(module)), compat.own_parameters(module)
                undo.callback(_replace, vars(module), now)
                _replace(vars(module), {name: kind() for name, kind in _CONTAINERS.items()} | attributes)
                shown = (*parameters.values(), *compat.own_parameters(module).values())
                if any(each is not None and self._shards.is_sharded(each) for each in shown):
                    # The strategy decides when a module shows its shards, and when whole weights.
                    vars(module).update({name: value for name, value in now.items() if value is parameters})
            for variable, value in zip(self._variables, unpickler.load(), strict=True):
                with suppress(KeyError, ValueError):  # it may have been deleted since
                    undo.callback(variable.set, variable.get())
                variable.set(value)
            yield unpickler.load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], int | None]) -> None:
        self._refer = refer
        super().__init__(file)

    def persistent_id(self, value: Any) -> int | None:
        return self._refer(value)

    def reducer_override(self, value: Any) -> Any:
        """Keep a bound method's own function. Its name, by which pickle would find it, may stand for another."""
        return (MethodType, (value.__func__, value.__self__)) if type(value) is MethodType else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, references: list[Any]) -> None:
        self._references = references
        super().__init__(file)

    def persistent_load(self, number: int) -> Any:
        return self._references[number]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _CONTAINERS or value}


def _replace(attributes: dict[str, Any], new: Mapping[str, Any]) -> None:
    attributes.update(new)
    for name in attributes.keys() - new.keys():
        del attributes[name]


def _bases(kind: type | None) -> list[type]:
    return [base for base in kind.__mro__ if base not in nn.Module.__mro__] if kind else []


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the global variables that some code uses, and all of its names, which include those of attributes."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    return own.union(*(each[0] for each in inner)), frozenset(code.co_names).union(*(each[1] for each in inner))
