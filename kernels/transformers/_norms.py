"""Replacements for norms, and what the fusions need to know of one."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import torch as T
from ._checks import is_served, is_watched
from ._subclasses import Forward, runs


def norm(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or not can_normalise(self, *args):
        return original(self, *args, **kwargs)
    y = T.rms_norm(args[0], self.weight, self.variance_epsilon)
    dtype = self.weight.dtype
    return y if y.dtype == dtype else y.to(torch.promote_types(y.dtype, dtype))


def gemma_norm(self: nn.Module, original: Forward, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or not can_normalise(self, *args):
        return original(self, *args, **kwargs)
    return T.rms_norm(args[0], self.weight, self.eps, offset=1.0)


def can_normalise(module: nn.Module, x: Tensor) -> bool:
    return is_served(x) and is_served(module.weight)


def is_our_norm(module: nn.Module) -> bool:
    return (runs(module, norm) or runs(module, gemma_norm)) and not is_watched(module)


def eps_and_offset(module: nn.Module) -> tuple[float, float]:
    return (module.eps, 1.0) if runs(module, gemma_norm) else (module.variance_epsilon, 0.0)
