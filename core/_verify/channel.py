"""The folder through which the two runs and the command talk. It holds one message at a time."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import define

_PAUSE = 0.005


@define
class Channel:
    folder: Path

    def mark(self, name: str) -> None:
        """Set `started` once a rank has a Runtime, `ended` after the run under test, `judged` after the reference."""
        (self.folder / name).touch()

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def send(self, kind: str, **content: Any) -> None:
        import torch

        while self.has("message") and not self.has("judged"):
            time.sleep(_PAUSE)
        if not self.has("judged"):
            torch.save({"kind": kind, **content}, self.folder / "draft")
            os.replace(self.folder / "draft", self.folder / "message")

    def receive(self) -> dict[str, Any]:
        import torch

        while not (self.has("message") or self.has("ended")):
            time.sleep(_PAUSE)
        if not self.has("message"):
            return {"kind": "end"}
        message: dict[str, Any] = torch.load(self.folder / "message", weights_only=True)
        (self.folder / "message").unlink()
        return message

    def report(self, row: dict[str, Any]) -> None:
        with (self.folder / "rows").open("a") as file:
            print(json.dumps(row), file=file)

    def rows(self) -> Iterator[dict[str, Any]]:
        with (self.folder / "rows").open("a+") as file:
            file.seek(0)
            yield from map(json.loads, file)
