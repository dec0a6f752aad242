"""The models of a drawn program, and its operations as a script would write them with `core`.

A program is a `Setup` and a list of operations, each a name and its keyword arguments.
"""

import contextlib
import itertools
import math
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import loss_scale, one_ahead
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import core

STRATEGIES = {
    "ddp": {"strategy": "ddp"},
    "overlap": {"strategy": "ddp", "options": {"ddp": {"bucket_cap_mb": 0.0001, "gradient_as_bucket_view": True}}},
    "fsdp": {"strategy": "fsdp", "options": {"fsdp": {"blocks": "trunk"}}},
}
# These need an even number of ranks.
MESHES = {
    "hybrid": {"strategy": "fsdp", "mesh": "replicate=2,shard=-1", "options": {"fsdp": {"blocks": "trunk"}}},
    "tensor": {"mesh": "shard=-1,tensor=2", "options": {"fsdp": {"blocks": "trunk"}}},
    "context": {"mesh": "shard=-1,context=2", "options": {"fsdp": {"blocks": "trunk"}}, "recompute": True},
    "expert": {"mesh": "shard=-1,expert=2", "options": {"fsdp": {"blocks": "trunk"}}},
    "expert and context": {"mesh": "expert=2,context=-1", "options": {"fsdp": {"blocks": "trunk"}}, "offload": True},
}
WHOLE = ("ddp", "overlap")  # only under these can autograd.grad see the weights
PLAN = {"trunk": ("column", "sequence"), "head": "row", "branches.experts": "experts"}
# These change what there is, so a run that resumes repeats them before it loads.
STRUCTURAL = ("freeze", "replace", "renew")


@dataclass(frozen=True)
class Setup:
    models: int
    optimizers: tuple  # for each, the names of its parts: "0.trunk", "1.head", "loose"
    prepared: bool  # the optimizers are given to `prepare`
    scaled: bool  # 16-mixed. Autocast leaves float64 alone, so only the loss scale is at work


