"""The contract for what a model library knows of its own models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attrs import frozen

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


@frozen
class Conversion:
    """How some tensors of a library's folder become weights of the model.

    Attributes:
        keys: The tensors' keys in the folder.
        convert: Takes those tensors by key, and returns weights by the model's keys. It is first called with meta
            tensors. One that it returns as it is has only been renamed, and each rank then reads only its own part.
    """

    keys: tuple[str, ...]
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class Description:
    """What a library knows of one model, as the answer to `describe_model`. The defaults say nothing special.

    The model may be sharded, and one rank may ask alone, so no method but `call` may run it or read its weights. Keys
    are those of its `state_dict`, without the levels that compiling and checkpointing add.

    Attributes:
        weights_name: The name of the weights' file in a folder, without `.safetensors`.
        saving_methods: The model's methods that write its weights. The commands that watch a script turn them off.
        mixes_samples: Its forward may compute a loss that is no mean over samples, such as a router's balancing loss.
    """

    weights_name: str = "model"
    saving_methods: Collection[str] = ()
    mixes_samples: bool = False

    def call(
        self, forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], add_up: Callable[[Tensor], Tensor]
    ) -> Any:
        """Run `forward`, and return its outputs with that loss as it is on the global batch.

        With `mixes_samples`, each call that records gradients on several data ranks comes here. `add_up` sums a flat
        tensor over those ranks, without the fillers and with gradients. It is a collective.
        """
        return forward(*args, **kwargs)

    def plan(self) -> Mapping[str, str | tuple[str, ...]]:
        """Return the default plan for all axes: one style or several, by paths such as `"layers.*.up"`."""
        return {}

    def optional_splits(self) -> Collection[str]:
        """List the paths of the plan whose layers stay whole, without an error, if the axis does not divide them."""
        return ()

    def blocks(self) -> Sequence[Module]:
        """List the submodules whose weights are best gathered together."""
        return ()

    def files(self) -> Mapping[str, str | None]:
        """Return the text of a folder's other files by name. `None` stands for one that would mislead the library."""
        return {}

    def to_folder(self, weights: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """Return the tensors of a folder by key, given meta tensors for the weights. Each has to be a view of one.

        It is called at a save, so that `core export` needs neither the model nor the library.

        Raises:
            CoreError: The model cannot be exported as a folder. The save succeeds, and `core export` shows the message.
        """
        return weights

    def from_folder(self, stored: Sequence[str], keys: Collection[str]) -> Iterable[Conversion]:
        """Say how the tensors `stored` in a file or folder become the model's `keys`. Others are taken as they are.

        A file may have the model's own keys. A conversion none of whose tensors is stored is passed over.
        """
        return ()

    def optional_keys(self, keys: Collection[str]) -> Collection[str]:
        """List those of the model's `keys` that a folder need not hold, as an adapter's lacks the base model."""
        return ()

    def misfit(self, read: Callable[[str], str | None]) -> str | None:
        """Say why a folder's weights would compute something else in this model. `read` gives a file's text, if any."""
        return None

    def new_weights(self, keys: Collection[str]) -> Collection[str]:
        """List those of the model's `keys` that its base model cannot give back, and `skip_frozen` has to store."""
        return ()
