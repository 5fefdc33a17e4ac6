"""Times derived backward passes beside their peers: python benchmarks/gradients.py [WORD ...]

docs/performance.md describes the method.
"""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path

import torch
import torch._functorch.config
import torch._inductor.config
from cases import fusions, gradients
from library import as_tuple, microseconds

sys.path.append(str(Path(__file__).parent / "field"))
torch._functorch.config.donated_buffer = False  # A backward pass runs many times.
CASES = gradients.CASES | fusions.CASES
MOST_ERROR = 0.05
"""A peer that is further off computes something else."""


def backward_of(forward, inputs, cotangents, times_forward=False):
    """It has copies, since some peers work in place."""
    leaves = [each.clone().requires_grad_() for each in inputs]
    results = as_tuple(forward(*leaves))
    given = [each.to(result.dtype, copy=True) for each, result in zip(cotangents, results)]

    def backward():
        if times_forward:
            return torch.autograd.grad(forward(*leaves), leaves, given)
        return torch.autograd.grad(results, leaves, given, retain_graph=True)

    if times_forward:
        with torch.no_grad():
            for leaf, each in zip(leaves, inputs):
                leaf.copy_(each)
    return backward


def errors(found, references):
    return [
        float((g.detach().double() - r).norm() / r.norm())
        for g, r in zip(found, references, strict=True)
    ]


def prepared(name, with_peers):
    """The case, its cotangents, and each contender's backward pass."""
    torch.manual_seed(0)
    case = CASES[name]()
    cotangents = [torch.randn_like(each).bfloat16() for each in as_tuple(case.ours(*case.inputs))]
    contenders = {"tiledsl": case.ours} | (case.peers if with_peers else {})
    passes = {}
    for who, forward in contenders.items():
        try:
            backward = backward_of(forward, case.inputs, cotangents, case.times_forward)
            backward_of(forward, case.inputs, cotangents)()  # A trial may spoil its own copies.
            passes[who] = backward
        except (ImportError, RuntimeError) as error:  # A peer may refuse this GPU or this Triton.
            if forward is case.ours:
                raise
            print(f"{name}: {who} is left out: {error}", file=sys.stderr)
    return case, cotangents, passes


def fill_caches(name, with_peers):
    """A peer that tunes itself now shares the GPU, so its choice must not be kept."""
    torch._inductor.config.autotune_local_cache = False
    prepared(name, with_peers)


def measure(case, cotangents, passes, rounds):
    exact = backward_of(case.formula, [each.double() for each in case.inputs], cotangents)()
    eager = errors(backward_of(case.formula, case.inputs, cotangents)(), exact)
    found = {who: errors(backward(), exact) for who, backward in passes.items()}
    if wrong := [who for who, own in found.items() if not all(e < MOST_ERROR for e in own)]:
        print(f"{wrong} gave a wrong gradient: {found}", file=sys.stderr)
        passes = {who: backward for who, backward in passes.items() if who not in wrong}
    ours = passes["tiledsl"]
    return {
        "errors": found | {"PyTorch": eager},
        "repeats": all(map(torch.equal, ours(), ours())),
        "microseconds": dict(zip(passes, microseconds(list(passes.values()), rounds))),
    }


def cells(row):
    times = dict(row["microseconds"])
    ours, peer = times.pop("tiledsl"), min(times, key=times.get, default=None)
    beside = [f"{times[peer]:.0f}, {peer}", f"{times[peer] / ours:.2f}"] if peer else ["-", "-"]
    pairs = zip(row["errors"]["tiledsl"], row["errors"]["PyTorch"])
    error = max(own / theirs if own else 0 for own, theirs in pairs)
    return [f"{ours:.0f}", *beside, f"{error:.2f}", "yes" if row["repeats"] else "no"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in arguments.words or [""])]
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(fill_caches, [(name, not arguments.alone) for name in names], chunksize=1)
    report = {"machine": torch.cuda.get_device_name(), "rows": {}}
    columns = "Forward kernel | tiledsl, us | Best peer, us | Ratio | Error | Same bits"
    print(f"{report['machine']}\n\n| {columns} |\n{'|---' * 6}|")
    for name in names:
        row = report["rows"][name] = measure(*prepared(name, not arguments.alone), arguments.rounds)
        print(f"| {name} | {' | '.join(cells(row))} |", flush=True)
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
