"""examples/resnet.py, with the real weights from the hub."""

import re

import pytest
from support import ROOT, run, write


@pytest.mark.slow
def test_it_learns_the_digits_and_goes_on_where_it_stopped(tmp_path):
    script = write(tmp_path / "resnet.py", "import vision\n" + (ROOT / "examples/resnet.py").read_text())

    def accuracies(*words):
        output = run("core", "run", *words, cwd=tmp_path, env={"PYTHONPATH": ROOT / "tests"}, timeout=280).stdout
        return [float(each) for each in re.findall(r"accuracy (.*)%", output)]

    assert accuracies("--devices", 2, script, "--epochs", 2)[1] > 80
    assert accuracies(script, "--epochs", 2) == []
