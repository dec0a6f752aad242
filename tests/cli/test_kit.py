"""What a plugin's author gets: the scaffold, the examples, and a core that outlives their mistakes."""

import json
import re
import sys

import pytest
import torch
from installs import Venv, project
from support import DIGITS, ROOT, finish, free_port, run, start, write

import core


def listing(environment, *flags, **keywords):
    return json.loads(environment.run("core", "list-plugins", "--json", *flags, **keywords).stdout)


def test_a_new_plugin_installs_takes_over_nothing_and_passes_as_it_is(installed):
    installed.run("core", "new-plugin", "my-npu")
    run("ruff", "check", "--isolated", installed.folder / "my-npu")
    installed.install("./my-npu")
    ranked = {entry["name"]: entry for entry in listing(installed)["accelerators"]}
    assert (ranked["cpu"]["chosen"], ranked["my-npu"]["priority"]) == (True, -1)
    assert "2 rank(s)" in installed.run("core", "check", "--accelerator", "my-npu").stdout
    installed.run("python", "-m", "pytest", "my-npu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["strategy", "environment", "precision"])
def test_the_other_kinds_install_take_over_nothing_and_pass_as_they_are(installed, kind):
    installed.run("core", "new-plugin", "my-own", "--kind", kind)
    run("ruff", "check", "--isolated", installed.folder / "my-own")
    installed.install("./my-own")
    ranked = listing(installed)[f"{kind}s".replace("ys", "ies")]
    assert [entry["chosen"] for entry in ranked if entry["name"] == "my-own"] == [False]
    assert "1 passed" in installed.run("python", "-m", "pytest", "my-own").stdout


@pytest.mark.parametrize("name", ["", "9lives", "../up", "a b", "Npu", "npu-", "né", "cpu", "xla", "core", "x" * 300])
def test_a_bad_name_is_refused(tmp_path, name):
    assert "Traceback" not in run("core", "new-plugin", name, cwd=tmp_path, code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    write(tmp_path / "npu" / "README.md", "mine")
    assert "exists already" in run("core", "new-plugin", "npu", cwd=tmp_path, code=1).stderr
    assert [path.read_text() for path in (tmp_path / "npu").iterdir()] == ["mine"]


@pytest.fixture(scope="module")
def sim(tmp_path_factory, wheels):
    environment = Venv(tmp_path_factory.mktemp("sim"))
    environment.install(*wheels.glob("core-*.whl"), *(ROOT / "examples").glob("*_plugin"))
    return environment


@pytest.mark.slow
def test_the_example_trains_on_two_simulated_devices_and_is_traced(sim):
    assert len((ROOT / "examples" / "sim_plugin" / "core_sim.py").read_text().splitlines()) <= 40
    assert listing(sim)["accelerators"][0]["name"] == "sim"
    [(right, total)] = re.findall(r"\((\d+) of (\d+)\)", sim.run("core", "run", DIGITS, "--epochs", 8).stdout)
    assert (int(right) / int(total) >= 0.97, total) == (True, "359")
    for rank in range(2):
        events = json.loads((sim.folder / "traces" / f"rank-{rank}.json").read_text())["traceEvents"]
        names = [event["name"] for event in events if event["ph"] == "X" and event["pid"] == rank and event["dur"] > 0]
        assert (names.count("optimizer_step"), names.count("all_gather")) == (8 * 23, 6)


@pytest.mark.parametrize(("example", "devices"), [("local_sgd", 2), ("int8", 2)])
def test_a_strategy_and_a_precision_from_their_wheels_equal_their_algorithms_by_hand(sim, example, devices):
    [source] = (ROOT / f"examples/{example}_plugin").glob("*.py")
    assert len(source.read_text().splitlines()) <= 100
    words = "--accelerator", "cpu", "--devices", devices, ROOT / f"tests/cli/{example}_by_hand.py"
    assert "all equal" in sim.run("core", "run", *words, env={"CORE_DISABLE_PLUGINS": "tracer"}).stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--strategy", "local_sgd", "--precision", "32"), ("--precision", "int8-qat")])
def test_they_conform(sim, flags):
    sim.run("core", "check", "--accelerator", "cpu", "--devices", 2, *flags)


def test_a_forgotten_move_fails_on_the_simulated_device(sim):
    source = "import torch, core\nx = torch.ones(2)\ncore.Runtime().prepare(torch.nn.Linear(2, 2))(x) + x"
    assert "got sim:0 and cpu" in sim.run("python", "-c", source, code=1).stderr


@pytest.mark.parametrize(("disabled", "expected"), [("tracer", ["sim", 2]), ("sim,tracer", ["torch", 1])])
def test_the_simulated_device_conforms_with_its_plugin_and_without(sim, disabled, expected):
    report = json.loads(sim.run("core", "check", "--json", env={"CORE_DISABLE_PLUGINS": disabled}).stdout)
    assert [report["accelerator"], report["world_size"]] == expected
    assert "bf16-mixed" in {result["precision"] for result in report["checks"]}


@pytest.mark.slow
def test_the_torch_accelerator_runs_on_two_ranks_that_each_see_one_device(sim):
    shared = {
        "CORE_DISABLE_PLUGINS": "sim,tracer",
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    words = sim.bin / "core", "check", "--json", "--precision", "32"
    ranks = [start(str(words[0]), *words[1:], env=shared | {"RANK": rank}, cwd=sim.folder) for rank in range(2)]
    report, silent = (finish(rank).stdout for rank in ranks)
    assert (json.loads(report)["accelerator"], json.loads(report)["world_size"], silent) == ("torch", 2, "")


HOOK = "import core\n@core.hookimpl\ndef "
OFFER = f"{HOOK}create_accelerator():\n    return core.Offer('twin', -1, core.Accelerator)"
BROKEN = {
    "raises": ("raise OSError('no driver')", "OSError: no driver"),
    "exits": ("import sys; sys.exit(3)", "SystemExit: 3"),
    "syntax": ("def (", "SyntaxError"),
    "missing": ("", "No module named 'nowhere'"),
    "hook": (f"{HOOK}create_acelerator(): pass", "Did you mean 'create_accelerator'?"),
    "argument": (f"{HOOK}create_accelerator(confg): pass", "Did you mean 'config'?"),
    "throws": (f"{HOOK}make_strategy(): 1 / 0", "make_strategy raised ZeroDivisionError"),
    "mistyped": (f"{HOOK}detect_environment(): return 'slurm'", "answered with str"),
    "newer": ("open('imported', 'w')", "it requires core>=99"),
    "noisy": (f"import os, atexit\nprint('a'); os.write(1, b'b'); atexit.register(print, 'c')\n{OFFER}", None),
    "twin": (OFFER, None),
}


def test_installed_plugins_that_are_broken_harm_nothing(installed, tmp_path):
    points = {"missing": {"missing": "nowhere"}, "noisy": {"twin": "bad_noisy"}}
    wheels = [
        project(
            tmp_path / "sources",
            f"bad-{name}",
            source,
            points.get(name, {name: f"bad_{name}"}),
            ["core>=99"] * (name == "newer"),
        )
        for name, (source, _) in BROKEN.items()
    ]
    installed.install("--no-deps", *wheels)
    found = {plugin["distribution"]: plugin for plugin in listing(installed)["plugins"]}
    for name, (_, error) in BROKEN.items():
        assert found[f"bad-{name}"]["status"] == ("broken" if error else "loaded")
        assert error is None or error in found[f"bad-{name}"]["error"]
    assert not (installed.folder / "imported").exists()
    listing(installed, "--strict", code=1)
    assert re.search("bad-noisy.*bad-twin", listing(installed, "--accelerator", "twin", code=1)["error"])
    script = write(tmp_path / "train.py", "import core\nrt = core.Runtime()\nrt.print('sum', rt.all_reduce(2))")
    result = installed.run("core", "run", "--devices", 2, script)
    assert "sum 4" in result.stdout
    assert result.stderr.count("was set aside") == 9


def count_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_many_plugins_cost_their_number_at_the_start_and_nothing_in_a_step(tmp_path, monkeypatch):
    def costs(count):
        for number in range(count):
            source = f"{OFFER.replace('twin', f'p{number}')}\n@core.hookimpl\ndef optimizer_step(): pass"
            write(tmp_path / str(count) / f"many_{count}_{number}.py", source)
            about = tmp_path / str(count) / f"p{number}-1.dist-info"
            write(about / "METADATA", f"Name: p{number}\nVersion: 1\nRequires-Dist: core>=0.1\n")
            write(about / "entry_points.txt", f"[core.plugins]\np{number} = many_{count}_{number}\n")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / str(count))
            with core.Runtime() as rt:
                optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
                rt.optimizer_step(optimizer)
                return count_calls(lambda: core.Runtime().close()), count_calls(lambda: rt.optimizer_step(optimizer))

    (none, step), (some, _), (many, step_among_many) = costs(0), costs(50), costs(200)
    assert 0 < many - none <= 4.1 * (some - none)
    assert step_among_many == step


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plugin", ["accelerator npu, strategy ddp", "npu on 2 ranks"]),
        pytest.param("strategy", ["strategy periodic", "step 3: apart", "step 4: equal"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_tutorial_works_as_it_is_written(installed, name, expected):
    page = (ROOT / "docs" / f"writing-a-{name}.md").read_text()
    environ = {"PATH": f"{installed.bin}:/usr/bin:/bin", "PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0}
    write(installed.bin / "pip", f'#!/bin/sh\nexec {installed.bin}/python -m pip "$@"').chmod(0o755)
    output = ""
    for kind, title, body in re.findall(r'^```(sh|py)(?: title="(.*?)")?\n(.*?)^```', page, re.DOTALL | re.MULTILINE):
        if kind == "py":
            write(installed.folder / title, body)
        else:
            output += run("sh", "-ec", body, env=environ, cwd=installed.folder).stdout
    assert all(each in output for each in expected), output
