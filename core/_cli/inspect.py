"""`core inspect`."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from core._checkpoint.manifests import Content, choose, versions
from core._checkpoint.reader import damage_of, malformed
from core._checkpoint.stores import Store, open_store
from core._checkpoint.tensors import dtype_named
from core._cli.output import RED, Printer


def main(arguments: argparse.Namespace) -> int:
    store = open_store(arguments.checkpoint)
    choose(store)  # it says why there is none
    with malformed(store):
        found = [_describe(store, each, back, arguments.verify) for back, each in enumerate(versions(store))]
    if arguments.json:
        print(json.dumps({"path": str(store), "versions": found}, indent=2))
    else:
        _print_tables(found, Printer(sys.stdout))
    return int(any(each["damage"] for each in found))


def _describe(store: Store, content: Content, back: int, verify: bool) -> dict[str, Any]:
    def size(name: str) -> int:
        nodes = [content["entries"][name], *(rank["entries"].get(name) for rank in content["ranks"])]
        nodes += [rank["model"]["entries"].get(name) for rank in content["ranks"] if "model" in rank]
        records = [content["tensors"][key] for key in set(_keys(nodes))]
        return sum(math.prod(each["shape"]) * dtype_named(each["dtype"]).itemsize for each in records)

    entries = content["entries"].items()
    return {
        "back": back,
        **{key: content.get(key) for key in ("number", "time", "folder")},
        "format": content["version"],
        "ranks": len(content["ranks"]),
        "bytes": sum(each["bytes"] for each in content["files"].values()),
        "entries": [
            {"name": name, "kind": each["kind"], "class": each["class"], "bytes": size(name)} for name, each in entries
        ],
        "verified": verify,
        "damage": damage_of(store, content, f"checking {content['number']}", fully=verify),
    }


def _keys(node: Any) -> Iterator[str]:
    """Find the keys of the tensors in an encoded value."""
    for tag, inner in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from [inner] if tag in ("tensor", "device_tensor") else inner[2:] if tag == "numpy" else _keys(inner)


def _shown(size: int) -> str:
    unit, name = next((each for each in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")) if size >= each[0]), (1, "B"))
    return f"{size / unit:.3g} {name}" if size < 10**12 else f"{size // unit} {name}"


def _print_tables(found: list[dict[str, Any]], printer: Printer) -> None:
    for each in found:
        state = each["damage"] or ("all checksums match" if each["verified"] else "all files are there")
        time = f" of {each['time']}" if each["time"] else ""
        printer.line(
            f"back={each['back']}: save number {each['number']}{time}, "
            f"{each['ranks']} rank(s), format {each['format']}, {_shown(each['bytes'])}; {state}",
            RED if each["damage"] else "",
        )
        rows = [
            (["", entry["name"], entry["kind"], entry["class"], _shown(entry["bytes"])], "")
            for entry in each["entries"]
        ]
        printer.table(["", "ENTRY", "KIND", "CLASS", "SIZE"], rows)
        printer.line()
