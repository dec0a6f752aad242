"""`core list-plugins`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any

from core._cli.output import DIM, GREEN, RED, YELLOW, Printer, reserved_stdout
from core._contracts.config import resolve
from core._contracts.errors import CoreError
from core._contracts.values import Decline
from core._launch.script import shadow_in
from core._plugins.ranking import Ranking
from core._plugins.selection import Selection

_RANKINGS = {
    "accelerator": "accelerators",
    "precision": "precisions",
    "environment": "environments",
    "axis": "axes",
    "strategy": "strategies",
}


def main(arguments: argparse.Namespace) -> int:
    config = resolve(arguments.flags, os.environ)
    with reserved_stdout() as stdout:
        selection, failure = Selection(config, os.environ), None
        try:
            selection.choose()
        except CoreError as error:
            failure = error
        if arguments.json:
            print(json.dumps(_as_json(selection, failure), indent=2), file=stdout)
        else:
            _print_tables(selection, Printer(stdout))
    if message := shadow_in(os.getcwd()):
        print(f"core: warning: {message}", file=sys.stderr)
    if failure:
        raise failure
    return int(arguments.strict and any(plugin.status == "broken" for plugin in selection.plugins))


def _as_json(selection: Selection, failure: CoreError | None) -> dict[str, Any]:
    keys = ("name", "distribution", "version", "status", "hooks", "error")
    result: dict[str, Any] = {"plugins": [{key: getattr(plugin, key) for key in keys} for plugin in selection.plugins]}
    for kind, title in _RANKINGS.items():
        result[title] = _entries(selection.rankings[kind]) if kind in selection.rankings else []
    return result | {"error": str(failure) if failure else None}


def _entries(ranking: Ranking) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "plugin": each.plugin.name,
            "available": each.priority is not None,
            "priority": each.priority,
            "reason": "; ".join(filter(None, [each.answer.reason, ranking.why_not(each)])),
            "chosen": each in ranking.chosen,
        }
        for each in ranking.candidates
    ]


def _print_tables(selection: Selection, printer: Printer) -> None:
    rows = []
    for plugin in selection.plugins:
        detail, style = {
            "loaded": (", ".join(plugin.hooks), ""),
            "broken": (f"BROKEN: {plugin.error}", RED),
            "disabled": ("disabled by CORE_DISABLE_PLUGINS", DIM),
        }[plugin.status]
        rows.append((["", plugin.name, str(plugin.distribution), str(plugin.version), detail], style))
    printer.table(["", "PLUGIN", "DISTRIBUTION", "VERSION", "HOOKS"], rows)
    for kind, ranking in selection.rankings.items():
        rows = []
        for candidate, entry in zip(ranking.candidates, _entries(ranking), strict=True):
            warns = isinstance(candidate.answer, Decline) and candidate.answer.warn
            mark, style = ("*", GREEN) if entry["chosen"] else ("!", YELLOW) if warns else ("", "")
            priority = str(entry["priority"]) if entry["available"] else "-"
            rows.append(([mark, entry["name"], entry["plugin"], priority, entry["reason"]], style))
        printer.line()
        printer.table(["", kind.upper(), "PLUGIN", "PRIORITY", "REASON"], rows)
    printer.line()
    printer.line("* chosen   - not available   ! present but not usable", DIM)
