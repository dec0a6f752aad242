"""Find where a rank's thread is, decide whether the ranks hang, and word the reports."""

from __future__ import annotations

import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping, Sequence

from attrs import frozen

import core

_FRAMES = 8
_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py")
_SILENT = "  It does not answer: it is stopped or lost, or is in a call that holds the GIL."


@frozen
class Answer:
    """A rank's reply to a roll call.

    Attributes:
        calls: How many collectives it has begun, by group.
        idle_seconds: The time since that last changed.
        is_in_collective: Whether it is blocked in one.
        stack: The user's part of its stack.
        has_closed: Whether it has closed its runtime.
    """

    calls: Mapping[str, int]
    idle_seconds: float
    is_in_collective: bool
    stack: str
    has_closed: bool


def locate_thread(thread: int) -> tuple[bool, str]:
    """Return whether a thread is in a collective, and its stack without the libraries that lead there."""
    frames = traceback.extract_stack(frame) if (frame := sys._current_frames().get(thread)) else []
    folders = [*core.__path__, *sys.modules["builtin_plugins"].__path__, *sys.modules["torch"].__path__]
    libraries = (*(folder + os.sep for folder in folders), "<frozen")
    launcher = [at for at, each in enumerate(frames) if each.filename.endswith(os.path.join("_launch", "jobs.py"))]
    own_frames = [each for each in frames[max(launcher, default=0) :] if not each.filename.startswith(libraries)]
    own_frames = [
        each for each in own_frames if each.filename != os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")
    ]
    inside = any(each.filename.endswith(_COLLECTIVES) for each in frames[-2:])
    return inside, "".join(traceback.format_list(own_frames[-_FRAMES:])).rstrip()


def name_ranks(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(words[:16])}{', ...' * (len(words) > 16)}"


def _with_hosts(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return f"{name_ranks(ranks)} on {', '.join(names[:4])}{', ...' * (len(names) > 4)}"


def describe_hang(
    answers: Sequence[Answer | None], hosts: Sequence[str], timeout: float, last_calls: Sequence[Mapping[str, int]]
) -> core.RankError | None:
    """Return the report, which blames the first missing rank, if a rank has waited for longer than `timeout`.

    An answer of `None` stands for a silent rank. `last_calls` are the counts that such ranks have left in the store.
    """
    heard = {rank: answer for rank, answer in enumerate(answers) if answer}
    counts: dict[str, set[int]] = {}
    for calls in (*(answer.calls for answer in heard.values()), *last_calls):
        for group, count in calls.items():
            counts.setdefault(group, set()).add(count)

    def differs(answer: Answer, extreme: Callable[[set[int]], int]) -> bool:
        return any(count != extreme(counts[group]) for group, count in answer.calls.items())

    waiting = {
        rank
        for rank, answer in heard.items()
        if not answer.has_closed and (answer.is_in_collective or differs(answer, min))
    }
    if not any(heard[rank].idle_seconds > timeout for rank in waiting):
        return None
    others = [rank for rank in range(len(answers)) if rank not in waiting]
    missing = [rank for rank in others if rank not in heard or differs(heard[rank], max)] or others
    ranks_by_place: dict[tuple[bool, str], list[int]] = {}
    for rank in (*sorted(waiting), *missing):
        place = _SILENT
        if rank in heard:
            place = "  It has closed its Runtime." if heard[rank].has_closed else heard[rank].stack
        ranks_by_place.setdefault((rank not in waiting, place), []).append(rank)
    lines = [f"The job hangs: a collective has not finished in {timeout:g} s."]
    for absent in (False, True):
        places = [(place, ranks) for (kind, place), ranks in ranks_by_place.items() if kind == absent]
        for place, ranks in places[:5]:
            lines += [f"{'Missing' if absent else 'Waiting'}: {_with_hosts(ranks, hosts)}", place]
    cure = "Every rank has to make the same collective calls in the same order"
    lines.append(f"{cure}. If a missing rank is only slow, raise the timeout." if missing else f"{cure}. Try --debug.")
    return core.RankError("\n".join(lines), (missing or [0])[0])


def lost_message(rank: int, hosts: Sequence[str]) -> str:
    return f"Lost {_with_hosts([rank], hosts)} without a word: killed, stopped, or its machine is gone."


def closed_message(rank: int, hosts: Sequence[str]) -> str:
    text = f"The Runtime of {_with_hosts([rank], hosts)} has closed, and other ranks still make collective calls."
    return f"{text} Every rank has to make the same."


def silent_store_message(rank: int, hosts: Sequence[str], timeout: float) -> str:
    lines = [f"The job hangs: rank {rank}, through which the ranks keep in touch, has been silent for {timeout:g} s."]
    return "\n".join([*lines, f"Missing: {_with_hosts([rank], hosts)}", _SILENT])
