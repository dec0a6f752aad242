"""Activations that the ranks along an axis hold between them. The axes `tensor` and `context` both stand on this.

A `Split` has the shape that the tensor has in one process, so a model's code needs no change. A function with a rule
runs on each rank's part. Any other gets the gathered tensor, which is slow and never wrong. The tensor itself carries
the rules, so they also hold when a checkpoint runs a part of the code again.

`cuts.py` describes the parts and moves them, `split.py` has the tensor, and `dispatch.py` takes each call to its rule
in `rules.py`, `shapes.py`, `losses.py` or `attention.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import core

if TYPE_CHECKING:
    from torch.nn import Module


class SplittingAxis(core.Axis):
    """An axis whose ranks split activations.

    Attributes:
        paths: The path of each module of the models that it has changed, for messages.
        reported: The messages about gathered tensors that have been logged.
        depth: How many calls are running that all its ranks are known to make.
    """

    def __init__(self) -> None:
        self.paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self.reported: set[str] = set()
        self.depth, self.has_warned = 0, False

    def note_paths(self, model: Module) -> None:
        if model not in self.paths:
            self.paths.update({module: path or type(model).__name__ for path, module in model.named_modules()})

    @contextmanager
    def together(self) -> Iterator[None]:
        """Spare the exchanges inside the check that all ranks have come to them."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @property
    def gradient_scale(self) -> int:
        """The factor between the gradient that a rank holds for its part, and the true one.

        The weights' gradients have to be added up over the parts. Where the strategy averages them along the axis, this
        factor makes that a sum, with no exchange of ours. The gradient of a whole tensor is always the true one.
        """
        return self.size if self.shards_weights else 1
