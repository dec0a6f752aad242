"""With a seed, the ranks draw alike for their weights, and apart for their data."""

import random

import numpy
import torch
from support import Ranks, assert_same, mlp, plain_loss, regression, whole
from torch import nn

ranks = Ranks(2, defaults={"seed": 0})


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def sample(self, count):
        return self.layers(torch.randn(count, 4))


def draws():
    return torch.tensor([torch.rand(()), random.random(), numpy.random.rand()], dtype=torch.float64)


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_a_models_own_initialisation_after_prepare_gives_the_weights_of_one_process(rt):
    model = rt.prepare(Generator())
    model.init_weights()
    torch.manual_seed(0)
    (reference := Generator()).init_weights()
    assert_same(whole(model.state_dict()), reference.state_dict(), atol=0)


@ranks.case
def test_a_method_that_samples_gives_each_rank_its_own_once_training_has_started(rt):
    model = rt.prepare(Generator())
    assert torch.equal(*rt.all_gather(model.sample(5)))
    rt.backward(model.sample(5).mean())
    first, second = rt.all_gather(model.sample(5))
    assert (first != second).all()


@ranks.case
def test_a_seed_that_the_script_gives_each_rank_stays(rt):
    model = rt.prepare(Generator())
    seed_all(7 + rt.global_rank)
    model.layers(torch.ones(4)), model.sample(0)
    rt.backward(model.layers(torch.ones(4)).sum())
    ours = draws()
    seed_all(7 + rt.global_rank)
    assert_same(ours, draws(), atol=0)


@ranks.case
def test_ranks_that_the_script_seeds_alike_still_draw_apart_in_training(rt):
    seed_all(7)
    rt.prepare(mlp())(torch.ones(4).double())
    first, second = rt.all_gather(draws())
    assert (first != second).all()


@ranks.case
def test_ranks_that_the_script_seeds_alike_after_prepare_draw_apart_from_the_first_step(rt):
    model, optimizer = rt.prepare(model := mlp(), torch.optim.SGD(model.parameters()))
    seed_all(7)
    rt.backward(plain_loss(model, *regression(2).tensors))
    rt.optimizer_step(optimizer)
    first, second = rt.all_gather(draws())
    assert (first != second).all()


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}], seed=0)
def test_torchs_initialisers_after_prepare_draw_as_in_one_process(rt):
    def initialised(model):
        torch.manual_seed(3)
        model[0].reset_parameters()
        nn.init.normal_(model[2].weight)
        with torch.no_grad():
            model[0].bias += torch.randn_like(model[0].bias)
        return whole(model.state_dict())

    assert_same(initialised(rt.prepare(mlp())), initialised(mlp()))
