"""Gradients through `all_to_all` and `mean` between replicas, whose strategy pads uneven parts."""

import torch
from support import assert_same

import core


def exchange(rt):
    rank = rt.global_rank
    x = (torch.arange(3.0) + 10 * rank).to(rt.device).requires_grad_()
    arrived = torch.cat(rt.all_to_all(x.split([3, 0] if rank else [1, 2]), sync_grads=True))
    mean = rt.mean(arrived.mean(), count=len(arrived), sync_grads=True)
    ((rank + 1) * arrived.sum() + 3 * mean).backward()
    rt.mark_step()
    return [each.detach().cpu().tolist() for each in (arrived, mean, x.grad)]


def test_uneven_parts_and_a_mean():
    results = core.launch(exchange, accelerator="xla", strategy="xla_parallel", devices=2)
    assert_same(results, [[[0.0, 10.0, 11.0, 12.0], 6.0, [2.0, 3.0, 3.0]], [[1.0, 2.0], 6.0, [2.0, 2.0, 2.0]]], 1e-5)
