"""Random draws of the script's own, outside the calls of its models, such as a diffusion loop's noise.

The ranks draw as they always do, and keep the numbers. The reference gets those in place of its own, joined along the
dimension in which its draw is as long as theirs together. So nothing has to guess where the samples lie.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from attrs import define, field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core._contracts.errors import PACKAGE_FOLDER
from core._distributed.debug import users_line
from core._distributed.shards import window
from core._utils import compat
from core._verify.evidence import on_host

_MAY_DRAW = re.compile(
    "rand|normal|uniform|bernoulli|dropout|exponential|nomial|poisson|gumbel|gamma|dirichlet|cauchy|geometric"
)
# The functions whose gradient jumps, so that rounding can change it by much.
_JUMPS = re.compile(
    r".*(relu|pool\dd_with_indices|max_pool|threshold|hard|clamp|clip|l1_loss|margin|hinge|grid_sample).*"
    r"|_*(abs|a?max|a?min|maximum|minimum|topk|sort|where|[gl][te]|sign|round|floor|selu)_*"
)
# Exact mode covers what is drawn under these: in a model's call, in a prepared loader and in `prepare`.
_COVERED = tuple(os.path.join(PACKAGE_FOLDER, name, "") for name in ("_exact", "_data", "_model"))
_MOST_BYTES = 2**28  # that a rank keeps for one line between two messages, as an evaluation may draw without end

Draw = dict[str, Any]  # its `values`, and whether it `is_filler` and `is_broadcast`
Handler = Callable[[str, str, Tensor], None]  # takes the script's line, the operator's name, and the numbers


class Functions(TorchFunctionMode):
    """Shows `handle` the script's own draws, once `is_on` is set.

    Attributes:
        jumps: How many numbers have passed a ReLU or another function whose gradient jumps.
    """

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle, self._process, self.is_on, self.jumps = handle, os.getpid(), False, 0
        self._run_drawing = torch.compiler.disable(self._drawing)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self.is_on and not torch.compiler.is_compiling():
            may_draw, jumps = _kind_of(getattr(function, "__name__", ""))
            if may_draw:
                return self._run_drawing(function, args, kwargs or {})
            if jumps and torch.is_grad_enabled():
                self.jumps += max((each.numel() for each in args if _is_trained(each)), default=0)
        return function(*args, **(kwargs or {}))

    def _drawing(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fills_weight = isinstance(args[0] if args else kwargs.get("tensor"), nn.Parameter)
        if fills_weight or os.getpid() != self._process or _is_covered():
            return function(*args, **kwargs)
        # A function that fetches batches may serve the evaluation too, which the ranks need not share out.
        with _Operators(self._handle, users_line() + ("" if torch.is_grad_enabled() else " (under no_grad)")):
            return function(*args, **kwargs)


@functools.cache
def _kind_of(name: str) -> tuple[bool, bool]:
    return bool(_MAY_DRAW.search(name)), bool(_JUMPS.fullmatch(name))


def _is_trained(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_covered() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_COVERED):
        frame = frame.f_back
    return frame is not None


class _Operators(compat.TorchDispatchMode):
    def __init__(self, handle: Handler, line: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle, self._line = handle, line

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            name = compat.operator_name(operator)
            values = result[1] if name == "native_dropout" else result  # the CPU draws only the mask
            if isinstance(values, Tensor) and not (values.is_meta or hasattr(values, "full_tensor")):
                self._handle(self._line, name, values)
        return result


@define
class Recording:
    """Holds what a rank has drawn since the last message, by line."""

    _draws: dict[str, list[Draw]] = field(factory=dict)
    _unused: list[Draw] = field(factory=list)  # no backward has followed these yet

    def add(self, line: str, values: Tensor, is_filler: bool) -> None:
        if len(draws := self._draws.setdefault(line, [])) * values.numel() * values.element_size() < _MOST_BYTES:
            draws.append({"values": values.detach().clone(), "is_filler": is_filler, "is_broadcast": False})
            self._unused.append(draws[-1])

    def note_broadcast(self) -> None:
        """Note that the script may be giving all ranks the numbers of one."""
        for draw in self._unused:
            draw["is_broadcast"] = True

    def note_backward(self) -> None:
        self._unused = []

    def take(self) -> dict[str, list[Draw]]:
        draws, self._draws, self._unused = self._draws, {}, []
        return {line: [{**each, "values": on_host(each["values"])} for each in draws[line]] for line in draws}


@define
class Replay:
    """Gives the reference what the data ranks have drawn.

    Attributes:
        joined: The lines of this step whose draws were joined, in rank order.
        apart: Those at which the ranks drew different numbers that are no parts of the reference's draw.
    """

    joined: list[str] = field(factory=list)
    apart: list[str] = field(factory=list)
    _queues: dict[str, list[deque[Draw]]] = field(factory=dict)
    _waiting: dict[str, list[Tensor]] = field(factory=dict)  # the other ranks' draws, where they come in turn

    def load(self, ranks: Sequence[Mapping[str, list[Draw]]]) -> None:
        self._queues = {line: [deque(rank.get(line, ())) for rank in ranks] for line in set().union(*ranks)}

    def fill(self, line: str, operator: str, ours: Tensor, in_turn: bool) -> None:
        """Put the ranks' numbers into a draw of the reference's.

        With `in_turn`, draws of the ranks' own size are handed out one after another. One process then gets the
        batches of all ranks from a script that accumulates more of them when it has fewer ranks.
        """
        if (waiting := self._waiting.get(line)) and waiting[0].shape == ours.shape:
            ours.copy_(waiting.pop(0))
            return
        draws = [queue.popleft() for queue in self._queues.get(line, ()) if queue]
        if not (parts := [each["values"] for each in draws if not each["is_filler"]]):
            return
        if all(each.shape == ours.shape for each in parts):
            ours.copy_(parts[0])
            if not draws[0]["is_broadcast"] and not all(torch.equal(each, parts[0]) for each in parts):
                self.apart.append(line)
                self._waiting[line] = parts[1:] if in_turn else []
        elif operator != "randperm" and _join(parts, ours):
            self.joined.append(line)
        else:
            self.apart.append(line)


def _join(parts: Sequence[Tensor], whole: Tensor) -> bool:
    """Lay the parts end to end in `whole`, if they fit. In the other dimensions they may have less padding."""
    if any(part.dim() != whole.dim() or any(map(int.__gt__, part.shape, whole.shape)) for part in parts):
        return False
    for dim, size in enumerate(whole.shape):
        if sum(part.shape[dim] for part in parts) == size:
            start = [0] * whole.dim()
            for part in parts:
                window(whole, start, part.shape).copy_(part)
                start[dim] += part.shape[dim]
            return True
    return False
