"""`recompute` on a lazy device."""

import pytest

import core


def test_it_is_refused_with_the_cure():
    with pytest.raises(core.CoreError, match=r"recompute cannot work on 'xla'.*checkpoint function"):
        core.Runtime(accelerator="xla", recompute=True)
