"""Say, once for each cause, what `exact` cannot make the same on every layout."""

from __future__ import annotations

import re
import sys
from types import FrameType

from torch import nn

from core._contracts.errors import warn
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._utils.seeds import derive

BY_SAMPLE = (
    "Give the model the batch as the loader yields it, and draw in a shape that keeps the batch as a dimension, as "
    "torch.rand_like(x) does."
)


def running_module(model: nn.Module) -> nn.Module:
    """The innermost module whose method is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), nn.Module):
            return found
        frame = frame.f_back
    return model


def name_of(module: nn.Module, model: nn.Module) -> str:
    path = next((path for path, each in model.named_modules() if vars(each) is vars(module)), "")
    return f"{type(model).__name__}.{path} ({type(module).__name__})" if path else type(module).__name__


class Notices:
    """Rank 0 speaks at once. What only the others have met waits until the ranks next compare themselves.

    Attributes:
        told: The messages so far.
    """

    def __init__(self, comm: Communicator, matters: bool) -> None:
        """Nothing `matters` where one rank reads the whole batch."""
        self._comm, self._matters = comm, matters
        self._by_cause: dict[str, str] = {}
        self._draws: dict[str, int] = {}
        self.told: list[str] = []

    def tell(self, fact: str, cure: str) -> None:
        self._add(f"{fact}, so despite exact=True the result depends on the number of ranks. {cure}")

    def _add(self, message: str) -> None:
        """The layers of a stack count as one cause."""
        if self._matters and (cause := re.sub(r"\.\d+(?=\.)", "", message)) not in self._by_cause:
            self._by_cause[cause] = message
            self.told.append(message)
            if self._comm.is_global_zero:
                warn(message)

    def note_draws(self, model: str, draws: object) -> None:
        """Something about a training call that has to be equal on all ranks."""
        self._draws[model] = derive(self._draws.get(model), draws)

    def compare(self) -> None:
        """It is a collective."""
        draws, self._draws = self._draws, {}
        rows = gather_objects(self._comm, (self.told, draws))
        for message in (each for told, _ in rows for each in told):
            self._add(message)
        names = {name for _, theirs in rows for name in theirs}
        for name in sorted(names) if not self.told else ():
            if len({theirs.get(name) for _, theirs in rows}) > 1:
                self.tell(
                    f"The ranks have made different random draws in {name}",
                    "Let every rank call it equally often, on a batch of a prepared loader or on equally many samples, "
                    "and keep random layers out of branches that depend on the data.",
                )
