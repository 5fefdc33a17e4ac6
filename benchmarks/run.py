"""Times tiledsl beside PyTorch and Triton on one GPU: python benchmarks/run.py [WORD ...]

docs/performance.md describes the method.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import host
import torch
import triton
from cases import memory, products, sums, uneven
from triton.testing import do_bench

COLUMNS = ["tiledsl", "PyTorch", "torch.compile", "Triton"]
SECTIONS = {
    "Memory-bound, GB/s": memory.CASES | sums.MEMORY_CASES | uneven.MEMORY_CASES,
    "Compute-bound, TFLOP/s": products.CASES,
    "Users' kernels, TFLOP/s": products.USER_CASES | sums.PRODUCT_CASES | uneven.PRODUCT_CASES,
}
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 5e-3}


def milliseconds(launch, duration):
    return do_bench(launch, warmup=duration / 4, rep=duration, return_mode="median")


def checked(case, name, launch):
    case.out.fill_(float("nan"))
    if case.reset:
        case.reset()
    result = launch()
    result = result if isinstance(result, torch.Tensor) else case.out
    error = float((result.float() - case.expected).norm() / case.expected.norm())
    if not error <= (case.tolerance or TOLERANCES[case.out.dtype]):
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")
    return launch


def measure(case, rounds, skipped):
    """Each contender's rate with its best tuning, in rounds that alternate between them."""
    best = {}
    for name, tunings in case.contenders.items():
        if name not in skipped:
            launches = [checked(case, name, launch) for launch in tunings]
            times = time_in_turn(dict(enumerate(launches)), 5 * (len(launches) > 1), 8)
            best[name] = launches[min(times, key=times.get, default=0)]
    if case.yardstick:
        best["plain"] = case.yardstick
    return {name: 1e3 * case.work / time for name, time in time_in_turn(best, rounds, 20).items()}


def time_in_turn(launches, rounds, duration):
    """The order changes, since whatever follows a slow contender finds the card cooler."""
    times = {}
    for _ in range(rounds):
        for name in random.sample(list(launches), len(launches)):
            times.setdefault(name, []).append(milliseconds(launches[name], duration))
    return {name: statistics.median(own) for name, own in times.items()}


def print_header(*titles):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def speed_rows(title, cases, arguments):
    print_header(title, *COLUMNS, "Ratio")
    for name, make in cases.items():
        case = make()
        rates = measure(case, arguments.rounds, arguments.skip)
        peers = [rates[peer] for peer in COLUMNS[1:] if peer in rates]
        ratio = rates["tiledsl"] / max(peers) if peers else None
        cells = [f"{rates[column]:.0f}" if column in rates else "-" for column in COLUMNS]
        if case.yardstick:
            cells[0] += f" ({rates['tiledsl'] / rates['plain']:.2f} of plain)"
        print(f"| {name} | {' | '.join(cells)} | {f'{ratio:.3f}' if ratio else '-'} |", flush=True)
        yield {"section": title, "case": name, "unit": case.unit, "rates": rates, "ratio": ratio}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--skip", action="append", default=[], choices=COLUMNS[2:], help="leave out a peer"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")

    def is_wanted(name):
        return any(word in name for word in arguments.words or [""])

    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    report = {"machine": f"{torch.cuda.get_device_name()}, {versions}", "rows": []}
    print(report["machine"])
    for title, cases in SECTIONS.items():
        if cases := {name: make for name, make in cases.items() if is_wanted(name)}:
            report["rows"] += speed_rows(title, cases, arguments)
    if is_wanted("host"):
        report["host"] = host.report()
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
