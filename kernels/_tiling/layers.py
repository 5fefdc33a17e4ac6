"""Default tiles of the products that are fused with parts of a model."""

import tiledsl as tile

from .._private import maximum
from .configs import Config, for_matmul
from .pieces import Shape

MOST_ROUNDINGS = 4
"""The weight's gradient adds up so many chunks of logits in bf16. More get an array of f32."""
_LOGIT_BYTES = 1 << 29
_LEAST_CHUNK = 2048
"""Each chunk reads and writes the weight's gradient. With fewer rows, that outlasts its product."""


def for_epilogue(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """An epilogue needs the whole sum, so the depth is not split, as that of a batch is not."""
    return for_matmul((1, *shape), depth, dtype)


def for_gated(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """Two accumulators share the registers of one."""
    config = for_epilogue((shape[0], 2 * shape[1]), depth, dtype)
    return config._replace(piece=(config.piece[0], max(config.piece[1] // 2, 1)))


def for_gate_backward(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """The epilogue loads two tiles, which wait in shared memory."""
    config = for_epilogue(shape, depth, dtype)
    return config._replace(piece=(config.piece[0], min(config.piece[1], 128)))


def for_two_products(shape: Shape, depth: int, dtype: tile.DType) -> Config:
    """A trip loads two pairs of factors."""
    config = for_epilogue(shape, 2 * depth, dtype)
    return config._replace(step=config.step // 2)


def logit_rows(shape: Shape, depth: int, dtype: tile.DType) -> int:
    """How many rows of logits of `shape` to hold at once."""
    rows, classes = shape
    usual = maximum(_LOGIT_BYTES // (classes * dtype.itemsize) // _LEAST_CHUNK, 1) * _LEAST_CHUNK
    # Longer chunks can spare the weight's gradient an array of f32, as large as `2 * depth` rows.
    longer: int = tile.cdiv(rows, MOST_ROUNDINGS * 256) * 256
    return longer if dtype is tile.bf16 and usual < longer <= usual + 2 * depth else usual
