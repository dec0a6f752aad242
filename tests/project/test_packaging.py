import json
import re

import pytest
from installs import Venv, commit_copy, project
from support import DIGITS, ROOT, run, write

SCRIPT = """
    import core
    with core.Runtime() as rt:
        rt.print(rt.accelerator.name, rt.world_size, core.__file__)
"""
PLUGIN = """
    import core

    class Device(core.Accelerator):
        distributed_backend = "gloo"

        def device_count(self):
            return 2

        def device(self, index):
            import torch
            return torch.device("cpu")

    @core.hookimpl
    def create_accelerator():
        return core.Offer(__name__, 60, Device)
"""


def chosen(environment):
    listing = json.loads(environment.run("core", "list-plugins", "--json").stdout)
    return listing, next(entry["name"] for entry in listing["accelerators"] if entry["chosen"])


@pytest.mark.cold
def test_an_installed_wheel_outranks_the_cpu_in_any_order_of_installing(installed, tmp_path):
    assert (installed.site / "core" / "py.typed").exists()
    assert chosen(installed)[1] == "cpu"
    for name in ("alpha", "beta"):
        project(tmp_path / "wheels", name, PLUGIN)
    listings = []
    for order in (["alpha", "beta"], ["beta", "alpha"]):
        installed.uninstall(*order)
        for name in order:
            installed.install("--find-links", tmp_path / "wheels", name)
        listings.append(chosen(installed))
    assert listings[0] == listings[1]
    name, ranks, path = installed.run("core", "run", write(tmp_path / "train.py", SCRIPT)).stdout.split()[2:]
    assert (name, ranks) == ("alpha", "2")
    assert path.startswith(str(installed.site))


@pytest.mark.cold
def test_installing_from_a_git_url(tmp_path):
    commit_copy(ROOT, tmp_path / "repository")
    environment = Venv(tmp_path)
    environment.install(f"git+file://{tmp_path}/repository")
    name, ranks, path = environment.run("python", write(tmp_path / "train.py", SCRIPT)).stdout.split()
    assert (name, ranks) == ("cpu", "1")
    assert path.startswith(str(environment.site))


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.cold
def test_the_demo_trains_outside_the_checkout(installer, source, wheels, tmp_path):
    environment = Venv(tmp_path)
    if source == "git":
        commit_copy(ROOT, tmp_path / "repository")
    what = f"git+file://{tmp_path}/repository" if source == "git" else next(wheels.glob("core-*.whl"))
    if installer == "pip":
        environment.install(what)
    else:  # uv does not see the borrowed packages, and would download torch
        run("uv", "pip", "install", "--python", environment.bin / "python", "--no-deps", "--no-cache", what)
    assert environment.run("python", "-c", "import core; print(core.__file__)").stdout.startswith(str(environment.site))
    result = environment.run("core", "run", "--devices", 2, write(tmp_path / "digits.py", DIGITS.read_text()))
    assert float(re.findall(r"accuracy: (.*)%", result.stdout)[0]) >= 97
    assert "epochs" not in result.stderr  # no progress bar, since this is no terminal


@pytest.mark.cold
def test_discovery_survives_damaged_and_leftover_metadata(installed, tmp_path):
    installed.install(project(tmp_path / "sources", "alpha", PLUGIN))
    for folder in ("alpha-0.1.dist-info", "alpha-9.0.dist-info", "core-0.0.1.dist-info"):
        (installed.site / folder).mkdir()
    write(installed.site / "other-1.dist-info" / "entry_points.txt", "[console_scripts]\nno equals sign")
    (installed.site / "binary-1.dist-info").mkdir()
    (installed.site / "binary-1.dist-info" / "entry_points.txt").write_bytes(b"\xff\xfe")
    write(installed.site / "torn-1.dist-info" / "entry_points.txt", "[core.plugins]\nno equals sign")
    assert chosen(installed)[1] == "alpha"
    assert "torn-1.dist-info are ignored" in installed.run("core", "list-plugins").stderr
