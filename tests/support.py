"""What the tests share: real commands, real ranks, and plain PyTorch to compare with."""

import functools
import itertools
import logging
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import pools
import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import core

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
# With these variables a process has the simulated device, and a back end for it that behaves as NCCL does.
_DOUBLES = [str(ROOT / "tests/doubles/nccl"), str(ROOT / "examples/sim_plugin"), os.environ.get("PYTHONPATH")]
LIKE_NCCL = {"PYTHONPATH": os.pathsep.join(filter(None, _DOUBLES))}
_SETTINGS = ("precision", "options", "strategy", "mesh", "offload")  # that a variant of a case may have
DIGITS = ROOT / "examples" / "digits.py"


def start(*words, env=None, **keywords):
    program = BIN / words[0] if (BIN / words[0]).exists() else words[0]
    keywords = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **keywords}
    environ = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.Popen([str(program), *map(str, words[1:])], env=environ, text=True, **keywords)


def finish(process, code=0, timeout=200, input=None):
    try:
        out, err = process.communicate(input, timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    assert code is None or process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*words, code=0, timeout=200, **keywords):
    """Run a command of this virtual environment, and check its exit code."""
    return finish(start(*words, **keywords), code, timeout)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Ranks:
    """Tests that run inside real ranks.

    `@ranks.case` on `def test_x(rt)` makes it a test for each world size. Each case gets a Runtime of its own. On the
    sizes in `slow`, it is a slow test. The ranks stay up from one case of a file to the next, and after a failure the
    next case gets new ones.
    """

    def __init__(self, *sizes, defaults=(), slow=(), **settings):
        self.slow = slow  # sizes on which all its cases are slow tests
        self.sizes, self.defaults, self.settings, self.cases = sizes, dict(defaults), settings, {}

    def case(self, function=None, *, sizes=None, slow=(), each=({},), **settings):
        if function is None:
            return functools.partial(self.case, sizes=sizes, slow=slow, each=each, **settings)
        slow = (*slow, *self.slow)
        variants = {",".join(f"{key}={value}" for key, value in one.items()): one for one in each}
        for label, variant in variants.items():
            self.cases[function.__name__, label] = function, settings, variant

        given = self.defaults | settings
        runs = [
            pytest.param(size, label, marks=[pytest.mark.slow] * (size in slow) + fsdp_mark(**given | variant))
            for label, variant in variants.items()
            for size in sizes or self.sizes
            if _fits(size, variant)
        ]

        @pytest.mark.parametrize(("size", "label"), runs)
        def test(size, label):
            pools.run(size, self.settings, _run_case, function.__module__, function.__name__, label)

        # A rank imports the test module, and finds the case through its test.
        test.ranks = self
        return test


def fsdp_mark(strategy=None, mesh="", **others):
    """List the mark for settings that choose fsdp. With a torch that is too old for it, those tests are left out."""
    return [pytest.mark.fsdp] * (
        strategy == "fsdp" or any(axis in mesh for axis in ("shard", "expert", "context", "tensor"))
    )


def on(*meshes, **choices):
    """A variant for each mesh, and for each value of the one choice."""
    ((name, values),) = choices.items() or [(None, [None])]
    return [{"mesh": mesh} | ({name: value} if name else {}) for mesh in meshes for value in values]


@contextmanager
def gathers():
    """Records what the logger says of split tensors that are gathered."""
    logged = []

    def info(message, *values, **_):
        logged.extend([message % values] * ("is gathered" in message))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("core"), "info", info)
        yield logged


def _fits(size, variant):
    """A variant with a mesh runs on as many ranks as that has."""
    needed = math.prod(core.Config(mesh=variant["mesh"]).mesh.values()) if "mesh" in variant else size
    return needed == size or (needed < 0 and size % needed == 0)


def _run_case(module, name, label):
    ranks = getattr(__import__(module), name).ranks
    function, settings, variant = ranks.cases[name, label]
    ours = {name: value for name, value in variant.items() if name in _SETTINGS}
    theirs = {name: value for name, value in variant.items() if name not in ours}
    with warnings.catch_warnings(), core.Runtime(**{"timeout": 20, **ranks.defaults, **settings, **ours}) as rt:
        warnings.simplefilter("error", core.CoreWarning)
        function(rt, **theirs)
        if not rt._closed:
            rt.barrier()


