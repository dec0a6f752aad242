"""Precision `32` is float32 on a card that has TF32. See tests/doubles/tf32."""

import json
import os

import pytest
from support import ROOT, run, write

DOUBLE = {"PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("tests/doubles/tf32", "tests"))}
RESNET = """
    import sys, torch, core
    from vision import timm

    with core.Runtime(options={"cuda": {"tf32": sys.argv[1] == "True"}}) as rt:
        model = timm.create_model("resnet18", num_classes=10, zero_init_last=False)
        data = torch.utils.data.TensorDataset(torch.randn(24, 3, 32, 32), torch.randint(10, (24,)))
        loader = torch.utils.data.DataLoader(data, 8)
        model, optimizer, loader = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
        for x, y in loader:
            rt.backward(torch.nn.functional.cross_entropy(model(x), y))
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
"""


@pytest.mark.slow
def test_verify_passes_a_resnet_which_fails_with_torchs_default(tmp_path):
    def verify(keeps_tf32, code):
        script = write(tmp_path / "train.py", RESNET)
        return json.loads(run("core", "verify", "--json", script, keeps_tf32, env=DOUBLE, code=code).stdout)

    assert verify(False, code=0) == {"agree": True, "steps": 3, "first_difference": None}
    difference = verify(True, code=1)["first_difference"]
    assert (difference["step"], "TF32" in difference["likely_cause"]) == (1, True)


SWITCHES = """
    import warnings, torch, core
    from torch.backends import cuda, cudnn

    def note():
        uses = [cudnn.conv.fp32_precision == "tf32", cudnn.rnn.fp32_precision == "tf32"]
        print({{2: "on", 1: "mixed", 0: "off"}}[sum(uses)], end=" ")

    {before}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rt = core.Runtime({settings})
    note()
    {during}
    rt.close()
    note()
"""


@pytest.mark.parametrize(
    ("before", "settings", "during", "expected"),
    [
        ("", "", "", "off on"),
        ("", "", "with cudnn.flags(enabled=False): pass", "off on"),  # which raises if the switches disagree
        ("", "", "later = core.Runtime(); rt.close(); note(); later.close()", "off off on"),
        ("", "", "cudnn.allow_tf32 = True; note()", "off on on"),
        ("", "", "cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = 'ieee'", "off off"),
        ("", "options={'cuda': {'tf32': True}}", "", "on on"),
        ("", "precision='16-mixed'", "", "on on"),
        ("cudnn.allow_tf32 = False", "", "", "off off"),
        ("cudnn.rnn.fp32_precision = 'ieee'", "", "", "mixed mixed"),
        ("torch.backends.fp32_precision = 'tf32'", "", "", "on on"),
        ("torch.set_float32_matmul_precision('high')", "", "", "on on"),
    ],
)
def test_the_switch_is_off_during_a_run_unless_the_script_has_chosen(tmp_path, before, settings, during, expected):
    script = write(tmp_path / "train.py", SWITCHES.format(before=before, settings=settings, during=during))
    assert run("python", script, env=DOUBLE).stdout.strip() == expected


def test_the_option_takes_a_bool():
    source = "import core; core.Runtime(options={'cuda': {'tf32': 'no'}})"
    assert "tf32='no' of 'cuda' is not valid" in run("python", "-c", source, env=DOUBLE, code=1).stderr
