"""The defaults for devices that torch knows, and that have no plugin of their own."""

from types import SimpleNamespace

import pytest
from support import LIKE_NCCL, run, write

from builtin_plugins.accelerators import torch_device


def test_the_seed_reaches_a_device_that_has_only_what_torch_asks_for():
    source = """if True:
        import torch, core, sim_device
        sim_device.register()
        torch.sim.manual_seed_all = print
        core.Accelerator().manual_seed(torch.device("sim", 0), 7)
    """
    assert run("python", "-c", source, env=LIKE_NCCL).stdout == "7\n"


VENDOR = """
    import torch, core, sim_device
    from builtin_plugins.accelerators.torch_device import TorchDevice
    sim_device.register()
    device, module, accelerator = torch.device("sim", 1), torch.sim, core.Accelerator()
"""


def on_a_vendors_device(source, **keywords):
    return run("python", "-c", f"if True:{VENDOR}{source}", env=LIKE_NCCL, **keywords)


def test_torch_accelerator_comes_first_and_the_module_where_that_lacks_something():
    source = """
    module.set_device, module.synchronize = print, lambda: print("module")
    module.memory_allocated = lambda device: 5
    accelerator.setup(device, core.Environment())  # torch takes the index, and forgets it
    accelerator.synchronize(device)
    torch.accelerator.synchronize = lambda: print("torch")
    accelerator.synchronize(device), accelerator.teardown(device)
    print(accelerator.memory_stats(device))
    torch.accelerator.memory_stats = lambda index: {"allocated_bytes.all.current": 7}
    print(accelerator.memory_stats(device))
    def fail(): raise RuntimeError("the card is on fire")
    torch.accelerator.synchronize = fail
    accelerator.synchronize(device)
    """
    result = on_a_vendors_device(source, code=1)
    assert result.stdout.splitlines() == ["1", "module", "torch", "{'allocated': 5}", "{'allocated': 7}"]
    assert "the card is on fire" in result.stderr


def test_a_seed_that_cannot_reach_the_device_is_a_stop():
    source = "    del type(module).manual_seed_all; accelerator.manual_seed(device, 7)"
    assert "has to define Accelerator.manual_seed" in on_a_vendors_device(source, code=1).stderr


def test_a_vendors_dtypes_are_asked_for_in_the_rank_only():
    source = """
    module.get_amp_supported_dtype = lambda: print("asked") or [torch.bfloat16]
    print("16-mixed" in (accelerator := TorchDevice("sim")).precisions)
    accelerator.setup(device, core.Environment())
    print(accelerator.precisions)
    """
    assert on_a_vendors_device(source).stdout == "True\nasked\n('32', 'bf16-mixed', 'bf16-true')\n"


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_rocm_and_xpu_have_pinned_memory_and_float64(kind):
    accelerator = torch_device.TorchDevice(kind)
    assert (accelerator.pin_memory, "64" in accelerator.precisions) == (True, True)


def test_parameters_that_pass_for_meta_tensors_are_not_left_out_of_the_averaging(tmp_path):
    source = """
        import torch, core, sim_device
        sim_device.SimTensor.is_meta = True
        with core.Runtime() as rt:
            rt.prepare(torch.nn.Linear(2, 2))
    """
    error = run("core", "run", write(tmp_path / "train.py", source), env=LIKE_NCCL, code=1).stderr
    assert "says is_meta although it has been moved to sim:0, so its gradient would not be averaged" in error


@pytest.mark.parametrize(
    ("line", "sign"),
    [("hip = '6.4'", "this torch is built for hip"), ("xpu = '2025'", "this torch is built for xpu"), ("", None)],
)
def test_a_build_from_source_is_known_without_a_suffix_in_its_version(tmp_path, monkeypatch, line, sign):
    (tmp_path / "version.py").write_text(f"__version__ = '2.13.0a0+git1234567'\nhip = xpu = None\n{line}\n")
    monkeypatch.setattr(torch_device, "find_spec", lambda name: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    assert torch_device._sign_of_a_device() == sign
