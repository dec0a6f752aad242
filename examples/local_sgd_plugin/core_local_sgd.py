"""Local SGD with an outer optimizer (DiLoCo), for machines that share a slow network.

Each rank trains its own copy of the model. Every `inner_steps` steps the ranks average how far they have moved from
their common start. An outer optimizer, SGD with Nesterov momentum, takes that for a gradient, and all go on from there.

    core run --devices 2 --strategy local_sgd train.py
"""

import core
from builtin_plugins.distributed import ProcessGroupStrategy

DEFAULTS = {"inner_steps": 50, "outer_lr": 0.7, "outer_momentum": 0.9}


class Outer:
    """The outer optimizer that goes with one of the script's optimizers."""

    def __init__(self, strategy):
        self.strategy, self.options = strategy, {**DEFAULTS, **strategy.options}
        self.steps, self.start, self.optimizer = 0, [], None

    def begin(self, start):
        import torch  # a plugin is imported at every start, so torch waits until here

        rate, momentum = self.options["outer_lr"], self.options["outer_momentum"]
        self.start = [each.detach().to(self.strategy.device, copy=True) for each in start]
        self.optimizer = torch.optim.SGD(self.start, rate, momentum, nesterov=momentum > 0)

    def before_step(self, inner, args, kwargs):
        if self.optimizer is None:
            self.begin(parameters_of(inner))

    def after_step(self, inner, args, kwargs):
        self.steps += 1
        if self.steps % self.options["inner_steps"]:
            return
        pairs = list(zip(self.start, parameters_of(inner), strict=True))
        for start, weight in pairs:
            total = self.strategy.all_reduce((start - weight.detach()).reshape(-1), "sum", None)
            start.grad = total.view(start.shape) / self.strategy.environment.world_size
        self.optimizer.step()
        self.optimizer.zero_grad()
        for start, weight in pairs:
            weight.detach().copy_(start)

    def state_dict(self):
        return self.optimizer and {"steps": self.steps, "start": self.start, "outer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.steps, self.optimizer = state["steps"] if state else 0, None
        if state:
            self.begin(state["start"])
            self.optimizer.load_state_dict(state["outer"])


def parameters_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


class LocalSgd(ProcessGroupStrategy):
    name = "local_sgd"

    def __init__(self, config, accelerator, environment):
        super().__init__(config, accelerator, environment)
        self.outers = {}  # by the script's optimizer, in the order in which they were prepared
        if type(steps := self.options.get("inner_steps", 1)) is not int or steps < 1:
            raise core.CoreError(f"inner_steps={steps!r} is not valid. Give a whole number of 1 or more.")

    def option_names(self):
        return DEFAULTS

    def layout(self):
        """Each rank has data and weights of its own, so the runtime averages nothing, and saves every copy."""
        ranks = range(self.environment.world_size)
        return core.Layout(data=ranks, model=ranks)

    def prepare_optimizer(self, optimizer):
        if optimizer not in self.outers:
            outer = self.outers[optimizer] = Outer(self)
            optimizer.register_step_pre_hook(outer.before_step)
            optimizer.register_step_post_hook(outer.after_step)

    def state_dict(self):
        return {str(number): outer.state_dict() for number, outer in enumerate(self.outers.values())}

    def load_state_dict(self, state):
        for number, outer in enumerate(self.outers.values()):
            outer.load_state_dict(state.get(str(number)))


@core.hookimpl
def make_strategy(config, accelerator, environment):
    if config.precision == "16-mixed":
        return core.Decline("local_sgd", "a rank that skips an overflow would fall out of step; use bf16-mixed")
    return LocalSgd.offer(-1, "ranks train apart, and meet now and then", config, accelerator, environment)
