"""What a program means: its operations on whole batches in plain PyTorch, with `count=` as the manual defines it."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from programs import Objects, samples
from torch.utils.data import DataLoader, TensorDataset

# The stops that a program may end in.
BETWEEN = "has come between two calls"
AFTER_NO_SYNC = "cannot follow a counted backward"
UNPREPARED = "is in no prepared model"
EDITED_LOCALLY = "before they were averaged"
EDITED_APART = "changed their averaged gradients differently"
DENOMINATOR = "another number of labels or weights"
AMBIGUOUS = "may be about several batches"
ASSIGNED = "has assigned gradients of its own"
STOPS = ASSIGNED, BETWEEN, AFTER_NO_SYNC, UNPREPARED, EDITED_LOCALLY, EDITED_APART, DENOMINATOR, AMBIGUOUS


@dataclass
class Mean:
    """The part of one parameter's gradient that is a mean over counted samples."""

    total: int = 0
    value: object = 0
    is_open: bool = False
    is_closed: bool = False


class Reference(Objects):
    """`excused` has the stops that the program so far may have led to. Any other is a fault."""

    def __init__(self, setup):
        super().__init__(setup)
        self.means, self.excused = defaultdict(Mean), {UNPREPARED} if self.uses_loose and not setup.prepared else set()
        self.filled = set()  # the parameters that have got a gradient since they were last zeroed
        self.used = set()  # and those whose gradient a step has used
        self.overflows = 0
        self.local = set()  # and those whose gradient `no_sync` may have kept on its rank
        self.assigned = set()  # and those whose gradient the script has assigned, until that is averaged
        self.stepped = set()  # and those that no backward has reached since their step
        self.has_dropped_count = False  # by hand, which a plain backward hides before the runtime has looked

    def trained(self):
        return list({id(each): each for at in range(len(self.optimizers)) for each in self.held(at)}.values())

    def is_counting(self, parameters=None):
        return any(self.means[each].is_open for each in (self.trained() if parameters is None else parameters))

    def is_finite(self, optimizer):
        return all(each.grad.isfinite().all() for each in self.held(optimizer) if each.grad is not None)

    def close_counts(self, parameters):
        for parameter in parameters:
            self.means[parameter].is_closed = self.means[parameter].is_open

    def loader(self, batch_size, data):
        return DataLoader(TensorDataset(*samples(**data)), batch_size)

    def loop(self, way, batch_size, data, optimizer, backward):
        if way not in ("all", "islice", "break", "twice", "next"):
            self.excused.add(AMBIGUOUS)
        super().loop(way, batch_size, data, optimizer, backward)

    def backward(self, data, **backward):
        self.backward_on(samples(**data), **backward)

    def unloaded(self, data, **backward):
        self.excused |= {AMBIGUOUS} if backward["quiet"] else set()
        self.backward(data, **backward)

    def edit(self, optimizer, how):
        self.excused |= {EDITED_LOCALLY} if self.local else set()
        self.close_counts(self.held(optimizer))
        self.used -= set(self.held(optimizer))
        super().edit(optimizer, how)

    def backward_on(self, batch, uses, how, quiet, kind, recompute):
        x, y, mask = batch
        parameters, count = self.trained(), int(mask.sum())
        self.last_loss = loss = self.loss(uses, x, y, mask | (not count), kind)
        trainable = [each for each in parameters if each.requires_grad]
        found = torch.autograd.grad(loss, trainable, allow_unused=True) if trainable else ()
        gradients = {each: gradient for each, gradient in zip(trainable, found, strict=True) if gradient is not None}
        self.filled, self.stepped = self.filled | set(gradients), self.stepped - set(gradients)
        self.overflows += not loss.isfinite()
        if how == "plain" and (self.is_counting() or self.has_dropped_count):
            self.excused |= {AFTER_NO_SYNC, BETWEEN}
        if how == "mean" and quiet and (not mask.all() or kind == "class weights"):
            self.excused.add(DENOMINATOR)
        self.excused |= {ASSIGNED} if self.assigned else set()
        self.has_dropped_count = False
        self.assigned = {each for each in self.assigned if quiet or not each.requires_grad}
        self.local = set(parameters) if quiet else {each for each in self.local if not each.requires_grad}
        for parameter in parameters:
            mean, change = self.means[parameter], gradients.get(parameter, 0)
            if how in ("number", "tensor"):
                self.excused |= {BETWEEN} if mean.is_closed else set()
                value = (mean.value * mean.total + change * count) / (mean.total + count or 1)
                change, self.means[parameter] = value - mean.value, Mean(mean.total + count, value, is_open=True)
            else:
                mean.is_closed = mean.is_open
            if isinstance(change, torch.Tensor):
                parameter.grad = change if parameter.grad is None else parameter.grad + change

    def assign(self, uses, optimizer, add, data):
        self.excused |= {EDITED_LOCALLY} if self.local else set()
        self.excused |= {EDITED_APART} if set(self.held(optimizer)) & self.filled - self.stepped else set()
        self.close_counts(self.held(optimizer))
        self.assigned |= set(self.held(optimizer))
        before = {each: each.grad if each.grad is None else each.grad.clone() for each in self.held(optimizer)}
        self.assign_from(self.loss(uses, *samples(**data)), optimizer, add)
        for parameter, old in before.items():
            if parameter.grad is None:
                self.filled.discard(parameter)
            elif old is None or not torch.equal(old, parameter.grad):
                self.filled.add(parameter)

    def zero(self, optimizer, how):
        super().zero(optimizer, how)
        self.has_dropped_count |= "by hand" in how and self.is_counting()
        self.excused |= {EDITED_LOCALLY, BETWEEN} if self.is_counting() and not self.setup.prepared else set()
        for parameter in self.held(optimizer):
            self.means.pop(parameter, None)
        self.filled -= set(self.held(optimizer))
        self.used -= set(self.held(optimizer))

    def clip(self, optimizer, max_norm):
        norm = torch.nn.utils.clip_grad_norm_(self.held(optimizer), max_norm)
        self.close_counts(self.held(optimizer))
        self.used -= set(self.held(optimizer))
        self.overflows += not norm.isfinite()
        return norm.item()

    def step(self, optimizer, bare=False):
        if not (skipped := self.setup.scaled and not self.is_finite(optimizer)):
            self.optimizers[optimizer].step()
        self.start_anew(optimizer)
        self.used |= {each for each in self.held(optimizer) if each.grad is not None}
        self.overflows += skipped
        self.stepped, self.assigned = self.stepped | set(self.held(optimizer)), set()
        return skipped

    def start_anew(self, optimizer, own=True):
        """A step ends its own means, and those of the optimizers whose gradients are still zero."""
        held, self.local = set(self.held(optimizer)), set()
        has_numbers = {each for each in self.filled - held if each.grad is not None and each.grad.any()}
        reached = [at for at in range(len(self.optimizers)) if set(self.held(at)) & has_numbers]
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
