"""Two hosts that have a bucket in common, and no folder."""

import pytest
import torch
from hosts import ADDRESSES
from s3 import Server
from support import assert_same, finish, run, write

TRAIN = """
    import itertools, os, sys, torch, core
    from torch.utils.data import DataLoader, TensorDataset

    with core.Runtime(accelerator="cpu", seed=0) as rt:
        model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1)).double()
        data = TensorDataset(torch.randn(60, 4).double(), torch.randn(60, 1).double())
        data = DataLoader(data, 6 // rt.world_size, shuffle=True)
        model, optimizer, loader = rt.prepare(model, torch.optim.AdamW(model.parameters(), 0.1), data)
        path, steps, *result = sys.argv[1:]
        rt.load(path, state := {"model": model, "optimizer": optimizer, "loader": loader}, missing_ok=True)
        for step, (x, y) in enumerate(itertools.islice(loader, int(steps))):
            rt.backward(torch.nn.functional.mse_loss(model(x), y))
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
            rt.save(path, state, wait=step == 0, keep=2)
        with rt.unsharded(model):
            if result and rt.is_global_zero:
                torch.save(model.state_dict(), *result)
"""


@pytest.mark.slow
def test_two_hosts_with_no_common_folder_save_and_three_ranks_resume(hosts, tmp_path):
    script, url = write(tmp_path / "train.py", TRAIN), "s3://bucket/run"
    for name in ("own", "s3"):
        (tmp_path / name).mkdir()
    server = Server(tmp_path / "s3", ADDRESSES["n1"][0], hosts[0].start)  # it ends with its host
    for host in hosts:
        host.run("mount", "-t", "tmpfs", "none", own := tmp_path / "own")
    where = {"cwd": own, "env": {**server.variables, "HOME": own, "TMPDIR": own}}
    words = ["core", "run", "--strategy", "fsdp", "--nodes", "2", "--rendezvous", "n1:29390", script, url, 4]
    for job in [host.start(*words, **where) for host in hosts]:
        finish(job)
    hosts[1].run("core", "run", "--devices", "3", script, url, 3, tmp_path / "resumed.pt", **where)
    run("python", script, tmp_path / "run", 7, tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "resumed.pt"), torch.load(tmp_path / "whole.pt"))
