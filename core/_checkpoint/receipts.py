"""How rank 0 learns what the others have written. Each leaves a small receipt in the store, which only rank 0 reads."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable

from core._checkpoint.drafts import TAKEN, Draft
from core._checkpoint.holders import index_name, merge
from core._checkpoint.manifests import Content, Damaged, read_sealed
from core._checkpoint.snapshot import Snapshot
from core._checkpoint.transfers import in_threads
from core._checkpoint.versions import REMOVED, UNDER_WAY
from core._contracts.errors import CoreError

_THREADS = 32  # each request is small, and mostly waits


class Receipts:
    """One rank's side of a save, from its first file to the content of the manifest."""

    def __init__(self, snapshot: Snapshot, draft: Draft, rank: int, ranks: int) -> None:
        self._snapshot, self._draft, self._rank, self._ranks = snapshot, draft, rank, ranks
        self._known: dict[int, Content] = {}

    def write(self, advance: Callable[[int], object]) -> None:
        """Write this rank's data, index and receipt."""
        writer, draft = self._snapshot.writer, self._draft
        with draft.writing():
            writer.write_data(draft.store, draft.folder, advance)
            self.leave(writer.write_index(draft.store, draft.folder, self._snapshot.own))

    def leave(self, receipt: Content) -> None:
        self._known[self._rank] = receipt
        if self._rank:
            name = f"{self._draft.folder}/receipt-{self._rank}.json"
            self._draft.store.write(name, [json.dumps(receipt).encode()], is_synced=False)

    def collect(self) -> bool:
        """Read the receipts that have come, on rank 0. Returns whether all have."""

        def read(rank: int) -> None:
            with contextlib.suppress(ValueError):  # it is still being written
                self._known[rank] = json.loads(self._draft.look(f"receipt-{rank}.json") or b"")

        if missing := [rank for rank in range(self._ranks) if rank not in self._known]:
            with self._draft.store.explaining():
                names = self._draft.store.listing(self._draft.folder)
            if UNDER_WAY not in names or REMOVED in names:
                raise CoreError(TAKEN)
            in_threads(read, (rank for rank in missing if f"receipt-{rank}.json" in names), _THREADS)
        return len(self._known) == self._ranks

    def content(self) -> Content:
        """Return what the manifest is to hold, on rank 0."""
        store, folder = self._draft.store, self._draft.folder

        def indexes(ranks: list[int]) -> list[Content]:
            found: dict[int, Content] = {}
            in_threads(lambda at: found.update({at: read_sealed(store, f"{folder}/{index_name(at)}")}), ranks, _THREADS)
            return [found[rank] for rank in ranks]

        if not self.collect():
            raise CoreError("Rank 0 does not see what all ranks have written. Save to storage that all machines share.")
        receipts = [self._known[rank] for rank in range(self._ranks)]
        if problem := next((each["error"] for each in receipts if "error" in each), None):
            raise CoreError(problem)
        try:
            return self._snapshot.shared | merge(receipts, indexes)
        except Damaged as error:
            raise CoreError(TAKEN) from error
