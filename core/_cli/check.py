"""`core check`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TextIO

import attrs

from core._cli.output import GREEN, RED, Printer, reserved_stdout
from core.testing import Report, Result
from core.testing._runner import run


def main(arguments: argparse.Namespace) -> int:
    with reserved_stdout() as stdout:

        def show(report: Report) -> None:
            if arguments.json:
                print(json.dumps({"passed": report.passed, **attrs.asdict(report)}, indent=2), file=stdout)
            else:
                _print_table(report, stdout)
            stdout.flush()

        def show_result(result: Result) -> None:
            print(result, file=sys.stderr if arguments.json else stdout, flush=True)

        report, ours_to_show = run(arguments.flags, show_result, on_hang=show)
        if ours_to_show:
            show(report)
    return int(not report.passed)


def _print_table(report: Report, stream: TextIO) -> None:
    printer = Printer(stream)
    printer.line(
        f"\naccelerator {report.accelerator}, strategy {report.strategy}, environment {report.environment}, "
        f"{report.world_size} rank(s)\n"
    )
    precisions = list(dict.fromkeys(result.precision for result in report.checks))
    marks = {(each.name, each.precision): "ok" if each.passed else "FAILED" for each in report.checks}
    rows = [
        [name, *(marks.get((name, each), "") for each in precisions)] for name in dict.fromkeys(n for n, _ in marks)
    ]
    printer.table(["CHECK", *precisions], [(row, RED if "FAILED" in row else "") for row in rows])
    if report.latency and report.bandwidth:
        printer.line(
            f"\nall_reduce: latency {report.latency * 1e3:.3g} ms, bandwidth {report.bandwidth / 1e9:.3g} GB/s"
        )
    if seen := {name: value for name, value in report.observed.items() if value is not None}:
        printer.line("")
        words = [[name.replace("_", " "), {True: "yes", False: "no"}.get(value, value)] for name, value in seen.items()]
        printer.table(["OBSERVED", ""], [(row, "") for row in words])
    failures = [result for result in report.checks if not result.passed]
    for result in failures:
        printer.line(f"\n{result}")
    printer.line(f"\n{len(report.checks) - len(failures)} passed, {len(failures)} failed", RED if failures else GREEN)
