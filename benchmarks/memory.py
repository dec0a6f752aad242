"""What the mesh of `core run --mesh` saves of one process's memory: a long text's step, or a mixture's experts."""

import torch
import transformers
from measure import peak_memory, record

import core

SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 8192}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 4096}


def stepper(model, optimizer, backward, tokens):
    def step() -> None:
        backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()

    return step


def held_by_experts(model, optimizer) -> int:
    weights = [each for name, each in model.named_parameters() if ".experts." in name]
    tensors = [*weights, *(each for weight in weights for each in optimizer.state[weight].values() if each.dim())]
    return sum(getattr(each, "to_local", each.detach)().untyped_storage().nbytes() for each in tensors)


torch.set_num_threads(1)
with core.Runtime(accelerator="cpu", seed=0) as rt:
    sizes = rt.strategy.config.mesh
    name, has_experts = ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1), sizes["expert"] > 1
    config = transformers.MixtralConfig(**SIZES) if has_experts else transformers.LlamaConfig(**SIZES)
    plain, ours = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    kind = torch.optim.AdamW if has_experts else torch.optim.SGD
    pairs = {"plain": (plain, kind(plain.parameters())), "core": rt.prepare(ours, kind(ours.parameters()))}
    tokens = torch.randint(8192, (1, 128 if has_experts else 4096))
    steps = {
        "plain": stepper(*pairs["plain"], torch.Tensor.backward, tokens),
        "core": stepper(*pairs["core"], rt.backward, tokens),
    }
    peaks = peak_memory(
        [lambda: steps["core"]], {who: lambda each=each: each for who, each in steps.items()}, rt.device
    )[1]
    if has_experts:
        peaks = {who: held_by_experts(*pair) for who, pair in pairs.items()}
    largest = {who: [rt.all_reduce(each, "max")] for who, each in peaks.items()}
    record(f"{'experts' if has_experts else 'activations'}, {name}", largest, "B")
