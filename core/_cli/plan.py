"""`core plan`."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from core._cli.output import DIM, GREEN, RED, Printer, parse_size
from core._cli.run import script_of
from core._contracts.config import FLAG_SETTINGS, Config, flag, resolve
from core._contracts.errors import CoreError, UsageError
from core._contracts.mesh import written
from core._launch.script import Script
from core._plugins.selection import Selection
from core._utils.sizes import in_units
from core._watch.process import alone, requesting

Candidate = Mapping[str, Any]

MOST_RANKS = 2**14
_BAR, _LETTERS = 40, {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L"}
_INNER_KEYS = ("resident", "weights", "axes", "steps")
_UNSEEN = (
    "Large operators did not run, so a branch on their values, and the length of a generated text, may be other ones.",
    "Only the first batches were read. Later ones may be longer, and experts are taken to get equally many tokens.",
    "These are the tensors of the CPU's kernels, uncompiled. On a GPU leave room for CUDA's context, its allocator's "
    "cache and NCCL's buffers, and without sharding for one more copy of the weights in the optimizer's step.",
)
_CURES = {
    "weights": "Use more devices, --offload, bf16-true for a frozen model, or --recompute, which frees cast weights.",
    "gradients": "Use more devices or --offload, or train fewer weights, as LoRA does.",
    "optimizer": "Use more devices, --offload, or an optimizer with less state.",
    "activations": "Use a smaller batch_size with accumulation, --recompute, a context axis, or bf16-mixed.",
    "logits": "Use a smaller batch_size with accumulation, or a context or a tensor axis.",
}


def main(arguments: argparse.Namespace) -> int:
    script, config = script_of(arguments), resolve(arguments.flags, os.environ)
    memory = None if arguments.memory is None else parse_size(arguments.memory, "--memory", "80GB or 24GiB")
    if memory and str(arguments.memory).strip().replace(".", "").isdecimal() and memory < 10**6:
        raise UsageError(f"--memory {arguments.memory} has no unit. Give a size such as 80GB or 24GiB.")
    if not 1 <= (nodes := arguments.nodes) <= MOST_RANKS // (config.device_count or 1):
        raise UsageError(f"--nodes {nodes} is not valid. Give 1 or more, for at most {MOST_RANKS} devices in all.")
    settings = {name: value for name in FLAG_SETTINGS if (value := getattr(config, name)) != getattr(Config(), name)}
    devices = config.device_count or Selection(Config(), os.environ).choose(launching=True).config.device_count
    with requesting(script, settings=settings, nodes=nodes, devices=devices, memory=memory) as folder:
        # With this threshold a large tensor gets fresh pages, which hold zeros.
        os.environ.update(CORE_DRY_RUN="1", MALLOC_MMAP_THRESHOLD_=str(2**17))
        with (folder / "log").open("w") as log, alone(["core._plan", str(folder)], stdout=log, stderr=log) as process:
            process.wait()
        report = _read(folder, process.returncode)
    candidates, notes = report["candidates"], _notes(report)
    best = candidates[0]
    command = _command(script, settings, best, nodes, report["devices"]) if best["fits"] else None
    if arguments.json:
        shown = [{key: value for key, value in each.items() if key not in _INNER_KEYS} for each in candidates]
        print(json.dumps({"candidates": shown, "command": command, "notes": [*notes, *_UNSEEN]}, indent=2))
    else:
        _print(
            Printer(sys.stdout),
            candidates,
            memory,
            command,
            notes,
            f"{nodes} machine(s) of {report['devices']} device(s)",
        )
    return int(not best["fits"])


def _read(folder: Path, code: int) -> dict[str, Any]:
    """Return the report, with the last words of each trial that has failed. Raise if there is no candidate."""
    path = folder / "report"
    report: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"candidates": [], "failures": []}
    for failure in report["failures"]:
        failure["lines"] = (folder / failure["log"]).read_text(errors="replace").splitlines()
    if report["candidates"]:
        return report
    first: Any = next(
        iter(report["failures"]), {"code": code, "lines": (folder / "log").read_text(errors="replace").splitlines()}
    )
    if not first["code"]:
        raise CoreError(
            "The script has ended without a step of an optimizer under a core.Runtime, so there is no plan."
        )
    if first["lines"] and (words := first["lines"][-1].partition("core._contracts.errors.")[2]):
        raise (UsageError if words.startswith("UsageError") else CoreError)(words.partition(": ")[2])
    print(*first["lines"][-40:], sep="\n", file=sys.stderr)
    raise CoreError(
        f"The script fails in a dry run, with exit code {first['code']}. Its last output is above. A dry run has no "
        "device, and its large tensors hold no real numbers: use rt.device, and check no values if CORE_DRY_RUN is set."
    )


def _notes(report: Mapping[str, Any]) -> list[str]:
    best, notes = report["candidates"][0], []
    if not best["fits"]:
        kind = max(parts := best["peak_parts"], key=parts.__getitem__)
        notes.append(
            f"Nothing that was tried fits. The least is {in_units(best['peak_bytes'])}, with {_name(best)}, and its "
            f"largest part is {in_units(parts[kind])} of {kind}{' state' * (kind == 'optimizer')}. {_CURES[kind]}"
        )
    elif best["global_batch"] != report["global_batch"]:
        notes.append(
            f"This layout has a global batch of {best['global_batch']}, and the script has {report['global_batch']} "
            "if each device reads its own. To keep that, accumulate over more batches."
        )
    if best["steps"] < 2:
        notes.append(
            f"An optimizer made {'only one' if best['steps'] else 'no'} step in the dry run, so the real peak may be "
            "higher. It comes when the optimizer's state and the activations are held at once."
        )
    for failure in report["failures"]:
        notes.append(
            f"The script fails with {failure['layout']}: {(failure['lines'] or ['it ends without a step'])[-1]}"
        )
    return notes


def _name(candidate: Candidate) -> str:
    return written(candidate["mesh"]) + (" --recompute" if candidate["recompute"] else "")


def _command(script: Script, settings: Mapping[str, Any], best: Candidate, nodes: int, devices: int) -> str:
    chosen = {"devices": devices, **settings, "mesh": best["mesh"], "recompute": best["recompute"]}
    if nodes * devices == 1 or ("strategy" in settings and "mesh" not in settings):
        del chosen["mesh"]
    words = ["--nodes", str(nodes), "--rendezvous", "HOST:PORT"] * (nodes > 1)
    words += [word for name, value in chosen.items() if value is not False for word in flag(name, value).split(" ", 1)]
    return shlex.join(["core", "run", *words, *["-m"] * script.is_module, script.target, *script.arguments])


def _print(
    printer: Printer,
    candidates: Sequence[Candidate],
    memory: int | None,
    command: str | None,
    notes: Sequence[str],
    where: str,
) -> None:
    printer.line(f"One device of {where}" + (f", with {in_units(memory)} each" if memory else "") + "\n")
    rows = []
    for each in candidates:
        parts = [item for item in each["exchanged_by_axis"].items() if item[1] * 10_000 > each["exchanged_bytes"]]
        sent = ", ".join(f"{axis} {in_units(size)}" for axis, size in parts)
        cells = [_name(each), in_units(each["peak_bytes"]), "yes" if each["fits"] else "no", str(each["global_batch"])]
        cells += [f"{each['flops']:.3g}", in_units(each["exchanged_between_machines"]), sent or "nothing"]
        rows.append((cells, "" if each["fits"] else RED))
    printer.table(["LAYOUT", "PEAK", "FITS", "GLOBAL BATCH", "FLOPS", "BETWEEN MACHINES", "SENT IN A STEP"], rows)
    printer.line()
    scale = memory or max(each["peak_bytes"] for each in candidates)
    rows = [([_name(each), *map(in_units, each["peak_parts"].values()), _bar(each, scale)], "") for each in candidates]
    printer.table(["AT THE PEAK", *map(str.upper, _LETTERS), f"OF {in_units(scale)}"], rows)
    printer.line()
    for note in notes:
        printer.line(note)
    if command:
        printer.line(command, GREEN)
    printer.line("\nWhat a plan cannot see:", DIM)
    for note in _UNSEEN:
        printer.line(f"- {note}", DIM)


def _bar(candidate: Candidate, scale: int) -> str:
    """Draw a letter for each fortieth of the memory. One that goes beyond it ends in an arrow."""
    bar, total = "", 0
    for kind, letter in _LETTERS.items():
        total += candidate["peak_parts"][kind]
        bar += letter * (min(round(_BAR * total / max(scale, 1)), _BAR) - len(bar))
    return f"|{bar:.<{_BAR}}{'>' if total > scale else '|'}"
