"""`core profile`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from core._cli.output import RED, Printer
from core._cli.run import script_of
from core._contracts.errors import CoreError, UsageError
from core._utils.sizes import in_units
from core._watch.process import on_ranks, requesting

_BAR, _LETTERS = 40, {"data": "D", "compute": "C", "waiting": "."}


def main(arguments: argparse.Namespace) -> int:
    script, steps = script_of(arguments), arguments.steps
    if steps < 1:
        raise UsageError(f"--steps {steps} is not valid. Give a whole number of 1 or more.")
    trace = None if arguments.trace is None else _folder(arguments.trace)
    given = {name: getattr(arguments, name) for name in ("nodes", "rendezvous")}
    job = [word for name, value in given.items() if value is not None for word in (f"--{name}", value)]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would log each start and stop
    with requesting(script, steps=steps, trace=trace) as folder:
        with on_ranks(["core._profile", str(folder)], arguments.flags, job) as process:
            code = process.wait()
        for file in folder.glob("rank-*.json") if trace else ():
            shutil.move(file, os.path.join(str(trace), file.name))
        if code or ((folder / "elsewhere").exists() and not (folder / "report").exists()):
            return int(code)  # the failure has been reported, or rank 0 is on another machine
        if not (folder / "report").exists():
            raise CoreError(
                "The script has ended without a step of an optimizer under a core.Runtime, so there is nothing to "
                "time. If it resumes from a checkpoint of a finished run, give it another path."
            )
        report = json.loads((folder / "report").read_text())
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(Printer(sys.stdout), report, trace)
    return 0


def _folder(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"--trace {text} is not valid: {error.strerror}. Give a folder that you can write to."
        ) from None
    return path


def _print(printer: Printer, report: Mapping[str, Any], trace: str | None) -> None:
    longest, rows = max(sum(each[name] for name in _LETTERS) for each in report["ranks"]), []
    for each in report["ranks"]:
        bar = "".join(letter * round(_BAR * each[name] / longest) for name, letter in _LETTERS.items())
        cells = [str(each["rank"]), *(f"{each[name] * 1000:.1f} ms" for name in _LETTERS)]
        cells += ["unknown" if each["peak_bytes"] is None else in_units(each["peak_bytes"]), bar]
        rows.append((cells, RED if each["rank"] == report["slowest"] else ""))
    printer.line(f"The mean of {report['steps']} step(s)\n")
    printer.table(["RANK", "DATA", "COMPUTE", "WAITING", "PEAK MEMORY", "A STEP"], rows)
    printer.line(f"\n{report['likely_cause']}")
    if trace and os.path.exists(os.path.join(trace, "rank-0.json")):
        printer.line(f"Each rank's trace is in {trace} on its machine. Open one with Perfetto.")
    elif trace:
        printer.line("The script ended during the first steps, which warm up, so there is no trace.")
