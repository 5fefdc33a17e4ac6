"""Times what the host pays to launch and to compile, beside Triton: python benchmarks/run.py host

Launches are timed in short bursts on small arrays, so that the GPU's queue never fills. Each
compile is timed in a new process with empty caches, once PyTorch has started CUDA.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

LENGTH, BURST = 1024, 200
SIDE, PIECE, DEPTH = 4096, (128, 256), 64


def tiledsl_launches():
    import tiledsl as tile

    @tile.entry
    def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        z.store(x.load_like(z) + y.load_like(z))

    @tile.entry
    def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        xs, ys = x.partition((z.shape[0], DEPTH)), y.partition((DEPTH, z.shape[1]))
        acc = tile.zeros(z.shape, tile.f32)
        for k in range(xs.count[1]):
            acc = tile.mma(xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1))), acc)
        z.store(acc)

    return {
        "add": lambda z, x, y, n=LENGTH: add(tile.partition(z, (LENGTH,)), x, y),
        "bind": lambda z, x, y: add.bind(tile.partition(z, (LENGTH,)), x, y),
        "gemm": lambda z, x, y: gemm(tile.partition(z, PIECE), x, y),
    }


def triton_launches():
    from peers import memory, products

    return {
        "add": lambda z, x, y, n=LENGTH: memory._add[(1,)](z, x, y, n, LENGTH),
        "gemm": lambda z, x, y: products.gemm(z, x, y)[0](),
    }


CONTENDERS = {"tiledsl": tiledsl_launches, "Triton": triton_launches}


def vectors():
    return [torch.randn(LENGTH, device="cuda") for _ in range(3)]


def check(actual, expected):
    if not torch.equal(actual, expected):
        raise SystemExit("a launch gave the wrong result")


def time_first_launches(contender):
    """The first launch counts the import. By the GEMM's turn, the compiler has been loaded."""
    z, x, y = vectors()
    c, a, b = torch.randint(-1, 2, (3, SIDE, SIDE), device="cuda").half()
    torch.cuda.synchronize()
    clock = [time.perf_counter()]
    launches = CONTENDERS[contender]()
    for name, arrays in (("add", (z, x, y)), ("gemm", (c, a, b))):
        launches[name](*arrays)
        torch.cuda.synchronize()
        clock.append(time.perf_counter())
    check(z, x + y)
    check(c, a @ b)
    return clock[1] - clock[0], clock[2] - clock[1]


def in_a_new_process(contender):
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TILEDSL_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | {name: str(Path(folder, name)) for name in caches}
        command = [sys.executable, __file__, contender]
        return json.loads(subprocess.check_output(command, env=environment))


def compile_rows(rounds):
    runs = [{name: in_a_new_process(name) for name in CONTENDERS} for _ in range(rounds)]
    for place, case in enumerate(["first launch of a process, empty cache", "compile a GEMM"]):
        yield case, "s", *(statistics.median(run[n][place] for run in runs) for n in CONTENDERS)


def launch_contenders():
    ours, theirs, (z, x, y) = tiledsl_launches(), triton_launches(), vectors()
    launches = {
        "plain": lambda add=ours["add"]: add(z, x, y),
        "bound": ours["bind"](z, x, y),
        "Triton": lambda add=theirs["add"]: add(z, x, y),
    }
    for launch in launches.values():
        z.zero_()
        launch()
        check(z, x + y)
    return launches


def launch_rows(launches, rounds):
    times = {name: [] for name in launches}
    for _ in range(rounds):
        for name, launch in launches.items():
            torch.cuda.synchronize()
            times[name].append(timeit.timeit(launch, number=BURST) / BURST * 1e6)
    plain, bound, peer = map(statistics.median, times.values())
    yield "launch, three PyTorch tensors", "us", plain, peer
    yield "the same, bound", "us", bound, peer


def new_length_rows():
    """Odd lengths share a variant, which the first few compile. Each is launched only once."""
    arrays, costs = vectors(), []
    for launches in CONTENDERS.values():
        add, times = launches()["add"], []
        for n in range(101, LENGTH, 2):
            z, x, y = (array[:n] for array in arrays)
            start = time.perf_counter()
            add(z, x, y, n)
            times.append((time.perf_counter() - start) * 1e6)
        check(z, x + y)
        costs.append(statistics.median(times))
    yield "the first launch at a new length", "us", *costs


def report(rounds=3):
    """Prints the table, and gives its rows."""
    print("\n| Host cost | Unit | tiledsl | Triton | Ratio |\n|---|---|---|---|---|")
    rows = []
    for group in (launch_rows(launch_contenders(), 100), new_length_rows(), compile_rows(rounds)):
        for case, unit, ours, peer in group:
            print(f"| {case} | {unit} | {ours:.2f} | {peer:.2f} | {ours / peer:.2f} |", flush=True)
            costs = {"tiledsl": ours, "Triton": peer}
            rows.append({"case": case, "unit": unit, "costs": costs, "ratio": ours / peer})
    return rows


if __name__ == "__main__":
    print(json.dumps(time_first_launches(sys.argv[1])))