@contextmanager
def shared_folder(rt):
    folder = rt.broadcast(tempfile.mkdtemp() if rt.is_global_zero else None)
    yield folder
    rt.barrier()
    shutil.rmtree(folder, ignore_errors=True)


def regression(samples, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(*(torch.randn(samples, width, generator=generator, dtype=dtype) for width in (4, 1)))


def mlp(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def one_ahead(loader):
    held = next(batches := iter(loader))
    for batch in batches:
        yield held
        held = batch
    yield held


def plain_loss(model, x, y):
    return mse_loss(model(x), y)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1)


def assert_same(ours, theirs, atol=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, check_device=False)


def assert_parity(rt, model, data=None, loss=plain_loss, optimizer=adamw, epochs=2, batch=2, atol=1e-9, plan=None):
    """Train through `rt`, and in plain PyTorch on batches as large as all ranks' together."""
    data = regression(13) if data is None else data
    reference = deepcopy(model)
    theirs = optimizer(reference.parameters())
    model, ours, loader = rt.prepare(model, optimizer(model.parameters()), DataLoader(data, batch), plan=plan)
    for _ in range(epochs):
        for x, y in loader:
            rt.backward(loss(model, x, y))
            rt.optimizer_step(ours)
            ours.zero_grad()
        for x, y in DataLoader(data, batch * rt.data_world_size):
            loss(reference, x, y).backward()
            theirs.step()
            theirs.zero_grad()
    with rt.unsharded(model):
        assert_same(model.state_dict(), reference.state_dict(), atol)
    return model


def assert_ranks_equal(rt, tensors):
    for rows in rt.all_gather(list(tensors)):
        assert all(torch.equal(row, rows[0]) for row in rows)


def told(category=core.CoreWarning):
    """Records warnings, like `pytest.warns`, but lets a rank that is not the one to speak record none."""
    return _Told(category)


class _Told(warnings.catch_warnings):
    def __init__(self, category):
        super().__init__(record=True)
        self.category, self.messages = category, []

    def __enter__(self):
        self.log = super().__enter__()
        warnings.simplefilter("always", self.category)
        return self.messages

    def __exit__(self, *error):
        self.messages += [str(each.message) for each in self.log if each.category is self.category]
        super().__exit__(*error)


def whole(tree):
    """A copy of a dict of tensors, with the sharded ones gathered."""
    return {key: (each.full_tensor() if hasattr(each, "full_tensor") else each).clone() for key, each in tree.items()}


def by_hand(script, *variables, **keywords):
    """Run a rank for each of `variables`, with no launcher to watch them."""
    meet = {"WORLD_SIZE": len(variables), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "CORE_TIMEOUT": 60}
    ranks = [start("python", script, env={"RANK": at, **meet, **own}, **keywords) for at, own in enumerate(variables)]
    return [finish(rank, code=None) for rank in ranks]


def stint(rt, path, steps):
    """Resume if there is a checkpoint, make some counted steps on batches of 8, and save."""
    model, devices = mlp(dtype=torch.float32), rt.world_size * rt.strategy.devices_per_rank
    data = DataLoader(regression(64, dtype=torch.float32), 8 // devices)
    state = dict(zip(("model", "optimizer", "loader"), rt.prepare(model, adamw(model.parameters()), data), strict=True))
    rt.load(path, state, missing_ok=True)
    for x, y in itertools.islice(state["loader"], steps):
        rt.backward(plain_loss(state["model"], x, y), count=len(x))
        rt.clip_grad_norm(state["model"], 0.5)
        rt.optimizer_step(state["optimizer"])
        state["optimizer"].zero_grad()
    rt.save(path, state)
    return whole(state["model"].state_dict())


def assert_moves(folder, *stations):
    """One step with each of the settings, handed on through a checkpoint, ends as those steps on the CPU."""
    for settings in stations:
        weights = core.launch(stint, folder / "moved", 1, **settings)[0]
    assert_same(weights, core.launch(stint, folder / "whole", len(stations), accelerator="cpu")[0], atol=1e-4)


def loss_scale(rt):
    """Read the scale where it still shows: inside a backward."""
    scales, loss = [], torch.ones((), device=rt.device, requires_grad=True) * 1
    loss.register_hook(lambda gradient: scales.append(gradient.item()))
    rt.backward(loss)
    return scales[0]
