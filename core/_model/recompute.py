"""The setting `recompute`: each block keeps only its inputs, and runs a second time in the backward.

torch's non-reentrant checkpoint decides when. We see to it that the second run finds what the first found, and that it
changes nothing.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from core._contracts.accelerator import Accelerator
from core._contracts.errors import CoreError, describe, log, warn
from core._contracts.precision import Precision
from core._contracts.sharding import Sharding
from core._contracts.strategy import Strategy
from core._model.context import Context
from core._model.forwards import WrappedForward
from core._model.moments import Moment
from core._model.view import unwrap
from core._utils.checksums import checksum, is_due
from core._utils.seeds import host_state, set_host_state


def check_can_recompute(strategy: Strategy) -> None:
    """Refuse the setting where a block cannot be run again as it ran."""
    if strategy.accelerator.lazy:
        raise CoreError(
            f"recompute cannot work on {strategy.accelerator.name!r}, whose compiler would merge a block's two runs "
            "into one and save no memory. Leave it out, and call the blocks through the checkpoint function of that "
            "device's own library."
        )
    if strategy.devices_per_rank > 1 or strategy.ranks_share_process:
        raise CoreError(
            f"recompute cannot work under {strategy.name}, which runs several devices in one process, so that a block "
            "cannot be put back as it was. Use a strategy with one process for each device, or leave recompute out."
        )


@contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Give the cause and the cure where torch finds that a block's two runs differ."""
    try:
        yield
    except CheckpointError as error:
        raise CoreError(
            "With recompute, a block computed something else when it ran again in the backward. It depends on state "
            "outside itself and its arguments, such as a `with sdpa_kernel(...)` around the model's call. Keep "
            "rt.backward inside that context, give the block that state as an argument, or leave recompute out."
        ) from error


class Recompute:
    """Wraps the forward of each outermost block of the prepared models.

    Attributes:
        is_closed: The runtime has ended, so the blocks run plainly.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._strategy = context, context.groups.world.strategy
        plugins = (self._strategy, self._strategy.accelerator, *self._strategy.mesh_axes)
        homes = {base.__module__.partition(".")[0] for plugin in plugins for base in type(plugin).__mro__[:-1]}
        self._machinery = homes - {"__main__", "__mp_main__", "abc", "typing"} | {"torch"}
        self._has_warned = self.is_closed = False
        context.events.placing.append(self._adopt)

    def close(self) -> None:
        self.is_closed = True

    def _adopt(self, placed: nn.Module) -> None:
        """Wrap the blocks of a model. For a new layer, those are the blocks of the model that it has been put into."""
        known = next((model for model in self._context.models if unwrap(placed) in model.modules()), None)
        model = placed if known is None else known
        blocks = self._blocks(model)
        for block in blocks:
            _Forward.put_on(block, self)
        log("%d blocks of %s run again in the backward", len(blocks), type(model).__name__)
        if not blocks and known is None and self._context.groups.world.is_global_zero:
            warn(
                f"recompute saves no memory in {type(model).__name__}, which has no blocks. Keep its layers in an "
                "nn.ModuleList or an nn.Sequential."
            )

    def _blocks(self, model: nn.Module) -> list[nn.Module]:
        try:
            blocks: Sequence[nn.Module] = self._strategy.blocks(model)
        except CoreError:  # the strategy's options are for the models that it shards, and this one stays whole
            blocks = Sharding.blocks(self._strategy, model)
        inner = {module for block in blocks for module in block.modules() if module is not block}
        # The state of a scripted module is out of Python's reach.
        return [
            block
            for block in blocks
            if block not in inner and not any(isinstance(each, torch.jit.ScriptModule) for each in block.modules())
        ]

    def warn_of_eager(self, block: nn.Module) -> None:
        if not self._has_warned and self._context.groups.world.is_global_zero:
            self._has_warned = True
            warn(
                f"With recompute, {type(block).__name__} runs without being compiled. It has buffers, changes its "
                "attributes or arguments, as by adding to a cache, or does not fit in one graph."
            )

    def run(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, checks_weights: bool) -> Any:
        """Run a block for the first time. With `checks_weights`, also look for writes through `.data`."""
        weights, name = list(block.parameters()), type(block).__name__
        if any(map(nn.parameter.is_lazy, weights)) or not _can_hook_saved_tensors():
            return forward(*args, **kwargs)
        moment = self._remember(block, args, kwargs)
        if not any(each.needs_gradient for each in moment.tensors):
            return forward(*args, **kwargs)
        surroundings, first = _Surroundings(self._context), [(args, kwargs)]

        def run_block(_: Tensor) -> Any:
            if first:  # the graph must not keep the arguments themselves: a cache among them leads back to it
                given, named = first.pop()
                return forward(*given, **named)
            _check_kept(moment, name, is_first_run=False)
            with moment.restored() as (given, named), surroundings.restored():
                return forward(*given, **named)

        weights = [each for each in weights if checks_weights and type(each) is nn.Parameter and not each.is_meta]
        before = [checksum(each) for each in weights]
        # The empty tensor tells torch whose autocast to restore. Without an early stop, every rank's second run makes
        # all the collectives of the first.
        marker = torch.empty(0, device=self._strategy.device)
        result = checkpoint(run_block, marker, use_reentrant=False, preserve_rng_state=False, early_stop=False)
        if any(checksum(each) != old for each, old in zip(weights, before, strict=True)):
            raise CoreError(
                f"{name} writes to one of its parameters while it runs, so recompute cannot run it again as it ran. "
                "Make the write outside the model's call, make that tensor a buffer, or leave recompute out."
            )
        _check_kept(moment, name, is_first_run=True)
        for held in moment.tensors:
            held.drop_needless_copy()
        return result

    def _remember(self, block: nn.Module, args: Any, kwargs: Any) -> Moment:
        try:
            return Moment(block, args, kwargs, self._context.models.shards, self._machinery)
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise CoreError(
                f"recompute cannot remember the state of {type(block).__name__}, since one of its attributes or "
                f"arguments cannot be copied ({describe(error)}). Keep that object out of the block, or leave "
                "recompute out."
            ) from error


def _check_kept(moment: Moment, block: str, is_first_run: bool) -> None:
    """Stop if a tensor that the second run needs has been overwritten."""
    for tensor in (each.tensor for each in moment.tensors if each.is_lost()):
        what = f"{'a weight' if isinstance(tensor, nn.Parameter) else 'an input'} of shape {tuple(tensor.shape)}"
        if is_first_run:
            raise CoreError(
                f"{block} writes in place to {what}, so recompute cannot run it again as it ran. Compute out of place, "
                "with `x = x + y` for `x += y` and with inplace=False; or leave recompute out."
            )
        raise CoreError(
            f"{block} has read {what} that was written to in place before the backward, so recompute cannot run it "
            "again as it ran. Compute out of place, with `x = x + y` for `x += y`, and step the optimizer after the "
            "backward; or leave recompute out."
        )


def _can_hook_saved_tensors() -> bool:
    """Tell whether a checkpoint can begin here. Inside `torch.func.grad` it cannot."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return True
    except RuntimeError:
        return False


