"""A training step of a real model, by hand and with each library: `models.py distilgpt2|resnet18 eager|compiled`.

It takes its device, strategy and ranks from `core run`, and the number of rounds from `ROUNDS`. All libraries live in
one process.
"""

import copy
import os
import sys
from functools import partial

import torch
import torch.nn.functional as F
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from measure import in_turns, peak_memory, record
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vision import timm

import core

name, mode = sys.argv[1:]
rt = core.Runtime()  # first, so that it runs as it would alone; the peers use its process group
ranks, strategy, on_cpu = rt.world_size, rt.strategy.name, rt.device.type == "cpu"
torch.set_num_threads(1)
# Each shape of a block is compiled apart, and past torch's limit a contender would run eagerly.
torch.compiler.config.recompile_limit = 64
torch.manual_seed(rt.global_rank)
with rt.rank_zero_first():
    if name == "distilgpt2":
        without_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False, **without_dropout)
        x, y = torch.randint(50257, (2, 1, 128) if on_cpu else (2, 16, 512), device=rt.device)
    else:
        original, size = timm.create_model("resnet18.a1_in1k", pretrained=True), 4 if on_cpu else 128
        x, y = torch.randn(size, 3, 224, 224, device=rt.device), torch.randint(1000, [size], device=rt.device)


def sharded(model: nn.Module, mesh) -> nn.Module:
    """With the blocks that `core` chooses by itself."""
    for module in list(model.modules()):
        if type(module).__name__ in ("GPT2Block", "BasicBlock"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled(model: nn.Module) -> nn.Module:
    """With dynamic shapes, torch 2.13 fails to compile the backward of resnet18's sharded blocks."""
    return torch.compile(model, dynamic=False) if mode == "compiled" else model


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5)


def by_hand(model, strategy=strategy):
    model = model.to(rt.device)
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif strategy == "fsdp":
        model = sharded(model, init_device_mesh(rt.device.type, (ranks,)))
    return compiled(model), (optimizer := adamw(model)), torch.Tensor.backward, optimizer.step


def with_core(model):
    model, optimizer = rt.prepare(model, adamw(model))
    return compiled(model), optimizer, rt.backward, partial(rt.optimizer_step, optimizer)


def with_fabric(model):
    way = {"single": "auto", "ddp": "ddp"}.get(strategy) or ModelParallelStrategy(
        lambda model, mesh: compiled(sharded(model, mesh["data_parallel"])), ranks, 1
    )
    fabric = Fabric(accelerator=rt.device.type, devices=ranks, strategy=way)
    fabric.launch()
    model = fabric.setup(model if strategy == "fsdp" else compiled(model))
    return model, (optimizer := fabric.setup_optimizers(adamw(model))), fabric.backward, optimizer.step


def with_accelerate(model):
    blocks = {"auto_wrap_policy": "transformer_based_wrap"}
    blocks |= {"transformer_cls_names_to_wrap": ["GPT2Block" if name == "distilgpt2" else "BasicBlock"]}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **blocks) if strategy == "fsdp" else None
    accelerator = Accelerator(cpu=on_cpu, fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(model, adamw(model))
    return compiled(model), optimizer, accelerator.backward, optimizer.step


def loop(set_up, losses: list[torch.Tensor]):
    model, kind = copy.deepcopy(original).train(), type(original)
    # With a class of its own, each contender keeps its own compiled code in memory, as it would in a script of its own.
    model.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__})
    model, optimizer, backward, step = set_up(model)

    def run() -> None:
        output = model(x)
        loss = F.cross_entropy(getattr(output, "logits", output).flatten(0, -2), y.flatten())
        del output
        backward(loss)
        step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        rt.accelerator.synchronize(rt.device)

    return run


ways = {"plain": by_hand, "core": with_core, "Fabric": with_fabric, "Accelerate": with_accelerate}
if on_cpu and strategy == "fsdp":
    del ways["Accelerate"]  # it shards on accelerators only
losses: dict[str, list[torch.Tensor]] = {way: [] for way in ways}
# Under DDP, torch compiles other graphs than for a model alone. `core` is left out, since a runtime on several ranks
# lets go of a dropped model only at a later step, which would make that step look smaller.
warm_ups = [partial(loop, partial(by_hand, strategy=each), []) for each in dict.fromkeys((strategy, "single"))]
steps, peaks = peak_memory(warm_ups, {way: partial(loop, ways[way], losses[way]) for way in ways}, rt.device)
case = f"{name}, {strategy}, {mode}"
record(f"time: {case}", in_turns(steps, int(os.environ.get("ROUNDS", "25")), before=rt.barrier))
record(f"memory: {case}", {way: [rt.all_reduce(peak, "max")] for way, peak in peaks.items()}, "B")
for each in losses.values():
    torch.testing.assert_close(each, losses["plain"], rtol=0.02, atol=0.02)
