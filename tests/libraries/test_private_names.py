"""Each private name of a model library that we use still does what we rely on."""

import peft
import transformers

from builtin_plugins.libraries import compat

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def test_tensor_plan_and_unsplittable_classes():
    assert compat.tensor_plan(model := llama())["model.layers.*.self_attn.q_proj"] == "colwise"
    assert compat.unsplittable_classes(model) == {"LlamaDecoderLayer"}


def test_expert_plan():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_key_value_heads=2))
    assert any("experts" in path for path in compat.expert_plan(model))
    assert not any("experts" in path for path in compat.expert_plan(llama()))


def test_has_added_adapter():
    model = llama()
    assert not compat.has_added_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert compat.has_added_adapter(model)


def test_unsaved_keys_and_ignored_patterns():
    sizes = {"vocab_size": 8, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 4}
    model = transformers.MarianMTModel(transformers.MarianConfig(pad_token_id=0, decoder_start_token_id=0, **sizes))
    assert "model.encoder.embed_positions.weight" in compat.unsaved_keys(model)
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
    assert "decoder" in compat.ignored_patterns(model)


def test_current_keys():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model, prefix = diffusers.UNet2DModel(8, 1, 1, norm_num_groups=4, **blocks), "mid_block.attentions.0"
    found = compat.current_keys(model, [f"{prefix}.query.weight", "conv_in.bias"])
    assert found == {f"{prefix}.query.weight": f"{prefix}.to_q.weight", "conv_in.bias": "conv_in.bias"}
