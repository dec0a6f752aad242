"""With `exact`, models that draw at random end the same on every layout."""

import functools
import warnings

import pytest
import torch
from random_models import LAYERS, train
from support import assert_same

import core

SETTINGS = {"accelerator": "cpu", "exact": True, "seed": 0}


def train_each(outer, kinds, layouts, **options):
    outer.close()
    warnings.simplefilter("error", core.CoreWarning)
    results = {}
    for layout in layouts:
        for kind in kinds:
            with core.Runtime(**SETTINGS, **dict([layout])) as rt:
                results[layout, kind] = train(rt, kind, **options)
    return results


@functools.cache
def alone(kind):
    with core.Runtime(**SETTINGS) as rt:
        return train(rt, kind)


def assert_as_alone(kinds, ranks, *layouts, **options):
    work = functools.partial(train_each, **options)
    for (layout, kind), weights in core.launch(work, kinds, layouts, accelerator="cpu", devices=ranks)[-1].items():
        try:
            assert_same(weights, alone(kind))
        except AssertionError as error:
            raise AssertionError(f"{kind} with {layout}: {error}") from None


DDP, FSDP = ("strategy", "ddp"), ("strategy", "fsdp")


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_every_kind_of_layer_ends_as_on_one_rank(ranks, workers):
    assert_as_alone(list(LAYERS), ranks, DDP, FSDP, workers=workers)


def test_checkpointing_repeats_the_same_draws():
    for kind in ("checkpointed", "reentrant"):
        ours, theirs = (
            {key: each for key, each in alone(name).items() if each.is_floating_point() and "running" not in key}
            for name in (kind, "not checkpointed")
        )
        assert_same(ours, theirs)


@pytest.mark.slow
def test_bert_ends_as_on_one_rank_also_with_a_tensor_axis():
    assert_as_alone(["BERT", "BERT eager"], 2, DDP, FSDP, ("mesh", "tensor=2"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_resnet18_and_bert_end_as_on_one_rank(ranks):
    assert_as_alone(["resnet18", "BERT"], ranks, DDP, FSDP)


@pytest.mark.parametrize(
    "kind", ["noise", *(pytest.param(each, marks=pytest.mark.slow) for each in ("resnet18", "BERT"))]
)
def test_a_run_goes_on_with_another_number_of_ranks(tmp_path, kind):
    core.launch(train, kind, 1, tmp_path / "run", devices=3, strategy="fsdp", **SETTINGS)
    core.launch(train, kind, 2, tmp_path / "run", devices=2, **SETTINGS | {"seed": None})
    with core.Runtime(**SETTINGS) as rt:
        assert_same(train(rt, kind, 4, tmp_path / "run"), alone(kind))


def test_the_seed_matters_and_workers_do_not():
    with core.Runtime(**SETTINGS) as rt:
        assert_same(train(rt, "dropout", workers=2), alone("dropout"), atol=0)
    with core.Runtime(**SETTINGS | {"seed": 1}) as rt:
        assert not torch.allclose(train(rt, "dropout")["0.weight"], alone("dropout")["0.weight"])
