"""Activation functions of a tile in f32, for kernels of their own and for a product's last step."""

import math
from collections.abc import Callable
from typing import TypeAlias

import tiledsl as tile

Activation: TypeAlias = Callable[[tile.Tile], tile.Tile]


def relu(x: tile.Tile) -> tile.Tile:
    return tile.maximum(x, 0)


def silu(x: tile.Tile) -> tile.Tile:
    return x / (1 + tile.exp(-x))


def gelu(x: tile.Tile) -> tile.Tile:
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return x * tile.sigmoid(2 * u)  # (1 + tanh(u)) / 2, which would cancel for u < 0


def gelu_erf(x: tile.Tile) -> tile.Tile:
    return 0.5 * x * (1 + tile.erf(x * math.sqrt(0.5)))


BY_NAME: dict[str, Activation] = {each.__name__: each for each in (relu, silu, gelu, gelu_erf)}
