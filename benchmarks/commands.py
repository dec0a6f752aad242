"""What a user waits for at the command line."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from measure import in_turns, record

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent


def run(program: str, *words: object) -> str:
    return subprocess.run([BIN / program, *map(str, words)], check=True, capture_output=True, text=True).stdout


def imports() -> None:
    """Timed inside a new process, without the start of Python itself."""
    statements = {
        "core": "import core; assert 'torch' not in sys.modules",
        "Fabric": "import lightning_fabric",
        "Accelerate": "import accelerate",
        "Ignite": "import ignite.distributed",
    }
    source = "import sys, time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
    rounds = [
        {name: float(run("python", "-c", source.format(each))) for name, each in statements.items()} for _ in range(6)
    ]
    record("import", {name: [each[name] for each in rounds[1:]] for name in statements})


def diagnostics() -> None:
    commands = {"core": partial(run, "core", "list-plugins"), "Accelerate": partial(run, "accelerate", "env")}
    record("diagnostics", in_turns(commands, rounds=5))


def launch() -> None:
    script = HERE / "first_step.py"
    torchrun = ["torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", 4, script]
    commands = {
        "core": ["core", "run", "--devices", 4, script, "core"],
        "plain": [*torchrun, "plain"],
        "Fabric": ["python", script, "Fabric"],
        "Accelerate": [*torchrun, "Accelerate"],
        "Ignite": ["python", script, "Ignite"],
    }
    samples: dict[str, list[float]] = {name: [] for name in commands}
    weights = set()
    for _ in range(3):
        for name, words in commands.items():
            started = time.time()
            *_, finished, weight = run(*words).split()
            samples[name].append(float(finished) - started)
            weights.add(weight)
    assert len(weights) == 1, weights
    record("launch", samples)


def death() -> None:
    """From SIGKILL of one of four ranks until no process of the job is left."""
    source = """
import pathlib, torch, core
with core.Runtime() as rt:
    for batch in rt.prepare(torch.utils.data.DataLoader(range(10**7), num_workers=1)):
        rt.should_stop()
        pathlib.Path("started").touch()
"""
    samples = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(source)
            job = subprocess.Popen(
                [BIN / "core", "run", "--devices", "4", "train.py"], cwd=folder, stderr=subprocess.DEVNULL
            )
            while not Path(folder, "started").exists():
                assert job.poll() is None
                time.sleep(0.05)
            launcher = psutil.Process(job.pid)
            processes, started = launcher.children(recursive=True), time.perf_counter()
            os.kill(launcher.children()[1].pid, signal.SIGKILL)
            assert job.wait() == 128 + signal.SIGKILL
            samples.append(time.perf_counter() - started)
            assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
    record("death", {"core": samples})


if __name__ == "__main__":
    for case in (imports, diagnostics, launch, death):
        case()
