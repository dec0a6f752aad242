"""The small values that pass between `core` and its plugins."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from attrs import field, frozen, validators

from core._contracts.errors import RankError


def _name(value: str) -> str:
    if not isinstance(value, str) or value.strip().lower() in ("", "auto"):
        raise ValueError(f"a name must be a string other than '' and 'auto', not {value!r}")
    return value.strip().lower()


def _numbers(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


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
        stop: For an environment: this process was started as one of several, and would train alone. The job stops with
            `reason`, unless another environment finds the others or the user has named one.
    """

    name: str = field(converter=_name)
    reason: str = field(validator=validators.instance_of(str))
    warn: bool = field(default=False, validator=validators.instance_of(bool))
    stop: bool = field(default=False, validator=validators.instance_of(bool))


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


@frozen(kw_only=True)
class Layout:
    """How a strategy divides the work among the ranks. `data` and `model` hold a number for each global rank.

    Gradients are averaged over the ranks that train one model and read different data. Four ranks of `ddp` have
    `data=(0, 1, 2, 3), model=(0, 0, 0, 0)`. With a tensor axis of 2, `data` is `(0, 0, 1, 1)`. Under local SGD,
    `model` is `(0, 1, 2, 3)`.

    Attributes:
        data: Which part of each global batch a rank reads. Ranks with one number also share their random stream.
        model: Ranks with one number hold copies or shards of one set of weights, which the runtime keeps equal.
            Between different numbers a step exchanges nothing, and a checkpoint holds the weights of each.
        batches_per_rank: How many times `batch_size` a rank reads, if it drives several replicas.
    """

    data: tuple[int, ...] = field(converter=_numbers)
    model: tuple[int, ...] = field(converter=_numbers)
    batches_per_rank: int = field(default=1, validator=[validators.instance_of(int), validators.gt(0)])
