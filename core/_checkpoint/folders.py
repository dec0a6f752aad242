"""A model's weights as its library keeps them in a folder, by what `describe_model` answers."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from attrs import frozen
from torch import Tensor, nn

from core._checkpoint.tensors import Extent, Piece, Stored
from core._checkpoint.transfers import Fetcher
from core._checkpoint.weights import is_dense
from core._contracts.description import Conversion, Description
from core._contracts.errors import CoreError, describe
from core._contracts.strategy import Strategy
from core._model.view import unwrap
from core._utils import compat


def description_of(model: nn.Module, strategy: Strategy) -> Description | None:
    """Ask the plugins about the model inside any wrappers for compiling and checkpointing."""
    inner = dict(unwrap(model).named_children()).get(compat.CHECKPOINTED_MODULE)
    return strategy.describe_model(unwrap(model)) if inner is None else description_of(inner, strategy)


@torch.inference_mode(False)  # so that it counts the writes to it
def _stand_in(like: Tensor | Stored) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def folder_record(model: nn.Module, weights: Mapping[str, Any], strategy: Strategy) -> numpy.ndarray[Any, Any] | None:
    """Describe the model's folder for `core export`, as compressed JSON. Whatever goes wrong, it costs no save."""
    try:
        if (description := description_of(model, strategy)) is None:
            return None
        with torch.inference_mode(False), torch.no_grad():
            tensors = _views(description, weights)
        stem, files = description.weights_name, dict(description.files())
        for name, content in {stem: None, **files}.items():
            if "/" in name or not isinstance(content, str | None):
                raise CoreError(f"Its plugin gives {name!r}, but a file needs a name without '/', and text in a str.")
        text = json.dumps({"weights_name": stem, "files": files, "tensors": tensors})
    except Exception as error:
        text = json.dumps({"problem": str(error) if isinstance(error, CoreError) else f"{describe(error)}."})
    return numpy.frombuffer(zlib.compress(text.encode(), 1), numpy.uint8)


def _views(description: Description, weights: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Find for each key of the folder the weight's key, and the shape, strides and offset if it is a part of that."""
    made = {id(each): _stand_in(each).requires_grad_(each.requires_grad) for each in weights.values() if is_dense(each)}
    stand_ins = {key: made[id(each)] for key, each in weights.items() if id(each) in made}
    sources = {each.untyped_storage(): key for key, each in reversed(stand_ins.items())}
    views: dict[str, list[Any]] = {key: [key] for key in weights if key not in stand_ins}
    for key, tensor in description.to_folder(dict(stand_ins)).items():
        source = sources.get(tensor.untyped_storage())
        if source is None or tensor.dtype != stand_ins[source].dtype or compat.version_of(tensor):
            raise CoreError(f"Its library computes {key}, which is none of its weights.")
        place = [] if tensor is stand_ins[source] else [tensor.shape, tensor.stride(), tensor.storage_offset()]
        views[key] = [source, *place]
    return views


def read_record(stored: Any) -> dict[str, Any]:
    return dict(json.loads(zlib.decompress(stored.tobytes())))


@frozen
class _Computed:
    """The `Source` of a tensor that is computed when it is copied, so that no more than one is held at a time."""

    compute: Callable[[], Tensor]

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Piece]:
        yield self.compute, (0,) * len(stored.shape)


def to_folder(weights: Mapping[str, Any], views: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Turn a checkpoint's weights into the folder's tensors."""
    whole = functools.lru_cache(1)(Stored.whole)

    def part(key: str, source: Stored, shape: Any, *place: Any) -> Stored:
        return Stored(
            key, tuple(shape), source.dtype, source=_Computed(lambda: whole(source).as_strided(shape, *place))
        )

    in_order = sorted(((key, *view) for key, view in views.items()), key=lambda each: each[1])
    return {key: part(key, weights[source], *place) if place else weights[source] for key, source, *place in in_order}


def from_folder(
    stored: Mapping[str, Any], keys: Sequence[str], description: Description, fetcher: Fetcher
) -> dict[str, Any]:
    """Turn a folder's tensors into weights by the model's keys."""

    @functools.lru_cache(1)
    def converted(at: int) -> Mapping[str, Tensor]:
        conversion = conversions[at]
        coming = {key: stored[key].read() for key in conversion.keys}  # all at once, so that they are read together
        tensors = {
            key: each.copy_to(torch.empty_like(_stand_in(stored[key]), device="cpu")) for key, each in coming.items()
        }
        del coming
        fetcher.finish()
        fetcher.store.forget()
        return conversion.convert(tensors)

    dense = [key for key, each in stored.items() if isinstance(each, Stored)]
    conversions: list[Conversion] = [
        each for each in description.from_folder(dense, keys) if any(key in stored for key in each.keys)
    ]
    taken = {key for conversion in conversions for key in conversion.keys}
    weights = {key: each for key, each in stored.items() if key not in taken}
    for at, conversion in enumerate(conversions):
        try:
            stand_ins = {key: _stand_in(stored[key]) for key in conversion.keys}
            made = conversion.convert(dict(stand_ins))
        except Exception as error:
            raise CoreError(
                f"Its {conversion.keys[0]} and the tensors that go with it do not fit together ({describe(error)}). "
                "Download the whole model."
            ) from error
        sources = {id(each): key for key, each in stand_ins.items() if not compat.version_of(each)}
        for key, tensor in made.items():
            source = _Computed(lambda at=at, key=key: converted(at)[key])  # type: ignore[misc]
            computed = Stored(key, tuple(tensor.shape), tensor.dtype, source=source)
            weights[key] = stored[sources[id(tensor)]] if id(tensor) in sources else computed
    return weights
