import contextlib
import os
from importlib.metadata import version

import forkserver
import pools
import pytest
from packaging.version import Version

pytest.register_assert_rewrite("support", "installs", "jobs")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="run tests/cuda/test_gpu.py, which fails without a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--cold", action="store_true", help="start every program anew, without the fork server")
    parser.addoption("--programs", type=int, default=40, help="how many programs tests/fuzz draws")
    parser.addoption("--program-seed", type=int, default=0, help="the seed that it draws them with")


def pytest_configure(config):
    """With more ranks than cores, gloo's threads spin less if they do not pre-empt the one that they wait for."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the other worker's core
    config.addinivalue_line("markers", "cold: its programs start as a user's do, and not from the fork server")
    config.addinivalue_line("markers", "fsdp: needs a torch that is new enough for that strategy")
    if not config.getoption("--require-gpu") and not config.getoption("--cold"):
        forkserver.install()


def pytest_collection_modifyitems(config, items):
    unwanted = {"slow": not config.getoption("--slow"), "fsdp": Version(version("torch")).release < (2, 13)}
    for mark in (mark for mark, is_unwanted in unwanted.items() if is_unwanted):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(mark)])
        items[:] = [item for item in items if not item.get_closest_marker(mark)]


@pytest.fixture(autouse=True, scope="session")
def _no_outside_settings(request):
    """The tests choose their own devices and ranks, whatever started pytest."""
    for name in list(os.environ):
        if name.startswith(("CORE_", "PET_")) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "OMP_NUM_THREADS"):
            del os.environ[name]
    if not request.config.getoption("--require-gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _cold_starts(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setattr(forkserver, "is_enabled", False)


@pytest.fixture(autouse=True, scope="module")
def _ranks_end_with_their_file():
    yield
    pools.close_all()


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """A folder with the wheel of `core`."""
    from installs import build
    from support import ROOT

    build(ROOT, folder := tmp_path_factory.mktemp("wheels"))
    return folder


@pytest.fixture
def installed(tmp_path, wheels):
    """A fresh virtual environment outside the checkout, with `core` from its wheel."""
    from installs import Venv

    environment = Venv(tmp_path)
    environment.install(*wheels.glob("core-*.whl"))
    return environment
