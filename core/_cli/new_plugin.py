"""`core new-plugin`."""

from __future__ import annotations

import argparse
import contextlib
import re
import shutil
from pathlib import Path
from string import Template

from core._cli.output import reserved_stdout
from core._contracts.config import Config
from core._contracts.errors import CoreError, UsageError
from core._plugins.discovery import core_version
from core._plugins.selection import Selection

_TEMPLATES = Path(__file__).with_name("scaffold")


def main(arguments: argparse.Namespace) -> int:
    with reserved_stdout() as stdout:
        name, kind = _checked(arguments.name), arguments.kind
        major, minor = map(int, core_version().split(".")[:2])
        module = f"core_{name.replace('-', '_')}"
        values = {
            "name": name,
            "NAME": name.upper().replace("-", "_"),
            "kind": kind,
            "module": module,
            "settings": f'{kind}="{name}"' + ', accelerator="cpu", devices=2' * (kind == "strategy"),
            "Class": f"{re.sub('[-_]', '', name.title())}{kind.title()}",
            "versions": f">={major}.{minor}",  # every later release keeps a plugin working
        }
        files = {
            "pyproject.toml": "pyproject",
            f"{module}.py": kind,
            f"test_{module}.py": "test_environment" if kind == "environment" else "test",
            "README.md": "readme",
        }
        _write(Path(name), {file: _text(template, values) for file, template in files.items()})
        trial = {"environment": f"pytest {name}", "strategy": f"core check --strategy {name} --devices 2"}
        command = trial.get(kind, f"core check --{kind} {name}")
        print(f"Wrote {name}/. Try it:\n\n  pip install -e ./{name}\n  {command}", file=stdout)
    return 0


def _checked(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 40:
        raise UsageError(
            f"{name!r} cannot name a plugin. Give up to 40 lower-case letters and digits, starting with a letter, "
            "with single - or _ between words: my-npu."
        )
    if Path(name).exists() or Path(name).is_symlink():
        raise CoreError(
            f"{name} exists already, and is left as it is. Choose another name, or another folder to run in."
        )
    selection = Selection(Config(), {})
    with contextlib.suppress(CoreError):
        selection.choose()
    if name in {"auto", "core", *(each for plugin in selection.plugins for each in (plugin.name, *plugin.offered))}:
        raise UsageError(f"The name {name!r} is taken: see `core list-plugins`. Choose another, such as 'my-{name}'.")
    return name


def _text(template: str, values: dict[str, str]) -> str:
    return Template((_TEMPLATES / f"{template}.txt").read_text()).substitute(values)


def _write(folder: Path, files: dict[str, str]) -> None:
    made = False
    try:
        folder.mkdir()
        made = True
        for name, text in files.items():
            (folder / name).write_text(text)
    except OSError as error:
        if made:
            shutil.rmtree(folder, ignore_errors=True)
        raise CoreError(
            f"{folder} cannot be written: {error.strerror}. Run this in a folder that you may write to."
        ) from error
