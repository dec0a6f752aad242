"""Each causal language model of transformers, at a tiny size, gets one process's gradients or is refused."""

import contextlib
import os
import warnings
from collections import Counter
from copy import deepcopy

import pytest
import torch
from support import ROOT, gathers, whole

import core

pytestmark = [pytest.mark.slow, pytest.mark.fsdp]

# A config's settings by their names. The first set of sizes with which the plain model trains is taken.
SMALL = {
    "hidden_size n_embd d_model embed_dim emb_dim embedding_size input_embedding_size output_embedding_size": 32,
    "word_embed_proj_dim lru_width attention_hidden_size hidden_size_global": 32,
    "intermediate_size ffn_dim ffn_hidden_size d_inner n_inner dff decoder_ffn_dim encoder_ffn_dim": 24,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 16,
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size": 16,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads": 4,
    "num_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads": 4,
    "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim global_head_dim": 8,
    "qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size sliding_window index_topk": 4,
    "q_lora_rank kv_lora_rank o_lora_rank index_head_dim hidden_size_per_layer_input": 16,
    "num_local_experts num_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups": 1,
    "vocab_size vocab_size_per_layer_input": 64,
    "max_position_embeddings n_positions": 64,
    "mamba_chunk_size chunk_size": 4,
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
VARIANTS = [
    {DEPTHS: 2},
    {DEPTHS: 4},
    {DEPTHS: 2, "head_dim": 4, "qk_rope_head_dim": 4},
    {DEPTHS: 2, "num_heads mamba_n_heads mamba_num_heads n_mamba_heads": 8, "mamba_d_head mamba_head_dim": 8},
    {DEPTHS: 2, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_ssm": 32},
    {},
]


def shrunk(config, sizes):
    """Return a config's settings with small sizes, and without dropout."""
    settings = {}
    for name, value in vars(config).items():
        if hasattr(value, "to_dict") and name in config.sub_configs:
            settings[name] = type(value)(**shrunk(value, sizes))
        elif name in sizes and (type(value) is int or (value is None and "expert" in name)):
            settings[name] = sizes[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter", "noise")):
            settings[name] = 0.0
        elif name.endswith(("token_id", "_index")) and isinstance(value, int | list) and "token" in name:
            settings[name] = 0 if "pad" in name else 1
        elif name == "is_decoder":
            settings[name] = True
    return settings


def gradients(model, tokens, backward):
    model.zero_grad()
    logits = model(input_ids=tokens).logits
    backward(torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]))
    return whole({name: each.grad for name, each in model.named_parameters() if each.grad is not None})


def tiny(family, tokens):
    """Return the family's model and its gradients, if it trains in plain PyTorch at some tiny size."""
    import transformers

    for variant in VARIANTS:
        sizes = {name: size for names, size in (SMALL | variant).items() for name in names.split()}
        with contextlib.suppress(Exception):
            kind = transformers.CONFIG_MAPPING[family]
            config = kind(**shrunk(kind(), sizes))
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(deepcopy(config)).num_parameters() > 3e6:
                    continue
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            expected = gradients(deepcopy(model), tokens, torch.Tensor.backward)
            # The promise is about means over samples, and about numbers.
            if all(each.isfinite().all() for each in expected.values()):
                return model, expected
    return None


def error_between(ours, theirs):
    largest = max(each.norm() for each in theirs.values())
    pairs = ((ours.get(name, torch.zeros(())), theirs.get(name, torch.zeros(()))) for name in {*ours, *theirs})
    return max(((one - other).norm() / (other.norm() + 1e-3 * largest)).nan_to_num(9).item() for one, other in pairs)


def judge(mesh, model, expected, tokens):
    with core.Runtime(mesh=mesh, timeout=60) as rt, gathers() as logged:
        try:
            model = rt.prepare(model)
            found = gradients(model, tokens.chunk(rt.data_world_size)[rt.data_rank], rt.backward)
        except core.CoreError as error:
            return "refused", str(error)
        if (error := error_between(found, expected)) > 1e-3:
            return "wrong", error
        axis = mesh.partition("=")[0]
        if axis != "context" and not any(
            axis in getattr(each, "device_mesh", rt.mesh["shard"]).mesh_dim_names for each in model.parameters()
        ):
            return "right, with nothing to split", ""
        return ("right, but gathers", logged[0]) if logged else ("right", "")


def sweep(outer, meshes):
    from transformers import logging
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as families

    warnings.simplefilter("ignore")
    logging.set_verbosity(logging.CRITICAL)
    tokens, verdicts = torch.randint(2, 60, (2, 11), generator=torch.Generator().manual_seed(0)), {}
    for family in os.environ.get("FAMILIES", "").split() or families:
        built = tiny(family, tokens)
        for mesh in meshes:
            try:
                verdict = judge(mesh, deepcopy(built[0]), built[1], tokens) if built else ("not built", "")
            except Exception as error:
                if os.environ.get("FAMILIES"):
                    raise
                verdict = "fails", repr(error)
            verdicts[mesh, family] = verdict[0]
            outer.print(family, mesh, *verdict, flush=True)
    return verdicts


@pytest.mark.timeout(3600)
def test_no_model_is_wrong_and_the_manual_has_the_counts():
    """`FAMILIES=` names some of them, and shows a failure's traceback."""
    meshes = ("context=2", "expert=2", "tensor=2")
    verdicts = core.launch(sweep, meshes, devices=2)[0]
    assert not {key: verdict for key, verdict in verdicts.items() if verdict in ("wrong", "fails")}
    for mesh in () if os.environ.get("FAMILIES") else meshes:
        counts = Counter(verdict for (own, _), verdict in verdicts.items() if own == mesh)
        columns = ("right", "right, but gathers", "right, with nothing to split", "refused")
        assert (
            f"| `{mesh}` | {' | '.join(str(counts[each]) for each in columns)} |"
            in (ROOT / "docs/choosing-a-mesh.md").read_text()
        )
