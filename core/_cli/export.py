"""`core export`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from core._checkpoint.folder import read_manifest, sync
from core._contracts.errors import CoreError, UsageError, describe, suggest


def main(arguments: argparse.Namespace) -> int:
    source, target = Path(arguments.checkpoint), Path(arguments.file)
    if target.suffix not in (".pt", ".pth", ".safetensors"):
        raise UsageError(f"{target} has to end in .pt or .safetensors, which chooses the format.")
    if target.exists() and not arguments.force:
        raise UsageError(f"{target} exists. Choose another name, or add --force to replace it.")
    weights = _read(source, read_manifest(source), arguments.name)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(weights, draft, target.suffix)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except CoreError:
        raise
    except Exception as error:
        raise CoreError(f"{target} cannot be written ({describe(error)}). Check the folder and its room.") from error
    print(f"Wrote {len(weights)} entries to {target}.")
    return 0


def _read(source: Path, content: dict[str, Any], name: str | None) -> dict[str, Any]:
    from core._checkpoint.loading import malformed
    from core._checkpoint.reader import open_tensors
    from core._checkpoint.values import decode

    with malformed(source):
        models = [each for each, entry in content["entries"].items() if entry["kind"] == "model"]
        if not models:
            raise CoreError(f"{source} holds no model. Pass the model itself to rt.save, not its state_dict().")
        if name is None and len(models) > 1:
            raise UsageError(f"{source} holds several models. Choose one with --name: {', '.join(models)}.")
        if name is not None and name not in models:
            raise UsageError(f"{source} holds no model named {name!r}. {suggest(name, models)}")
        reader = open_tensors(source, content)
        read: dict[str, Any] = {}

        def fetch(key: str, on_device: bool, like: Any) -> Any:
            if key not in read:  # tied weights stay one tensor
                read[key] = reader.find(key, on_device).whole()
            return read[key]

        return dict(decode(content["entries"][name or models[0]]["state"], fetch))


def _write(weights: dict[str, Any], path: Path, suffix: str) -> None:
    import torch
    from safetensors.torch import save_file

    if suffix != ".safetensors":
        torch.save(weights, path)
    else:
        seen, apart = set(), {}
        for key, value in weights.items():
            if not isinstance(value, torch.Tensor) or value.is_sparse:
                raise CoreError(f"{key} is not a dense tensor, so safetensors cannot hold it. Export to a .pt file.")
            apart[key] = value.clone() if id(value) in seen else value  # it cannot hold a tie either
            seen.add(id(value))
        path.touch()
        mode = path.stat().st_mode
        save_file(apart, path, {"format": "pt"})
        path.chmod(mode)  # safetensors may have put a private temporary file in its place
    sync(path)
