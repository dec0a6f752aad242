"""`core verify`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from core._cli.output import GREEN, RED, Printer
from core._cli.run import script_of
from core._contracts.config import resolve
from core._contracts.errors import UsageError
from core._verify.channel import Channel
from core._verify.trails import Trails
from core._watch.process import alone, on_ranks, requesting

Row = Mapping[str, Any]


def main(arguments: argparse.Namespace) -> int:
    script, steps = script_of(arguments), arguments.steps
    if steps < 1:
        raise UsageError(f"--steps {steps} is not valid. Give a whole number of 1 or more.")
    with requesting(script, steps=steps, seed=resolve(arguments.flags, os.environ).seed or 0) as folder:
        channel, trails = Channel(folder), Trails(folder)
        code, reference_code = _run_both(channel, trails, arguments.flags)
        if reference_code is None and (code == 2 or (code == 0 and channel.has("started"))):
            return code  # the settings were refused, or a launcher has started rank 0 elsewhere
        run, rows, difference = _read(channel.rows())
        done = rows[-1]["step"] if rows else 0
        parting = trails.parting if difference or code else None
        if parting and parting.step <= (difference["step"] if difference else done + 1):
            rows, done = [row for row in rows if row["step"] < parting.step], parting.step - 1
            difference = {"step": parting.step, "name": "ranks", "error": None, "likely_cause": parting.cause}
        elif not difference or (code and difference["name"] == "steps"):
            done -= bool(difference)
            difference = _failure(channel, code, reference_code, done, steps)
    if arguments.json:
        print(json.dumps({"agree": not difference, "steps": done, "first_difference": difference}, indent=2))
    else:
        _print(Printer(sys.stdout), run, rows, difference)
    return int(bool(difference))


def _run_both(channel: Channel, trails: Trails, flags: Mapping[str, Any]) -> tuple[int, int | None]:
    """Their exit codes. The reference starts once the other has said how large its global batch is."""
    folder = str(channel.folder)
    with on_ranks(["core._verify", "subject", folder], flags) as subject:
        while subject.poll() is None and not channel.has("message"):
            time.sleep(0.02)
        if not channel.has("message"):
            return subject.returncode, None
        with (
            Path(folder, "log").open("w") as log,
            alone(["core._verify", "reference", folder], stdout=log, stderr=log) as reference,
        ):
            while reference.poll() is None:
                if _has_ended(subject, trails):
                    channel.mark("ended")
                time.sleep(0.02)
            channel.mark("judged")
            while not _has_ended(subject, trails):
                time.sleep(0.02)
            return subject.returncode, reference.returncode


def _has_ended(subject: subprocess.Popen[bytes], trails: Trails) -> bool:
    """Tell whether the run under test has ended. End it if its ranks have parted, since they might wait for long."""
    has_ended = subject.poll() is not None
    trails.compare()
    if trails.is_stuck and not has_ended:
        subject.kill()
    return has_ended


def _read(reports: Iterable[Row]) -> tuple[Row | None, list[Row], Row | None]:
    """The settings, the rows of the first ten steps, of the powers of two and of the last, and the difference."""
    run, rows = None, list[Row]()
    for report in reports:
        if "run" in report:
            run = report["run"]
            continue
        if rows and (step := rows[-1]["step"]) > 10 and step & (step - 1):
            rows.pop()
        rows.append(report)
    return run, rows, rows[-1].get("difference") if rows else None


def _failure(channel: Channel, code: int, reference_code: int | None, done: int, steps: int) -> Row | None:
    if code:
        cause = (
            "The script fails, with the error above. Try it with --devices 1, to see whether the layout is the cause."
        )
    elif reference_code:
        print(*(channel.folder / "log").read_text(errors="replace").splitlines()[-30:], sep="\n", file=sys.stderr)
        cause = (
            "The script fails as one process on the CPU. Its error is above. Let it use rt.device and the runtime's "
            "collectives, in place of a named device and torch.distributed."
        )
    elif not done:
        cause = (
            "The script has ended without a step of an optimizer under a core.Runtime, so there is nothing to compare. "
            "If it resumes from a checkpoint of a finished run, give it another path."
        )
    elif done < steps and int((channel.folder / "steps").read_text()) > done:
        cause = (
            "The run under test goes on where one process has ended. Let its length not depend on the number of ranks."
        )
    else:
        return None
    return {"step": done + 1, "name": "script", "error": None, "likely_cause": cause}


def _print(printer: Printer, run: Row | None, rows: Sequence[Row], difference: Row | None) -> None:
    def cells(row: Row) -> list[str]:
        if row.get("skipped"):
            return [str(row["step"]), "", "", "", "", "skipped: an overflow"]
        losses = [f"{each:.6g}" for each in row["loss"]] if row["loss"] else ["", ""]
        errors = [f"{row[name]:.1e}" if name in row else "" for name in ("gradients", "weights")]
        return [str(row["step"]), str(row["samples"][0] or ""), *losses, *errors]

    if run:
        settings = ", ".join(f"{name} {run[name]}" for name in ("accelerator", "strategy", "precision", "seed"))
        printer.line(f"{settings}, {run['ranks']} rank(s), against one process on the CPU\n")
    if shown := [row for row in rows if "loss" in row or "skipped" in row]:
        head = ["STEP", "SAMPLES", "LOSS", "REFERENCE", "GRADIENT ERROR", "UPDATE ERROR"]
        printer.table(head, [(cells(row), RED if "difference" in row else "") for row in shown])
        printer.line()
    if difference:
        error = "" if difference["error"] is None else f", by a relative {difference['error']:.2g}"
        printer.line(f"They differ at step {difference['step']}: {difference['name']}{error}.", RED)
        printer.line(f"Likely cause: {difference['likely_cause']}")
    else:
        printer.line(f"They agree over {rows[-1]['step']} step(s).", GREEN)
