"""Activation functions of a tile in f32, for kernels of their own and for a product's last step."""

import math
from collections.abc import Callable
from typing import TypeAlias

import tiledsl as tile

Activation: TypeAlias = Callable[[tile.Tile], tile.Tile]


def relu(x: tile.Tile) -> tile.Tile:
    return tile.maximum(x, 0)


def silu(x: tile.Tile) -> tile.Tile:
    return x * tile.sigmoid(x)


def gelu(x: tile.Tile) -> tile.Tile:
    """`x * (1 + tanh(u)) / 2`, as `x * sigmoid(2 * u)`, which does not cancel for u < 0."""
    c = 2 * math.sqrt(2 / math.pi)
    return x * tile.sigmoid(x * (c + c * 0.044715 * (x * x)))


def gelu_erf(x: tile.Tile) -> tile.Tile:
    return 0.5 * x * (1 + tile.erf(x * math.sqrt(0.5)))


BY_NAME: dict[str, Activation] = {each.__name__: each for each in (relu, silu, gelu, gelu_erf)}
