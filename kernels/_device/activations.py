"""Activation functions of a tile in f32, for kernels of their own and for a product's last step."""

import math
from collections.abc import Callable
from typing import TypeAlias

import tiledsl as tile

Activation: TypeAlias = Callable[[tile.Tile], tile.Tile]
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def relu(x: tile.Tile) -> tile.Tile:
    return tile.maximum(x, 0)


def silu(x: tile.Tile) -> tile.Tile:
    return x * tile.sigmoid(x)


def _gelu_gate(x: tile.Tile) -> tile.Tile:
    return tile.sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


def gelu(x: tile.Tile) -> tile.Tile:
    """`x * (1 + tanh(u)) / 2`, as `x * sigmoid(2 * u)`, which does not cancel for u < 0."""
    return x * _gelu_gate(x)


def gelu_erf(x: tile.Tile) -> tile.Tile:
    return 0.5 * x * (1 + tile.erf(x * math.sqrt(0.5)))


def relu_slope(x: tile.Tile) -> tile.Tile:
    return tile.where(x <= 0, 0.0, 1.0)


def silu_slope(x: tile.Tile) -> tile.Tile:
    return tile.sigmoid(x) + silu(x) * (1 - tile.sigmoid(x))


def gelu_slope(x: tile.Tile) -> tile.Tile:
    return _gelu_gate(x) + gelu(x) * (1 - _gelu_gate(x)) * (_LINEAR + 3 * _CUBIC * (x * x))


def gelu_erf_slope(x: tile.Tile) -> tile.Tile:
    density = tile.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return 0.5 * (1 + tile.erf(x * math.sqrt(0.5))) + x * density


BY_NAME: dict[str, Activation] = {each.__name__: each for each in (relu, silu, gelu, gelu_erf)}
SLOPES: dict[str, Activation] = dict(
    zip(BY_NAME, (relu_slope, silu_slope, gelu_slope, gelu_erf_slope))
)
"""Their derivatives, for the epilogue of a product that is not the forward kernel's."""
