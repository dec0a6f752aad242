"""`Runtime`: the one object that a script talks to."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from core._checkpoint.loading import load
from core._checkpoint.parts import Parts
from core._checkpoint.saving import Saver
from core._contracts.accelerator import Accelerator
from core._contracts.environment import Environment
from core._contracts.errors import CoreError
from core._contracts.strategy import Strategy
from core._contracts.values import Group, StepResult
from core._data.batches import Shard
from core._data.loader import Loader, Loaders
from core._data.samples import Samples
from core._data.tracker import BatchTracker
from core._distributed.collectives import Collectives
from core._distributed.failures import account_for, latest_account, trace_failure, uncaught_error
from core._distributed.start import select, start
from core._distributed.stopping import Stopping
from core._model import view
from core._model.calls import Calls
from core._model.context import Context
from core._model.mixing import MixedLosses
from core._model.plans import Plan
from core._model.precision import Casts
from core._model.preparation import Preparation
from core._model.recompute import Recompute, check_can_recompute, explaining_mismatch
from core._model.same_data import SameData
from core._model.statistics import RunningStatistics
from core._model.sync_norm import SyncNorms
from core._model.unsharded import Unsharded
from core._plugins.routing import describer, route
from core._training.gradients import Gradients
from core._training.memory import explain_memory
from core._training.preparing import prepare
from core._training.replicas import Replicas
from core._training.training import Training

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


class Runtime:
    """Chooses the devices and the strategy, joins the other ranks, and runs a training loop's steps on them.

    Use it as a context manager. Each setting but the last two is also a `CORE_<NAME>` variable and a flag of
    `core run`. An argument beats a variable, and must not contradict a flag. `None` and `"auto"` leave one unset.

    Args:
        accelerator: A name from `core list-plugins`, in place of the best one.
        strategy: The same, for the strategy.
        environment: The same, for the environment.
        devices: A count or a list of indices, for each machine. Unset, it is what the launcher started, or 1.
        mesh: How all devices share the work, as the sizes of axes: `replicate` (whole copies), `shard` (weights are
            gathered for use), and those of plugins, such as `expert`, `context` and `tensor`. One may be -1, and one
            that is left out is 1.
        precision: `32` (the default), `64`, `bf16-mixed`, `16-mixed`, `bf16-true`, `16-true`, or a plugin's.
        seed: Seeds Python, NumPy and torch. All ranks draw alike until training starts, and apart from then on.
        memory_format: `channels_last`, `channels_last_3d` or `contiguous_format`, for weights and inputs.
        timeout: How many seconds a rank waits for the others; 1800 by default.
        debug: Check that the ranks make the same collective calls, and hold the same weights after every step.
        exact: Make random layers, batch norm and augmentation give the same on any number of ranks.
        recompute: Keep only each block's inputs, and run it again in the backward (activation checkpointing).
        offload: Keep sharded weights, their gradients and their optimizer state on the host.
        options: Options by the name that they are for, such as `{"ddp": {"bucket_cap_mb": 50}}`.
        plugins: Modules or objects with hooks, used as if they were installed.

    Raises:
        CoreError: A setting is not valid, or cannot be had here. The message gives the cure.

    Attributes:
        device: This rank's device.
        accelerator: The chosen accelerator.
        strategy: The chosen strategy.
        environment: The chosen environment.
        precision: The precision's name.
        global_rank: This rank, among all.
        local_rank: This rank, among those of its machine.
        node_rank: The index of this machine.
        world_size: The number of ranks.
        data_rank: Which part of each global batch this rank reads. Ranks along `context` and `tensor` read the same.
        data_world_size: The number of those parts.
        data_group: This rank and one for each other part, as the `group` of a collective. `None` if that is all ranks.
        mesh: torch's `DeviceMesh` with all axes, if `mesh` was given and the strategy has one. Else `None`.
    """

    def __init__(
        self,
        *,
        accelerator: str | None = None,
        strategy: str | None = None,
        environment: str | None = None,
        devices: int | Sequence[int] | str | None = None,
        mesh: Mapping[str, int] | str | None = None,
        precision: str | int | None = None,
        seed: int | None = None,
        memory_format: str | torch.memory_format | None = None,
        timeout: float | None = None,
        debug: bool | None = None,
        exact: bool | None = None,
        recompute: bool | None = None,
        offload: bool | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        plugins: Sequence[object] | None = None,
    ) -> None:
        selection, notices = select({name: value for name, value in locals().items() if name != "self"})
        gather, step = route(selection, "all_gather", Tensor), route(selection, "optimizer_step", StepResult)
        selection.strategy.describe_model = describer(selection)
        Casts.of(selection.precision)  # refuse a plugin's unknown dtype before any device starts
        if selection.config.recompute:
            check_can_recompute(selection.strategy)
        groups = start(selection, notices)
        comm = groups.world

        self.accelerator: Accelerator = selection.accelerator
        self.strategy: Strategy = selection.strategy
        self.environment: Environment = selection.environment
        self.device: torch.device = comm.device
        self.precision: str = selection.config.precision
        self.global_rank: int = comm.rank
        self.local_rank: int = self.environment.local_rank
        self.node_rank: int = self.environment.node_rank
        self.world_size: int = comm.world_size
        self.data_rank: int = groups.data.rank
        self.data_world_size: int = groups.data.world_size
        self.data_group: Group | None = groups.data.group
        self.mesh: DeviceMesh | None = self.strategy.mesh

        context = Context.start(groups, selection.precision)
        self._comm, self._marker, self._stopping = comm, context.marker, Stopping(comm)
        calls, tracker = Calls(context), BatchTracker(context)
        same_data = SameData(groups.same_data, calls, context.randomness) if groups.same_data.world_size > 1 else None
        self._calls, self._preparation = calls, Preparation(context, calls, same_data)
        self._unsharded = Unsharded(
            groups.model, context.models, context.randomness, context.marker, same_data, context.exact
        )
        self._collectives = Collectives(groups, partial(gather, self), tracker.check_no_fillers)
        for kind in (SyncNorms, MixedLosses):
            part = kind(groups, lambda: None if self._closed or self._unsharded.models else tracker.fillers())
            context.events.placing.append(part.adopt)
        self._recompute = Recompute(context) if selection.config.recompute else None
        self._samples = Samples(self._collectives, tracker, groups)
        self._loaders, gradients = Loaders(context, calls, tracker), Gradients(context, tracker)
        if groups.model.world_size > 1:  # these two listen to the context's events
            RunningStatistics(context)
            Replicas(context)
        self._training = Training(context, self._preparation, gradients, partial(step, self))
        self._parts = Parts(
            **attrs.asdict(context, recurse=False),
            preparation=self._preparation,
            gradients=gradients,
            training=self._training,
            loaders=self._loaders,
        )
        self._saver = Saver(self._parts)
        self._closed, self._process, self._account = False, os.getpid(), partial(explain_memory, context)
        latest_account.set(weakref.ref(self._account))
        atexit.register(self._close_at_exit)

    @property
    def is_distributed(self) -> bool:
        """There is more than one rank."""
        return self.world_size > 1

    @property
    def is_global_zero(self) -> bool:
        """This is the first of all ranks."""
        return self.global_rank == 0

    @property
    def is_local_zero(self) -> bool:
        """This is the first rank of its machine."""
        return self.local_rank == 0

    @overload
    def prepare(self, only: DataLoader[Any], /, *, shard: Shard = True) -> Loader: ...
    @overload
    def prepare(self, only: T, /, *, shard: Shard = True, plan: Plan = None) -> T: ...
    @overload
    def prepare(
        self, first: Any, second: Any, /, *others: Any, shard: Shard = True, plan: Plan = None
    ) -> tuple[Any, ...]: ...
    def prepare(self, *objects: Any, shard: Shard = True, plan: Plan = None) -> Any:
        """Make models, optimizers and loaders ready for this run. Every rank has to call it alike.

        A model is moved and cast in place, and gets rank 0's weights; use the object that is returned. An optimizer
        follows its parameters. A loader yields this rank's share, on the device. A scheduler passes through.
        Preparing a model again prepares the layers that have been put into it since.

        Args:
            *objects: Any of these, in any order.
            shard: For loaders. With `False`, every rank gets every batch. `"already"` says that the data is split by
                rank already, and `"same"` that an iterable dataset is the same on all ranks. `True` checks the latter.
            plan: For models. A map from paths such as `"layers.*.up"` to styles tells the mesh's axes what to split:
                `"column"`, `"row"` or torch's `ParallelStyle` for `tensor`, `"sequence"` for `context`, `"experts"` for
                `expert`, and `"whole"` for none. By default a library may give its own model one. `"whole"` in place of
                a map keeps a model unsharded.

        Returns:
            The prepared objects, in order. For one object, that object.
        """
        self._check_sharded("prepare")
        return self._marker.flush(prepare(objects, shard, plan, self._preparation, self._training, self._loaders))

    def unsharded(self, model: nn.Module) -> AbstractContextManager[None]:
        """Inside it, a prepared model is a plain one with whole weights, under any strategy.

        Every rank has to enter it. There a rank may use the model alone, as for `save_pretrained`. What it writes to
        the weights is kept, on all ranks. Training, saving and loading belong outside it.
        """
        self._begin("unsharded")
        return self._unsharded.around(model)

    def unwrap(self, model: nn.Module) -> nn.Module:
        """The plain module inside a prepared or compiled model. The two share their weights."""
        return view.unwrap(model)

    def to_device(self, tree: T) -> T:
        """Move any nesting of tensors, dicts, lists, tuples, dataclasses and objects with `.to`. Dtypes stay."""
        moved: T = self._calls.to_device(tree)
        return moved

    def autocast(self) -> AbstractContextManager[Any]:
        """The chosen precision, for code outside the model."""
        return self._calls.autocast()

    def backward(self, loss: Tensor, count: int | Tensor | None = None, **kwargs: Any) -> None:
        """Add the gradients of `loss`. Outside `no_sync`, `.grad` then holds what one process would hold.

        Args:
            loss: A mean over this rank's batch, or one of torch's weighted means. Each rank weighs by its share.
            count: How many samples or tokens that mean is over. With it, the gradients are those of the exact mean
                over all ranks and all calls since the last step. A count of 0 adds nothing, even if `loss` is NaN.
            **kwargs: For `Tensor.backward`.
        """
        if self._closed or self._unsharded.models:
            self._check_sharded("backward")
        if count is not None and self._parts.gradients.reducer.pauses:
            self._collectives.check_counting_apart()
        with explaining_mismatch() if self._recompute else nullcontext():
            self._training.backward(loss, count, kwargs)

    def no_sync(self, model: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
        """Inside it, `backward` keeps gradients on their rank, unless this model is sharded. The result stays."""
        return self._training.no_sync(model, enabled)

    def clip_grad_norm(self, model: nn.Module | Iterable[nn.Module | Tensor], max_norm: float) -> Tensor:
        """Clip the averaged gradients of a model, or of a list of models and parameters, by one norm.

        Returns:
            Their norm before clipping.
        """
        self._check_sharded("clip_grad_norm")
        return self._training.clip(model, max_norm)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> StepResult:
        """Step once, with averaged gradients. The optimizer sees a closure's loss as the mean over all ranks."""
        if self._closed or self._unsharded.models:
            self._check_sharded("optimizer_step")
        return self._training.step(optimizer, closure, kwargs)

    def mark_step(self) -> None:
        """Run a lazy device's pending graph. Steps and prepared loaders do this by themselves."""
        self._marker.cut()

    def all_gather(
        self,
        tree: Any,
        group: Group | None = None,
        sync_grads: bool = False,
        cat_dim: int | None = None,
        pad_value: float | None = None,
    ) -> Any:
        """Stack each leaf over the ranks, to the shape `(ranks, *shape)`, on one device too.

        Args:
            tree: Tensors and numbers in any nesting, alike on all ranks.
            group: The ranks that take part; all by default.
            sync_grads: Let gradients flow back: an input gets the sum of all ranks' gradients for its part.
            cat_dim: Concatenate along this dimension instead. The lengths there may differ.
            pad_value: Let the other dimensions differ too, and pad them with this number at their end.
        """
        self._begin(
            "all_gather", group, tree if pad_value is None else None, cat_dim, sync_grads=sync_grads, cat_dim=cat_dim
        )
        result = self._collectives.all_gather(tree, group, sync_grads, cat_dim, pad_value)
        return result if sync_grads else self._marker.flush(result)

    def all_reduce(self, tree: Any, op: str = "sum", group: Group | None = None) -> Any:
        """The `sum`, `mean`, `min`, `max` or `product` of each leaf over the ranks, detached.

        Dtypes promote as in `torch.sum`, the mean of integers is a float, and Python numbers stay Python numbers.
        """
        self._begin("all_reduce", group, tree, op=op)
        return self._marker.flush(self._collectives.all_reduce(tree, op, group))

    def all_reduce_(self, tree: Any, op: str = "sum", group: Group | None = None) -> Any:
        """`all_reduce` into the tensors themselves, which keep their dtypes."""
        self._begin("all_reduce", group, tree, op=op)
        return self._marker.flush(self._collectives.all_reduce(tree, op, group, in_place=True))

    def broadcast(self, value: Any, src: int = 0, group: Group | None = None) -> Any:
        """A copy of global rank `src`'s value: tensors, or anything picklable. The other ranks may pass `None`."""
        self._begin("broadcast", group, src=src)
        return self._marker.flush(self._collectives.broadcast(value, src, group))

    def broadcast_(self, value: T, src: int = 0, group: Group | None = None) -> T:
        """Fill a tensor, or a tree of them, with global rank `src`'s values."""
        self._begin("broadcast_", group, value, src=src)
        self._collectives.broadcast_(value, src, group)
        return self._marker.flush(value)

    @overload
    def all_to_all(
        self, tensor: Tensor, split_dim: int = 0, cat_dim: int = 0, group: Group | None = None, sync_grads: bool = False
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self,
        tensor: Sequence[Tensor],
        split_dim: int = 0,
        cat_dim: int = 0,
        group: Group | None = None,
        sync_grads: bool = False,
    ) -> list[Tensor]: ...
    def all_to_all(
        self, tensor: Any, split_dim: int = 0, cat_dim: int = 0, group: Group | None = None, sync_grads: bool = False
    ) -> Any:
        """Send part i to the i-th rank, and return what arrives.

        Args:
            tensor: A tensor, which is split evenly. Or a list with a part for each rank, whose lengths may differ and
                be 0. The result is then the list of what each rank has sent.
            split_dim: The dimension along which a tensor is split, or in which the parts of a list may differ.
            cat_dim: For a tensor, the dimension along which what arrives is joined.
            group: The ranks that take part; all by default.
            sync_grads: Let gradients flow back to the rank that has sent each part. Without it the result is detached.
        """
        options = {"split_dim": split_dim, "cat_dim": cat_dim, "sync_grads": sync_grads}
        free_dim = split_dim if isinstance(tensor, list | tuple) else cat_dim if sync_grads else None
        self._begin("all_to_all", group, tensor, free_dim, **options)
        result = self._collectives.all_to_all(tensor, split_dim, cat_dim, group, sync_grads)
        return self._end_exchange(result, group, sync_grads)

    def _end_exchange(self, result: T, group: Group | None, sync_grads: bool) -> T:
        """Run a detached result's collective now, or get ready for the one that the backward will make."""
        if not (sync_grads and torch.is_grad_enabled()):
            return self._marker.flush(result)
        if group is None or len(group.ranks) == self.world_size:
            self._parts.gradients.reducer.may_overlap = False
        return result

    def gather_samples(self, tree: Any, pad_value: float | None = None) -> Any:
        """The current batch's per-sample outputs from all ranks, in order, each sample once.

        The leaves are tensors, whose first dimension counts samples, and lists of anything, one item for each sample.
        Put several in a tuple or a dict. With `pad_value`, other dimensions that differ are padded at their end.
        """
        self._check_open()
        return self._marker.flush(self._samples.gather(tree, pad_value))

    def mean(self, value: Any, count: int | Tensor | None = None, sync_grads: bool = False) -> Any:
        """A mean over this rank's batch, such as its loss, as the mean over the global batch. It is a collective.

        Args:
            value: Tensors and numbers in any nesting. Each rank weighs by its share of the current batch.
            count: How many samples or tokens that mean is over, as for `backward`. The ranks then weigh by that.
            sync_grads: Let gradients flow back, for a loss that is computed from such means.

        Returns:
            The same on every rank, detached unless `sync_grads` is set. It is NaN if all counts are 0.
        """
        self._begin("mean", None, value, counted=count is not None, sync_grads=sync_grads)
        result = self._samples.mean(value, self._training.accept_count(count), sync_grads)
        return self._end_exchange(result, None, sync_grads)

    def barrier(self) -> None:
        """Wait for all ranks."""
        self._begin("barrier")
        if self.is_distributed:
            self.strategy.barrier()

    def new_group(self, ranks: Iterable[int]) -> Group:
        """A group of these global ranks, for the collectives. Every rank has to call it, members or not."""
        self._begin("new_group", ranks=(ranks := list(ranks) if isinstance(ranks, Iterable) else ranks))
        return self._collectives.new_group(ranks)

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Rank 0 runs the block, and then the others do: for a download or a cache. It must hold no collective."""
        if not self.is_global_zero:
            self.barrier()
        yield
        if self.is_global_zero:
            self.barrier()

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        wait: bool = True,
        keep: int | None = None,
        skip_frozen: bool = False,
    ) -> Future[None] | None:
        """Write a checkpoint to `path`, which then holds either all of it or all of the older one.

        Every rank has to call it, and all have to see the same path. Each rank's random state is included.

        Args:
            path: The checkpoint's folder, or any fsspec URL such as `s3://bucket/run`.
            state: Names for models, optimizers, prepared loaders, other objects with `state_dict`, and plain values.
            wait: With `False` it returns once the state is copied to the host, and writes in the background.
            keep: How many whole versions the path keeps, this one included. By default it keeps as many as it did, and
                a new path keeps 1.
            skip_frozen: Leave out the weights that need no gradients. `load` then does not ask for them.

        Returns:
            With `wait=False`, a future whose `result()` waits. The next `save`, `load` and `close` wait too, and raise
                a failure that the script has not had from it.

        Raises:
            CoreError: On every rank, if any of them failed, or if weights have become NaN since the path's last save.
        """
        self._check_sharded("save")
        self._begin("save")
        return self._saver.save(path, state, wait, keep, skip_frozen)

    def load(
        self,
        path: str | os.PathLike[str],
        state: MutableMapping[str, Any],
        *,
        back: int = 0,
        missing_ok: bool = False,
        strict: bool = True,
        rename: Callable[[str], str | None] | None = None,
    ) -> bool:
        """Restore the objects of `state` in place, and put the checkpoint's plain values into it.

        Every rank has to call it. The checkpoint may come from any strategy, mesh, accelerator and number of ranks.

        Args:
            path: A folder or a URL that `save` wrote. Or one model's weights: a `.pt` or `.safetensors` file, or a
                folder that its library wrote.
            state: As for `save`. Objects that it leaves out are not loaded.
            back: 0 is the newest version, and 1 the one before it.
            missing_ok: Return `False` if there is no checkpoint yet. A store that cannot be reached is still an error.
            strict: With `False`, a model may lack keys or have others, and what else does not fit is let pass where
                the message says so. A warning lists those.
            rename: From a stored key of a model to that model's key here, or to `None` to leave it out. It takes the
                place of a library's own conversions.

        Returns:
            Whether there was a checkpoint.

        Raises:
            CoreError: On every rank, before anything has changed, if the checkpoint is damaged or does not fit.
        """
        self._check_sharded("load")
        self._begin("load")
        self._saver.wait()
        return load(self._parts, path, state, back=back, missing_ok=missing_ok, strict=strict, rename=rename)

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. It is a collective, and turns true on all ranks at one call.

        From the first call on, these signals no longer end the process: save and return when this is true.
        """
        self._begin("should_stop")
        return self._stopping.should_stop()

    def print(self, *values: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_global_zero:
            builtins.print(*values, **kwargs)

    def close(self) -> None:
        """Finish a save, move unsharded models to the CPU, and free what this runtime started. It is no collective."""
        self._close(clean=True)

    def _close(self, clean: bool) -> None:
        if self._closed or self._process != os.getpid():  # a forked child must not close its parent's connections
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        if self._recompute:
            self._recompute.close()
        with ExitStack() as steps:  # the last runs first, and each runs whatever the others raise
            steps.callback(self.strategy.teardown)
            steps.callback(self._training.close, clean)
            steps.callback(self._calls.close)
            steps.callback(self._preparation.close, move_back=clean)
            steps.callback(self._stopping.close)
            self._saver.close(clean)

    def _fail(self, error: BaseException | None) -> CoreError | None:
        """Close after an exception. Returns its first cause, if that lies with another rank."""
        try:
            account_for(error)
            return trace_failure(self.strategy, error) if not self._closed and self._process == os.getpid() else None
        finally:
            self._close(clean=False)

    def _close_at_exit(self) -> None:
        if not (error := uncaught_error()) and self._process == os.getpid():
            self._saver.close_at_exit()
        if account := account_for(error):  # Python has printed the error already
            builtins.print(account, file=sys.stderr)
        if cause := self._fail(error):
            builtins.print(cause, file=sys.stderr)

    def _begin(self, call: str, /, *details: Any, **options: Any) -> None:
        self._check_open()
        self._comm.announce(call, *details, **options)

    def _check_open(self) -> None:
        if self._closed:
            raise CoreError("This Runtime is closed. Keep the call inside its `with` block, or make a new Runtime.")

    def _check_sharded(self, call: str) -> None:
        self._check_open()
        if self._unsharded.models:
            raise CoreError(f"rt.{call} works on the shards, so it cannot run inside rt.unsharded. Call it afterwards.")

    def __enter__(self) -> Runtime:
        self._check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif cause := self._fail(error):
            raise cause from None

    def __repr__(self) -> str:
        return (
            f"<Runtime {self.accelerator.name}, {self.strategy.name}, {self.environment.name}, "
            f"precision {self.precision}, rank {self.global_rank} of {self.world_size}>"
        )
