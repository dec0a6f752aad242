"""`core inspect`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from core._checkpoint.formats import damage_of, open_reader
from core._checkpoint.manifests import Content
from core._checkpoint.reader import Reader, malformed
from core._checkpoint.stores import Store, open_store
from core._checkpoint.transfers import Fetcher
from core._checkpoint.values import tensor_keys
from core._checkpoint.versions import Version, choose, number_in, versions
from core._cli.output import RED, Printer


def main(arguments: argparse.Namespace) -> int:
    store = open_store(arguments.checkpoint)
    if not (all_versions := list(versions(store))):
        choose(store)  # it says why there is none
    with malformed(store):
        found = [_describe(store, each, back, arguments.verify) for back, each in enumerate(all_versions)]
    if arguments.json:
        print(json.dumps({"path": str(store), "versions": found}, indent=2))
    else:
        _print_tables(found, Printer(sys.stdout))
    return int(any(each["damage"] for each in found))


def _describe(store: Store, version: Version, back: int, verify: bool) -> dict[str, Any]:
    content = version.content or {"number": number_in(version.folder)}
    damage = damage_of(store, version, verify, f"checking {version.folder}")
    about = {"back": back, "number": content["number"], "time": content.get("time"), "folder": version.folder}
    about |= {"format": content.get("version"), "ranks": None, "bytes": 0, "entries": []}
    if version.content:
        with Fetcher(store) as fetcher:
            reader = open_reader(version.content, fetcher)
            about |= {"ranks": reader.ranks, "bytes": reader.size, "entries": _entries(version.content, reader, damage)}
    return about | {"not_finite": content.get("not_finite", []), "verified": verify, "damage": damage}


def _entries(content: Content, reader: Reader, damage: str | None) -> list[dict[str, Any]]:
    """Describe the entries. The sizes include what each rank has stored of its own, unless that may not be read."""
    ranks = [] if damage else [reader.own(rank) for rank in range(reader.ranks)]
    tables = [content["entries"], *(rank.get(part, {}) for rank in ranks for part in ("entries", "apart"))]
    tables += [rank["model"]["entries"] for rank in ranks if "model" in rank]

    def size(name: str) -> int:
        nodes = [table.get(name) for table in tables]
        nodes[0] = {part: each for part, each in nodes[0].items() if part != "folder"}
        return sum(reader.find(key, False).size for key in set(tensor_keys(nodes)))

    return [
        {"name": name, "kind": each["kind"], "class": each["class"], "bytes": size(name)}
        for name, each in content["entries"].items()
    ]


def _shown(size: int) -> str:
    unit, name = next((each for each in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")) if size >= each[0]), (1, "B"))
    return f"{size / unit:.3g} {name}" if size < 10**12 else f"{size // unit} {name}"


def _print_tables(found: list[dict[str, Any]], printer: Printer) -> None:
    for each in found:
        state = each["damage"] or ("all checksums match" if each["verified"] else "all files are there")
        time = f" of {each['time']}" if each["time"] else ""
        about = (
            f"{each['ranks']} rank(s), format {each['format']}, {_shown(each['bytes'])}"
            if each["ranks"]
            else each["folder"]
        )
        printer.line(
            f"back={each['back']}: save number {each['number'] or 'unknown'}{time}, {about}; {state}",
            RED if each["damage"] else "",
        )
        if broken := each["not_finite"]:
            printer.line(f"  {len(broken)} tensor(s) hold NaN or infinite numbers, such as {broken[0]}", RED)
        rows = [
            (["", entry["name"], entry["kind"], entry["class"], _shown(entry["bytes"])], "")
            for entry in each["entries"]
        ]
        printer.table(["", "ENTRY", "KIND", "CLASS", "SIZE"], rows)
        printer.line()
