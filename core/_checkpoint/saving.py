"""`Runtime.save`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from torch.optim import Optimizer

from core._checkpoint.background import Background
from core._checkpoint.drafts import Draft, begin
from core._checkpoint.manifests import Content
from core._checkpoint.optimizers import is_divided
from core._checkpoint.parts import Parts
from core._checkpoint.receipts import Receipts
from core._checkpoint.snapshot import Snapshot
from core._checkpoint.staging import Staging
from core._checkpoint.stores import open_store
from core._checkpoint.transfers import progress
from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._training.unused import agree_on_unused
from core._utils.seeds import derive


class Saver:
    """One save runs at a time."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._running: Background | None = None
        self._staging: Staging | None = None

    def wait(self) -> None:
        """Wait for a save in the background, and raise its failure on all ranks. It is a collective."""
        if (running := self._running) is not None:
            self._running = None
            running.share_problems(self._parts.comm)
            self._parts.together("An earlier save has failed", running.finish)

    def close(self, clean: bool) -> None:
        running, self._running, self._staging = self._running, None, None
        if running is not None:
            running.finish() if clean else running.finish_soon()

    def close_at_exit(self) -> None:
        """Finish a save at exit, and end with code 1 if it fails. Python would print the exception and exit with 0."""
        try:
            self.close(clean=True)
        except CoreError as error:
            print(f"core: {error}", file=sys.stderr)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(1)

    def save(
        self, path: Any, state: Mapping[str, Any], wait: bool, keep: Any, skip_frozen: bool
    ) -> Future[None] | None:
        parts, store = self._parts, open_store(path, self._parts.comm.strategy.config.timeout)
        if keep is not None and (type(keep) is not int or keep < 1):
            raise CoreError(f"keep={keep!r} is not valid. Give the number of versions to keep, which is 1 or more.")
        self.wait()
        parts.flush()
        names = sorted(state, key=str) if isinstance(state, Mapping) else []
        _check_alike(parts.comm, (os.fspath(path), list(map(str, names)), (bool(wait), keep)))
        items = [state[name] for name in names]
        is_within_step = parts.training.before_save([each for each in items if isinstance(each, Optimizer)])
        is_local = agree_on_unused(parts.gradients, parts.models.shards)
        for optimizer in filter(is_divided, items):
            optimizer.consolidate_state_dict()
        failure = f"Nothing was saved to {store}"
        snapshot = parts.together(failure, lambda: Snapshot(parts, state, is_local, is_within_step, skip_frozen))
        snapshot.add_what_differs()
        snapshot.writer.plan(parts.comm.gather_bytes(snapshot.writer.holdings()), store.file_bytes)
        draft = Draft(store, *parts.from_first(failure, lambda: store.wait_for(partial(begin, store))))
        commit = partial(draft.commit, keep=keep, doubted=set(parts.doubted))
        try:
            if wait:
                self._write(snapshot, draft, commit, failure)
            else:
                parts.together(failure, lambda: self._copy(snapshot, draft))
                self._running = Background(snapshot, draft, commit, parts.comm, failure)
        except CoreError:
            draft.abandon() if parts.comm.rank == 0 else None
            raise
        if parts.comm.strategy.accelerator.lazy:  # each graph moves its generator on, and the exchanges above ran some
            parts.comm.strategy.accelerator.set_rng_state(parts.comm.device, snapshot.random["device"])
        return self._running

    def _write(self, snapshot: Snapshot, draft: Draft, commit: Callable[[Content], None], failure: str) -> None:
        parts, is_first = self._parts, self._parts.comm.rank == 0
        receipts = Receipts(snapshot, draft, parts.comm.rank, parts.comm.world_size)

        def write() -> None:
            with progress("saving" if is_first else None, snapshot.writer.size) as advance:
                receipts.write(advance)

        parts.together(failure, draft.make_room if is_first else draft.check_seen)
        parts.together(failure, write)
        parts.together(failure, lambda: commit(receipts.content()) if is_first else None)

    def _copy(self, snapshot: Snapshot, draft: Draft) -> None:
        """Copy the state to the host."""
        if self._parts.comm.rank:
            draft.check_seen()
        accelerator = self._parts.comm.strategy.accelerator
        self._staging = self._staging or Staging(accelerator.pin_memory)
        snapshot.writer.copy_into(self._staging)
        if not accelerator.lazy:
            accelerator.synchronize(self._parts.comm.device)


def _check_alike(comm: Communicator, call: tuple[Any, ...]) -> None:
    plans = [] if comm.are_equal(derive(call)) else gather_objects(comm, call)
    for rank, plan in enumerate(plans):
        for what, first, theirs in zip(("path", "names", "wait and keep"), plans[0], plan, strict=False):
            if first != theirs:
                raise CoreError(
                    f"Nothing was saved: rank 0 gives the {what} {first}, and rank {rank} {theirs}. Every rank has to "
                    "call save alike; share a path that holds a time with rt.broadcast."
                )
