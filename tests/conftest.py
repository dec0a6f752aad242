import os

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def _no_outside_settings():
    """The tests choose their own devices and ranks, whatever started pytest."""
    for name in list(os.environ):
        if name.startswith("CORE_") or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "OMP_NUM_THREADS", "PJRT_DEVICE"):
            del os.environ[name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