class _Surroundings:
    """The state of the process at a block's first run: the generators, the default dtype, and exact mode's call."""

    def __init__(self, context: Context) -> None:
        self._context, self._strategy = context, context.groups.world.strategy
        self._state = self._read()
        self._call = context.exact._running if context.exact else None

    def _read(self) -> tuple[Any, ...]:
        return host_state(), self._strategy.accelerator.get_rng_state(self._strategy.device), torch.get_default_dtype()

    def _write(self, on_host: tuple[Any, ...], on_device: Tensor | None, dtype: torch.dtype) -> None:
        set_host_state(on_host)
        if on_device is not None:
            self._strategy.accelerator.set_rng_state(self._strategy.device, on_device)
        torch.set_default_dtype(dtype)

    @contextmanager
    def restored(self) -> Iterator[None]:
        exact, precision, accelerator = self._context.exact, self._context.precision, self._strategy.accelerator
        with ExitStack() as undo:
            undo.callback(self._write, *self._read())
            self._write(*self._state)
            if (
                type(precision).autocast is not Precision.autocast
                or type(accelerator).autocast is not Accelerator.autocast
            ):
                undo.enter_context(precision.autocast(self._strategy.device))  # torch restores only its own
            if exact and self._call and exact._running is not self._call:
                undo.enter_context(exact._running_in(self._call))
            yield


class _Forward(WrappedForward[Recompute]):
    _calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or self.owner.is_closed:
            return self.__wrapped__(*args, **kwargs)
        is_compiling = torch.compiler.is_compiling()
        # The compiler takes a checkpoint into its graph only if the block changes no Python object. Buffers are
        # left out too, since not every back end would keep the second run from writing to them.
        if is_compiling and not list(self.module.buffers()):
            traced = checkpoint(self._if_traced, args, kwargs, use_reentrant=False)
            if traced:
                return traced[0]
        return self._run_eagerly(args, kwargs, is_compiling)

    def _if_traced(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """Run the block inside a graph. Where the compiler has given up and calls this plainly, do nothing."""
        return (self.__wrapped__(*args, **kwargs),) if torch.compiler.is_compiling() else ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_eagerly(self, args: Any, kwargs: Any, was_compiling: bool) -> Any:
        if was_compiling:
            self.owner.warn_of_eager(self.module)
        self._calls += 1
        return self.owner.run(self.module, self.__wrapped__, args, kwargs, is_due(self._calls))
