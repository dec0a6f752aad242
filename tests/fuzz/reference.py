"""What a program means: its operations on whole batches in plain PyTorch, with `count=` as the manual defines it."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from programs import Objects, samples

BETWEEN = "without count= has come between"
AFTER_NO_SYNC = "cannot follow a counted backward"
BY_HAND = "before their mean over count= was"
SCALED = "while they carried the loss scale"
UNPREPARED = "is in no prepared model"


@dataclass
class Mean:
    """The part of one parameter's gradient that is a mean over counted samples."""

    total: int = 0
    value: object = 0
    is_open: bool = False
    is_closed: bool = False


class Reference(Objects):
    """`excused` has the messages that the program so far may have led to. Any other is a fault."""

    def __init__(self, setup):
        super().__init__(setup)
        self.means, self.excused = defaultdict(Mean), {UNPREPARED} if self.uses_loose and not setup.prepared else set()
        self.filled = set()  # the parameters that have got a gradient since they were last zeroed
        self.used = set()  # and those whose gradient a step has used
        self.overflows, self.is_scaled = 0, False
        self.has_dropped_count = False  # by hand, which a plain backward hides before the runtime has looked

    def trained(self):
        return list({id(each): each for at in range(len(self.optimizers)) for each in self.held(at)}.values())

    def is_counting(self, parameters=None):
        return any(self.means[each].is_open for each in (self.trained() if parameters is None else parameters))

    def is_finite(self, optimizer):
        return all(each.grad.isfinite().all() for each in self.held(optimizer) if each.grad is not None)

    def backward(self, uses, how, quiet, data):
        x, y, mask = samples(**data)
        parameters, count = self.trained(), int(mask.sum())
        self.last_loss = loss = self.loss(uses, x, y, mask | (not count))
        trainable = [each for each in parameters if each.requires_grad]
        found = torch.autograd.grad(loss, trainable, allow_unused=True) if trainable else ()
        gradients = {each: gradient for each, gradient in zip(trainable, found, strict=True) if gradient is not None}
        self.filled |= set(gradients)
        if how == "plain":
            self.excused |= {AFTER_NO_SYNC, BY_HAND} if self.is_counting() or self.has_dropped_count else set()
            self.excused |= {SCALED} if self.is_scaled else set()
        self.has_dropped_count = False
        self.is_scaled |= self.setup.scaled and how != "plain"
        for parameter in parameters:
            mean, change = self.means[parameter], gradients.get(parameter, 0)
            if how in ("number", "tensor"):
                self.excused |= {BETWEEN} if mean.is_closed else set()
                value = (mean.value * mean.total + change * count) / (mean.total + count or 1)
                change, self.means[parameter] = value - mean.value, Mean(mean.total + count, value, is_open=True)
            elif how == "mean":
                mean.is_closed = mean.is_open
            if isinstance(change, torch.Tensor):
                parameter.grad = change if parameter.grad is None else parameter.grad + change

    def assign(self, uses, optimizer, add, data):
        self.excused |= {BY_HAND} if self.is_counting() or self.has_dropped_count else set()
        self.excused |= {SCALED} if self.is_scaled else set()
        before = {each: each.grad if each.grad is None else each.grad.clone() for each in self.held(optimizer)}
        self.assign_from(self.loss(uses, *samples(**data)), optimizer, add)
        for parameter, old in before.items():
            if parameter.grad is None:
                self.filled.discard(parameter)
            elif old is None or not torch.equal(old, parameter.grad):
                self.filled.add(parameter)
            if not add and parameter.requires_grad:
                self.means[parameter].value = 0

    def zero(self, optimizer, how):
        super().zero(optimizer, how)
        self.has_dropped_count |= "by hand" in how and self.is_counting()
        self.excused |= {BY_HAND, BETWEEN} if self.is_counting() and not self.setup.prepared else set()
        for parameter in self.held(optimizer):
            self.means.pop(parameter, None)
        self.filled -= set(self.held(optimizer))
        self.used -= set(self.held(optimizer))

    def clip(self, optimizer, max_norm):
        norm = torch.nn.utils.clip_grad_norm_(self.held(optimizer), max_norm)
        for parameter in self.held(optimizer):
            if isinstance(self.means[parameter].value, torch.Tensor):
                self.means[parameter].value = self.means[parameter].value * (max_norm / (norm + 1e-6)).clamp(max=1)
        self.used -= set(self.held(optimizer))
        self.overflows += not norm.isfinite()
        self.is_scaled = False
        return norm.item()

    def step(self, optimizer, bare=False):
        if not (skipped := self.setup.scaled and not self.is_finite(optimizer)):
            self.optimizers[optimizer].step()
        self.start_anew(optimizer)
        self.used |= {each for each in self.held(optimizer) if each.grad is not None}
        self.overflows += skipped
        return skipped

    def start_anew(self, optimizer, own=True):
        """A step ends its own means, and those of the optimizers that no call has reached."""
        held, self.is_scaled = set(self.held(optimizer)), False
        reached = [at for at in range(len(self.optimizers)) if set(self.held(at)) & self.filled - held]
        going_on = {each for at in reached for each in self.held(at)} - held
        for parameter in set(self.means) - going_on - (set() if own else held):
            del self.means[parameter]

    def closure(self, optimizer, backward):
        self.start_anew(optimizer, own=False)
        self.zero(optimizer, "none")
        self.backward(**backward)
        self.step(optimizer)
        return self.last_loss.item()

    def replace(self, model, optimizer, seed, again):
        self.new_head(model, seed)
        self.optimizers[optimizer].add_param_group({"params": self.models[model].head.parameters()})

    def renew(self, optimizer):
        self.optimizers[optimizer] = self.make_optimizer(self.setup.optimizers[optimizer])

    def resume(self):
        """A checkpoint leaves out the gradients that a step has used, unless they have been clipped since."""
        for parameter in self.used:
            parameter.grad = None
        self.filled -= self.used
        self.used = set()
