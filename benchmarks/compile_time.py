"""Times the compiler on kernels of growing size. It needs no GPU."""

import itertools
import os
import time

import tiledsl as tile


@tile.entry
def layers(out: tile.Out, x: tile.Tensor, count: tile.Const[int]):
    """Each layer is about as large as a fused normalisation kernel."""
    t = x.load_like(out).astype(tile.f32)
    for i in tile.static_range(count):
        t = t + x.partition(out.shape).load((tile.block_id(0), i), pad=0)
        e = tile.exp(t - tile.max(t, axis=1, keepdims=True))
        t = e * tile.rsqrt(tile.sum(e * e, axis=1, keepdims=True))
    out.store(t)


def seconds(count):
    x, clock = tile.spec((1024, 4096), tile.bf16), [time.perf_counter()]
    compiled = layers.compile(x.partition((1, 1024)), x, count)
    for stage in ("llvm", "ptx", "cubin"):
        getattr(compiled, stage)
        clock.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(clock)]


if __name__ == "__main__":
    os.environ["TILEDSL_CACHE"] = "off"
    seconds(2)  # Loads LLVM.
    print("| Layers | tiledsl, s | LLVM, s | ptxas, s |\n|---|---|---|---|")
    for count in (1, 10, 100):
        print(f"| {count} | {' | '.join(f'{each:.2f}' for each in seconds(count))} |")
