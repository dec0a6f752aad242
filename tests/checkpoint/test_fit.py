"""Weights and states that do not simply match: the hub's folders, adapters, and optimizers of other kinds."""

import json
import random
from copy import deepcopy
from pathlib import Path

import numpy
import pytest
import torch
from support import Ranks, adamw, assert_same, mlp, plain_loss, regression, run, shared_folder, told, whole
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from transformer import build

import core

ranks = Ranks(2)


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


@ranks.case(each=[{"mesh": "shard=2"}, {"mesh": "tensor=2"}])
def test_a_hub_folder_loads_into_a_meta_model_and_is_exported(rt):
    import transformers

    torch.manual_seed(0)
    config, tokens = build("Llama", tie_word_embeddings=True)[0].config, torch.arange(6)[None]
    original = transformers.LlamaForCausalLM(config)
    with shared_folder(rt) as folder:
        if rt.is_global_zero:
            original.save_pretrained(f"{folder}/hub", max_shard_size="5kB")
        rt.barrier()
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        rt.load(f"{folder}/hub", {"model": (model := rt.prepare(model))})
        assert_same(model(tokens).logits, original(tokens).logits, atol=1e-5)
        rt.save(f"{folder}/run", {"model": model})
        if rt.is_global_zero and rt.data_world_size > 1:
            run("core", "export", f"{folder}/run", f"{folder}/out", "--shard-size", "5 kB")
            assert (
                len(
                    set(json.loads(Path(folder, "out/model.safetensors.index.json").read_text())["weight_map"].values())
                )
                > 2
            )
            assert_same(
                transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/out").state_dict(),
                original.state_dict(),
                0,
            )
            run("core", "export", f"{folder}/run", f"{folder}/out", "--force")
            assert sorted(each.name for each in Path(folder, "out").iterdir()) == [
                "config.json",
                "generation_config.json",
                "model.safetensors",
            ]


@ranks.case(slow=[2], strategy="fsdp")
def test_distilgpt2_loads_into_a_meta_model_trains_and_opens_with_from_pretrained(rt):
    import huggingface_hub
    import transformers

    def meta_model():
        with torch.device("meta"):
            return rt.prepare(transformers.GPT2LMHeadModel(original.config)).eval()

    with rt.rank_zero_first():
        hub = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safe*"])
    original, tokens = transformers.AutoModelForCausalLM.from_pretrained(hub), torch.arange(100, 116).reshape(2, 8)
    rt.load(hub, {"model": (model := meta_model())})
    assert_same(model(tokens).logits, original(tokens).logits, atol=1e-3)
    with shared_folder(rt) as folder:
        if rt.is_global_zero:
            original.save_pretrained(f"{folder}/hub", max_shard_size="100MB")
        rt.barrier()
        rt.load(f"{folder}/hub", {"model": (model := meta_model())})
        optimizer, mine = rt.prepare(torch.optim.SGD(model.parameters(), 1e-3)), tokens[rt.global_rank, None]
        rt.backward(model(mine, labels=mine).loss)
        rt.optimizer_step(optimizer)
        original(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(original.parameters(), 1e-3).step()
        rt.save(f"{folder}/run", {"model": model})
        if rt.is_global_zero:
            run("core", "export", f"{folder}/run", f"{folder}/out/", "--shard-size", "100MB")
        rt.barrier()
        exported = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/out")
        assert exported.config.architectures == ["GPT2LMHeadModel"]
        assert_same(exported(tokens).logits, model(tokens).logits, atol=1e-4)
        assert_same(exported(tokens).logits, original(tokens).logits, atol=1e-2)


def test_a_config_that_is_not_json_costs_no_save(rt, tmp_path):
    (model := build("Llama")[0]).config.note = object()
    rt.save(tmp_path, {"model": model})
    assert rt.load(tmp_path, {"model": model})


def test_a_lora_takes_base_weights_and_saves_only_its_adapter(rt, tmp_path):
    import peft

    def lora(seed):
        torch.manual_seed(seed)
        base = type(original)(original.config)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))

    def rename(key):
        return "base_model.model." + key.replace("q_proj", "q_proj.base_layer")

    original = type(model := build("Llama")[0])(model.config)
    original.save_pretrained(tmp_path / "base")
    with pytest.raises(core.CoreError, match="strict=False or rename="):
        rt.load(tmp_path / "base", {"model": lora(1)}, rename=rename)
    with pytest.raises(core.CoreError, match="give load a rename="):
        rt.load(tmp_path / "base", {"model": lora(1)}, strict=False)
    with pytest.raises(core.CoreError, match="'same' for both"):
        rt.load(tmp_path / "base", {"model": lora(1)}, rename=lambda key: "same")
    first, second = lora(1), lora(2)
    for each in (first, second):
        with pytest.warns(core.CoreWarning, match="loaded in part: it lacks model's .*lora_A"):
            rt.load(tmp_path / "base", {"model": each}, strict=False, rename=rename)
    assert_same(first.base_model.model.lm_head.weight, original.lm_head.weight, atol=0)
    rt.save(tmp_path / "run", {"model": first}, skip_frozen=True)
    rt.load(tmp_path / "run", {"model": second})
    assert_same(second.state_dict(), first.state_dict(), atol=0)
    [entry] = json.loads(run("core", "inspect", tmp_path / "run", "--json").stdout)["versions"][0]["entries"]
    assert entry["bytes"] == sum(each.nbytes for each in first.parameters() if each.requires_grad)


