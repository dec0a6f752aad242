"""`core export`. It writes all files under other names first, so that a failure leaves an earlier export as it was."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from core._checkpoint import hub
from core._checkpoint.folders import read_record, to_folder
from core._checkpoint.formats import damage_of, open_reader
from core._checkpoint.manifests import Content
from core._checkpoint.reader import malformed
from core._checkpoint.stores import Store, open_store
from core._checkpoint.tensors import Stored
from core._checkpoint.transfers import Fetcher, progress
from core._checkpoint.values import decode
from core._checkpoint.versions import choose
from core._cli.output import parse_size
from core._contracts.errors import CoreError, UsageError, suggest
from core._utils.trees import flatten, map_tree

_ENDING = r"(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
Read = Callable[[Stored], torch.Tensor]


def main(arguments: argparse.Namespace) -> int:
    source, target = open_store(arguments.checkpoint), open_store(arguments.file)
    file_bytes, (parent, _, name) = (
        parse_size(arguments.shard_size, "--shard-size", "5GB or 500MB"),
        arguments.file.rpartition("/"),
    )
    with target.explaining():
        is_file, names = target.is_file(), target.listing()
    suffix = "" if names else re.sub(r"^[^.]*$|^.*(?=\.)", "", name)
    if suffix not in ("", ".pt", ".pth", ".safetensors"):
        raise UsageError(f"{target} has to end in .pt or .safetensors, or in / for a folder in the hub's layout.")
    if is_file and not (arguments.force and suffix):
        raise _exists(target)
    version = choose(source, arguments.back)
    assert version is not None
    assert version.content is not None
    if damage := damage_of(source, version, fully=False):
        raise CoreError(damage)
    with malformed(source), Fetcher(source) as fetcher:
        entry, reader = _model_of(source, version.content, arguments.name), open_reader(version.content, fetcher)
        entry = {part: decode(each, lambda key, *_: reader.find(key, False)) for part, each in entry.items()}
        weights, stem, files = (dict(entry["state"]), "", {}) if suffix else _as_folder(entry)
        old = [] if suffix else _earlier_weights(target, names, stem, arguments.force)
        with progress("exporting", sum(each.size for each in flatten(weights) if isinstance(each, Stored))) as advance:

            def read(stored: Stored) -> torch.Tensor:
                tensor = stored.whole()
                fetcher.finish()
                source.forget()
                advance(tensor.nbytes)
                return tensor

            if suffix:
                _write_file(open_store(f"{parent}/" if "/" in arguments.file else "."), name, weights, read)
            else:  # a config of the user's stays, unless the export is to replace what is there
                files = {each: text for each, text in files.items() if arguments.force or each not in names}
                _write_folder(target, *hub.in_files(_dense(weights), stem, file_bytes), stem, read, files, old)
    left_out = f" Its {len(skipped)} frozen weights were not saved." if (skipped := entry.get("skipped")) else ""
    print(f"Wrote {len(weights)} entries to {target}.{left_out}")
    return 0


def _exists(target: Store) -> UsageError:
    return UsageError(f"{target} exists. Choose another name, or add --force to replace its weights.")


def _earlier_weights(target: Store, names: Collection[str], stem: str, is_forced: bool) -> list[str]:
    """List the files that the export replaces. Those of another kind of model, such as an adapter's base, stop it."""
    ours = [each for each in names if re.fullmatch(f"(pytorch_)?{re.escape(stem)}{_ENDING}", each)]
    if others := sorted(each for each in names if each not in ours and re.fullmatch(rf"(\w+_)?model{_ENDING}", each)):
        raise UsageError(
            f"{target} holds {others[0]}, which belongs to another kind of model than {stem}.safetensors. Choose "
            "another folder, or remove that model first."
        )
    if (old := [each for each in ours if ".safetensors" in each]) and not is_forced:
        raise _exists(target)
    return old


