"""A training script for `plans.py`: `planned.py MODEL [MESH,... to measure]`."""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from measure import handed_over

import core

SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
LARGE = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
CONFIGS = {
    "distilgpt2": (lambda: transformers.GPT2Config(n_layer=6), 256),
    "Llama": (lambda: transformers.LlamaConfig(**SIZES, intermediate_size=1376, vocab_size=8192), 1024),
    "Mixtral": (lambda: transformers.MixtralConfig(**SIZES, intermediate_size=768, vocab_size=8192), 512),
    "Llama 70B": (lambda: transformers.LlamaConfig(**LARGE, intermediate_size=28672, vocab_size=128256), 8192),
}


def stepper(rt: core.Runtime, name: str):
    if name == "resnet18":
        import vision  # noqa: F401, I001
        import timm

        model = timm.create_model("resnet18")
    else:
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name][0]())
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))

    def step() -> None:
        if name == "resnet18":
            rt.backward(F.cross_entropy(model(torch.randn(16, 3, 224, 224)), rt.to_device(torch.randint(1000, (16,)))))
        else:
            tokens = torch.randint(model.config.vocab_size, (1, CONFIGS[name][1]))
            rt.backward(model(tokens, labels=tokens, use_cache=False).loss)
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()

    return step


def held(rt: core.Runtime, peak: bool, anew: bool = False) -> int:
    if rt.device.type != "cpu":
        if anew:
            torch.accelerator.reset_peak_memory_stats()
        return rt.accelerator.memory_stats(rt.device)["peak" if peak else "allocated"]
    if anew:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(rf"Vm{'HWM' if peak else 'RSS'}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, mesh: str, recompute: bool, steps: int = 3) -> dict:
    with core.Runtime(mesh=mesh, recompute=recompute, seed=0) as rt:
        before = held(rt, peak=False, anew=True)
        step = stepper(rt, name)
        held(rt, peak=True, anew=True)
        for _ in range(steps - 1):
            step()
        handed = handed_over(step)
        peak = held(rt, peak=True) - before
        # Between two ranks, a ring sends half of what is scattered, and all of what is gathered or reduced.
        halved = ("scatter", "alltoall", "all_to_all")
        sent = sum(size / (1 + any(word in op for word in halved)) for op, size, has_floats in handed if has_floats)
        group = rt.new_group(range(rt.world_size))
        return {"peak_bytes": rt.all_reduce(peak, "max"), "exchanged_bytes": rt.all_reduce(sent, "sum", group) / 2}


torch.set_num_threads(1)
model_name, meshes = sys.argv[1], sys.argv[2:]
if meshes:
    ctypes.CDLL(None).mallopt(-3, 2**16)  # a freed tensor goes back to the system at once
    measure(model_name, meshes[-1], True, steps=1)  # it pays for what is loaded only once
    found = [measure(model_name, mesh, recompute) for mesh in meshes for recompute in (False, True)]
    with core.Runtime() as rt:
        rt.print(json.dumps(found))
else:
    with core.Runtime(seed=0) as rt:
        train = stepper(rt, model_name)
        for _ in range(100):
            train()
