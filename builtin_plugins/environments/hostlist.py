"""Lists of hosts: the compressed ones of Slurm and Flux, such as `gpu[08-10,12],login`, and host files."""

from __future__ import annotations

import itertools
import math
import re
from pathlib import Path

import core
from builtin_plugins.environments.variables import Variables

MOST_HOSTS = 100_000
_HOST = re.compile(r"(?:[\w.:%-]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\])+", re.ASCII)


def _refuse(name: str, text: str, why: str) -> core.CoreError:
    shown = text if len(text) <= 200 else f"{text[:200]}..."
    return core.CoreError(f"{name}={shown!r} is not valid: {why}. Leave it as the scheduler sets it.")


def expand_hosts(name: str, text: str) -> list[str]:
    patterns = _HOST.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise _refuse(name, text, "it is not a list of hosts such as gpu[01-04],login")
    hosts: list[str] = []
    for pattern in patterns:
        parts = re.split(r"\[(.*?)\]", pattern)  # text, ranges, text, ...
        spans = [[_span(each) for each in part.split(",")] for part in parts[1::2]]
        if not all(numbers for ranges in spans for numbers, _ in ranges):
            raise _refuse(name, text, "a range ends below its start")
        if len(hosts) + math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in spans) > MOST_HOSTS:
            raise _refuse(name, text, f"it names more than {MOST_HOSTS:,} hosts")
        choices = [[f"{number:0{width}}" for numbers, width in ranges for number in numbers] for ranges in spans]
        hosts += itertools.starmap("{}".join(parts[::2]).format, itertools.product(*choices))
    return hosts


def _span(text: str) -> tuple[range, int]:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1), len(first)


def expand_counts(name: str, text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", part)):
            raise _refuse(name, text, "it is not a list of counts such as 2(x3),1")
        if len(counts) + int(found[2] or 1) > MOST_HOSTS:
            raise _refuse(name, text, f"it is about more than {MOST_HOSTS:,} hosts")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def read_hosts(variables: Variables, name: str) -> list[str]:
    """Read the host file that a variable names, which has a line for each slot. Returns nothing if that is unset."""
    if not (path := variables.text(name)):
        return []
    try:
        hosts = Path(path).read_text("utf-8-sig").split()
    except (OSError, ValueError) as error:
        raise core.CoreError(f"{name}={path} cannot be read ({error}). Set MASTER_ADDR to rank 0's host.") from None
    if wrong := [host for host in hosts if not re.fullmatch(r"[\w.-]+", host, re.ASCII)]:
        raise core.CoreError(f"{name}={path} holds {wrong[0]!r}, which is no host. Set MASTER_ADDR to rank 0's host.")
    return hosts
