"""Other libraries, as their own docs use them. Each use gives its state, its step, and what it has reached."""

import copy
import traceback
import warnings
from pathlib import Path
from unittest import mock

import datasets
import numpy
import peft
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from PIL import Image
from support import mlp, plain_loss, regression
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformer import from_transformers, weights
from vision import timm

import core

WORDS, GLOBAL_BATCH, EPOCHS, SAVED_AT = ["pad", *"abcdefghij"], 4, 2, 2
TEXTS = [" ".join(WORDS[1 + at % 7 : 4 + at % 8]) or "a b" for at in range(13)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")


def prepared(rt, model, optimizer, loader, **options):
    return dict(zip(("model", "optimizer", "loader"), rt.prepare(model, optimizer, loader, **options), strict=True))


def language_step(rt, state):
    def step(batch):
        rt.backward(state["model"](**batch).loss, count=(batch["labels"][:, 1:] != -100).sum())
        rt.clip_grad_norm(state["model"], 1.0)
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()

    return step


def lora(rt, size, folder):
    """A mapped dataset, gradient checkpointing, `generate` and `save_pretrained`."""
    words, base = tokenizer(), from_transformers(pad_token_id=0).double()
    plain = copy.deepcopy(base)
    base.activation_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")).double()
    rows = datasets.Dataset.from_dict({"text": TEXTS}).map(lambda row: words(row["text"]), remove_columns="text")
    loader = DataLoader(rows, size, True, collate_fn=transformers.DataCollatorForLanguageModeling(words, mlm=False))
    state = prepared(rt, model.train(), torch.optim.SGD(model.parameters(), 0.5, 0.9), loader)

    def result():
        model, answers = state["model"].eval(), []
        prompts = DataLoader(torch.arange(1, 11).view(5, 2), size)
        for batch in rt.prepare(prompts):
            made = model.generate(input_ids=batch, max_new_tokens=3, min_new_tokens=3, do_sample=False)
            answers.append(rt.gather_samples(made, pad_value=0))
        with rt.unsharded(model):
            if rt.is_global_zero:
                model.save_pretrained(folder / "adapter")
        rt.barrier()
        reloaded = peft.PeftModel.from_pretrained(plain, folder / "adapter")
        logits = model(input_ids=prompts.dataset).logits.detach()
        torch.testing.assert_close(reloaded(input_ids=prompts.dataset).logits, logits, rtol=0, atol=1e-6)
        return {"answers": torch.cat(answers), "logits": logits}

    return state, language_step(rt, state), result


def stream(rt, size, folder, kind=DataLoader):
    words, model = tokenizer(), from_transformers().double()
    rows = datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(num_shards=2)
    rows = rows.map(lambda batch: words(batch["text"]), batched=True, batch_size=3, remove_columns="text")
    loader = kind(rows, size, collate_fn=transformers.DataCollatorForLanguageModeling(words, mlm=False))
    state = prepared(rt, model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader, shard="same")
    return state, language_step(rt, state), dict


def stateful_stream(rt, size, folder):
    return stream(rt, size, folder, StatefulDataLoader)


def stateful_loader(rt, size, folder):
    model = mlp()
    loader = StatefulDataLoader(regression(15), size, shuffle=True, num_workers=1, drop_last=True)
    state = prepared(rt, model, torch.optim.AdamW(model.parameters(), 0.05), loader)

    def step(batch):
        rt.backward(plain_loss(state["model"], *batch))
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()

    return state, step, dict


def muon(rt, size, folder):
    """As its authors advise, it steps the hidden layers' matrices."""
    model = mlp().insert(2, torch.nn.Linear(8, 8).double())
    matrices = [model[0].weight, model[2].weight]
    others = [model[0].bias, model[2].bias, *model[3].parameters()]
    state = prepared(rt, model, torch.optim.Muon(matrices, 0.02), DataLoader(regression(13), size, shuffle=True))
    state["adamw"] = rt.prepare(torch.optim.AdamW(others, 0.02))

    @mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)  # its iteration magnifies that rounding
    def step(batch):
        rt.backward(plain_loss(state["model"], *batch))
        for optimizer in (state["optimizer"], state["adamw"]):
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()

    return state, step, dict


class Pictures(Dataset):
    transform = None

    def __len__(self):
        return 14

    def __getitem__(self, at):
        pixels = numpy.random.default_rng(at).integers(256, size=(20, 20, 3), dtype=numpy.uint8)
        return self.transform(Image.fromarray(pixels)), at % 3


def images(rt, size, folder):
    """timm's loader, optimizer, scheduler, moving average and mixup, and torchmetrics."""
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, drop_path_rate=0.2, **sizes).double()
    average = timm.utils.ModelEmaV3(model, 0.5)
    options = {"use_prefetcher": False, "num_workers": 1}
    loader = timm.data.create_loader(Pictures(), 16, size, is_training=True, re_prob=0.5, **options)
    state = prepared(rt, model, timm.optim.create_optimizer_v2(model, "lamb", 0.02, weight_decay=0.05), loader)
    state["schedule"], _ = timm.scheduler.create_scheduler_v2(
        state["optimizer"], num_epochs=EPOCHS, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=3
    )
    state["average"], mixup = rt.prepare(average), timm.data.Mixup(0.8, 1.0, num_classes=3)

    def step(batch):
        before = numpy.random.get_state()
        numpy.random.seed(state["step"])
        x, y = (each.chunk(rt.world_size)[rt.global_rank] for each in mixup(*rt.all_gather(batch, cat_dim=0)))
        numpy.random.set_state(before)
        rt.backward(F.cross_entropy(state["model"](x.double()), y.double()))
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()
        state["average"].update(state["model"])
        state["schedule"].step_update(state["step"] + 1)

    @torch.no_grad()
    def result():
        area = torchmetrics.AUROC("multiclass", num_classes=3, sync_on_compute=False)
        for x, y in rt.prepare(timm.data.create_loader(Pictures(), 16, size, **options)):
            area.update(*rt.gather_samples((state["average"](x.double()), y)))
        return {"area": area.compute(), **weights(rt, state["average"])}

    return state, step, result


USES = {each.__name__: each for each in (lora, stream, stateful_stream, stateful_loader, muon, images)}


def train(name, folder, resumes):
    """The first run saves on its way, and the second goes on from there."""
    with core.Runtime(seed=0, timeout=60, exact=name == "images") as rt, warnings.catch_warnings():
        warnings.simplefilter("error", core.CoreWarning)
        state, step, result = USES[name](rt, GLOBAL_BATCH // rt.world_size, folder)
        state |= {"epoch": 0, "step": 0}
        if resumes:
            rt.load(folder / "saved", state)
        while state["epoch"] < EPOCHS:
            for batch in state["loader"]:
                step(batch)
                state["step"] += 1
                if state["step"] == SAVED_AT:
                    rt.save(folder / "saved", state)
            state["epoch"] += 1
        return weights(rt, state["model"]) | result() | {"steps": torch.tensor(state["step"])}


def train_all(outer, folder):
    """For each use, the results of its two runs, or a traceback."""
    outer.close()
    results = {}
    for name in USES:
        try:
            results[name] = [train(name, Path(folder, name), resumes) for resumes in (False, True)]
        except Exception:
            results[name] = traceback.format_exc()
    return results
