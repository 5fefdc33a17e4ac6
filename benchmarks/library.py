"""Times the kernel library beside PyTorch on one GPU: python benchmarks/library.py [WORD ...]

Each host function runs with its default tiles, and its result is checked before it is timed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cases import attention  # noqa: F401  It adds its cases.
from cases.library import CASES

from tiledsl.testing import seconds_per_call


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def launch_once(name):
    CASES[name]().ours()
    torch.cuda.empty_cache()


def fill_disk_cache(names):
    """Compiling takes far longer than timing, so several processes share it."""
    workers = min(len(names) // 8, os.cpu_count() // 2, 8)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(launch_once, reversed(names)))  # The slowest come last in the table.


def checked(name):
    case = CASES[name]()
    # Ours runs first, so that memory which it fails to write cannot hold PyTorch's answer.
    results = as_tuple(case.ours())
    expected = as_tuple(case.expected(*results) if case.expected else case.theirs())
    for result, wanted in zip(results, expected, strict=True):
        error = float((result.float() - wanted.float()).norm() / wanted.float().norm())
        tolerance = case.tolerance or (1e-2 if result.element_size() == 2 else 1e-5)
        if result.shape != wanted.shape or not error <= tolerance:
            raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")
    return case


def microseconds(launches, rounds):
    """The GPU's median time for each, in rounds that alternate between them."""
    times = [
        [1e6 * seconds_per_call(launch, duration=0.012) for launch in launches]
        for _ in range(rounds)
    ]
    return [statistics.median(own) for own in zip(*times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in arguments.words or [""])]
    if not names:
        raise SystemExit(f"no case has such a name; there are: {'; '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")

    fill_disk_cache(names)
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(f"{machine}\n\n| Case | tiledsl, us | PyTorch, us | Speed-up |\n|---|---|---|---|")
    rows = []
    for name in names:
        case = checked(name)
        ours, theirs = microseconds([case.ours, case.theirs], arguments.rounds)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)
        rows.append(
            {"case": name, "tiledsl_us": ours, "pytorch_us": theirs, "ratio": theirs / ours}
        )
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
