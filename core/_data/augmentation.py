"""Under `exact`, seed the generators for each sample by its place in the epoch, wherever it is loaded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import frozen
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from core._contracts.errors import CoreError
from core._utils.seeds import derive, positions, seed_host


@frozen
class Placed:
    """An index, and what its sample's draws follow from."""

    index: Any
    seed: int


class BySample:
    """Stands in for a map-style dataset, also for a `worker_init_fn`, and takes `Placed` indices."""

    _dataset: Any

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, Placed):
            seed_host(item.seed)
        return self._dataset[item.index if isinstance(item, Placed) else item]

    def __getitems__(self, items: list[Placed]) -> Any:
        if not callable(fetch := getattr(self._dataset, "__getitems__", None)):
            return [self[item] for item in items]
        samples = []
        for item in items:
            seed_host(item.seed)
            if not isinstance(found := fetch([item.index]), list) or len(found) != 1:  # it makes whole batches
                seed_host(derive([each.seed for each in items]))
                return _WholeBatch(*_watched(fetch, [each.index for each in items]))
            samples += found
        return samples

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return BySample, (self._dataset,)


@frozen
class _WholeBatch:
    content: Any
    drew: bool


def _watched(function: Callable[[Any], Any], argument: Any) -> tuple[Any, bool]:
    before = positions()
    return function(argument), positions() != before


def watched_collate(loader: DataLoader[Any], refuses_draws: bool) -> Callable[[Any], Any]:
    """Return the loader's `collate_fn`, for samples that may have come through `BySample`."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream and (not refuses_draws or loader.collate_fn in (default_collate, default_convert)):
        return loader.collate_fn
    return partial(_collated, loader.collate_fn, type(loader.dataset).__name__ if refuses_draws else None)


def _collated(users: Callable[[Any], Any], refused_in: str | None, samples: Any) -> Any:
    is_whole = isinstance(samples, _WholeBatch)
    result, drew = _watched(users, samples.content if is_whole else samples)
    if refused_in and (drew or (is_whole and samples.drew)):
        raise CoreError(
            f"A loader of {refused_in} draws random numbers for a whole batch, as in collate_fn, so despite exact=True "
            "the result would depend on the number of ranks. Draw for each sample, in the dataset's __getitem__."
        )
    return result
