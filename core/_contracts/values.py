"""The small values that pass between `core` and its plugins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import field, frozen, validators

from core._contracts.errors import RankError


def _name(value: str) -> str:
    if not isinstance(value, str) or value.strip().lower() in ("", "auto"):
        raise ValueError(f"a name must be a string other than '' and 'auto', not {value!r}")
    return value.strip().lower()


@frozen
class Offer:
    """A plugin's "I can".

    Attributes:
        name: What users ask for. Case and surrounding blanks are ignored.
        priority: The highest wins. A negative one is chosen only by name.
        build: Makes the object, from no arguments. It runs only for the winner, and its failure stops the run.
        reason: What the plugin found, for `core list-plugins`.
    """

    name: str = field(converter=_name)
    priority: int = field(validator=validators.instance_of(int))
    build: Callable[[], Any] = field(validator=validators.is_callable())
    reason: str = field(default="", validator=validators.instance_of(str))


@frozen
class Decline:
    """A plugin's "I cannot".

    Attributes:
        name: What it would have offered.
        reason: Why not, and what would cure it.
        warn: Tell the user unasked. For hardware that is present but unusable.
    """

    name: str = field(converter=_name)
    reason: str = field(validator=validators.instance_of(str))
    warn: bool = field(default=False, validator=validators.instance_of(bool))


@frozen
class StepResult:
    """What an optimizer step did.

    Attributes:
        loss: What `optimizer.step` returned: the closure's loss as the mean over all ranks, or `None`.
        skipped: The gradients overflowed under loss scaling, so the weights were left alone on every rank.
    """

    loss: Any = None
    skipped: bool = field(default=False, validator=validators.instance_of(bool))


@frozen
class Group:
    """Some of the ranks, from `Runtime.new_group`.

    Attributes:
        ranks: The members' global ranks, in rising order.
        handle: Whatever the strategy's `new_group` returned.
    """

    ranks: tuple[int, ...]
    handle: Any = field(default=None, eq=False, repr=False)


@frozen(kw_only=True)
class Job:
    """What `Strategy.launch` has to start. It can be pickled.

    The last four are `None` or 0 unless the strategy names them in `launch_options`.

    Attributes:
        run: Call it once in each rank, with the global rank. It returns that rank's exit code.
        explain: From a failed rank and its exit code to the first cause on this machine. Each call starts afresh.
        is_stopping: Whether a signal has told the job to stop, so that it must not be restarted.
        nodes: The least and the most machines.
        rendezvous: The host and the port where their launchers meet.
        max_restarts: How often to start all ranks again after a failure.
        log_dir: The folder for each rank's output, in `rank-N.log`.
    """

    run: Callable[[int], int]
    explain: Callable[[int, int], RankError]
    is_stopping: Callable[[], bool]
    nodes: tuple[int, int] | None = None
    rendezvous: tuple[str, int] | None = None
    max_restarts: int = 0
    log_dir: str | None = None
