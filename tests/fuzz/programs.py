"""The models of a drawn program, and its operations as a script would write them with `core`.

A program is a `Setup` and a list of operations, each a name and its keyword arguments.
"""

import contextlib
import math
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core

STRATEGIES = {
    "ddp": {"strategy": "ddp"},
    "overlap": {"strategy": "ddp", "options": {"ddp": {"bucket_cap_mb": 0.0001, "gradient_as_bucket_view": True}}},
    "fsdp": {"strategy": "fsdp", "options": {"fsdp": {"blocks": "trunk"}}},
}
EXPERTS = {"experts": {"strategy": "fsdp", "options": {"fsdp": {"blocks": ["trunk", "branches.*"]}}}}
# These need an even number of ranks.
MESHES = {
    "hybrid": {"strategy": "fsdp", "mesh": "replicate=2,shard=-1", "options": {"fsdp": {"blocks": "trunk"}}},
    "tensor": {"mesh": "shard=-1,tensor=2", "options": {"fsdp": {"blocks": "trunk"}}},
}
WHOLE = ("ddp", "overlap")  # only under these can autograd.grad see the weights
PLAN = {"trunk": "column", "head": "row"}
# These change what there is, so a run that resumes repeats them before it loads.
STRUCTURAL = ("freeze", "replace", "renew")


@dataclass(frozen=True)
class Setup:
    models: int
    optimizers: tuple  # for each, the names of its parts: "0.trunk", "1.head", "loose"
    prepared: bool  # the optimizers are given to `prepare`
    scaled: bool  # 16-mixed. Autocast leaves float64 alone, so only the loss scale is at work


class Net(nn.Module):
    """A sample picks its branch, so ranks use different parameters. Nothing ever uses `never`."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 4), nn.Linear(4, 4)
        self.branches = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("left", "right", "never")})

    def forward(self, x):
        hidden = self.head(self.trunk(x).tanh()).tanh()
        names = ["left" if row[0] > 0.5 else "right" for row in x]
        return torch.cat([self.branches[name](row) for name, row in zip(names, hidden, strict=True)])


def samples(seed, size, masked=False, poisoned=False):
    generator = torch.Generator().manual_seed(seed)
    x, y, chance = torch.randn(size, 5, generator=generator, dtype=torch.float64).split([3, 1, 1], dim=1)
    y = y.flatten().clone()
    y[0] *= math.nan if poisoned else 1
    return x, y, (chance.flatten() > 0) | (not masked)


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

    def loss(self, uses, x, y, mask):
        """The mean over the samples that the mask keeps, which is NaN for none."""
        output = sum(self.models[at](x) for at in uses) * (self.loose if self.uses_loose and 0 in uses else 1)
        return ((output - y).square() * mask).sum() / mask.sum()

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

    def batches(self, **data):
        """One global batch, through a prepared loader."""
        dataset = TensorDataset(*samples(**data))
        return self.rt.prepare(DataLoader(dataset, -(-len(dataset) // self.rt.data_world_size)))

    def backward(self, uses, how, quiet, data):
        with contextlib.ExitStack() as stack:
            for at in quiet:
                stack.enter_context(self.rt.no_sync(self.models[at]))
            for x, y, mask in self.batches(**data):
                loss = self.loss(uses, x, y, mask)
                count = {"number": int(mask.sum()), "tensor": mask.sum()}.get(how)
                loss.backward() if how == "plain" else self.rt.backward(loss, count)
        self.last_loss = loss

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

    def loss_scale(self):
        self.rt.backward(probe := torch.ones((), dtype=torch.float64, requires_grad=True))
        return probe.grad.item()


def run_stint(setup, strategy, earlier, operations, path, is_last):
    """Run a part of a program in this rank. It resumes after the `earlier` operations, and saves unless it is last."""
    outcome = {"results": [], "messages": []}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", core.CoreWarning)
        warnings.filterwarnings("ignore", "The ranks run different blocks")  # it costs memory, and changes no result
        try:
            with core.Runtime(
                precision="16-mixed" if setup.scaled else "32", **(STRATEGIES | EXPERTS | MESHES)[strategy]
            ) as rt:
                script = Script(rt, setup)
                for name, arguments in earlier or ():
                    if name in STRUCTURAL:
                        getattr(script, name)(**arguments)
                if earlier is not None:
                    rt.load(path, script.state())
                outcome["results"] = [getattr(script, name)(**arguments) for name, arguments in operations]
                outcome["weights"] = script.weights()
                if is_last:
                    outcome["loss_scale"] = script.loss_scale()
                else:
                    rt.save(path, script.state())
        except core.CoreError as error:
            outcome["messages"].append(str(error))
    outcome["messages"] += [str(each.message) for each in caught if each.category is core.CoreWarning]
    return outcome
