"""The plugin's TPU paths, on a double that refuses what a TPU refuses. See tests/doubles/tpu."""

import json
import os
import re

import pytest
import torch
from support import ROOT, assert_same, run, write

REPLICAS = ("core", "run", "--strategy", "xla_parallel")


@pytest.fixture
def tpu(tmp_path):
    def on(chips, *words, source=None, env=(), **keywords):
        for slot in range(chips):
            write(tmp_path / f"pci/{slot}/vendor", "0x1ae0"), write(tmp_path / f"pci/{slot}/device", "0x005e")
        path = os.pathsep.join([str(ROOT / "tests/doubles/tpu"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        variables = {"PYTHONPATH": path, "STRICT_XLA": tmp_path, "STRICT_XLA_CHIPS": chips, **dict(env)}
        script = [write(tmp_path / "train.py", source)] if source else []
        return run(*words, *script, env=variables, cwd=tmp_path, **keywords)

    return on


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chips", "strategy", "env"),
    [
        (2, "xla_parallel", {}),
        (4, "xla_parallel", {}),
        (2, "xla_spmd", {"CPU_NUM_DEVICES": 2}),
    ],
)
def test_it_conforms(tpu, chips, strategy, env):
    output = tpu(chips, "core", "check", "--json", "--strategy", strategy, "--precision", "32", env=env, code=None)
    report = json.loads(output.stdout)
    assert [each["problem"] for each in report["checks"] if not each["passed"]] == []
    assert report["observed"].get("ranks_are_threads", False) is False


TRAINS = """
    import pathlib, torch, core
    from support import mlp, plain_loss, regression
    from torch_xla.debug import metrics

    with open("starts", "a") as file:
        print("start", file=file)

    def train(model, optimizer, batches, backward, clip, step):
        for x, y, branch in batches:
            backward(sum(plain_loss(model[at], x[row], y[row]) for row, at in enumerate(branch.tolist())) / len(x))
            norm = clip(model, 0.5)
            rt.print("norm", norm.item() if rt.is_global_zero else None)
            step(optimizer)
            optimizer.zero_grad()
        return {name: each.cpu() for name, each in model.state_dict().items()}

    def new():
        model = torch.nn.ModuleList(mlp(seed, torch.float32) for seed in range(3))
        return model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)

    rt = core.Runtime()
    # The second branch is for rank 1 alone, and the third for nobody.
    data = torch.utils.data.TensorDataset(*regression(6, dtype=torch.float32).tensors, torch.tensor([0, 1] * 3))
    model, optimizer, loader = rt.prepare(*new(), torch.utils.data.DataLoader(data, 1, num_workers=1))
    ours = train(model, optimizer, loader, rt.backward, rt.clip_grad_norm, rt.optimizer_step)
    plain = train(
        *new(), torch.utils.data.DataLoader(data, 2), torch.Tensor.backward,
        lambda model, most: torch.nn.utils.clip_grad_norm_(model.parameters(), most), lambda each: each.step(),
    )
    compiled = []
    for number in range(5):
        rt.save("run", {"model": model, "optimizer": optimizer, "note": "x" * 37 * number})
        rt.broadcast("y" * number)
        compiled.append(metrics.counter_value("UncachedCompile"))
    torch.save((ours, plain, compiled), f"result-{rt.global_rank}.pt")
"""


def test_a_branch_of_one_replica_loader_workers_and_repeated_saves(tpu, tmp_path):
    tpu(2, *REPLICAS, source=TRAINS)
    assert (tmp_path / "starts").read_text().count("start") == 2
    for rank in range(2):
        ours, plain, compiled = torch.load(tmp_path / f"result-{rank}.pt")
        assert_same(ours, plain, atol=1e-5)
        assert compiled[1:] == compiled[1:2] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = xm.all_reduce('sum', one); rt.global_rank or x.item(); torch_xla.sync()", "has run a collective 2 times"),
        ("x = xm.all_reduce('sum', one); x = x if rt.global_rank else None; torch_xla.sync()", "has dropped one"),
    ],
)
def test_the_double_sees_a_collective_that_runs_twice_or_not_everywhere(tpu, body, message):
    head = "import torch, torch_xla, core, torch_xla.core.xla_model as xm\nrt = core.Runtime()\n"
    source = f"{head}one = torch.ones(1).to(rt.device)\n{body}\nrt.barrier()"
    assert message in tpu(2, *REPLICAS, source=source, code=1).stderr


@pytest.mark.slow
def test_a_hang_is_reported(tpu):
    source = "import time, core\nrt = core.Runtime(timeout=8)\ntime.sleep(99) if rt.global_rank else rt.barrier()"
    error = tpu(2, *REPLICAS, source=source, code=1, timeout=90).stderr
    assert re.search(r"core: The job hangs.* 8 s.\nWaiting: rank 0 on \S+\n  File .*train.py\", line 3", error), error


def test_one_device_takes_one_chip_and_has_to_be_asked_for_on_a_pod(tpu):
    source = """
        import os, torch_xla, core
        devices, seen = torch_xla.devices, {}
        torch_xla.devices = lambda: seen.update(os.environ) or devices()
        with core.Runtime(devices=[2]) as rt:
            print(rt.device, seen["TPU_VISIBLE_CHIPS"], seen["TPU_PROCESS_BOUNDS"], "TPU_VISIBLE_CHIPS" in os.environ)
    """
    pod = {"TPU_WORKER_HOSTNAMES": "a,b"}
    assert "would train alone" in tpu(4, "python", source=source, env=pod, code=1).stderr
    result = tpu(4, "python", source=source, env=pod | {"CORE_STRATEGY": "xla_single"})
    assert result.stdout == "xla:0 2 1,1,1 False\n"
