"""Further kernels of its neighbours' kinds, written from the manual after the passes were.

They show whether what made those fast is general. Their peers are PyTorch's alone.
"""

import functools

import torch
from harness import Case, compiled

import tiledsl as tile

P, L = tile.partition, functools.partial
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def randn(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype)


def against(f, *args, tolerance=2e-2, ours, **peers):
    """`f` is the reference, in f32 or wider, and also the eager and the compiled peer."""

    def want():
        return f(*(a.float() if a.is_floating_point() and a.itemsize < 4 else a for a in args))

    return Case(
        ours, want, {"eager": L(f, *args), "compile": compiled(f, *args)} | peers, tolerance
    )


def into_zeros(out, kernel, *args, **constants):
    def run():
        kernel(out.zero_(), *args, **constants)
        return out

    return run
