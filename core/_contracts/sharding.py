"""The half of a strategy that serves a mesh, and holds a model in parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module

    from core import Axis, Description


class Sharding:
    """How a strategy divides a model among its ranks. The defaults keep every model whole.

    `prepare` calls `use_plan`, then `shard_block` for each of the `blocks`, then `Strategy.prepare_model`. To add a way
    of splitting to the built-in `fsdp`, write an `Axis` instead.

    Attributes:
        axes: The names of the axes that it can serve. It is set aside where `config.mesh` needs another.
        mesh_axes: The axes that plugins offer, outermost first, each with its size. They are set before `setup`.
        mesh: torch's mesh for `config.mesh`, from `setup` on, if the strategy has one.
        shards_models: A rank holds a part of each weight, and the strategy averages those gradients itself.
            Write `local_shard`, and shard in `prepare_model` and `shard_block`.
        can_offload: It obeys `config.offload`. It is set aside where that is asked for and it cannot.
        describe_model: Asks the plugins what a library knows of a module. The runtime sets it before `setup`.
    """

    axes: Collection[str] = ("replicate",)
    mesh_axes: Sequence[Axis] = ()
    mesh: DeviceMesh | None = None
    shards_models: bool = False
    can_offload: bool = False
    describe_model: Callable[[Module], Description | None]

    def use_plan(self, model: Module, plan: Mapping[str, Any] | None) -> None:
        """Take note of how to split a model. Called before its `blocks` are asked for.

        `plan` joins what `Axis.plan` has returned for each of `mesh_axes`. For `tensor` it maps the full path of a
        `Linear` or an `Embedding` to `"column"` or `"row"`, and any path to an object of the user's. Its sizes divide.
        A module that several axes change has a tuple of their styles.
        `None` asks to keep the model whole; with `shards_models` the runtime does that itself, by showing the strategy
        no more of this model.
        """

    def blocks(self, model: Module) -> Sequence[Module]:
        """List the submodules for `shard_block` and for `recompute`.

        By default they are those that a library names, and the members of the outermost lists of layers. One that is
        most of the model is looked into instead, and one that shares a weight with another part is left out.
        """
        described = filter(None, map(self.describe_model, model.modules()))
        return list(
            _layers(model, _uses(model), _size(model), {block for each in described for block in each.blocks()})
        )

    def shard_block(self, block: Module) -> None:
        """Shard one of the `blocks`, once it is on the device with rank 0's weights. Inner ones come first.

        So no model is ever whole.
        """

    def local_shard(self, tensor: Tensor) -> tuple[Sequence[tuple[Tensor, tuple[int, ...]]], bool] | None:
        """Return this rank's boxes of a sharded tensor, and whether they are the copy that counts. Else `None`.

        A box is a plain tensor in the sharded one's own memory, with the index at which it starts in each dimension.
        Of the ranks that hold the same boxes exactly one counts, so that a norm has each number once.
        """
        return None

    def suspend_sharding(self, model: Module) -> AbstractContextManager[Any]:
        """Return a context in which the model's calls run no collective, for `Runtime.unsharded`."""
        return nullcontext()

    def wrap_method(self, model: Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call for a prepared model's public method, like `generate`, which may need whole weights."""
        return method

    def is_averaged(self, weight: Tensor) -> bool:
        """Say whether the strategy averages the gradient of this weight along the axes that have `shards_weights`.

        An axis asks about the weights that a running module shows. It has to complete any other gradient itself.
        """
        return False

    def as_plain(self, tensor: Tensor) -> Tensor:
        """Gather an activation that an axis has split, for a checkpoint or a broadcast. Return any other as it is."""
        return tensor

    def check_together(self, event: int) -> None:
        """Raise unless the ranks that read this rank's data are all about to begin the collective known by `event`.

        An axis calls it where the script's own code causes one, which a single rank may be running alone.
        """


def _layers(module: Module, uses: Counter[int], total: int, described: Collection[Module]) -> Iterator[Module]:
    from torch import nn

    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        fits = (is_list or child in described) and type(child).forward is not nn.Module.forward and _size(child)
        fits = fits and all(uses[key] == count for key, count in _uses(child).items())
        inner = [] if fits and _size(child) * 2 <= total else list(_layers(child, uses, total, described))
        yield from inner or ([child] if fits else [])


def _size(module: Module) -> int:
    from torch.nn.parameter import is_lazy

    return sum(each.numel() for each in module.parameters() if not is_lazy(each))


def _uses(module: Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
