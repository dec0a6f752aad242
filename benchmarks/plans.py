"""Set what `core plan` predicts against two real ranks, and time its search at scale: `plans.py [MODEL ...]`."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

SCRIPT, CORE = str(Path(__file__).with_name("planned.py")), [sys.executable, "-m", "core"]
MESHES = {
    "distilgpt2": ["replicate=2", "shard=2", "context=2"],
    "resnet18": ["replicate=2", "shard=2"],
    "Llama": ["replicate=2", "shard=2", "context=2", "tensor=2"],
    "Mixtral": ["shard=2", "context=2", "expert=2"],
}


def output(*words: str) -> str:
    return subprocess.run([*CORE, *words], stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(model: str) -> None:
    real = json.loads(output("run", "--devices", "2", SCRIPT, model, *MESHES[model]).rpartition("[rank 0] ")[2])
    for (mesh, flags), measured in zip(itertools.product(MESHES[model], ([], ["--recompute"])), real, strict=True):
        [plan] = json.loads(output("plan", "--json", "--mesh", mesh, *flags, SCRIPT, model))["candidates"]
        peaks, sent = ((plan[key], measured[key]) for key in ("peak_bytes", "exchanged_bytes"))
        print(
            f"| {model} | `{' '.join([mesh, *flags])}` | {peaks[0] / 1e6:.0f} MB | {peaks[1] / 1e6:.0f} MB "
            f"| {peaks[0] / peaks[1]:.3f} | {sent[0]:,.0f} | {sent[1]:,.0f} |",
            flush=True,
        )


def search() -> None:
    words = "plan", "--nodes", "64", "--devices", "8", "--memory", "80GB", "--precision", "bf16-mixed"
    started, most = time.perf_counter(), 0
    process = psutil.Popen([*CORE, *words, SCRIPT, "Llama 70B"])
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            most = max(most, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    print(f"\nThe search took {time.perf_counter() - started:.0f} s, and its processes at most {most / 1e9:.2f} GB.")


print("| Model | Layout | Predicted peak | Measured | Ratio | Predicted bytes | Measured |\n" + "|---" * 7 + "|")
for name in sys.argv[1:] or [*MESHES, "Llama 70B"]:
    compare(name) if name in MESHES else search()
