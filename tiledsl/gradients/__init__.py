"""Launches the kernels that `autodiff` derives: `tile.vjp`, and `tile.differentiable`."""

from .pytorch import Differentiable, differentiable
from .reports import CompiledGradient
from .vjp import Vjp, vjp

__all__ = ["CompiledGradient", "Differentiable", "Vjp", "differentiable", "vjp"]
