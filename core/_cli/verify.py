"""`core verify`."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from core._cli.output import GREEN, RED, Printer
from core._cli.run import script_of
from core._contracts.config import FLAG_SETTINGS, Launch, flag, resolve
from core._contracts.errors import UsageError
from core._launch.function import has_ranks
from core._launch.jobs import job_folder
from core._plugins.selection import Selection
from core._utils.processes import die_with_parent
from core._verify.channel import Channel

Row = Mapping[str, Any]


def main(arguments: argparse.Namespace) -> int:
    script, steps = script_of(arguments), arguments.steps
    if steps < 1:
        raise UsageError(f"--steps {steps} is not valid. Give a whole number of 1 or more.")
    plan = {"target": script.target, "arguments": script.arguments, "is_module": script.is_module, "steps": steps}
    plan["seed"] = resolve(arguments.flags, os.environ).seed or 0
    with job_folder() as folder:
        channel = Channel(Path(folder))
        Path(folder, "plan").write_text(json.dumps(plan))
        code, reference_code = _run_both(channel, arguments.flags)
        if reference_code is None and (code == 2 or (code == 0 and channel.has("started"))):
            return code  # the settings were refused, or a launcher has started rank 0 elsewhere
        run, rows, difference = _read(channel.rows())
        done = rows[-1]["step"] if rows else 0
        if not difference or (code and difference["name"] == "steps"):
            done -= bool(difference)
            difference = _failure(channel, code, reference_code, done, steps)
    if arguments.json:
        print(json.dumps({"agree": not difference, "steps": done, "first_difference": difference}, indent=2))
    else:
        _print(Printer(sys.stdout), run, rows, difference)
    return int(bool(difference))


@contextmanager
def _running(words: Sequence[str], **keywords: Any) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen([sys.executable, "-m", *words], preexec_fn=die_with_parent, **keywords)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _way_to_start(flags: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Through `core run`, unless a launcher has started this command once for each rank."""
    words = {name: shlex.split(flag(name, value)) for name, value in flags.items()}
    selection = Selection(resolve(flags, os.environ), os.environ).choose(launching=True)
    if has_ranks(selection) and "devices" not in flags:
        return [], {f"CORE_{name.upper()}": [*each, "1"][1] for name, each in words.items()}
    return ["core", "run", *(word for each in words.values() for word in each), "-m"], {}


def _run_both(channel: Channel, flags: Mapping[str, Any]) -> tuple[int, int | None]:
    """Their exit codes. The reference starts once the other has said how large its global batch is."""
    folder, unset = str(channel.folder), {Launch.VARIABLE, *(f"CORE_{name.upper()}" for name in FLAG_SETTINGS)}
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    start, variables = _way_to_start(flags)
    with _running([*start, "core._verify", "subject", folder], stdout=2, env=os.environ | variables) as subject:
        while subject.poll() is None and not channel.has("message"):
            time.sleep(0.02)
        if not channel.has("message"):
            return subject.returncode, None
        with (
            Path(folder, "log").open("w") as log,
            _running(
                ["core._verify", "reference", folder], env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ) as reference,
        ):
            while reference.poll() is None:
                if subject.poll() is not None:
                    channel.mark("ended")
                time.sleep(0.02)
            channel.mark("judged")
            return subject.wait(), reference.returncode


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
        cause = "The script fails with these settings. Its error is above."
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
