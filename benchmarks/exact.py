"""A training step with `exact`, beside the same step without it."""

import warnings

import torch
import torch.nn.functional as F
import transformers
from measure import in_turns, record
from vision import timm

import core


def bert() -> tuple[torch.nn.Module, torch.Tensor]:
    """Four layers of BERT-base."""
    config = transformers.BertConfig(num_hidden_layers=4, vocab_size=1000)
    return transformers.BertForSequenceClassification(config), torch.randint(1, 1000, (8, 128))


def resnet() -> tuple[torch.nn.Module, torch.Tensor]:
    return timm.create_model("resnet18", num_classes=2, drop_path_rate=0.1), torch.randn(8, 3, 224, 224)


def step_of(rt: core.Runtime, build):
    model, x = build()
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))

    def step() -> None:
        output = model(x)
        rt.backward(F.cross_entropy(getattr(output, "logits", output), torch.arange(len(x)) % 2))
        rt.optimizer_step(optimizer)
        optimizer.zero_grad()

    return step


torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The training loop draws")  # those draws are the other contender's
with core.Runtime(accelerator="cpu", seed=0) as off, core.Runtime(accelerator="cpu", seed=0, exact=True) as on:
    for name, build in {"BERT": bert, "resnet18": resnet}.items():
        steps = {"off": step_of(off, build), "exact": step_of(on, build)}
        record(f"{name}, {on.world_size} rank(s)", in_turns(steps, rounds=11, before=on.barrier))
