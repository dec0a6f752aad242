"""The CUDA plugin's decisions, against a fake of NVIDIA's library."""

import ctypes
import sys
from pathlib import Path

import pynvml
import pytest
import torch
from support import run

import core
import plugins_cuda


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    run("cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("nvml.c"))
    return path


@pytest.fixture
def answer(library, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_70 sm_80 sm_90a compute_100", raising=False)

    def ask(gpus="80 80 80", visible=None, status=0, built_for="12.8"):
        monkeypatch.setenv("FAKE_GPUS", gpus)
        monkeypatch.setenv("FAKE_STATUS", str(status))
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return plugins_cuda.create_accelerator(core.Config())

    return ask


def test_visible_devices_are_read_afresh_as_cuda_reads_them(answer):
    for visible, expected in {
        None: [0, 1, 2],
        "1,0": [1, 0],
        "2, 0,-1,1": [2, 0],
        "0,7,1": [0],
        "GPU-a2,GPU-a0ff": [2, 0],
        "GPU-a1,GPU-a,GPU-a0": [1],
        **dict.fromkeys(["", "-1", "0,0", "3", "GPU-a", "gpu"], ()),
    }.items():
        result = answer(visible=visible)
        cards = result.build().cards if expected else ()
        assert [card.name for card in cards] == [f"Card {index}" for index in expected]
        assert expected or result.warn == (visible not in ("", "-1"))


@pytest.mark.parametrize("visible", [None, "MIG-201", "MIG-200ff,MIG-201ff", "MIG-GPU-a1ff/1/0"])
def test_a_process_gets_one_mig_instance(answer, visible):
    assert [card.name for card in answer("80 80m", visible).build().cards] == ["Card 1"]


@pytest.mark.parametrize(
    ("machine", "reason", "warn"),
    [
        ({"status": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "no NVIDIA driver", False),
        ({"status": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "check nvidia-smi", True),
        ({"gpus": ""}, "finds no GPU", False),
        ({"built_for": None}, "built without CUDA", True),
        ({"built_for": "13.0"}, "update the driver", True),
        ({"gpus": "61"}, "no kernels for the Card 0 (sm_61)", True),
        ({"gpus": "91"}, "no kernels for the Card 0 (sm_91)", True),
    ],
)
def test_each_obstacle_has_its_own_reason(answer, machine, reason, warn):
    result = answer(**machine)
    assert reason in result.reason
    assert result.warn == warn


@pytest.mark.parametrize("gpus", ["75", "86", "90", "120"])
def test_kernels_of_the_same_major_version_or_ptx_will_do(answer, gpus):
    assert answer(gpus).priority == 50


def test_a_lost_card_stops_a_job_that_would_use_it_and_no_other(answer):
    assert answer("80 x 80", visible="0,2").build().device_count() == 2
    with pytest.raises(core.CoreError, match=r"cannot reach GPU 1 \(GPU is lost\).*CUDA_VISIBLE_DEVICES"):
        answer("80 x 80").build()


def test_what_the_cards_cannot_do_is_refused_before_any_work(answer):
    answer("75 75")
    with pytest.raises(core.CoreError, match=r"only emulate bfloat16\. Use '16-mixed'"):
        core.Runtime(precision="bf16-mixed")
    for devices in (3, [2]):
        with pytest.raises(core.CoreError, match="more than the 2 that 'cuda' has here"):
            core.launch(print, devices=devices)
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize(
    ("gpus", "devices", "binds", "index"),
    [("80 80", None, False, 1), ("80 80 80", [2, 0], False, 0), ("80", None, True, 0), ("80", None, False, None)],
)
def test_the_device_of_the_second_local_rank(answer, gpus, devices, binds, index):
    environment = core.Environment()
    vars(environment).update(local_rank=1, local_world_size=2, may_bind_devices=binds)
    strategy = core.Strategy(core.Config(devices=devices), answer(gpus).build(), environment)
    if index is None:
        with pytest.raises(core.CoreError, match="more than the 1"):
            strategy.device_indices()
    else:
        assert strategy.device_indices() == (index,)


def test_nccls_errors_are_explained_and_no_others(answer):
    hidden = "NCCL error: unhandled cuda error\nLast error:\nCuda failure 101 'invalid device ordinal'"
    one, two = answer("80").build(), answer("80 80").build()
    assert "--gpus-per-node" in str(one.explain(torch.distributed.DistBackendError(hidden)))
    assert two.explain(torch.distributed.DistBackendError(hidden)) is None
    for text in ("NCCL error: remote process exited or there was a network error", "ncclRemoteError: A call failed"):
        assert isinstance(two.explain(torch.distributed.DistBackendError(text)), core.LostPeerError)
        assert two.explain(RuntimeError(text)) is None
    assert one.explain(RuntimeError("CUDA error: invalid device ordinal")) is None  # the script's own `cuda:1`


def test_dp_is_chosen_only_by_name_and_drives_all_its_devices(answer):
    offer = plugins_cuda.make_strategy(core.Config(devices=3), answer().build(), core.Environment())
    assert (offer.priority, offer.build().device_indices()) == (-1, (0, 1, 2))


def test_a_run_beside_a_gpu_that_torch_cannot_use_warns_once(library, tmp_path):
    if torch.version.cuda:
        (tmp_path / "sitecustomize.py").write_text("import torch; torch.version.cuda = None")
    (script := tmp_path / "train.py").write_text("import core; core.Runtime().print('trained')")
    machine = {
        "LD_LIBRARY_PATH": library.parent,
        "FAKE_GPUS": "80",
        "CUDA_VISIBLE_DEVICES": "0",
        "PYTHONPATH": tmp_path,
    }
    result = run("core", "run", "--devices", "2", script, env=machine)
    assert (result.stdout, result.stderr.count("built without CUDA")) == ("[rank 0] trained\n", 1)


def test_fp8_is_offered_where_the_card_has_it(answer, monkeypatch):
    def fp8(gpus):
        return plugins_cuda.create_precision(core.Config(), answer(gpus).build())

    assert "capability 8.9" in fp8("80").reason
    assert fp8("89").build().name == "fp8"
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert "pip install torchao" in fp8("90").reason
    with pytest.raises(core.CoreError, match=r"precision='fp8' cannot be used: .*cuda.* Use 'bf16-mixed'"):
        core.Runtime(precision="fp8", accelerator="cpu")