def test_a_hub_folder_that_is_not_whole_is_refused(rt, tmp_path):
    build("Llama")[0].save_pretrained(tmp_path, max_shard_size="9kB")
    (file := min(tmp_path.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-1])
    with pytest.raises(core.CoreError, match=f"{file.name} cannot be read as weights.*cut short"):
        rt.load(tmp_path, {"model": build("Llama")[0]})
    file.unlink()
    with pytest.raises(core.CoreError, match=f"{file.name} is missing"):
        rt.load(tmp_path, {"model": build("Llama")[0]})


@ranks.case(each=[{"strategy": "ddp"}, {"strategy": "fsdp"}])
def test_parameters_are_restored_at_any_depth(rt):
    def state(model):
        return {"adapter": {"all": dict(model.named_parameters()), "more": ([model[0].bias], 1)}}

    with shared_folder(rt) as folder:
        rt.save(folder, state(rt.prepare(mlp())))
        rt.load(folder, loaded := state(model := rt.prepare(mlp(1))))
        assert loaded["adapter"]["more"][0][0] is model[0].bias
        with pytest.raises(core.CoreError, match="under 'adapter/other'"):
            rt.load(folder, {"adapter": {"other": model[0].bias}})
    assert_same(whole(model.state_dict()), mlp().state_dict(), atol=0)


def test_many_numpy_keys_get_short_names(rt, tmp_path):
    rt.save(tmp_path, saved := {"counts": {numpy.int64(each): each for each in range(4000)}})
    rt.load(tmp_path, loaded := {})
    assert loaded == saved
    assert (tmp_path / "manifest.json").stat().st_size < 4000 * 300


