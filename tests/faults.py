"""A training script in which one rank fails, and what the screen then has to end with."""

import re
import time

import pytest
from support import write

SOURCE = """
import contextlib, os, pathlib, signal, time, torch, core
rt = core.Runtime(timeout={timeout})
with {context}:
    model = rt.prepare(torch.nn.Linear(2, 2))
    for step in range(100):
        if step == 3 and rt.global_rank == {culprit}:
            time.sleep(0.5)
            pathlib.Path(__file__).with_name("failed").touch()
            {fault}
        rt.all_reduce(model(torch.ones(2)).sum()).item()  # on a GPU, the wait is in the read
        rt.backward(model(torch.ones(2)).sum())
"""
FAULTS = {
    "raises": ("raise ValueError('bad batch')", r"ValueError: bad batch"),
    "is killed": ("os.kill(os.getpid(), 9)", r"Lost rank {culprit} on|[Rr]ank {culprit} on \S+ was killed by SIGKILL"),
    "is stopped": (
        "os.kill(os.getpid(), signal.SIGSTOP)",
        r"The job hangs.*Missing: rank {culprit} on \S+\s+It does not",
    ),
    "ends": ("raise SystemExit", r"The Runtime of rank {culprit} on \S+ has closed"),
}
TIMEOUT = 8


def cases(quick):
    """Each fault on either rank, with and without `with`. All but the `quick` ones are slow tests."""
    every = [(fault, culprit, uses_with) for fault in FAULTS for culprit in (0, 1) for uses_with in (True, False)]
    return pytest.mark.parametrize(
        ("fault", "culprit", "uses_with"),
        [pytest.param(*each, marks=[pytest.mark.slow] * (each not in quick)) for each in every],
    )


def faulty_script(folder, fault, culprit, uses_with):
    context = "rt" if uses_with else "contextlib.nullcontext()"
    timeout = TIMEOUT if fault == "is stopped" else 200
    return write(
        folder / "train.py", SOURCE.format(fault=FAULTS[fault][0], culprit=culprit, context=context, timeout=timeout)
    )


def assert_ends_with_cause(folder, fault, culprit, screen):
    """Long before the timeout of 200 s, or soon after the short one. Only a few lines of a launcher's may follow."""
    assert time.time() - (folder / "failed").stat().st_mtime < 60
    found = list(re.finditer(FAULTS[fault][1].format(culprit=culprit), screen, re.DOTALL))
    assert found, screen
    rest = [line for line in screen[found[-1].end() :].splitlines()[1:] if line.strip(" =")]
    assert all(re.match(r"\s*(srun|slurmstepd|Every rank has to)", line) for line in rest), screen
