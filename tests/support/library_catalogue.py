"""Every kernel that the library adds to `catalogue`, on pieces small enough to read the PTX of."""

import functools

from tiledsl.kernels._device.scores import Options

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.kernels import _flash_backward, _flash_unordered, _paged

activations, objective = K._device.activations, K._device.objective
X = tile.spec(1024, tile.f32)
OUT = X.partition((32,))
ROWS, VECTOR = tile.spec((8, 32), tile.f32), tile.spec(32, tile.f32)
ROW, LONG_ROW = ROWS.partition((1, 32)), ROWS.partition((1, None))
COLUMN, TARGETS = tile.spec((8, 1), tile.f32), tile.spec((8, 1), tile.i64)
CELL = COLUMN.partition((1, 1))
BATCH = tile.spec((8, 768), tile.f32)
SQUARES, HEADS = tile.spec((8, 64, 64), tile.f16), tile.spec((2, 2, 64, 16), tile.f16)
SQUARE, SUMS = tile.spec((64, 64), tile.f32), tile.spec((2, 2, 64), tile.f32)
HEAD, PER_QUERY = HEADS.partition((1, 1, 16, 16)), SUMS.partition((1, 1, 16))
SUMMED, NOTES = tile.spec(HEADS.shape, tile.f32), tile.spec((2, *SUMS.shape), tile.f32)
HALVES, SCALES = tile.spec((64, 64), tile.f16), tile.spec((64, 4), tile.f16)
INDICES, WORDS = tile.spec(9, tile.i32), tile.spec((64, 8), tile.i32)
TOKENS, PARTS = tile.spec((64, 32, 16), tile.f16), tile.spec((2, 64, 32, 16), tile.f32)
TILE, TILES = HALVES.partition((16, 16)), tile.spec((64, 4), tile.f32)
LABELS, PARTIALS = tile.spec((64, 1), tile.i64), [TILES.partition((16, 1))] * 3
SCALAR = tile.spec((), tile.f32)
EVERY_OPTION = objective.Options(30.0, VECTOR, objective.Smoothing(0.1, 32.0), 1e-4, 8.0)
PAIRS, POWERS = tile.spec((64, 32), tile.f4e2m1), tile.spec((64, 2), tile.f8e8m0)
CAUSAL = 0.25, True, 0, 16


def each(module, names, *arguments):
    return {name: (getattr(module, name), *arguments) for name in names.split()}


