"""The defaults for devices that torch knows, and that have no plugin of their own."""

from types import SimpleNamespace

import pytest
from support import LIKE_NCCL, run

from builtin_plugins.accelerators import torch_device


def test_the_seed_reaches_a_device_that_has_only_what_torch_asks_for():
    source = """if True:
        import torch, core, sim_device
        sim_device.register()
        torch.sim.manual_seed_all = print
        core.Accelerator().manual_seed(torch.device("sim", 0), 7)
    """
    assert run("python", "-c", source, env=LIKE_NCCL).stdout == "7\n"


@pytest.mark.parametrize(
    ("line", "sign"),
    [("hip = '6.4'", "this torch is built for hip"), ("xpu = '2025'", "this torch is built for xpu"), ("", None)],
)
def test_a_build_from_source_is_known_without_a_suffix_in_its_version(tmp_path, monkeypatch, line, sign):
    (tmp_path / "version.py").write_text(f"__version__ = '2.13.0a0+git1234567'\nhip = xpu = None\n{line}\n")
    monkeypatch.setattr(torch_device, "find_spec", lambda name: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    assert torch_device._sign_of_a_device() == sign
