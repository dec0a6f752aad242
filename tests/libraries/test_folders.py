"""Folders of transformers, peft and diffusers load and are exported as those libraries write them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import Ranks, assert_same, mlp, shared_folder
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import core
from core._checkpoint import tensors
from core._cli.main import main

ranks = Ranks(2)
TOKENS = torch.arange(3, 9)[None]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {
    "Llama": {"tie_word_embeddings": True},
    "Mixtral": {"num_local_experts": 12, "experts_implementation": "eager"},
    "Qwen3Moe": {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8},
}


@pytest.fixture
def rt():
    with core.Runtime(accelerator="cpu") as runtime:
        yield runtime


def causal(name, seed=0):
    import transformers

    torch.manual_seed(seed)
    config = getattr(transformers, f"{name}Config")(**SIZES, **EXPERTS[name])
    return getattr(transformers, f"{name}ForCausalLM")(config).eval()


def export(folder, *options):
    return main(["export", f"{folder}/run", f"{folder}/out/", *options])


def assert_as_written(ours, theirs):
    """Compare two folders' names, tensors and configs. peft also writes a model card."""
    names = sorted(set(os.listdir(theirs)) - {"README.md"})
    assert sorted(os.listdir(ours)) == names
    for name in names:
        if name.endswith(".json"):
            found = [json.loads(Path(each, name).read_text()) for each in (ours, theirs)]
            assert found[0] == found[1]
        else:
            assert_same(*(load_file(Path(each, name)) for each in (ours, theirs)), atol=0)


@ranks.case(each=[{"name": "Mixtral"}, {"name": "Qwen3Moe"}], strategy="fsdp")
def test_a_mixture_of_experts_loads_into_a_sharded_meta_model_and_is_exported_as_it_came(rt, name):
    def copy_to(pieces, tensor, plain=tensors.Pieces.copy_to):
        largest.append(0 if hasattr(tensor, "device_mesh") else tensor.numel())
        return plain(pieces, tensor)

    original, largest = causal(name), []
    original.generation_config.eos_token_id = [original.generate(TOKENS, max_new_tokens=3)[0, -1].item(), 2]
    with shared_folder(rt) as folder, pytest.MonkeyPatch.context() as patch:
        if rt.is_global_zero:
            original.save_pretrained(f"{folder}/hub")
        rt.barrier()
        with torch.device("meta"):
            model = type(original)(original.config).eval()
        model.generation_config = original.generation_config
        patch.setattr(tensors.Pieces, "copy_to", copy_to)
        rt.load(f"{folder}/hub", {"model": (model := rt.prepare(model))})
        assert max(largest) <= 24 * 16  # one expert's matrix
        assert all(each.to_local().numel() <= each.numel() / 2 for each in model.parameters())
        with torch.no_grad():
            assert_same(model(TOKENS).logits, original(TOKENS).logits, atol=1e-6)
        rt.save(f"{folder}/run", {"model": model})
        if rt.is_global_zero:
            assert export(folder) == 0
            assert_as_written(f"{folder}/out", f"{folder}/hub")
            opened = type(original).from_pretrained(f"{folder}/out")
            assert_same(opened(TOKENS).logits, original(TOKENS).logits, atol=1e-6)
            assert_same(*(each.generate(TOKENS, max_new_tokens=9) for each in (opened, original)))


