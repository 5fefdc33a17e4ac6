"""Times tiledsl beside PyTorch and Triton on one GPU: python benchmarks/run.py [WORD ...]

docs/performance.md describes the method.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
import triton
from cases import CASES
from triton.testing import do_bench

COLUMNS = ["tiledsl", "PyTorch", "torch.compile", "Triton"]
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 5e-3}


def milliseconds(launch, duration):
    return do_bench(launch, warmup=duration / 4, rep=duration, return_mode="median")


def checked(case, name, launch):
    case.out.fill_(float("nan"))
    result = launch()
    result = result if isinstance(result, torch.Tensor) else case.out
    error = float((result.float() - case.expected).norm() / case.expected.norm())
    if not error <= TOLERANCES[case.out.dtype]:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")
    return launch


def measure(case, rounds, skipped):
    """Each contender's rate with its best tuning, in rounds that alternate between them."""
    best = {
        name: min(
            (checked(case, name, each) for each in tunings), key=lambda f: milliseconds(f, 20)
        )
        for name, tunings in case.contenders.items()
        if name not in skipped
    }
    times = [[milliseconds(launch, 40) for launch in best.values()] for _ in range(rounds)]
    return {name: 1e3 * case.work / statistics.median(own) for name, own in zip(best, zip(*times))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--skip", action="append", default=[], choices=COLUMNS[2:], help="leave out a peer"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")

    machine = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    print(f"{machine}\n\n| Case | Unit | {' | '.join(COLUMNS)} | Ratio to the best peer |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    rows = []
    for name, make in CASES.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        case = make()
        rates = measure(case, arguments.rounds, arguments.skip)
        ratio = rates["tiledsl"] / max(rate for peer, rate in rates.items() if peer != "tiledsl")
        cells = [f"{rates[column]:.0f}" if column in rates else "-" for column in COLUMNS]
        print(f"| {name} | {case.unit} | {' | '.join(cells)} | {ratio:.3f} |", flush=True)
        rows.append({"case": name, "unit": case.unit, "rates": rates, "ratio": ratio})
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