def _model_of(source: Store, content: Content, name: str | None) -> dict[str, Any]:
    models = [each for each, entry in content["entries"].items() if entry["kind"] == "model"]
    if not models:
        raise CoreError(f"{source} holds no model. Pass the model itself to rt.save, not its state_dict().")
    if name is None and len(models) > 1:
        raise UsageError(f"{source} holds several models. Choose one with --name: {', '.join(models)}.")
    if name is not None and name not in models:
        raise UsageError(f"{source} holds no model named {name!r}. {suggest(name, models)}")
    return dict(content["entries"][name or models[0]])


def _as_folder(entry: Mapping[str, Any]) -> tuple[dict[str, Any], str, dict[str, str | None]]:
    """Return the tensors of the model's folder, the name of their file, and the other files."""
    weights = dict(entry["state"])
    if "folder" in entry:
        if problem := (record := read_record(entry["folder"])).get("problem"):
            raise CoreError(f"The model cannot be exported as a folder. {problem} An export to a file holds all of it.")
        if lacking := sorted({view[0] for view in record["tensors"].values()} - weights.keys()):
            raise CoreError(
                f"skip_frozen has left out {lacking[0]}, for which the model's library would make up values. Export "
                "to a file, or load the checkpoint and save it without skip_frozen."
            )
        if any("/" in name for name in (*record["files"], record["weights_name"])):
            raise ValueError("a file of the export would lie outside its folder")
        return to_folder(weights, record["tensors"]), record["weights_name"], record["files"]
    # Format 2 has only a config. With an adapter, that is the base model's, which these keys would not fit.
    if "config" in entry and any(key.startswith("base_model.") for key in weights):
        raise CoreError(
            "This checkpoint does not say how the model's library writes a folder. Load it, and save it "
            "again with this version of core."
        )
    return weights, "model", {"config.json": entry["config"]} if "config" in entry else {}


def _dense(weights: Mapping[str, Any]) -> Mapping[str, Stored]:
    if key := next((key for key, each in weights.items() if not isinstance(each, Stored)), None):
        raise CoreError(f"{key} is not a dense tensor, so safetensors cannot hold it. Export to a .pt file.")
    return weights


@contextlib.contextmanager
def _staging(folder: Store, stale: list[str]) -> Iterator[Callable[[str], str]]:
    """Yield a function that gives a file a temporary name. At the end, those files replace the `stale` ones."""
    staged: dict[str, str] = {}
    with folder.explaining():
        is_new = folder.make_folder("")
        try:
            yield lambda name: staged.setdefault(name, f".{name}.{os.urandom(8).hex()}.part")
        except BaseException:
            with contextlib.suppress(Exception):
                folder.remove(staged.values())
                folder.remove_folder("") if is_new else None
            raise
        # Old and new files of one name must never pass for one model, so the old index goes first and the new is last.
        folder.remove(name for name in stale if name not in staged or name.endswith(".index.json"))
        for name, draft in staged.items():
            folder.move(draft, name)


def _write_file(folder: Store, name: str, weights: Mapping[str, Any], read: Read) -> None:
    once = functools.cache(read)  # tied weights stay one tensor
    with _staging(folder, []) as staged:
        if name.endswith(".safetensors"):
            folder.write(staged(name), hub.file_chunks(_dense(weights), read))
        else:
            with folder.creating(staged(name)) as file:
                torch.save(map_tree(lambda leaf: once(leaf) if isinstance(leaf, Stored) else leaf, weights), file)


def _write_folder(
    folder: Store,
    shards: Mapping[str, Mapping[str, Stored]],
    index: bytes | None,
    stem: str,
    read: Read,
    files: Mapping[str, str | None],
    old: list[str],
) -> None:
    with _staging(folder, [*old, *files]) as staged:
        for name, tensors in shards.items():
            folder.write(staged(name), hub.file_chunks(tensors, read))
        for name, text in files.items():
            folder.write(staged(name), [text.encode()]) if text is not None else None
        if index:
            folder.write(staged(f"{stem}.safetensors.index.json"), [index])
