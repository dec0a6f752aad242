"""Small language models, and one training script for them that runs on any mesh."""

from copy import deepcopy

import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, GLOBAL_BATCH = 22, 4
PLAN = {"layers.*.attention.[qkv]": "column", "layers.*.attention.out": "row"}
PLAN |= {"layers.*.up": "column", "layers.*.down": "row", "embed": ("row", "sequence"), "head": "column"}
MIXTURE_PLAN = {path: style for path, style in PLAN.items() if not path.endswith(("up", "down"))}
MIXTURE_PLAN["layers.*.experts"] = "experts"
_ROUTED = {"num_experts_per_tok": 2, "experts_implementation": "eager"}  # the other kernels have no float64
_FAMILIES = {
    "Mistral": {"sliding_window": 3},
    "Mixtral": {"num_local_experts": 4, **_ROUTED},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 6, **_ROUTED},
    "GPT2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0},
}


class Attention(nn.Module):
    """Written for one device: it knows its number of heads, and has a norm that all heads share."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width // heads)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(self.norm(q), k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.up, self.down = nn.Linear(width, 2 * width + 2), nn.Linear(2 * width + 2, width)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(F.gelu(self.up(x)))


class Transformer(nn.Module):
    def __init__(self, width=16, heads=4, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(depth))
        self.head, self.temperature = nn.Linear(width, VOCABULARY, bias=False), nn.Parameter(torch.empty(()))
        self.head.weight = self.embed.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.temperature, 0.3)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.temperature


class Experts(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.n = count
        self.up, self.down = nn.Parameter(torch.empty(count, width, 10)), nn.Parameter(torch.empty(count, 10, width))
        self.reset_parameters()

    def reset_parameters(self):
        for each in (self.up, self.down):
            nn.init.normal_(each, std=0.3)

    def forward(self, x, chosen, weights):
        result = torch.zeros_like(x)
        for expert in range(self.n):
            token, choice = torch.where(chosen == expert)
            output = (x[token] @ self.up[expert]).tanh() @ self.down[expert]
            result.index_add_(0, token, (output * weights[token, choice, None]).to(x.dtype))
        return result


class MixtureLayer(nn.Module):
    def __init__(self, width, heads, count):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.router, self.experts = nn.Linear(width, count), Experts(count, width)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        weights, chosen = self.router(tokens := x.flatten(0, 1)).softmax(-1).topk(2)
        return x + self.experts(tokens, chosen, weights).view_as(x)


class Mixture(Transformer):
    def __init__(self, width=16, heads=4, depth=2, count=4):
        super().__init__(width, heads, 0)
        self.layers.extend(MixtureLayer(width, heads, count) for _ in range(depth))


def from_transformers(family="Llama", **changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 26, "num_hidden_layers": 2, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2}
    config = getattr(transformers, f"{family}Config")(**sizes | _FAMILIES.get(family, {}) | changes)
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    # transformers computes these norms in float32, which would round away what the tests look for.
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__.endswith("RMSNorm"):
                setattr(module, name, nn.RMSNorm(child.weight.shape, 1e-6))
    return model


def build(kind, dtype=torch.float64, **changes):
    """A model, and its plan."""
    torch.manual_seed(0)
    if kind == "hand-written":
        return Transformer(**changes).to(dtype), PLAN
    if kind == "mixture":
        return Mixture(**changes).to(dtype), MIXTURE_PLAN
    return from_transformers(kind, **changes).to(dtype), None


def texts(samples=21):
    """Its texts have an odd length, its last batch has one sample, and its labels have gaps."""
    tokens = torch.randint(VOCABULARY, (samples, 8), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, :-1] % 4 == 0, -100))


def token_loss(model, x, y):
    output = model(x)
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), y.flatten())


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def prepared(rt, model, plan, optimizer=sgd):
    batch = GLOBAL_BATCH // rt.data_world_size // rt.strategy.layout().batches_per_rank
    objects = rt.prepare(model, optimizer(model.parameters()), DataLoader(texts(), batch), plan=plan)
    return dict(zip(("model", "optimizer", "loader"), objects, strict=True)) | {"batches": 0}


def train(rt, state, until=None, loss=token_loss):
    """Two batches make a step, with the mean over their tokens, clipped. Returns the gradients' norms."""
    norms = []
    for x, y in state["loader"]:
        rt.backward(loss(state["model"], x, y), count=(y != -100).sum())
        state["batches"] += 1
        if state["batches"] % 2 == 0:
            norms.append(rt.clip_grad_norm(state["model"], 0.5).item())
            rt.optimizer_step(state["optimizer"])
            state["optimizer"].zero_grad()
        if state["batches"] == until:
            break
    return norms


def train_plainly(model, optimizer=sgd, loss=token_loss):
    """The weights and norms that `train` has to reach."""
    model, norms = deepcopy(model), []
    optimizer = optimizer(model.parameters())
    for x, y in DataLoader(texts(), 2 * GLOBAL_BATCH):
        loss(model, x, y).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), norms


def weights(rt, model):
    with rt.unsharded(model):
        return {key: each.to("cpu", copy=True) for key, each in model.state_dict().items()}


def assert_trains_alike(rt, model, plan, optimizer=sgd, atol=1e-9, loss=token_loss):
    expected, norms = train_plainly(model, optimizer, loss)
    state = prepared(rt, model, plan, optimizer)
    assert train(rt, state, loss=loss) == pytest.approx(norms, abs=atol)
    assert_same(weights(rt, state["model"]), expected, atol)
    return state
