"""From settings to ranks that have found each other and agree."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any

from core._contracts.config import Launch, resolve
from core._contracts.environment import Environment
from core._contracts.errors import CoreError, LostPeerError, log, warn
from core._distributed.communicator import Communicator
from core._distributed.debug import CheckedCommunicator
from core._distributed.failures import explain, latest_strategy
from core._distributed.layout import Groups
from core._distributed.objects import gather_objects
from core._plugins.selection import Selection


def select(arguments: Mapping[str, Any]) -> tuple[Selection, list[str]]:
    """Choose the plugins, and refuse what cannot work, before any device starts. Also returns the warnings."""
    launch = Launch.read(os.environ)
    selection = Selection(resolve(arguments, os.environ, launch), os.environ).choose()
    if launch:
        selection.check_launch(launch)
    else:
        selection.check_not_alone()
    selection.strategy.needs_launch_variables = not launch or launch.accelerator != selection.accelerator.name
    notices = [*selection.warnings(), *selection.check_options()]
    return selection, [notice for notice in notices if not launch or notice not in launch.warned]


def start(selection: Selection, notices: list[str]) -> Groups:
    strategy, config = selection.strategy, selection.config
    _check_places(selection.environment)
    for kind, ranking in selection.rankings.items():
        for each in ranking.chosen:
            log("Chose the %s %r of plugin %s: %s", kind, each.name, each.plugin, each.answer.reason)
    latest_strategy.set(weakref.ref(strategy))
    try:
        strategy.setup()
    except Exception as error:
        if (meaning := explain(error)) and not isinstance(meaning, LostPeerError):
            raise meaning from error
        raise
    try:
        if selection.environment.local_rank == 0:
            for notice in notices:
                warn(notice)
        selection.precision.check(strategy.device)
        comm = Communicator(strategy)
        log("Rank %d of %d runs on %s at precision %s", comm.rank, comm.world_size, comm.device, config.precision)
        choices = {"accelerator": selection.accelerator.name, "strategy": strategy.name}
        shared = ("mesh", "precision", "seed", "debug", "exact", "recompute", "offload")
        choices |= {name: getattr(config, name) for name in shared}
        _compare(gather_objects(comm, choices))
        return Groups(CheckedCommunicator(comm) if config.debug and comm.world_size > 1 else comm)
    except BaseException:
        strategy.teardown()
        raise


def _check_places(environment: Environment) -> None:
    for names in (("global_rank", "world_size"), ("local_rank", "local_world_size")):
        rank, size = (getattr(environment, name) for name in names)
        if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
            raise CoreError(
                f"The environment {environment.name!r} has {names[0]}={rank!r} and {names[1]}={size!r}. "
                "Its plugin has to give an int from 0 to below that size, which is an int too."
            )


def _compare(choices: list[dict[str, Any]]) -> None:
    for name, first in choices[0].items():
        for rank, choice in enumerate(choices):
            if choice[name] != first:
                cure = "Each rank derives its own stream from one seed" if name == "seed" else "See `core list-plugins`"
                raise CoreError(
                    f"The ranks differ: rank 0 has {name}={first!r}, and rank {rank} has {name}={choice[name]!r}. "
                    f"Give all of them the same. {cure}."
                )
