"""`Runtime.load`. Rank 0 finds what to load, all ranks read and check it, and only then is anything changed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import MutableMapping
from functools import partial
from typing import Any

from torch import nn

from core._checkpoint.entries import kinds_of
from core._checkpoint.files import find_weights
from core._checkpoint.folders import description_of
from core._checkpoint.formats import damage_of
from core._checkpoint.manifests import MANIFEST, Content, Damaged
from core._checkpoint.parts import Parts
from core._checkpoint.restoring import Restoring
from core._checkpoint.stores import Store, open_store
from core._checkpoint.transfers import Fetcher
from core._checkpoint.versions import choose, data_folders, versions
from core._checkpoint.weights import Matching
from core._contracts.description import Description
from core._contracts.errors import CoreError

_ATTEMPTS = 100


def load(
    parts: Parts, path: Any, state: MutableMapping[str, Any], *, back: int, missing_ok: bool, strict: bool, rename: Any
) -> bool:
    if rename is not None and not callable(rename):
        raise CoreError(f"rename is a {type(rename).__name__}. Give a function, as in lambda key: names.get(key, key).")
    parts.flush()
    path, index = _split_index(path)
    timeout = parts.comm.strategy.config.timeout
    failure = f"Nothing was loaded from {open_store(path)}"
    parts.together(failure, lambda: _check_state(state))
    for _ in range(_ATTEMPTS):
        with Fetcher(store := open_store(path, timeout)) as fetcher:
            restoring = Restoring(parts, fetcher, state, Matching(bool(strict), rename, []))
            try:
                if (is_loaded := _attempt(parts, restoring, store, failure, back, missing_ok, index)) is not None:
                    return is_loaded
            finally:
                vars(restoring).clear()  # its steps refer to it, so files would stay mapped until a garbage collection
                store.forget()
    raise CoreError(f"{failure}. Another job replaces it faster than it can be read. Have that job save with keep=2.")


def _split_index(path: Any) -> tuple[Any, str]:
    """Cut the name of an index of weights off a path, since its files lie beside it. Leave any other path as it is."""
    found = re.fullmatch(r"(.*/|)([^/]*\.index(?:\.\w+)?\.json)", str(open_store(path)))
    return (found[1] or ".", found[2]) if found else (path, "")


def _check_state(state: Any) -> None:
    if kinds_of(state) is not None and not isinstance(state, MutableMapping):
        raise CoreError("The state has to be a dict, so that plain values can be put into it.")


def _attempt(
    parts: Parts, restoring: Restoring, store: Store, failure: str, back: int, missing_ok: bool, index: str
) -> bool | None:
    """Load, and return whether there was anything. `None` means that another job has replaced it meanwhile."""
    seen: list[str] = []  # on rank 0, the folder of the version
    try:
        find = partial(_find, parts, restoring, store, back, missing_ok, seen)
        found = index or parts.from_first(failure, lambda: store.wait_for(find))
        if found is None:
            parts.together(failure, lambda: _check_none(parts, store))
            return False
        restoring.compare_generators()
        parts.together(failure, lambda: restoring.plan(found, back))
    except CoreError as error:
        is_damaged = parts.comm.on_any_rank([restoring.is_damaged])[0]
        parts.doubted.update(seen if is_damaged else ())
        if (hint := parts.from_first(failure, lambda: _hint(store, back, seen, is_damaged))) is None:
            return None
        raise CoreError(f"{error}{hint}") from error.__cause__
    try:
        parts.together(failure, restoring.load_objects)
    except CoreError:
        restoring.undo_objects()
        raise
    parts.together(f"Loading from {store} stopped part of the way", restoring.load_rest)
    parts.flush()
    restoring.finish()
    return True


def _find(
    parts: Parts, restoring: Restoring, store: Store, back: int, missing_ok: bool, seen: list[str]
) -> Content | str | None:
    """Return a version's manifest, the name of a file of weights, or `None` if there is nothing yet."""
    with store.explaining():
        if store.is_file():
            return ""
        names = store.listing()
    if MANIFEST not in names and not data_folders(names):
        models = [each for each in restoring.state.values() if isinstance(each, nn.Module)]
        description = models and description_of(models[0], parts.comm.strategy)
        if name := find_weights(store, names, (description or Description).weights_name):
            return name
    with restoring.noting_damage():
        if (version := choose(store, back, missing_ok)) is None:
            return None
        seen.append(version.folder)
        if damage := damage_of(store, version, fully=False):
            raise Damaged(damage)
    parts.doubted.update(each.folder for each, _ in zip(versions(store) if back else (), range(back), strict=False))
    return version.content


def _check_none(parts: Parts, store: Store) -> None:
    """Stop if another machine has a checkpoint where rank 0's has none, as on disks that they do not share."""
    if parts.comm.rank and parts.comm.strategy.environment.local_rank == 0 and choose(store, missing_ok=True):
        raise CoreError("The ranks see different checkpoints there. Copy one to every machine.")


def _hint(store: Store, back: int, seen: list[str], is_damaged: bool) -> str | None:
    """Return what to add to a failure's message, or `None` if the version that failed is no longer the one to load."""
    with contextlib.suppress(CoreError):
        if seen and (now := choose(store, back, missing_ok=True)) and now.folder not in seen:
            return None
    with contextlib.suppress(CoreError):
        for at, version in enumerate(versions(store) if is_damaged else ()):
            if at > back and version.content and damage_of(store, version, fully=True, title="checking") is None:
                return f" The newest whole version is number {version.content['number']}: load it with back={at}."
    return ""