CASES = {
    **each(K.elementwise, "mul sub div pow fmod minimum maximum mean2 sum2", OUT, X, X),
    **each(K.elementwise, "equal greater greater_equal less less_equal", OUT, X, X),
    **each(K.elementwise, "where", OUT, X, X, X),
    **each(K.elementwise, "clip", OUT, X, -1.0, 1.0),
    **each(K.elementwise, "clip_by_arrays", OUT, X, X, X),
    **each(K.gradients, "mul_backward div_backward pow_backward", OUT, OUT, X, X, X),
    **each(K.gradients, "minimum_backward maximum_backward", OUT, OUT, X, X, X),
    **each(K.gradients, "sub_backward sum2_backward mean2_backward", OUT, OUT, X),
    **each(K.gradients, "where_backward", OUT, OUT, X, X),
    **each(K.gradients, "clip_backward", OUT, X, X, -1.0, 1.0),
    **each(K.movement, "copy", OUT, X),
    **each(K.movement, "fill fill_integer", OUT, 1),
    "sum": (K.reductions.sum[8, 1], tile.spec((1, 32), tile.f32), ROWS, (1, 32), (0,)),
    **each(K.reductions, "partial_sums", tile.spec(4, tile.f32).partition((1,)), X, 0, 32, 8),
    **each(K.reductions, "cumsum", X.partition((None,)), X, None, 0, 32),
    **each(K.transformer, "residual_add elementwise_mul fused_swiglu", OUT, X, X),
    **each(
        K.transformer, "batched_residual_add batched_swiglu", BATCH.partition((1, 32)), BATCH, BATCH
    ),
    **each(K.transformer, "silu gelu", OUT, X),
    **each(K.transformer, "scale", OUT, X, 2.0),
    **each(K.transformer, "batched_scale", BATCH.partition((1, 32)), BATCH, 2.0),
    **each(K.transformer, "rope", ROW, ROWS),
    **each(
        K.transformer,
        "rope_qk",
        *((HEADS.partition((1, 1, 64, 16)),), (HEADS,), *[tile.spec((1, 2, 8), tile.f32)] * 2, 8),
    ),
    **each(K.movement, "transpose", SQUARE.partition((8, 8)), SQUARE),
    **each(K.movement, "batched_transpose", SQUARES.partition((1, 8, 8)), SQUARES),
    **each(
        K.products,
        "fused_gemm",
        *(SQUARES.partition((1, 16, 16)), SQUARES, SQUARES, None, tile.spec(64, tile.f32)),
        *(tile.abs, False, 16),
    ),
    **each(K.products, "partial_gemm", SQUARES.partition((1, 16, 16)), HALVES, HALVES, False, 16),
    **each(K.products, "merge_products", ROW, tile.spec((2, 8, 32), tile.f32), None, VECTOR),
    **each(K.products, "grouped_gemm", HALVES.partition((16, 16), INDICES), HALVES, SQUARES, 16),
    "quantize": (K.scaled.quantize, PAIRS.partition((1, 16)), POWERS.partition((1, 1)), HALVES),
    "scaled_gemm": (K.scaled.scaled_gemm[2, 4, 4], HALVES, *(PAIRS, POWERS) * 2, (16, 16, 32)),
    "int4_gemm": (
        K.products.int4_gemm[2, 4, 4],
        HALVES,
        HALVES,
        WORDS,
        SCALES,
        None,
        16,
        (16,) * 3,
    ),
    "varlen_attention": (
        K.flash.varlen_attention,
        *(TOKENS.partition((16, 1, 16), INDICES), None),
        *[TOKENS] * 3,
        *(INDICES, 0.25, True, 16, Options()),
    ),
    "find_padding": (
        K.flash.find_padding,
        *(
            LONG_ROW,
            tile.spec((8, 2), tile.i32).partition((1, 2)),
            tile.spec((8, 32), tile.bool),
            32,
        ),
    ),
    **each(
        _paged,
        "paged_attention gathered_attention",
        *(PARTS.partition((1, 1, 16, 16)), None, TOKENS, HEADS, HEADS, WORDS, INDICES),
        *(0.25, 16, HEADS.shape[2], Options()),
    ),
    **each(_paged, "merge_attention", TOKENS.partition((1, 1, 16)), PARTS, SUMS, 2),
    **each(K.flash, "attention", HEAD, PER_QUERY, *[HEADS] * 3, *CAUSAL),
    **each(
        _flash_backward, "attention_query_backward", HEAD, PER_QUERY, *[HEADS] * 5, SUMS, *CAUSAL
    ),
    **each(
        _flash_backward, "attention_key_backward", HEAD, HEAD, *[HEADS] * 4, SUMS, SUMS, *CAUSAL
    ),
    **each(
        _flash_unordered,
        "prepare_queries",
        SUMMED.partition((1, 1, 16, 16)),
        NOTES,
        HEADS,
        HEADS,
        SUMS,
    ),
    **each(
        _flash_unordered, "attention_backward", HEAD, HEAD, SUMMED, *[HEADS] * 4, NOTES, 0.25, 16
    ),
    **each(K.normalization, "fused_residual_rmsnorm rms_norm", ROW, ROWS, ROWS, VECTOR),
    **each(K.normalization, "layer_norm", ROW, ROWS, VECTOR, VECTOR),
    **each(K.normalization, "long_layer_norm_backward", ROW, (CELL,) * 3, ROWS, ROWS, VECTOR),
    "long_layer_norm_sums": (
        K.normalization.long_layer_norm_sums[8, 1],
        *(VECTOR, VECTOR, (COLUMN,) * 3, ROWS, ROWS, (1, 32)),
    ),
    **each(K.normalization, "online_softmax", LONG_ROW, ROWS, 32),
    **each(K.normalization, "softmax_backward", ROW, ROWS, ROWS),
    **each(K.losses, "cross_entropy", CELL, ROWS, TARGETS, -100, 32),
    **each(K.losses, "cross_entropy_backward", LONG_ROW, COLUMN, ROWS, TARGETS, -100, 32),
    "counted_weight": (
        K.losses.counted_weight[1],
        *(SCALAR, TARGETS, -100, 8, objective.PLAIN),
    ),
    **each(
        K.losses,
        "linear_logits",
        *(K.losses.Partials(*PARTIALS), TILE, HALVES, HALVES, None, LABELS),
        *(objective.PLAIN, (16, 16, 16)),
    ),
    **each(K.losses, "merge_logits", *[CELL] * 3, (ROWS,) * 4, TARGETS, 32, -100, EVERY_OPTION, 32),
    **each(K.losses, "lowered_backward", ROW, *[COLUMN] * 4, TARGETS, -100, EVERY_OPTION),
    "exponentials_backward": (
        K.losses.exponentials_backward[1, 1],
        *(ROWS, COLUMN, (COLUMN,) * 3, COLUMN, COLUMN, TARGETS, -100, objective.PLAIN, (8, 1, 32)),
    ),
    **each(K.gated, "gated_gemm", TILE, (), *[HALVES] * 3, activations.silu, 16),
    **each(
        K.gated,
        "gate_backward",
        *(TILE, TILE, None, *[HALVES] * 4, activations.relu, activations.relu_slope, 16),
    ),
    **each(K.gated, "summed_gemm", TILE, (HALVES,) * 2, (HALVES,) * 2, 16),
    "adamw": (
        K.optimizers.adamw[1, 1],
        *(*[[X]] * 4, None, [SCALAR], K.optimizers.Adam(0.1, 0.9, 0.99, 0.1, 0.1, False), 32),
    ),
    "count_steps": (K.optimizers.count_steps[1], [SCALAR]),
    **each(K.selection, "embedding", ROW, ROWS, tile.spec(8, tile.i64)),
    **each(K.selection, "dropout", OUT, X, 0.1, 0),
    **each(K.selection, "topk", CELL, TARGETS.partition((1, 1)), ROWS, None, 32),
    **each(K.selection, "run_maxima", CELL, ROWS, 32),
    **each(K.selection, "topk_of_runs", CELL, TARGETS.partition((1, 1)), ROWS, COLUMN, 2, 16),
}


@functools.cache
def compiled(name):
    kernel, *arguments = CASES[name]
    return kernel.compile(*arguments, target="sm_89")
