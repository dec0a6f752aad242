"""Models that draw at random, and one script that trains them on any layout."""

import functools
import random
import threading

import numpy
import torch
from support import whole
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

GLOBAL_BATCH, SAMPLES = 6, 13  # the last batch has one sample, which leaves fillers
ONE_THREAD = threading.Lock()  # ranks that are threads share torch's generator


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.query = nn.Linear(4, 4), nn.Parameter(torch.randn(1, 5, 4))

    def forward(self, x):
        rows = len(x)
        x = x + 0.1 * torch.randn_like(x) + 0.1 * torch.rand(rows, 1, 4, dtype=x.dtype, device=x.device)
        x = x * x.new_empty(rows, 1, 1).bernoulli_(0.8) + torch.randint(3, (rows,), device=x.device)[:, None, None]
        x = x + torch.normal(x.detach(), 0.1) + F.gumbel_softmax(x) + torch.bernoulli(x.detach().sigmoid())
        x = x + torch.multinomial(x[:, 0].detach().softmax(-1), 2).sum(1)[:, None, None]
        x = x + F.dropout(self.query.expand(rows, -1, -1), 0.3) + torch.distributions.Normal(x, 0.1).rsample()
        x = F.linear(x, F.dropout(self.linear.weight, 0.3))  # one mask for all samples
        return (x + self.linear.bias if torch.rand(()) < 0.5 else x - self.linear.bias) / 10


class Reshaped(nn.Module):
    def forward(self, x):
        flat = F.dropout(x.flatten(0, 1), 0.3).view_as(x)
        time_major = F.dropout(x.transpose(0, 1).reshape(-1, 4), 0.3).view(5, -1, 4).transpose(0, 1)
        return flat + time_major + F.dropout(torch.stack([x, -x]), 0.3).sum(0)


class SequenceFirst(nn.Module):
    """Its sequences are as long as some ranks' batches."""

    def __init__(self):
        super().__init__()
        self.layer, self.lstm = nn.TransformerEncoderLayer(4, 2, 6, 0.2), nn.LSTM(4, 4, 2, dropout=0.3)

    def forward(self, x):
        return self.lstm(self.layer(x[:, :3].transpose(0, 1)))[0].mean(0)[:, None] + x


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant, self.linear, self.norm = is_reentrant, nn.Linear(4, 4), nn.BatchNorm1d(5)

    def part(self, x):
        return F.dropout(self.norm(self.linear(F.dropout(x, 0.3))), 0.3).tanh()

    def forward(self, x):
        return self.part(x) if self.is_reentrant is None else checkpoint(self.part, x, use_reentrant=self.is_reentrant)


LAYERS = {
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout1d(0.3), nn.AlphaDropout(0.2), nn.Dropout(0.1, True)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.2, batch_first=True),
    "noise": Noise,
    "reshaped": Reshaped,
    "sequence first": SequenceFirst,
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Tanh(), nn.BatchNorm1d(5, momentum=None, affine=False)),
    "not checkpointed": functools.partial(Checkpointed, None),
    "checkpointed": functools.partial(Checkpointed, False),
    "reentrant": functools.partial(Checkpointed, True),
}


class Augmented(Dataset):
    """It draws from all three generators, and crops at random."""

    def __init__(self, shape, dtype):
        self.data = torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(0), dtype=dtype)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        start = random.randrange(3)
        x = self.data[index][..., start : start + self.data.shape[-1] - 2]
        return x * numpy.random.uniform(0.9, 1.1) + 0.1 * torch.rand(x.shape), index % 2


def build(kind, dtype):
    """A model, its data and its plan."""
    torch.manual_seed(0)
    if kind == "resnet18":
        from vision import timm

        return (
            timm.create_model("resnet18", num_classes=2, drop_path_rate=0.3, zero_init_last=False),
            Augmented((3, 40, 42), dtype),
            None,
        )
    if kind.startswith("BERT"):
        import transformers

        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=20, attn_implementation=kind.partition(" ")[2] or "sdpa", **sizes)
        layer = "bert.encoder.layer.*."
        plan = {layer + "attention.self.[qkv]*": "column", layer + "attention.output.dense": "row"}
        plan |= {layer + "intermediate.dense": "column", layer + "output.dense": "row"}
        texts = [(torch.randint(1, 20, (2 + at % 5,)), at % 2) for at in range(SAMPLES)]
        return transformers.BertForSequenceClassification(config), texts, plan
    return nn.Sequential(nn.Linear(4, 4), LAYERS[kind](), nn.Flatten(), nn.Linear(20, 2)), Augmented((5, 6), dtype), {}


def padded(samples):
    """Each rank pads to its own longest text."""
    texts, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)


def train(rt, kind, until=4, path=None, workers=0, dtype=torch.float64):
    """Goes on from the checkpoint at `path`, if there is one, and saves there. Returns the weights."""
    with ONE_THREAD:
        model, data, plan = build(kind, dtype)
    model, is_text = model.to(dtype), kind.startswith("BERT")
    size = GLOBAL_BATCH // rt.data_world_size // rt.strategy.layout().batches_per_rank
    data = DataLoader(data, size, shuffle=True, num_workers=workers, collate_fn=padded if is_text else None)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4 if kind == "resnet18" else 0.05, momentum=0.9)
    model, optimizer, loader = rt.prepare(model, optimizer, data, plan=plan)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    if path:
        rt.load(path, state, missing_ok=True)
    while state["step"] < until:
        for x, y in loader:
            rt.backward(F.cross_entropy(model(x, attention_mask=x > 0).logits if is_text else model(x), y))
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == until:
                break
    if path:
        rt.save(path, state)
    return {key: each.cpu() for key, each in whole(model.state_dict()).items()}
