"""The eight hooks. An implementation is marked `@core.hookimpl`, and takes only the arguments that it needs.

The five discovery hooks are asked of every plugin at every start, and by `core list-plugins`. Keep them, and the
`build` of their offers, cheap: import neither torch nor a vendor library until a cheap look has found the hardware,
start no device, and use no network. A plugin that raises in one, or answers with another type, is set aside whole.

The two operations go to the chosen strategy's plugin, then to the chosen accelerator's, then to the plugin
named `operations`. Any plugin may wrap them with `@core.hookimpl(wrapper=True)`; the wrapper must `return (yield)`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pluggy

from core._contracts.values import Decline, Group, Offer, StepResult

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from core import Accelerator, Config, Description, Environment, Runtime

PROJECT = "core"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

DISCOVERY_HOOKS = ("create_accelerator", "create_axis", "create_precision", "detect_environment", "make_strategy")
OPERATION_HOOKS = ("all_gather", "optimizer_step")
HOOKS = (*DISCOVERY_HOOKS, "describe_model", *OPERATION_HOOKS)

Answer: TypeAlias = Offer | Decline | Sequence[Offer | Decline] | None


@hookspec
def create_accelerator(config: Config) -> Answer:
    """Offer a kind of device; `build` returns an `Accelerator`. Asked first.

    Decline with the cure when the hardware is missing, and with `warn=True` when it is there but unusable, so that
    nobody trains on a slower device unawares.
    """


@hookspec
def create_precision(config: Config, accelerator: Accelerator) -> Answer:
    """Offer a way to compute on the chosen accelerator; `build` returns a `Precision`. Asked second.

    A precision is always chosen by name, `"32"` unless the user gives one. A priority only settles which plugin serves
    a name that several offer; the built-in ones have 0. Decline with the cure where the device cannot run it.
    """


@hookspec
def detect_environment(config: Config, environ: Mapping[str, str], accelerator: Accelerator) -> Answer:
    """Offer the launcher whose variables are in `environ`; `build` returns an `Environment`. Asked third.

    Offer whenever the variables are there, even if they are malformed, and raise `CoreError` from `build`. Were the
    plugin to decline or raise here, each of the launcher's processes would train alone as rank 0.
    """


@hookspec
def create_axis(config: Config, accelerator: Accelerator) -> Answer:
    """Offer an axis that users can name in `mesh`; `build` returns an `Axis`. Asked before the strategy.

    An axis is always chosen by name, and a priority only settles which plugin serves a name that several offer. Each
    name's best offer is built, also if the mesh leaves it out, since plans may have its styles. Decline with the cure
    where the device cannot run it.
    """


@hookspec
def make_strategy(config: Config, accelerator: Accelerator, environment: Environment) -> Answer:
    """Offer a way to train on the chosen devices and ranks; `build` returns a `Strategy`. Asked last.

    The launcher asks too, before any rank exists. There `config.devices` says how many devices it is to use.
    """


@hookspec(firstresult=True)
def describe_model(model: Module) -> Description | None:
    """Say what your library knows of this model, or return `None` if it is none of the library's.

    `prepare` asks about a model and its submodules, for their plans and blocks. `save` and `load` ask about the whole
    model, inside any wrappers for compiling and checkpointing. Look for your library in `sys.modules`, and do not
    import it: a script that has one of its models has done that. The first answer counts, and those that are marked
    `trylast=True`, as the built-in ones are, come last.
    """


@hookspec(firstresult=True)
def all_gather(runtime: Runtime, tensor: Tensor, group: Group | None, sync_grads: bool) -> Tensor | None:
    """Stack one tensor from each rank of `group` (`None` is all ranks), in rank order.

    The members pass equal shapes and dtypes, on `runtime.device`; the tensor may be a whole tree packed flat. Answer
    with new memory of shape `(ranks, *tensor.shape)`, also on one rank, or with `None` to pass. With `sync_grads`,
    the input's gradient has to be the sum, over the ranks, of the gradients of its row.
    """


@hookspec(firstresult=True)
def optimizer_step(
    runtime: Runtime, optimizer: Optimizer, closure: Callable[[], Any] | None, kwargs: Mapping[str, Any]
) -> StepResult | None:
    """Call `optimizer.step` once, with `closure` if there is one, and with `kwargs`.

    The gradients are reduced and unscaled, or will be when `closure` returns: only step. Answer with a `StepResult`
    that holds what `step` returned. `None` passes the call on, so after a step it would cause a second one.
    """
