"""Times what the host pays to launch and to compile: python benchmarks/run.py host

Calls are timed in short bursts on small bf16 tensors, so that the GPU's queue never fills, and
the contenders take turns. Each compile is timed in a new process with empty caches, once PyTorch
has started CUDA.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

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
        "add": lambda z, x, y: add(tile.partition(z, (LENGTH,)), x, y),
        "bind": lambda z, x, y: add.bind(tile.partition(z, (LENGTH,)), x, y),
        "gemm": lambda z, x, y: gemm(tile.partition(z, PIECE), x, y),
    }


def triton_launches():
    from peers import memory, products

    return {
        "add": lambda z, x, y: memory._add[(-(-(n := z.numel()) // LENGTH),)](z, x, y, n, LENGTH),
        "gemm": lambda z, x, y: products.gemm(z, x, y)[0](),
    }


CONTENDERS = {"tiledsl": tiledsl_launches, "Triton": triton_launches}


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(actual, expected):
    if not torch.equal(actual, expected):
        raise SystemExit("a launch gave the wrong result")


def time_first_launches(contender):
    """The first launch counts the import. By the GEMM's turn, the compiler has been loaded."""
    z, x, y = normal(3, LENGTH)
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
        yield case, "s", {n: statistics.median(run[n][place] for run in runs) for n in CONTENDERS}


def microseconds(contenders, calls, rounds, burst=BURST):
    """Each contender's median, over bursts of the same `calls`. The first bursts only warm up.

    The order changes, since whoever goes first finds new tensors out of the processor's cache.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 2):
        arguments = list(itertools.islice(calls, burst))
        for name, function in random.sample(list(contenders.items()), len(contenders)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for each in arguments:
                function(*each)
            times[name].append((time.perf_counter() - start) / burst * 1e6)
    return {name: statistics.median(own[2:]) for name, own in times.items()}


def launch_rows():
    ours, (z, x, y) = tiledsl_launches(), normal(3, 16 * LENGTH)
    contenders = {
        "tiledsl": ours["add"],
        "PyTorch": lambda z, x, y: torch.add(x, y, out=z),
        "Triton": triton_launches()["add"],
    }
    for launch in contenders.values():
        launch(z.zero_(), x, y)
        check(z, x + y)
    same = itertools.repeat((z, x, y))
    yield "A launch with three tensors", "us", microseconds(contenders, same, 50)
    fresh = ((z[:n], x[:n], y[:n]) for n in itertools.count(LENGTH + 1))
    yield "The same, at a length never seen before", "us", microseconds(contenders, fresh, 50)
    bound = ours["bind"](z, x, y)
    contenders["tiledsl"] = lambda *_: bound()
    yield "The same, bound", "us", microseconds(contenders, same, 50)


def with_backward(norm):
    def step(x, weight, dy):
        return torch.autograd.grad(norm(x, weight), (x, weight), dy)

    return step


def library_rows():
    from tiledsl import kernels as K
    from tiledsl.kernels import torch as T

    def rms_norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-5)

    x, weight, heads = normal(16, 1024), normal(1024), normal(1, 4, 128, 64)
    tall, matrix = normal(2048, 256), normal(256, 256)
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_(), x
    cases = {
        "`K.add`": (K.add, torch.add, x, x),
        "`K.rms_norm`": (K.rms_norm, rms_norm, x, weight),
        "`K.attention`": (K.attention, F.scaled_dot_product_attention, heads, heads, heads),
        "`K.matmul`": (K.matmul, torch.matmul, matrix, matrix),
        "`T.rms_norm` and its backward": (*map(with_backward, (T.rms_norm, rms_norm)), *leaves),
    }
    for case, (ours, theirs, *arguments) in cases.items():
        contenders = {"tiledsl": ours, "PyTorch": theirs}
        costs = microseconds(contenders, itertools.repeat(arguments), 30, 100)
        torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=0.02, atol=0.1)
        yield case, "us", costs
        if ours is K.matmul:
            fresh = ((tall[:rows], matrix) for rows in itertools.count(257))
            yield (
                "The same, with a new number of rows",
                "us",
                microseconds(contenders, fresh, 15, 100),
            )


def report(rounds=3):
    """Prints the table, and gives its rows. A ratio is to PyTorch, or else to Triton."""
    print("\n| Host cost | Unit | tiledsl | PyTorch | Triton | Ratio |\n|---|---|---|---|---|---|")
    rows = []
    for case, unit, costs in itertools.chain(launch_rows(), library_rows(), compile_rows(rounds)):
        ratio = costs["tiledsl"] / costs.get("PyTorch", costs.get("Triton"))
        cells = (f"{costs[n]:.2f}" if n in costs else "" for n in ("tiledsl", "PyTorch", "Triton"))
        print(f"| {case} | {unit} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)
        rows.append({"case": case, "unit": unit, "costs": costs, "ratio": ratio})
    return rows


if __name__ == "__main__":
    print(json.dumps(time_first_launches(sys.argv[1])))
