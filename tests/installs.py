"""Real wheels, and real virtual environments to put them in."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from support import run, write

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def build(source, wheels):
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", wheels, source)


def project(folder, name, source, points=None, requires=()):
    """Build the wheel of a distribution with one module, and by default one entry point that leads to it."""
    module = name.replace("-", "_")
    entries = "\n".join(f'{key} = "{value}"' for key, value in (points or {name: module}).items())
    write(folder / name / f"{module}.py", source)
    (folder / name / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {list(requires)}\n'
        f'[project.entry-points."core.plugins"]\n{entries}\n'
        f'[tool.hatch.build.targets.wheel]\ninclude = ["{module}.py"]\n'
    )
    return Path(next(WheelBuilder(str(folder / name)).build(directory=str(folder), versions=["standard"])))


class Venv:
    """A new virtual environment. It borrows this one's third-party packages, to spare a download of torch."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "env" / "bin"
        venv.create(folder / "env", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
        (borrowed := folder / "borrowed").mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.suffix != ".pth" and not entry.name.startswith(("core", "plugins_", "builtin_plugins")):
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(str(borrowed))

    def run(self, program, *words, **keywords):
        return run(self.bin / program, *words, **{"cwd": self.folder, **keywords})

    def install(self, *words):
        self.run("python", *PIP[1:], "install", "--no-index", "--no-build-isolation", "--no-warn-conflicts", *words)

    def uninstall(self, *names):
        self.run("python", *PIP[1:], "uninstall", "--yes", *names)


def commit_copy(source, target):
    """A git repository of the working tree, uncommitted changes included."""
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=source, text=True)
    for name in names.splitlines():
        if (source / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes((source / name).read_bytes())
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy"]):
        run("git", *words, cwd=target)
