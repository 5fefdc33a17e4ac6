"""Kernels for training language models, written from the manual alone, with their peers."""

import functools
import math

import torch

BF, FP8, LOG2E = torch.bfloat16, torch.float8_e4m3fn, math.log2(math.e)


def randn(device, *shape, dtype=BF, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def empty(device, *shape, dtype=BF):
    return torch.empty(shape, device=device, dtype=dtype)


def configs(run, *rows):
    return [functools.partial(run, *row) for row in rows]
