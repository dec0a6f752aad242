"""A training script for `core plan` and `core profile`: `watched.py [name=value ...]`."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformer import MIXTURE_PLAN, PLAN, Mixture, Transformer, token_loss

import core

given = dict(word.split("=", 1) for word in sys.argv[1:])
width, tokens, delay = int(given.get("width", 16)), int(given.get("tokens", 8)), given.get("delay")


def pause(where):
    if delay == "stalls" and where == "script" and rt.global_rank == 1 and step % 3 == 0:
        time.sleep(0.5)
    if delay == where and rt.global_rank in (int(each) for each in given.get("ranks", "1").split(",")):
        time.sleep(0.1)


class Texts(TensorDataset):
    def __getitems__(self, indices):
        pause("loader")
        return [self[at] for at in indices]


def delayed(where, function):
    return lambda *args, **kwargs: pause(where) or function(*args, **kwargs)


if delay == "wire":  # as a slow network would, inside the back end
    dist.ProcessGroup.allreduce = delayed("wire", dist.ProcessGroup.allreduce)

is_mixture = given.get("model") == "mixture"
model = (Mixture if is_mixture else Transformer)(width, 4, int(given.get("depth", 2)))
model.layers[1].register_forward_pre_hook(lambda *_: pause("forward"))
words = torch.randint(22, (2048, tokens + 1), generator=torch.Generator().manual_seed(0))
with core.Runtime(seed=0) as rt:
    batch = int(given["global"]) // rt.data_world_size if "global" in given else 2
    loader = DataLoader(Texts(words[:, :-1], words[:, 1:]), batch)
    plan = MIXTURE_PLAN if is_mixture else PLAN
    model, optimizer, loader = rt.prepare(model, torch.optim.AdamW(model.parameters()), loader, plan=plan)
    if delay == "link":
        dist.all_reduce = delayed("link", dist.all_reduce)
    for step, (x, y) in zip(range(int(given.get("steps", 100))), loader, strict=False):
        pause("script")
        rt.backward(loss := token_loss(model, x, y))
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()
        rt.print(step, rt.mean(loss).item())
        if folder := given.get("save"):
            rt.save(f"{folder}/run", {"model": model, "optimizer": optimizer})
            with rt.unsharded(model):
                if rt.is_global_zero:
                    torch.save(model.state_dict(), f"{folder}/draft.pt")
                    os.replace(f"{folder}/draft.pt", f"{folder}/weights.pt")
