"""Each of torch's optimizers on shards, with each of its kernels."""

import inspect
from functools import partial

import pytest
import torch
from support import Ranks, assert_parity, mlp

import core

ranks = Ranks(2, defaults={"strategy": "fsdp"})
# The first two are refused, and the others take only sparse gradients or only matrices.
OTHERS = ("Adafactor", "LBFGS", "SparseAdam", "Muon", "Optimizer")
NAMES = [name for name, each in vars(torch.optim).items() if isinstance(each, type) and name not in OTHERS]
OPTIONS = {"maximize": True, "weight_decay": 0.1, "amsgrad": True, "centered": True, "momentum": 0.5}


@ranks.case(each=[{"name": name} for name in NAMES])
def test_it_ends_as_in_plain_pytorch(rt, name):
    known = inspect.signature(kind := getattr(torch.optim, name)).parameters
    options = {key: value for key, value in OPTIONS.items() if key in known}
    for kernel in ({}, {"foreach": False}, {"foreach": True, **options}, {"fused": True, **options}):
        if set(kernel) <= set(known):
            assert_parity(rt, mlp(), optimizer=partial(kind, **kernel), epochs=1)


@ranks.case
def test_adafactor_is_refused_with_a_cure_that_works(rt):
    assert_parity(rt, mlp(), optimizer=torch.optim.Adafactor, epochs=1, plan="whole")
    with pytest.raises(core.CoreError, match=r"Adafactor cannot step a sharded matrix.*plan='whole'"):
        assert_parity(rt, mlp(), optimizer=torch.optim.Adafactor)
