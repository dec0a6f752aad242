"""Each use of another library ends as its run in one process does, and resumes bit for bit."""

import functools

import pytest
from support import assert_same
from uses import USES, train_all

import core

# transformers takes its loss in float32.
ROUNDING = {"lora": 1e-5, "stream": 1e-5, "stateful_stream": 1e-5, "images": 1e-6}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(strategy):
        folder, devices = tmp_path_factory.mktemp(strategy), 1 if strategy == "single" else 2
        return core.launch(train_all, folder, accelerator="cpu", strategy=strategy, devices=devices)[0]

    return of


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_it_ends_as_in_one_process_and_resumes_bit_for_bit(results, strategy, name):
    ours, alone = results(strategy)[name], results("single")[name]
    for runs in (ours, alone):
        assert not isinstance(runs, str), runs
        assert_same(*runs, atol=0)
    assert_same(ours[0], alone[0], ROUNDING.get(name, 1e-9))
