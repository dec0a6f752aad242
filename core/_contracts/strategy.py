"""The contract for how ranks start, hold a model and exchange tensors."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from core._contracts.config import Launch, flag
from core._contracts.errors import CoreError, RankError, UsageError, describe
from core._contracts.sharding import Sharding
from core._contracts.values import Layout

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from core import Accelerator, Config, Environment, Group, Job


class Strategy(Sharding):
    """How the ranks work together. The defaults run one rank on one device.

    For several ranks write `launch`, `all_gather` and `all_reduce`; the other collectives are built on these two
    unless you have faster ones. Each is handed one flat, contiguous, non-empty tensor on `device`, outside autograd.
    A `group` of `None` is all ranks. Keep a rank's state on `self`, never in a global: ranks may be threads.
    What a strategy needs to serve a mesh or to shard weights is in its base class, `Sharding`.

    Attributes:
        name: The offer's name. Filled in if left empty.
        device: This rank's device, from `setup` on.
        needs_launch_variables: No launcher of ours has set the accelerator's `launch_variables`. The runtime sets this
            before `setup`. A strategy that hands them to a machine's ranks itself then clears it.
        devices_per_rank: How many devices one rank drives.
        ranks_share_process: Ranks are threads, so they share the host's random generators.
        instead_of_threads: The strategy to recommend for what threads cannot do.
        syncs_buffers: The ranks hold one set of buffers. The runtime averages torch's running statistics at each
            step, and stops if other buffers differ.
        broadcasts_buffers: The user has asked that every rank gets rank 0's buffers at each step instead.
        launch_options: Which of a `Job`'s `nodes`, `rendezvous`, `max_restarts` and `log_dir` its `launch` obeys.
        waited: The seconds that this rank has spent inside `waiting`.
    """

    name: str = ""
    device: torch.device
    needs_launch_variables: bool = False
    devices_per_rank: int = 1
    ranks_share_process: bool = False
    instead_of_threads: str = "another strategy"
    syncs_buffers: bool = True
    broadcasts_buffers: bool = False
    launch_options: Collection[str] = ()
    waited: float = 0.0

    def __init__(self, config: Config, accelerator: Accelerator, environment: Environment) -> None:
        self.config = config
        self.accelerator = accelerator
        self.environment = environment

    def option_names(self) -> Collection[str]:
        """List the keys that `options` may hold. The runtime refuses others."""
        return ()

    @property
    def options(self) -> Mapping[str, Any]:
        """The user's options for this strategy."""
        return self.config.options.get(self.name, {})

    def launch(self, job: Job) -> None:
        """Start this machine's ranks and wait for them. Called in a clean process, in place of `setup`.

        Each rank chooses its environment anew, so tell it who it is: for the built-in `env`, set RANK, WORLD_SIZE,
        LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT in its process, and then call `job.run(rank)`.
        SIGTERM and SIGUSR1 are passed on to the child processes that `multiprocessing` knows of.

        Raises:
            RankError: `job.explain(rank, code)`, if a rank ends with a code other than 0. End the others first.
        """
        if (self.config.device_count or 1) > self.devices_per_rank:
            raise CoreError(f"Strategy {self.name!r} has no launcher for several ranks. Start them with torchrun.")
        if code := job.run(0):
            raise job.explain(0, code)

    def launch_variables(self, ranks: int) -> Mapping[str, str]:
        """Ask the accelerator for the variables of a machine with this many ranks, and check its answer."""
        method = f"Accelerator.launch_variables of {self.accelerator.name!r}"
        try:
            found = self.accelerator.launch_variables(ranks)
        except CoreError:
            raise
        except Exception as error:
            raise CoreError(f"{method} raised {describe(error)}. Repair its plugin.") from error
        if not isinstance(found, Mapping) or not all(isinstance(each, str) for each in (*found, *found.values())):
            raise CoreError(f"{method} returned {found!r}. It has to return a dict from strings to strings.")
        return found

    def device_indices(self) -> tuple[int, ...]:
        """Return the indices of the devices that this rank drives."""
        environment, devices = self.environment, self.config.devices
        ranks, each = environment.local_world_size, self.devices_per_rank
        if self.config.device_count not in (None, ranks * each):
            if environment.creates_processes_externally:
                raise UsageError(
                    f"devices={devices!r} contradicts {environment.name!r}, which started {ranks} rank(s) on this "
                    f"machine. Leave devices unset, or start {self.config.device_count} ranks on each machine."
                )
            if Launch.VARIABLE in os.environ:
                raise CoreError(f"The launcher of {self.name!r} has not told this rank who it is. See Strategy.launch.")
            raise UsageError(
                f"devices={devices!r} needs one process for each device, and no launcher has started them. "
                f"Run `core run {flag('devices', devices)} SCRIPT`, or call core.launch(fn, devices={devices!r})."
            )
        if environment.may_bind_devices and not isinstance(devices, tuple) and self.accelerator.device_count() == 1:
            return (0,)
        start = environment.local_rank * each
        return self.accelerator.select_devices(devices or ranks * each)[start : start + each]

    def setup(self) -> None:
        """Set `device`, bind to it, and join the other ranks."""
        index, ranks = self.device_indices()[0], self.environment.local_world_size
        if self.needs_launch_variables and (variables := self.launch_variables(ranks)):
            if ranks > 1:
                raise CoreError(
                    f"Accelerator {self.accelerator.name!r} has variables that a machine's ranks have to agree on, and "
                    f"strategy {self.name!r} cannot hand them round. Start `core run SCRIPT` once on each machine."
                )
            os.environ.update(variables)
        self.device = self.accelerator.device(index)
        self.accelerator.setup(self.device, self.environment)

    def teardown(self) -> None:
        """Free what `setup` and `prepare_model` made. No collective: the other ranks may be gone."""
        self.accelerator.teardown(self.device)

    def explain(self, error: Exception) -> CoreError | None:
        """Say what an exception of the back end means, as `Accelerator.explain` does, which the default asks."""
        return self.accelerator.explain(error)

    def share_failure(self, failure: RankError, is_effect: bool) -> RankError | None:
        """Report this rank's failure, before `teardown`. With `is_effect` it has only lost its connection to another.

        Tell the other ranks of a failure of its own. For an effect, return the first cause, which is then raised.
        """
        return None

    def layout(self) -> Layout:
        """Say which ranks read different data and which train one model, alike on all ranks. Asked after `setup`.

        By default all train one model, and the ranks along an axis with `same_data` read the same data.
        """
        alike = {axis.name for axis in self.mesh_axes if axis.same_data}
        ranks, each = self.environment.world_size, self.devices_per_rank
        parts = [0]  # the part of the global batch for each device
        for name, size in (self.config.mesh or {"replicate": ranks * each}).items():
            parts = [part if name in alike else part * size + at for part in parts for at in range(size)]
        batches = len(set(parts[:each]))
        return Layout(data=[part // batches for part in parts[::each]], model=(0,) * ranks, batches_per_rank=batches)

    def prepare_model(self, model: Module) -> Module:
        """Change a model in place, once it is on the device with rank 0's weights. Returns what `model(...)` calls."""
        return model

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Change an optimizer in place, or hook into it. Called again whenever its parameters may have changed.

        torch's kernels for many tensors take plain ones or sharded ones, so the default turns them off for a mixture.
        """
        for group in optimizer.param_groups if self.shards_models else ():
            if len({self.local_shard(each) is None for each in group["params"]}) > 1:
                group.update({option: False for option in ("foreach", "fused") if option in group})

    def state_dict(self) -> Mapping[str, Any]:
        """Return the strategy's own plain values and tensors for a checkpoint. They are the same on all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore that state, after an optimizer has been loaded. It is empty if another strategy wrote it."""

    def place_batch(self, tensor: Tensor) -> Tensor:
        """Take one tensor of a batch to this rank's devices."""
        return self.accelerator.transfer(tensor, self.device)

    def place_like(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Copy a tensor from the host to a lazy device for a load, split as its compiler has split `like`.

        The two have the same shape. Write this, and `to_host`, if one rank drives several such devices.
        """
        return tensor.to(like.device)

    def to_host(self, tensor: Tensor) -> Tensor:
        """Return a tensor's numbers on the host, as `cpu()` does. A save on a lazy device reads them with this."""
        return tensor.cpu()

    def backward(self, loss: Tensor, models: Sequence[Module], kwargs: Mapping[str, Any]) -> Collection[Module]:
        """Run `loss.backward(**kwargs)`, when there are several ranks.

        The gradients of `models` are to be averaged over the ranks. Return those for which you did that on the way,
        the same on every rank; the rest go to `reduce_gradients`.
        """
        loss.backward(**kwargs)
        return ()

    def reduce_gradients(self, parameters: Sequence[Tensor], group: Group | None) -> bool:
        """Set each `.grad` to its mean over `group`, and return `True`. `False` leaves that to the runtime.

        The parameters are whole and dense, and each has a gradient. One that has been averaged already may come again.
        """
        return False

    def new_group(self, ranks: tuple[int, ...]) -> object:
        """Make the `handle` of a `Group`. Every rank calls this, members or not."""
        return None

    def all_gather(self, tensor: Tensor, group: Group | None) -> Tensor:
        """Return a new tensor of shape `(ranks, len(tensor))`, in rank order. Any dtype may come."""
        self._require_one_rank("all_gather", group)
        return tensor.unsqueeze(0).clone()

    def all_reduce(self, tensor: Tensor, op: str, group: Group | None) -> Tensor:
        """Return the `sum`, `min`, `max` or `product` over the ranks, of floats or int64. It may be in `tensor`."""
        self._require_one_rank("all_reduce", group)
        return tensor

    def broadcast(self, tensor: Tensor, src: int, group: Group | None) -> Tensor:
        """Return the tensor of global rank `src`. The others pass zeros, which it may overwrite."""
        return self.all_gather(tensor, group)[group.ranks.index(src) if group else src]

    def all_to_all(self, tensor: Tensor, group: Group | None) -> Tensor:
        """Cut `tensor` into equal parts, send the i-th to the i-th member, and join what arrives, in rank order."""
        rank = self.environment.global_rank
        rows = self.all_gather(tensor, group)
        return rows.reshape(len(rows), len(rows), -1)[:, group.ranks.index(rank) if group else rank].reshape(-1)

    def all_to_all_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], group: Group | None
    ) -> Tensor:
        """Send `sent[i]` numbers to the i-th member, and join the `received[i]` that each sends. Any may be 0.

        The default pads the parts to one length, for `all_to_all`.
        """
        import torch

        longest = int(self.all_reduce(torch.tensor([max(1, *sent)]).to(self.device), "max", group))
        padded = [torch.cat([part, part.new_zeros(longest - len(part))]) for part in tensor.split_with_sizes(sent)]
        rows = self.all_to_all(torch.cat(padded), group).reshape(len(sent), longest)
        return torch.cat([row[:length] for row, length in zip(rows, received, strict=True)])

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        """Return every member's `data`, in rank order. All have the same length, which is small and never 0.

        The ranks agree on their next step with it. The default goes through the device, and so waits for all that the
        device was asked to do. If the hosts have a line of their own, use that.
        """
        import torch

        rows = self.all_gather(torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device), group)
        return [bytes(row) for row in rows.cpu().tolist()]

    def barrier(self) -> None:
        """Return once every rank has called this."""
        import torch

        self.all_reduce(torch.zeros(1).to(self.device), "sum", None).item()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Put this around whatever blocks for other ranks. That tells a slow rank from those that wait for it."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.waited += time.perf_counter() - started

    def _require_one_rank(self, method: str, group: Group | None) -> None:
        if (len(group.ranks) if group else self.environment.world_size) > 1:
            raise CoreError(f"Strategy {self.name!r} has no {method} method, so it cannot run on several ranks.")
