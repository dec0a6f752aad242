"""Turn the samples into the tables of docs/performance.md, and a plot: `report.py RESULTS [PLOT]`."""

import json
import random
import statistics
import sys

from matplotlib.figure import Figure

PEERS = ("Fabric", "Accelerate", "Ignite")
# The title, what core is set against (`peer` is the fastest one), and the highest ratio that we accept.
CASES = {
    "import": ("`import`", "peer", 1 / 20),
    "diagnostics": ("`core list-plugins`, `accelerate env`", "peer", 1 / 10),
    "launch": ("Launch to first step, 4 ranks", "plain", 0.5),
    "step": ("Step, one device", "Fabric", 1),
    "ddp step": ("Step, `ddp` on 2 ranks", "Fabric", 1),
    "all_reduce": ("`all_reduce` of 100 scalars", "Fabric", 1),
    "all_gather 4 B": ("`all_gather` of 4 bytes", "Fabric", 1),
    "all_gather 64 MB": ("`all_gather` of 64 MB", "Fabric", 1),
    "loader": ("An epoch of a loader", "Fabric", 1),
    **{mesh: (f"Step, `{mesh}`", "plain", 1.03) for mesh in ("tensor=2", "replicate=2,shard=2", "shard=2,tensor=2")},
    **{mesh: (f"Step, `{mesh}`", "plain", 1.1) for mesh in ("context=2", "expert=2")},
    "xla step": ("Step on XLA's CPU runtime", "plain", None),
}
# By the start of a case's name: what is set against what, and the highest ratio that we accept.
RATIOS = {
    "stall": [("core, wait=False", "copy", 1.5), ("core, wait=False", "dcp.async_save", 1), ("core", "torch.save", 1)],
    "sent": [("core", "plain", None)],
    "activations": [("core", "plain", 0.33)],
    "experts": [("core", "plain", 0.27)],
    "BERT": [("exact", "off", 1.1)],
    "resnet18": [("exact", "off", None)],
}
SCALES = {"s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")], "B": [(2**20, "MB")]}


def shown(samples: list[float], unit: str) -> str:
    """The median, and half the distance between the quartiles."""
    middle = statistics.median(samples)
    scale, name = next((each for each in SCALES[unit] if middle >= each[0]), SCALES[unit][-1])
    if unit == "B":
        return f"{middle / scale:.0f} {name}"
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return f"{middle / scale:.3g} {name} ±{(high - low) / 2 / middle:.0%}"


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def table(results: dict) -> None:
    names = ("plain", "core", *PEERS)
    print("| Case | PyTorch | core | " + " | ".join(PEERS) + " | Ratio | Target |\n" + "|---" * 8 + "|")
    for case, (title, against, target) in CASES.items():
        if case in results:
            samples = results[case]["samples"]
            if against == "peer":
                against = min((each for each in PEERS if each in samples), key=lambda n: statistics.median(samples[n]))
            found = ratio(samples["core"], samples[against])
            cells = [shown(samples[name], "s") if name in samples else "" for name in names]
            of = "PyTorch" if against == "plain" else against
            verdict = f"{target:g}{', missed' * (found > target)}" if target else ""
            print(f"| {title} | {' | '.join(cells)} | {found:.3f} of {of} | {verdict} |")
    print()
    for case, result in results.items():
        if case not in CASES:
            print(f"{case}:", "; ".join(f"{n}: {shown(each, result['unit'])}" for n, each in result["samples"].items()))
    for case, result in results.items():
        for ours, theirs, target in RATIOS.get(case.partition(",")[0], ()):
            found = ratio(result["samples"][ours], result["samples"][theirs])
            verdict = f"; the target is {target}{', missed' * (found > target)}" if target else ""
            print(f"{case}: {ours} takes {found:.5g} of {theirs}{verdict}")


def table_of_models(results: dict) -> None:
    """Each library as a multiple of hand-written PyTorch."""
    names = ("core", "Fabric", "Accelerate")
    print(f"| Case | Step by hand | {' | '.join(names)} | Memory by hand | {' | '.join(names)} |\n" + "|---" * 9 + "|")
    pooled: dict[str, list[float]] = {name: [] for name in names}
    for case in (each.removeprefix("time: ") for each in results if each.startswith("time: ")):
        times, peaks = (results[f"{what}: {case}"]["samples"] for what in ("time", "memory"))
        cells = [case, shown(times["plain"], "s")]
        for name in names:
            rounds = [ours / plain for ours, plain in zip(times.get(name, ()), times["plain"], strict=False)]
            pooled[name] += rounds
            low, middle, high = statistics.quantiles(rounds, method="inclusive") if rounds else (0, 0, 0)
            cells.append(f"{middle:.2f} ±{(high - low) / 2:.2f}" if rounds else "")
        cells.append(shown(peaks["plain"], "B"))
        cells += [f"{ratio(peaks[name], peaks['plain']):.2f}" if name in peaks else "" for name in names]
        print(f"| {' | '.join(cells)} |")
    print()
    for name, rounds in pooled.items():
        if rounds:
            medians = [statistics.median(random.Random(seed).choices(rounds, k=len(rounds))) for seed in range(2000)]
            low, *_, high = statistics.quantiles(medians, n=40)
            middle = statistics.median(rounds)
            print(f"{name}, all {len(rounds)} rounds: {middle:.3f}, with 95% confidence {low:.3f} to {high:.3f}")


def plot(results: dict, path: str) -> None:
    cases = [case for case in CASES if case in results and {"plain", *PEERS} <= set(results[case]["samples"])]
    axes = (figure := Figure((8, 4.5), layout="constrained")).subplots()
    for place, (name, marker) in enumerate(zip(("core", *PEERS), "os^D", strict=True)):
        ratios = [ratio(results[case]["samples"][name], results[case]["samples"]["plain"]) for case in cases]
        axes.plot(ratios, [row + (place - 1.5) / 7 for row in range(len(cases))], marker, label=name)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_yticks(range(len(cases)), [CASES[case][0].replace("`", "") for case in cases])
    axes.set(xscale="log", xlabel="Time as a multiple of plain PyTorch's (less is better)")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 10, 40], map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        results = {each["case"]: each for each in map(json.loads, file)}
    if any(case.startswith("time: ") for case in results):
        table_of_models(results)
    else:
        table(results)
        for path in sys.argv[2:]:
            plot(results, path)