def data_ranks(size, strategy):
    return {"tensor": size // 2, "context": size // 2, "expert and context": 2}.get(strategy, size)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 4) / 4)

    def forward(self, hidden, chosen):
        return hidden * self.weight[chosen]


class Net(nn.Module):
    """A sample picks its branch, so ranks use different parameters. Nothing ever uses `never`."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 4), nn.Linear(4, 4)
        self.branches = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("left", "right", "never")})
        self.branches["experts"] = Experts()

    def body(self, x):
        return self.head(self.trunk(x).tanh()).tanh()

    def forward(self, x, recompute=None):
        if recompute:
            hidden = checkpoint(self.body, x.detach().requires_grad_(), use_reentrant=recompute == "reentrant")
        else:
            hidden = self.body(x)
        hidden = hidden + self.branches["experts"](hidden, (x[:, 1] > 0).long())
        names = ["left" if row[0] > 0.5 else "right" for row in x]
        return torch.cat([self.branches[name](row) for name, row in zip(names, hidden, strict=True)])


def samples(seed, size, masked=False, poisoned=False):
    generator = torch.Generator().manual_seed(seed)
    x, y, chance = torch.randn(size, 5, generator=generator, dtype=torch.float64).split([3, 1, 1], dim=1)
    y = y.flatten().clone()
    y[0] *= math.nan if poisoned else 1
    return x, y, (chance.flatten() > 0) | (not masked)


def classified(output, y, mask, **options):
    logits = torch.stack([output, -output, output * y], dim=1)
    return F.cross_entropy(logits, ((y > 0).long() + (y > 1)).masked_fill(~mask, -100), **options)


# Each is a mean over the samples that the mask keeps, and is NaN for none. Autograd shows no denominator of the first,
# and no count= is right for the last.
LOSSES = {
    "selected": lambda output, y, mask: (output - y)[mask].square().mean(),
    "by hand": lambda output, y, mask: ((output - y).square() * mask).sum() / mask.sum(),
    "mse": lambda output, y, mask: F.mse_loss(output, y, weight=mask.double()),
    "cross entropy": classified,
    "smoothed": lambda *batch: classified(*batch, label_smoothing=0.2),
    "class weights": lambda *batch: classified(*batch, weight=torch.tensor([0.5, 1, 3], dtype=torch.float64)),
}


def left_by_break(loader):
    for number, batch in enumerate(loader):
        yield batch
        if number:
            break


# Ways to fetch a loader's batches, and to leave it. With the first four, each batch is used before the next is fetched.
WAYS = {
    "all": iter,
    "islice": lambda loader: itertools.islice(loader, len(loader)),
    "break": left_by_break,
    "twice": lambda loader: (batch for batch in loader for _ in range(2)),
    "next": lambda loader: [next(iter(loader))],
    "ahead": one_ahead,
    "skip": lambda loader: itertools.islice(loader, len(loader) > 1, None),
    "list": lambda loader: reversed(list(loader)),
    "cycle": lambda loader: itertools.islice(itertools.cycle(loader), 2 * len(loader)),
}
EDITS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1),
    "value": lambda parameters: [each.grad.clamp_(-0.05, 0.05) for each in parameters],
    "factor": lambda parameters: [each.grad.mul_(0.5) for each in parameters],
    "copy": lambda parameters: [setattr(each, "grad", each.grad * 2) for each in parameters],
}


class Objects:
    """What both the script and its reference train."""

    def __init__(self, setup):
        torch.manual_seed(0)
        self.setup, self.models = setup, [Net().double() for _ in range(setup.models)]
        self.loose = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        self.uses_loose = any("loose" in parts for parts in setup.optimizers)
        self.optimizers = [self.make_optimizer(parts) for parts in setup.optimizers]

    def make_optimizer(self, parts):
        # With decay and momentum, a gradient of zeros and none at all give different weights.
        return torch.optim.SGD([each for part in parts for each in self.part(part)], 0.1, 0.5, weight_decay=0.1)

    def part(self, name):
        if name == "loose":
            return [self.loose]
        return list(getattr(self.models[int(name[0])], name[2:]).parameters())

    def held(self, optimizer):
        return [each for group in self.optimizers[optimizer].param_groups for each in group["params"]]

    def loss(self, uses, x, y, mask, kind="by hand", recompute=None):
        output = sum(self.models[at](x, recompute) for at in uses)
        return LOSSES[kind](output * (self.loose if self.uses_loose and 0 in uses else 1), y, mask)

    def edit(self, optimizer, how):
        EDITS[how]([each for each in self.held(optimizer) if each.grad is not None])

    def loop(self, way, batch_size, data, optimizer, backward):
        """Train on a loader of several batches. `optimizer` steps after each, unless it is `None`."""
        for batch in WAYS[way](self.loader(batch_size, data)):
            self.backward_on(batch, **backward)
            if optimizer is not None:
                self.step(optimizer, bare=False)
                self.zero(optimizer, "none")

    def freeze(self, part, frozen):
        for parameter in self.part(part):
            parameter.requires_grad_(not frozen)

    def new_head(self, model, seed):
        torch.manual_seed(seed)
        self.models[model].head = nn.Linear(4, 4).double()

    def zero(self, optimizer, how):
        if how in ("none", "zeros"):
            self.optimizers[optimizer].zero_grad(set_to_none=how == "none")
        for parameter in self.held(optimizer) if "by hand" in how else ():
            parameter.grad = None if parameter.grad is None or "none" in how else parameter.grad.zero_()

    def assign_from(self, loss, optimizer, add):
        parameters = [each for each in self.held(optimizer) if each.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if not add or parameter.grad is None:
                parameter.grad = gradient
            elif gradient is not None:
                parameter.grad += gradient

    def weights(self):
        found = {
            f"{at}.{name}": each for at, model in enumerate(self.models) for name, each in model.named_parameters()
        }
        found["loose"] = self.loose
        return {name: getattr(each, "full_tensor", each.detach)().tolist() for name, each in found.items()}


class Script(Objects):
    def __init__(self, rt, setup):
        super().__init__(setup)
        self.rt, self.models = rt, [rt.prepare(model, plan=PLAN) for model in self.models]
        for optimizer in self.optimizers if setup.prepared else ():
            rt.prepare(optimizer)
        if not setup.prepared:  # sharding has replaced the parameters
            self.optimizers = [self.make_optimizer(parts) for parts in setup.optimizers]

    def loader(self, batch_size, data):
        """`batch_size` is that of the global batch."""
        return self.rt.prepare(DataLoader(TensorDataset(*samples(**data)), -(-batch_size // self.rt.data_world_size)))

    def backward(self, data, **backward):
        for batch in self.loader(data["size"], data):
            self.backward_on(batch, **backward)

    def backward_on(self, batch, uses, how, quiet, kind, recompute):
        with contextlib.ExitStack() as stack:
            for at in quiet:
                stack.enter_context(self.rt.no_sync(self.models[at]))
            loss, mask = self.loss(uses, *batch, kind, recompute), batch[2]
            count = {"number": int(mask.sum()), "tensor": mask.sum()}.get(how)
            loss.backward() if how == "plain" else self.rt.backward(loss, count)
        self.last_loss = loss

    def unloaded(self, data, **backward):
        """A backward on data that no loader has handed out."""
        rt = self.rt
        self.backward_on([each.chunk(rt.data_world_size)[rt.data_rank] for each in samples(**data)], **backward)

    def assign(self, uses, optimizer, add, data):
        x, y, mask = (each.chunk(self.rt.world_size)[self.rt.global_rank] for each in samples(**data))
        self.assign_from(self.loss(uses, x, y, mask), optimizer, add)

    def clip(self, optimizer, max_norm):
        return self.rt.clip_grad_norm(self.held(optimizer), max_norm).item()

    def step(self, optimizer, bare):
        if bare:
            return self.optimizers[optimizer].step() or False
        return self.rt.optimizer_step(self.optimizers[optimizer]).skipped

    def closure(self, optimizer, backward):
        def closure():
            self.optimizers[optimizer].zero_grad()
            self.backward(**backward)
            return self.last_loss

        return self.rt.optimizer_step(self.optimizers[optimizer], closure).loss.item()

    def replace(self, model, optimizer, seed, again):
        self.new_head(model, seed + self.rt.global_rank)
        if again:
            self.rt.prepare(self.models[model])
        self.optimizers[optimizer].add_param_group({"params": self.models[model].head.parameters()})

    def renew(self, optimizer):
        self.optimizers[optimizer] = self.rt.prepare(self.make_optimizer(self.setup.optimizers[optimizer]))

    def state(self):
        state = {f"model {at}": model for at, model in enumerate(self.models)} | {"loose": self.loose}
        return state | {f"optimizer {at}": optimizer for at, optimizer in enumerate(self.optimizers)}


def run_stint(setup, strategy, earlier, operations, path, is_last):
    """Run a part of a program in this rank. It resumes after the `earlier` operations, and saves unless it is last."""
    outcome = {"results": [], "stop": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", core.CoreWarning)
        try:
            with core.Runtime(precision="16-mixed" if setup.scaled else "32", **(STRATEGIES | MESHES)[strategy]) as rt:
                script = Script(rt, setup)
                for name, arguments in earlier or ():
                    if name in STRUCTURAL:
                        getattr(script, name)(**arguments)
                if earlier is not None:
                    rt.load(path, script.state())
                outcome["results"] = [getattr(script, name)(**arguments) for name, arguments in operations]
                outcome["weights"] = script.weights()
                # A step or a save checks what has been left to the next one.
                rt.save(path, script.state()) if not is_last else rt.optimizer_step(torch.optim.SGD([nn.Parameter()]))
                if is_last and setup.scaled:
                    outcome["loss_scale"] = loss_scale(rt)
        except core.CoreError as error:
            outcome["stop"] = str(error)
    outcome["warnings"] = [str(each.message) for each in caught if each.category is core.CoreWarning]
    return outcome
