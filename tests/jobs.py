"""Two jobs that save to one path, and one that loads from it."""

import torch
from support import finish, start, write

from core._checkpoint import stores

JOB = """
    import collections, os, random, sys, time, torch, core

    torch.set_num_threads(1)
    rt, (path, role), tally = core.Runtime(accelerator="cpu"), sys.argv[1:], collections.Counter()
    open(f"ready {os.getpid()}", "w")
    while sum(name.startswith("ready") for name in os.listdir()) < 3:
        time.sleep(0.01)
    for number in range(int(os.environ["ROUNDS"])):
        time.sleep(random.uniform(0, float(os.environ["PAUSE"])))
        if role == "saves":
            try:
                rt.save(path, {"number": number, "weights": torch.full((999,), number)})
                tally["saved"] += 1
            except core.CoreError as error:
                assert "other job" in str(error), error
        if role == "loads" or number % 4 == 0:
            rt.load(path, state := {})
            assert (state["weights"] == state["number"]).all()
    assert role == "loads" or tally["saved"]
"""


def assert_jobs_cost_no_checkpoint(rt, folder, path, rounds, pause):
    rt.save(path, {"number": 0, "weights": torch.zeros(1)})
    script, env = write(folder / "job.py", JOB), {"ROUNDS": rounds, "PAUSE": pause}
    for job in [start("python", script, path, role, cwd=folder, env=env) for role in ("saves", "saves", "loads")]:
        finish(job)
    assert rt.load(path, {})
    rt.save(path, {})
    assert len(stores.open_store(path).listing()) == 2
