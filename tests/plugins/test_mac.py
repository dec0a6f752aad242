"""The README's commands on a faked Mac. See tests/doubles/mps."""

import json
import os
import re

import pytest
from support import DIGITS, ROOT, run

PATH = [str(ROOT / "tests/doubles/mps"), str(ROOT / "examples/sim_plugin"), os.environ.get("PYTHONPATH")]
MAC = {"PYTHONPATH": os.pathsep.join(filter(None, PATH))}


@pytest.mark.parametrize(("words", "chosen"), [((), "torch"), (("--devices", 2), "cpu")])
def test_it_uses_mps_for_one_device_and_the_cpu_for_more(words, chosen):
    listing = json.loads(run("core", "list-plugins", "--json", *words, env=MAC).stdout)
    assert [each["name"] for each in listing["accelerators"] if each["chosen"]] == [chosen]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["python", "core run --devices 2"])
def test_the_example_trains(command):
    result = run(*command.split(), DIGITS, "--epochs", 2, env=MAC)
    assert int(re.findall(r"\((\d+) of 359\)", result.stdout)[0]) > 300
    assert result.stderr.count("MPS is one device, and 2 were asked for") == (command != "python")


def test_doubles_are_rounded_unless_digits_are_lost_and_numbers_are_gathered():
    source = """if True:
        import numpy, torch, core
        with core.Runtime() as rt:
            print({batch.dtype for batch in rt.prepare(torch.utils.data.DataLoader(numpy.ones(4), 2))})
            print(rt.all_gather(0.5).tolist(), rt.all_reduce({"a": numpy.ones(1), "b": 0.5}, "mean")["b"])
            rt.to_device(torch.tensor(2.0**30 + 1, dtype=torch.float64))
    """
    result = run("python", "-c", source, env=MAC, code=1)
    assert (result.stdout, result.stderr.count("MPS has no float64")) == ("{torch.float32}\n[0.5] 0.5\n", 1)
