"""examples/finetune.py, on a tiny model of the same architecture."""

import random
import re

import pytest
from safetensors.torch import load_file
from support import ROOT, assert_same, run
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WORDS = ["end", *"abcdefghij"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("finetune"), random.Random(0)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "end"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder / "tiny")
    sizes = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)).save_pretrained(folder / "tiny")
    (folder / "text").write_text("".join(" ".join(WORDS[generator.randint(1, 10) :]) + "\n" for _ in range(70)))
    return folder


def finetune(folder, name, devices, strategy, *words, mesh="auto"):
    settings = ["--devices", devices, "--strategy", strategy, "--mesh", mesh, "--precision", "64"]
    own = ["--model", "tiny", "--checkpoint", name, "--epochs", 2, "--lr", 0.02, "--batch-size", 4 // devices, *words]
    output = run("core", "run", *settings, ROOT / "examples/finetune.py", "text", *own, cwd=folder).stdout
    return [float(each) for each in re.findall(r"perplexity (\S+)", output)]


@pytest.mark.slow
def test_a_run_that_moves_from_fsdp_to_ddp_ends_as_one_process(folder):
    first, _, last = finetune(folder, "whole", 1, "single")
    assert last < first / 2
    assert finetune(folder, "moved", 2, "fsdp", "--max-steps", 5) == [first]
    assert finetune(folder, "moved", 2, "ddp")[-1] == last
    for name in ("whole", "moved"):
        run("core", "export", name, f"{name}.safetensors", cwd=folder)
    assert_same(weights := load_file(folder / "moved.safetensors"), load_file(folder / "whole.safetensors"), atol=1e-7)
    GPT2LMHeadModel.from_pretrained(folder / "tiny").load_state_dict(weights, strict=True)


@pytest.mark.slow
def test_an_adapter_trains_on_a_mesh_as_in_one_process(folder):
    first, *_, last = finetune(folder, "lora", 1, "single", "--lora", 2, "--output", "one")
    assert last < first
    finetune(folder, "meshed", 4, "fsdp", "--lora", 2, "--max-steps", 5, mesh="replicate=2,shard=2")
    assert finetune(folder, "meshed", 2, "ddp", "--lora", 2, "--output", "two")[-1] == last
    assert_same(*(load_file(folder / each / "adapter_model.safetensors") for each in ("one", "two")), atol=1e-7)


@pytest.mark.slow
def test_core_verify_passes_it(folder):
    words = "--devices", 2, "--steps", 4, ROOT / "examples/finetune.py", "text", "--model", "tiny"
    assert "agree" in run("core", "verify", *words, cwd=folder).stdout
