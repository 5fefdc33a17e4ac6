"""Kernels for serving language models, written from the manual alone, with their peers."""

import torch

LOG2E = 1.4426950408889634
I32, F32, FP8 = torch.int32, torch.float32, torch.float8_e4m3fn


def half(small):
    return torch.float16 if small else torch.bfloat16


def rnd(shape, dtype, device, scale=1.0):
    return torch.randn(shape, dtype=dtype, device=device).mul_(scale)
