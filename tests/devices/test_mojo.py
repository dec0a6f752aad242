"""The tutorial's plugin on torch-mojo-backend, a device that others wrote. Without a GPU its kernels run on the CPU."""

import re

import pytest
from support import ROOT, run, write

pytestmark = [pytest.mark.cold, pytest.mark.timeout(3000)]  # each kernel is compiled at its first use, and then cached
PATIENCE = 2900


@pytest.fixture
def mojo(tmp_path):
    """Change the two lines that the tutorial marks as the vendor's, and return how to run a command with the plugin."""
    tutorial = (ROOT / "docs/writing-a-plugin.md").read_text()
    [source] = re.findall(r'```py title="npu/core_npu.py"\n(.*?)```', tutorial, re.DOTALL)
    device = "import torch_mojo_backend; torch_mojo_backend.register_mojo_devices(); return torch.mojo.cpu()"
    for old, new in (
        ('distributed_backend = "gloo"', "collectives_on_cpu = True"),
        ('return torch.device("cpu")', device),
    ):
        assert old in source
        source = source.replace(old, new)
    write(tmp_path / "core_npu.py", source)
    write(tmp_path / "npu-1.dist-info/METADATA", "Name: npu\nVersion: 1\n")
    write(tmp_path / "npu-1.dist-info/entry_points.txt", "[core.plugins]\nnpu = core_npu\n")
    for card in ("npu0", "npu1"):
        write(tmp_path / "dev" / card, "")

    def run_script(launcher, script):
        path, variables = write(tmp_path / "train.py", script), {"PYTHONPATH": tmp_path}
        return run(*launcher.split(), path, cwd=tmp_path, env=variables, timeout=PATIENCE).stdout

    return run_script


def test_set_up_seeding_and_transfers(mojo):
    script = """
        import torch, core

        def draw(seed):
            with core.Runtime(seed=seed) as rt:
                values = torch.arange(6.0)
                assert rt.to_device(values).device.type == "mojo" and rt.to_device(values).cpu().equal(values)
                rt.accelerator.synchronize(rt.device)
                return torch.rand(4, device=rt.device).cpu().tolist()

        print(draw(1) == draw(1), draw(1) == draw(2))
    """
    assert mojo("python", script) == "True False\n"


TRAINING = """
    import copy, torch, core
    from functools import partial
    from operator import attrgetter
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def loss(model, x, y):  # on the CPU the back end has few kernels for a backward, and none for torch's losses
        difference = model(x) - y
        return (difference * difference).mean()

    def start():
        model = copy.deepcopy(plain)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return dict(zip(("model", "optimizer", "loader"), rt.prepare(model, optimizer, DataLoader(data, 4))))

    def epoch(model, optimizer, loader):
        for x, y in loader:
            rt.backward(loss(model, x, y))
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()

    def on_the_cpu(operator, tensor, *args):
        return operator(tensor.cpu(), *args).to(tensor.device)

    with core.Runtime(seed=0, timeout=2900) as rt:
        kernels = torch.library.Library("aten", "IMPL")
        # Weighing and comparing the ranks takes these kernels too, which the back end lacks.
        for name in ("nan_to_num.default", "view.dtype") if rt.world_size > 1 else ():
            operator = attrgetter(name)(torch.ops.aten)
            kernels.impl(operator, partial(on_the_cpu, operator), "PrivateUse1")
        data = TensorDataset(torch.randn(23, 4), torch.randn(23, 3))
        plain = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
        epoch(**(state := start()))
        rt.save("last", state)
        rt.load("last", state := start())
        epoch(**state)
        first, optimizer = plain[0].weight.detach().clone(), torch.optim.SGD(plain.parameters(), 0.1)
        for x, y in [*DataLoader(data, 4 * rt.world_size)] * 2:
            loss(plain, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (first - plain[0].weight).abs().max() > 0.01
        weights = {key: each.cpu() for key, each in state["model"].state_dict().items()}
        torch.testing.assert_close(weights, plain.state_dict())
        rt.print(rt.device.type, rt.world_size)
"""


@pytest.mark.parametrize(("launcher", "output"), [("python", "mojo 1\n"), ("core run", "[rank 0] mojo 2\n")])
def test_it_trains_and_resumes_as_plain_pytorch_does_on_the_cpu(mojo, launcher, output):
    assert mojo(launcher, TRAINING) == output
