import contextlib
import tempfile
from pathlib import Path

import pytest
from hosts import Host, connect, start_slurm
from support import DIGITS, run


@pytest.fixture(scope="session")
def hosts():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, as a socket's path has to be
        both = []
        for name in ("n1", "n2"):
            both.append(Host(name, folder))
            stack.callback(both[-1].stop)
        connect(*both)
        yield both


@pytest.fixture(scope="session")
def login(hosts):
    """The host to submit Slurm's jobs from."""
    start_slurm(hosts, hosts[0].folder)
    return hosts[0]


@pytest.fixture(scope="session")
def digits():
    """The example's words, and what it prints under `core run` on two ranks."""
    words = [DIGITS, "--epochs", "2"]
    return words, run("core", "run", "--devices", "2", *words).stdout.removeprefix("[rank 0] ")
