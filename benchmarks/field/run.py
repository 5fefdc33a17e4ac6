"""Times kernels as users write them, beside their peers: python benchmarks/field/run.py [WORD ...]

docs/performance.md describes the method.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import pkgutil
import statistics
from pathlib import Path

import torch
import torch._inductor.config
from triton.testing import do_bench

MODULES = [
    module.name
    for module in pkgutil.walk_packages([str(Path(__file__).parent)])
    if module.name not in ("harness", "run")
]
CASES = {
    name.removeprefix("case_"): make
    for module in MODULES
    for name, make in vars(importlib.import_module(module)).items()
    if name.startswith("case_")
}
ROUNDS = 3


def listed(x):
    return list(x) if isinstance(x, list | tuple) else [x]


def error(results, references):
    pairs = zip(listed(results), references, strict=True)
    errors = [
        float((got.detach().double().reshape(want.shape) - want).norm() / want.norm())
        for got, want in pairs
    ]
    return max(math.inf if math.isnan(each) else each for each in errors)


def contenders(name, with_peers):
    """Those that give the right answer, and a note on each that does not."""
    torch.manual_seed(0)
    case, right, notes = CASES[name](False, "cuda"), [], []
    references = [each.detach().double() for each in listed(case.want())]
    for who, launches in ({"ours": case.ours} | (case.peers if with_peers else {})).items():
        for number, launch in enumerate(listed(launches)):
            try:
                if (found := error(launch(), references)) > case.tolerance:
                    raise ArithmeticError(f"wrong by {found:.2g}")
                right.append((who, launch))
            except Exception as problem:
                notes.append(f"{who} {number}: {problem!r:.160}")
    return right, notes


def fill_caches(name, with_peers):
    """A peer that tunes itself now shares the GPU, so its choice must not be kept."""
    torch._inductor.config.autotune_local_cache = False
    contenders(name, with_peers)


def measure(name, with_peers):
    """Each contender's microseconds, for each of its configurations."""
    right, notes = contenders(name, with_peers)
    rounds, times = {contender: [] for contender in right}, {}
    for number in range(ROUNDS):
        for who, launch in right[:: -1 if number % 2 else 1]:
            rounds[who, launch].append(do_bench(launch, warmup=3, rep=15, return_mode="median"))
    for (who, _), own in rounds.items():
        times.setdefault(who, []).append(round(1e3 * statistics.median(own), 1))
    torch._dynamo.reset()
    torch.cuda.empty_cache()
    return {"microseconds": times, "notes": notes}


def cells(row):
    best = {who: min(times) for who, times in row["microseconds"].items()}
    ours, peer = best.pop("ours", math.inf), min(best, key=best.get, default=None)
    beside = [f"{best[peer]:.0f}, {peer}", f"{best[peer] / ours:.2f}"] if peer else ["-", "-"]
    return [f"{ours:.0f}", *beside, *row["notes"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases with such a name or group")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    words = arguments.words or [""]
    groups = {name: make.__module__.partition(".")[0] for name, make in CASES.items()}
    names = [name for name in CASES if any(w in name or w == groups[name] for w in words)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(fill_caches, [(name, not arguments.alone) for name in names], chunksize=1)
    report = {"machine": torch.cuda.get_device_name(), "rows": {}}
    print(f"{report['machine']}\n\n| Case | tiledsl, us | Best peer, us | Ratio |\n{'|---' * 4}|")
    for name in names:
        row = report["rows"][name] = measure(name, not arguments.alone)
        print(f"| {name} | {' | '.join(cells(row))} |", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