def test_an_optimizer_without_its_scheduler_is_refused(rt, tmp_path):
    model = rt.prepare(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    optimizer = adamw([model[0].weight, model[1].weight])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    rt.save(tmp_path, {"optimizer": optimizer})
    with pytest.raises(core.CoreError, match="Make the scheduler before load"):
        rt.load(tmp_path, state := {"optimizer": adamw([model[0].weight, model[1].weight])})
    with pytest.warns(core.CoreWarning, match="had a scheduler"):
        assert rt.load(tmp_path, state, strict=False)


class Lookahead(torch.optim.Optimizer):
    """Its `state_dict` nests that of the optimizer inside it."""

    def __init__(self, parameters):
        self.inner, self.slow = adamw(parameters), {}
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for at, each in enumerate(self.param_groups[0]["params"]):
            each.copy_(self.slow.setdefault(at, each.detach().clone()).lerp_(each, 0.5))

    def state_dict(self):
        return {"slow": self.slow, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.inner.load_state_dict(state["inner"])


OPTIMIZERS = {"nested": Lookahead, "zero": lambda each: ZeroRedundancyOptimizer(each, torch.optim.AdamW, lr=0.1)}


@ranks.case(each=[{"kind": "nested", "strategy": "fsdp"}, {"kind": "zero", "strategy": "ddp"}])
def test_optimizers_of_other_kinds_resume_exactly(rt, kind):
    def started():
        model = rt.prepare(mlp())
        return {"model": model, "optimizer": rt.prepare(OPTIMIZERS[kind](list(model.parameters())))}

    def train(state):
        for _ in range(2):
            rt.backward(plain_loss(state["model"], *regression(3, seed=rt.global_rank).tensors))
            rt.optimizer_step(state["optimizer"])
            state["optimizer"].zero_grad()
        return whole(state["model"].state_dict())

    train(unbroken := started())
    with shared_folder(rt) as folder:
        rt.save(folder, unbroken)
        rt.load(folder, resumed := started())
    assert_same(train(resumed), train(unbroken), atol=0)


@pytest.mark.filterwarnings("ignore")
def test_buffers_that_grow_at_the_first_forward_resume(rt, tmp_path):
    from torch.ao import quantization

    (model := nn.Sequential(nn.Linear(4, 8))).qconfig = quantization.get_default_qat_qconfig("x86")
    fresh = deepcopy(model := quantization.prepare_qat(model))
    model(torch.randn(2, 4))
    rt.save(tmp_path, {"model": model})
    rt.load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict(), atol=0)


@ranks.case
def test_generators_of_python_and_numpy_are_stored_for_each_rank(rt):
    def made(seed):
        return {"a": random.Random(seed), "b": numpy.random.default_rng(seed), "c": numpy.random.RandomState(seed)}

    with shared_folder(rt) as folder:
        rt.save(folder, saved := made(rt.global_rank))
        rt.load(folder, loaded := made(9))
    assert [each.random() for each in loaded.values()] == [each.random() for each in saved.values()]


def test_rename_does_not_leave_an_optimizers_state_with_other_weights(tmp_path):
    with core.Runtime(accelerator="cpu") as rt:
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        state = {"model": rt.prepare(model), "optimizer": rt.prepare(torch.optim.AdamW(model.parameters()))}
        rt.backward(model(torch.ones(2)).sum())
        rt.optimizer_step(optimizer := state["optimizer"])
        before = deepcopy([optimizer.state[layer.weight] for layer in model])
        rt.save(tmp_path, state)
        rt.load(tmp_path, state, rename=lambda key: str(1 - int(key[0])) + key[1:])
        assert_same([optimizer.state[layer.weight] for layer in model], before[::-1], atol=0)


def test_what_skip_frozen_would_lose_is_refused(tmp_path):
    with core.Runtime(accelerator="cpu") as rt:
        model = rt.prepare(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(False))
        with pytest.raises(core.CoreError, match="would leave out all weights of a Sequential"):
            rt.save(tmp_path, {"model": model}, skip_frozen=True)
        model[1].requires_grad_()
        rt.save(tmp_path, {"model": model}, skip_frozen=True)
        assert rt.load(tmp_path, {"model": model.requires_grad_()})  # the same base, which now trains


def test_skip_frozen_notices_another_base_but_not_another_dtype(tmp_path):
    def adapted(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 6).requires_grad_(False), nn.Linear(6, 2))

    with core.Runtime(accelerator="cpu") as rt, told() as messages:
        rt.save(tmp_path, {"model": rt.prepare(adapted(0))}, skip_frozen=True)
        rt.load(tmp_path, {"model": rt.prepare(adapted(0).bfloat16())})
        with pytest.raises(core.CoreError, match=r"0.weight, 0.bias were left out by skip_frozen, and had other"):
            rt.load(tmp_path, {"model": rt.prepare(adapted(1))})
    assert not messages


def test_a_masked_array_is_refused(tmp_path):
    with core.Runtime(accelerator="cpu") as rt, pytest.raises(core.CoreError, match="MaskedArray"):
        rt.save(tmp_path, {"values": numpy.ma.masked_array([1, 2], [0, 1])})
