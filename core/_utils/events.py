"""The moments of a training loop at which exact mode, `core verify` and the comparison of ranks listen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from attrs import field, fields, frozen
from torch import Tensor, nn
from torch.optim import Optimizer

P = ParamSpec("P")


class Event(list[Callable[P, object]], Generic[P]):
    """A list of listeners. Calling it calls each of them, in the order in which they were appended."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self:
            listener(*args, **kwargs)


@frozen
class FetchedBatch:
    """A batch that a prepared loader hands to the script.

    Attributes:
        content: This rank's part of it.
        sizes: How many samples each rank has. It has one entry if the ranks do not split the batch.
        of_pass: Stands for the iteration over the loader.
        source: The seed of the loader's order, and the epoch.
        start: Where in that epoch the global batch begins.
    """

    content: Any
    sizes: tuple[int, ...]
    of_pass: object
    source: tuple[int, int]
    start: int


@frozen
class Events:
    """The events of one runtime.

    Attributes:
        placing: A model, or a layer that has been put into one, is about to be moved and sharded.
        registered: The runtime has put its hooks on an optimizer.
        batch_fetched: A prepared loader is about to yield a batch.
        pass_ended: An iteration over a prepared loader is over. The flag says whether it reached the loader's end.
        ranks_meet: All ranks begin to evaluate on a loader that they share, or reach the end of such a loader.
        calling: A prepared model is about to be called.
        called: A prepared model has been called, with these inputs and this result.
        zeroed: `zero_grad` of a prepared model has run.
        backward: `rt.backward` is about to run on this loss.
        stepping: An optimizer is about to step. The flag says whether the ranks compare themselves at this step.
        stepped: That step has been made, or skipped.
        saving: A checkpoint with these optimizers is about to be written. The flag says whether a step is under way.
    """

    placing: Event[[nn.Module]] = field(factory=Event)
    registered: Event[[Optimizer]] = field(factory=Event)
    batch_fetched: Event[[FetchedBatch]] = field(factory=Event)
    pass_ended: Event[[object, bool]] = field(factory=Event)
    ranks_meet: Event[[]] = field(factory=Event)
    calling: Event[[nn.Module]] = field(factory=Event)
    called: Event[[Any, Any]] = field(factory=Event)
    zeroed: Event[[nn.Module]] = field(factory=Event)
    backward: Event[[Tensor]] = field(factory=Event)
    stepping: Event[[Optimizer, bool]] = field(factory=Event)
    stepped: Event[[Optimizer, bool]] = field(factory=Event)
    saving: Event[[list[Optimizer], bool]] = field(factory=Event)

    def clear(self) -> None:
        """Drop all listeners, since models and loaders can outlive their runtime."""
        for each in fields(Events):
            getattr(self, each.name).clear()
