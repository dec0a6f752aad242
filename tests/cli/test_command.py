"""`core list-plugins`, and the command's answers to bad input."""

import json
import os
import pty

import pytest
from support import DIGITS, run, write


def listing(*words, **keywords):
    return json.loads(run("core", "list-plugins", "--json", *words, **keywords).stdout)


def winners(result):
    rankings = [result[key] for key in ("accelerators", "environments", "strategies")]
    assert all([entry["chosen"] for entry in ranking] == [True] + [False] * (len(ranking) - 1) for ranking in rankings)
    assert all(entry["reason"] for ranking in rankings for entry in ranking[1:])
    return [ranking[0]["name"] for ranking in rankings]


def test_json_shows_what_a_run_would_choose():
    result = listing(env={"CORE_DISABLE_PLUGINS": "torchrun"})
    plugins = {plugin.pop("name"): plugin for plugin in result["plugins"]}
    assert plugins["cpu"] == {
        "distribution": "core",
        "version": "0.1.0",
        "status": "loaded",
        "hooks": ["create_accelerator"],
        "error": None,
    }
    assert plugins["torchrun"]["status"] == "disabled"
    assert winners(result) == ["cpu", "local", "single"]
    assert winners(listing("--devices", "2")) == ["cpu", "local", "ddp"]
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    assert winners(listing(env=variables)) == ["cpu", "env", "ddp"]


def test_json_is_whole_when_nothing_can_be_chosen():
    result = listing("--accelerator", "cpuu", code=2)
    assert "Did you mean 'cpu'" in result["error"]
    assert not any(entry["chosen"] for entry in result["accelerators"])


def test_the_table_marks_winners_and_has_colour_on_a_terminal_only():
    text = run("python", "-m", "core", "list-plugins").stdout
    assert [line.split()[1] for line in text.splitlines() if line.startswith("*  ")] == ["cpu", "32", "local", "single"]
    assert "single ranks higher" in text
    assert "\033" not in text
    ours, theirs = pty.openpty()
    run("core", "list-plugins", stdout=theirs, env={"TERM": "xterm", "NO_COLOR": ""})
    assert b"\033[32m*  cpu" in os.read(ours, 65536)


def test_importing_and_listing_do_not_import_torch():
    imported = run("python", "-X", "importtime", "-m", "core", "list-plugins", "--devices", "2").stderr
    names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "pluggy" in names
    assert not names & {"torch", "numpy"}


@pytest.mark.parametrize(
    ("words", "variables", "code", "message"),
    [
        ([], {}, 2, "Give a command"),
        (["run"], {}, 2, "Give the script"),
        (["run", "--devices", "0", DIGITS], {}, 2, "--devices 0 is not valid. Give a count of 1 or more"),
        (["run", "--device", "2", DIGITS], {}, 2, "Did you mean --devices?"),
        (["run", "--accelerator", "cup", DIGITS], {}, 2, "Did you mean 'cpu'?"),
        (["run", DIGITS.with_name("digit.py")], {}, 2, f"Did you mean {DIGITS}?"),
        (["run", DIGITS.parent], {}, 2, "is a folder"),
        (["run", "-m", "no_such.module"], {}, 2, "no module 'no_such.module'"),
        (["run", "--devices", "2", "--strategy", "single", DIGITS], {}, 1, "it drives one device"),
        (["run", DIGITS], {"RANK": 2, "WORLD_SIZE": 2}, 1, "RANK=2 is not below WORLD_SIZE=2"),
        (["list-plugins"], {"RANK": 0}, 1, "not WORLD_SIZE"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(words, variables, code, message):
    error = run("core", *words, env=variables, code=code).stderr
    assert error.startswith("core: ")
    assert error.count(message) == 1
    assert "Traceback" not in error


@pytest.mark.cold
def test_a_users_own_core_folder_is_named(tmp_path):
    write(tmp_path / "core" / "__init__.py", "")
    script = write(tmp_path / "train.py", "import core")
    message = f"{tmp_path / 'core'}/ shadows the core library"
    assert message in run("core", "run", script, code=2).stderr
    assert message in run("core", "list-plugins", cwd=tmp_path).stderr
    assert "shadows the core library" in run("core", "list-plugins", env={"PYTHONPATH": tmp_path}, code=1).stderr