def test_a_folder_that_lacks_an_expert_is_refused(rt, tmp_path):
    causal("Mixtral").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({key: each for key, each in weights.items() if "experts.3.w1" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(core.CoreError, match="do not fit together"):
        rt.load(tmp_path, {"model": causal("Mixtral")})


def lora(seed, **options):
    import peft

    (base := causal("Llama")).name_or_path = "base"
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(base, config)


@ranks.case(each=[{"strategy": "fsdp"}, {"strategy": "ddp"}])
def test_an_adapter_loads_and_is_exported_but_not_over_a_base_model(rt):
    import peft

    original = lora(1, modules_to_save=["norm"], task_type="CAUSAL_LM")
    with torch.no_grad():
        original.base_model.model.model.norm.modules_to_save["default"].weight.normal_()
    with shared_folder(rt) as folder:
        if rt.is_global_zero:
            original.save_pretrained(f"{folder}/hub", save_embedding_layers=False)
        rt.save(f"{folder}/run", {"model": causal("Llama", 5)})
        assert not rt.is_global_zero or export(folder) == 0
        rt.barrier()
        rt.load(
            f"{folder}/hub", {"model": (model := rt.prepare(lora(2, modules_to_save=["norm"], task_type="CAUSAL_LM")))}
        )
        with torch.no_grad():
            assert_same(model(TOKENS).logits, original(TOKENS).logits, atol=1e-6)
        rt.save(f"{folder}/run", {"model": model}, skip_frozen=True)
        if rt.is_global_zero:
            assert export(folder, "--force") == 2
            assert sorted(os.listdir(f"{folder}/out")) == ["config.json", "generation_config.json", "model.safetensors"]
            shutil.rmtree(f"{folder}/out")
            assert export(folder) == 0
            assert_as_written(f"{folder}/out", f"{folder}/hub")
            opened = peft.PeftModel.from_pretrained(causal("Llama"), f"{folder}/out")
            assert_same(opened(TOKENS).logits, original(TOKENS).logits, atol=1e-6)
            assert_same(*(each.generate(TOKENS, max_new_tokens=5) for each in (opened, original)))


def test_an_adapter_is_not_exported_without_the_base_weights_that_were_trained(rt, tmp_path, capsys):
    (model := lora(1)).base_model.model.model.norm.weight.requires_grad_()
    rt.save(tmp_path / "run", {"model": model})
    assert export(tmp_path) == 1
    assert "norm.weight is trained, and an adapter's folder has no place" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["run"]


def test_an_adapter_is_exported_only_with_the_statistics_of_its_batch_norms(rt, tmp_path, capsys):
    import peft

    def base():
        return torch.nn.Sequential(mlp()[0], torch.nn.BatchNorm1d(8).double())

    x = torch.randn(4, 4, dtype=torch.float64)
    for also, code in ((None, 1), (["1"], 0)):
        (model := peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"], modules_to_save=also)))(x)
        rt.save(tmp_path / "run", {"model": model})
        assert export(tmp_path) == code
    assert "Training changes its base_model.model.1.running_mean" in capsys.readouterr().err
    assert_same(peft.PeftModel.from_pretrained(base(), tmp_path / "out")(x), model.eval()(x), atol=0)


def test_an_adapter_with_another_scale_is_refused(rt, tmp_path):
    lora(1, lora_alpha=64).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(core.CoreError, match="has lora_alpha=64, and the model 8"):
        rt.load(tmp_path, {"model": lora(2)})
    assert rt.load(tmp_path, {"model": lora(2, lora_alpha=64, lora_dropout=0.1)})


def test_the_embeddings_of_new_tokens_are_stored_though_they_are_frozen(rt, tmp_path):
    import peft

    def grown(seed):
        base = type(original).from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(40, mean_resizing=False)
        return base

    (original := causal("Llama")).save_pretrained(tmp_path / "base")
    model, resumed = (peft.get_peft_model(grown(seed), peft.LoraConfig(target_modules=["q_proj"])) for seed in (1, 2))
    rt.save(tmp_path / "run", {"model": model}, skip_frozen=True)
    rt.load(tmp_path / "run", {"model": resumed})
    assert export(tmp_path) == 0
    for each in (resumed, peft.PeftModel.from_pretrained(grown(3), tmp_path / "out")):
        assert_same(each(TOKENS + 30).logits, model(TOKENS + 30).logits, atol=0)


def test_a_folder_is_not_exported_without_the_frozen_weights_that_it_needs(rt, tmp_path, capsys):
    (model := causal("Llama")).model.norm.requires_grad_(False)
    rt.save(tmp_path / "run", {"model": model}, skip_frozen=True)
    assert export(tmp_path) == 1
    assert "skip_frozen has left out model.norm.weight" in capsys.readouterr().err


def test_a_stored_buffer_that_the_model_now_computes_is_passed_over(rt, tmp_path):
    weights = causal("Llama", 1).state_dict()
    torch.save(
        weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, tmp_path / "pytorch_model.bin"
    )
    rt.load(tmp_path, {"model": (model := causal("Llama"))})
    assert_same(model.state_dict(), weights, atol=0)


def unet(seed):
    import diffusers

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return diffusers.UNet2DModel(8, 1, 1, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=4, **blocks)


@ranks.case(strategy="fsdp")
def test_a_unet_of_diffusers_loads_and_is_exported(rt):
    import diffusers

    def generated(model):
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler())
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    original, image = unet(0), torch.randn(1, 1, 8, 8)
    with shared_folder(rt) as folder, torch.no_grad():
        if rt.is_global_zero:
            original.save_pretrained(f"{folder}/hub")
        rt.barrier()
        rt.load(f"{folder}/hub", {"model": (model := rt.prepare(unet(1)))})
        assert_same(model(image, 3).sample, original(image, 3).sample, atol=1e-5)
        rt.save(f"{folder}/run", {"model": model})
        if rt.is_global_zero:
            assert export(folder) == 0
            assert_as_written(f"{folder}/out", f"{folder}/hub")
            assert_same(
                generated(diffusers.UNet2DModel.from_pretrained(f"{folder}/out")), generated(original.eval()), 1e-5
            )


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_a_model_is_described_through_its_wrappers(rt, tmp_path, wrap):
    (original := causal("Mixtral")).save_pretrained(tmp_path / "hub")
    model = causal("Mixtral", 1)
    model.model.layers[0] = wrap(model.model.layers[0])
    rt.load(tmp_path / "hub", state := {"model": rt.prepare(wrap(model))})
    rt.save(tmp_path / "run", state)
    assert export(tmp_path) == 0
    assert_same(type(original).from_pretrained(tmp_path / "out").state_dict(), original.state_dict(), atol=0)


@pytest.mark.parametrize(
    "names",
    [
        ["pytorch_model.bin"],
        ["model.fp16.safetensors"],
        ["model.safetensors.index.json", "shards/one.safetensors", "shards/two.safetensors"],
        ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"],
    ],
)
def test_a_folder_loads_whatever_its_files_are_called(rt, tmp_path, names):
    weights, files = mlp(1).state_dict(), names[1:] or names
    homes = {key: files[at % len(files)] for at, key in enumerate(weights)}
    (tmp_path / "shards").mkdir()
    (tmp_path / names[0]).write_text(json.dumps({"weight_map": homes}))
    for name in files:
        (torch.save if name.endswith(".bin") else save_file)(
            {k: weights[k] for k in homes if homes[k] == name}, tmp_path / name
        )
    for path in (tmp_path, tmp_path / names[0]):
        rt.load(path, {"model": (model := mlp())})
        assert_same(model.state_dict(), weights, atol=0)


def test_a_folder_with_two_variants_or_with_several_models_names_the_choice(rt, tmp_path):
    (tmp_path / "unet").mkdir()
    for variant in ("fp16", "ema"):
        save_file(mlp().state_dict(), tmp_path / f"unet/model.{variant}.safetensors")
    for path, message in [(tmp_path, "Did you mean .*unet"), (tmp_path / "unet", "ema.safetensors and model.fp16")]:
        with pytest.raises(core.CoreError, match=message):
            rt.load(path, {"model": mlp()})


class Transposed(core.Description):
    """A stranger's library, which stores matrices transposed, under other names."""

    weights_name = "theirs"

    def files(self):
        return {"about.txt": "theirs"}

    def to_folder(self, weights):
        return {key.upper(): each.t() for key, each in weights.items()}

    def from_folder(self, stored, keys):
        return [
            core.Conversion((key.upper(),), lambda found: {k.lower(): each.t() for k, each in found.items()})
            for key in keys
        ]


class Plugin:
    def __init__(self, answer):
        self.answer = answer

    @core.hookimpl
    def describe_model(self, model):
        return self.answer()


def test_a_strangers_plugin_describes_its_own_folders(tmp_path):
    with core.Runtime(accelerator="cpu", plugins=[Plugin(Transposed)]) as rt:
        rt.save(tmp_path / "run", {"model": (original := mlp(1))})
        assert export(tmp_path) == 0
        assert main(["export", f"{tmp_path}/run", f"{tmp_path}/own.pt"]) == 0
        for path in ("out", "own.pt"):
            rt.load(tmp_path / path, {"model": (model := mlp())})
            assert_same(model.state_dict(), original.state_dict(), atol=0)
    assert_same(load_file(tmp_path / "out/theirs.safetensors")["0.WEIGHT"], original[0].weight.T, atol=0)
    assert (tmp_path / "out/about.txt").read_text() == "theirs"
    assert export(tmp_path, "--force", "--shard-size", "8") == 0
    assert not (tmp_path / "out/theirs.safetensors").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"files": lambda self: {"pooling/config.json": "{}"}}, "gives 'pooling/config.json', but a file needs"),
        ({"files": lambda self: {"config.json": {}}}, "gives 'config.json', but a file needs"),
        ({"to_folder": lambda self, weights: {"w": weights["0.weight"].mul_(2)}}, "computes w"),
    ],
)
def test_a_description_that_cannot_be_followed_is_named(tmp_path, capsys, members, message):
    with core.Runtime(accelerator="cpu", plugins=[Plugin(type("Odd", (core.Description,), members))]) as rt:
        rt.save(tmp_path / "run", {"model": mlp()})
    assert export(tmp_path) == 1
    assert message in capsys.readouterr().err


def test_a_conversion_may_compute_in_place(tmp_path):
    class Halved(core.Description):
        def from_folder(self, stored, keys):
            return [core.Conversion(tuple(stored), lambda found: {key: each.mul_(2) for key, each in found.items()})]

    save_file({key: each / 2 for key, each in mlp(1).state_dict().items()}, tmp_path / "model.safetensors")
    with core.Runtime(accelerator="cpu", plugins=[Plugin(Halved)]) as rt:
        rt.load(tmp_path, {"model": (model := mlp())})
    assert_same(model.state_dict(), mlp(1).state_dict(), atol=0)


@pytest.mark.parametrize(("answer", "fault"), [(lambda: 1 / 0, "raised ZeroDivisionError"), (dict, "returned {}")])
def test_a_plugin_that_fails_to_describe_is_named_and_costs_no_save(tmp_path, capsys, answer, fault):
    with core.Runtime(accelerator="cpu", plugins=[Plugin(answer)]) as rt:
        rt.save(tmp_path / "run", state := {"model": mlp()})
        assert rt.load(tmp_path / "run", state)
    assert export(tmp_path) == 1
    assert f"describe_model of plugin 'plugin' (from plugins=) {fault}" in capsys.readouterr().err
