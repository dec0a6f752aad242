"""Exact mode and `core verify` on torch_xla."""

import json

import pytest
import torch
from random_models import train
from support import DIGITS, ROOT, assert_same, run

import core

OTHERS = [{}, {"strategy": "xla_parallel", "devices": 2}]


def train_each(rt, kinds):
    return [train(rt, kind, 2, dtype=torch.float32) for kind in kinds]


@pytest.mark.parametrize("settings", [{"devices": 2}, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
@pytest.mark.parametrize(
    "kinds", [["dropout", "batch norm"], pytest.param(["attention", "reshaped", "noise"], marks=pytest.mark.slow)]
)
def test_random_layers_end_as_on_the_cpu(settings, kinds):
    ours = core.launch(train_each, kinds, accelerator="xla", exact=True, seed=0, **settings)[0]
    assert_same(ours, core.launch(train_each, kinds, accelerator="cpu", exact=True, seed=0)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (ROOT / "tests/verified.py", "--devices 2"),
        pytest.param(ROOT / "tests/verified.py", "--mesh shard=2,tensor=2", marks=pytest.mark.slow),
        pytest.param(DIGITS, "--devices 1", marks=pytest.mark.slow),
        pytest.param(DIGITS, "--devices 4 --precision bf16-mixed", marks=pytest.mark.slow),
    ],
)
def test_verify_agrees(script, settings):
    result = run("core", "verify", "--json", "--accelerator", "xla", *settings.split(), "--steps", 4, script)
    assert json.loads(result.stdout) == {"agree": True, "steps": 4, "first_difference": None}
