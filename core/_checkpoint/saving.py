"""`Runtime.save`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from core._checkpoint.entries import check_path, kinds_of
from core._checkpoint.folder import Draft
from core._checkpoint.optimizers import Optimizers
from core._checkpoint.parts import Parts
from core._checkpoint.tensors import is_whole
from core._checkpoint.values import encode
from core._checkpoint.weights import weights_of
from core._checkpoint.writer import Writer
from core._contracts.errors import CoreError, describe
from core._model.placement import parameters_of
from core._training.unused import agree_on_unused, record_of

_ONE_FOLDER = "Save to storage that all machines share."


def save(parts: Parts, path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    check_path(path)
    parts.flush()
    names = sorted(state, key=str) if isinstance(state, Mapping) else []
    parts.training.before_save([state[name] for name in names if isinstance(state[name], Optimizer)])
    is_local = agree_on_unused(parts.gradients, parts.models.shards)
    saving, failure = _Saving(parts, path, state, is_local), f"Nothing was saved to {path}"
    try:
        _check_alike(plans := parts.together(failure, saving.begin))
        (_, _, token, is_first, _), holdings = plans[0], [plan[-1] for plan in plans]
        written = parts.together(failure, lambda: saving.write(token, is_first, holdings))
        parts.together(failure, lambda: saving.commit(written))
    except CoreError:
        if saving.draft:
            saving.draft.abandon()
        raise
    if parts.comm.strategy.accelerator.lazy:  # each graph moves its generator on, and the exchanges above ran some
        parts.comm.strategy.accelerator.set_rng_state(parts.comm.device, saving.random["device"])


def _check_alike(plans: list[Any]) -> None:
    for rank, plan in enumerate(plans):
        for what, first, theirs in zip(("path", "names"), plans[0], plan, strict=False):
            if first != theirs:
                raise CoreError(
                    f"Nothing was saved: rank 0 gives the {what} {first}, and rank {rank} {theirs}. Every rank has to "
                    "call save alike; share a path that holds a time with rt.broadcast."
                )


class _Saving:
    def __init__(self, parts: Parts, path: str | os.PathLike[str], state: Mapping[str, Any], is_local: bool) -> None:
        self._is_local = is_local  # the gradients are each rank's own
        self._parts, self._path, self._state, self._rank = parts, path, state, parts.comm.rank
        self._writer = Writer(parts.models.shards, self._rank, parts.comm.strategy.accelerator.lazy)
        # Where ranks train weights of their own, the first model's are the checkpoint's, and the others come on top.
        labels = parts.groups.layout.model
        self._prefix = "" if labels[self._rank] == labels[0] else f"model-{labels[self._rank]}/"
        self._entries: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self.draft: Draft | None = None

    def _encode(self, value: Any, where: str, prefix: str, holds: Callable[[Tensor], bool]) -> Any:
        return encode(value, where, lambda key, tensor: self._writer.add(prefix, key, tensor, holds(tensor)))

    def _encode_own(self, value: Any, where: str) -> Any:
        return self._encode(value, where, f"rank-{self._rank}/", lambda _: True)

    def _encode_entry(self, name: str, kind: str, item: Any) -> None:
        parts, (shared, own) = self._parts, self._split(kind, item)
        is_trained = kind in ("model", "optimizer") or (isinstance(item, Tensor) and item.requires_grad)
        is_first = (parts.groups.model if is_trained else parts.comm).rank == 0
        # The ranks keep these equal, so any of them may write them. Of everything else, the first rank's is stored.
        is_stepped = kind == "optimizer" and item in parts.training.optimizers
        equal = set(map(id, parts.models.parameters())) if kind == "model" else set()

        def holds(tensor: Tensor) -> bool:
            return is_first or id(tensor) in equal or (is_stepped and tensor.dim() > 0)

        entry = {
            part: self._encode(value, _where(name, part), self._prefix * is_trained, holds)
            for part, value in shared.items()
        }
        if is_trained or not self._prefix:
            self._entries[name] = {"kind": kind, "class": type(item).__name__, **entry}
        if own is not None:
            self._own[name] = self._encode_own(own, name)

    def begin(self) -> Any:
        self.random = self._parts.randomness.state()
        self.random["loaders"] = self._parts.loaders.prepared
        self._random = self._encode_own(self.random, "random")
        for name, kind in kinds_of(self._state).items():
            self._encode_entry(name, kind, self._state[name])
        strategy = self._parts.comm.strategy
        state = self._encode(held := dict(strategy.state_dict()), strategy.name, "strategy/", lambda _: not self._rank)
        self._strategy = {"name": strategy.name, "state": state} if held else None
        if self._rank == 0:
            try:
                self.draft = Draft.begin(Path(os.path.realpath(self._path)))
            except OSError as error:
                raise CoreError(f"{describe(error)}. Choose a folder that can be written to.") from error
        plan = (self.draft.token, self.draft.is_first) if self.draft else (None, None)
        return os.fspath(self._path), sorted(self._state), *plan, self._writer.holdings()

    def _split(self, kind: str, item: Any) -> tuple[dict[str, Any], Any]:
        """What is stored once, and what for each rank."""
        parts = self._parts
        if kind == "model":
            weights, buffers = weights_of(item), set(map(id, item.buffers()))
            own = {key: each for key, each in weights.items() if id(each) in buffers}
            return {"state": weights}, None if parts.comm.strategy.syncs_buffers else own
        if kind == "optimizer":
            shared = {"parameters": Optimizers(parts).describe(item), "state": item.state_dict()}
            unused = record_of(parts.gradients, parameters_of(item))
            return (shared, unused) if self._is_local else (shared | {"unused": unused}, None)
        if kind in ("loader", "generator"):
            return {}, item.state_dict() if kind == "loader" else item.get_state()
        if isinstance(item, LRScheduler):  # the script gives it its functions again
            return {"state": {key: each for key, each in item.state_dict().items() if not callable(each)}}, None
        return {"state": item.state_dict() if kind == "object" else item}, None

    def write(self, token: str, is_first: bool, holdings: list[bytes]) -> dict[str, Any]:
        folder = Draft(Path(os.path.realpath(self._path)), token, is_first).data
        own = {"random": self._random, "entries": self._own}
        if self._prefix:
            own["model"] = {"entries": self._entries, "loss_scale": self._loss_scale()}
        if not folder.is_dir():
            raise CoreError(f"It does not see the folder {folder} that rank 0 has made. {_ONE_FOLDER}")
        try:
            self._writer.write(folder, holdings)
        except OSError as error:
            raise CoreError(f"{describe(error)}. A save needs room for the old and the new checkpoint.") from error
        return {"own": own, "files": self._writer.files, "tensors": self._writer.tensors}

    def _loss_scale(self) -> dict[str, Any] | None:
        scale = self._parts.gradients.loss_scale
        return {"value": scale.value, "clean_steps": scale.clean_steps} if scale else None

    def commit(self, written: list[dict[str, Any]]) -> None:
        if not self.draft:
            return
        files = {name: record for rank in written for name, record in rank["files"].items()}
        for name, record in files.items():
            if not (path := self.draft.data / name).exists() or path.stat().st_size != record["bytes"]:
                raise CoreError(f"It does not see {path} as another rank wrote it. {_ONE_FOLDER}")
        tensors: dict[str, Any] = {}
        for rank in written:
            for key, record in rank["tensors"].items():
                tensors.setdefault(key, {**record, "parts": []})["parts"] += record["parts"]
        if key := next((key for key, record in tensors.items() if not is_whole(record)), None):
            raise CoreError(f"The ranks' parts of {key} do not make a whole. Every rank has to save the same objects.")
        layout = self._parts.groups.layout
        self.draft.commit(
            {
                "entries": self._entries,
                "loss_scale": self._loss_scale(),
                "strategy": self._strategy,
                "layout": {"data": layout.data, "model": layout.model},
                "ranks": [rank["own"] for rank in written],
                "tensors": tensors,
                "files": files,
            }
        )


def _where(name: str, part: str) -> str:
    return name if part == "state" else f"{name}/{part}"
