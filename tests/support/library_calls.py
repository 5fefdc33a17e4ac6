"""A call of each kind of host function, as a model makes it, for any number of rows."""

import tiledsl as tile
from tiledsl import kernels as K

WIDTH, HEADS, DEPTH = 4096, 8, 128


def calls(rows, new):
    """For each name, the function and its arguments. `new(shape, dtype)` makes an array."""

    def floats(*shape):
        return new(shape, tile.bf16)

    def x():
        return floats(rows, WIDTH)

    def heads():
        return floats(1, HEADS, rows, DEPTH)

    def indices(*shape):
        return new(shape, tile.i32)

    def lse():
        return new((1, HEADS, rows), tile.f32)

    weight, pages = floats(WIDTH), floats(64, HEADS, 64, DEPTH)
    return {
        "add": lambda: (K.add, x(), x()),
        "add, broadcast": lambda: (K.add, x(), weight),
        "mul_backward": lambda: (K.mul_backward, x(), x(), weight),
        "clip": lambda: (K.clip, x(), -1 / rows, rows),
        "swiglu": lambda: (K.swiglu, x(), x()),
        "dropout": lambda: (K.dropout, x(), 1 / (rows + 1), rows),
        "transpose": lambda: (K.transpose, x()),
        "softmax": lambda: (K.softmax, x()),
        "rms_norm": lambda: (K.rms_norm, x(), weight),
        "rms_norm_backward": lambda: (K.rms_norm_backward, x(), x(), weight),
        "layer_norm": lambda: (K.layer_norm, x(), weight, weight),
        "sum": lambda: (K.sum, x(), 0),
        "cumsum": lambda: (K.cumsum, x(), 1),
        "topk": lambda: (K.topk, x(), 8),
        "embedding": lambda: (K.embedding, floats(512, WIDTH), indices(rows)),
        "cross_entropy": lambda: (K.cross_entropy, x(), indices(rows)),
        "add_rms_norm": lambda: (K.add_rms_norm, x(), x(), weight),
        "gated_linear": lambda: (K.gated_linear, x(), *[floats(WIDTH, WIDTH)] * 2),
        "rope_qk": lambda: (
            K.rope_qk,
            *(floats(1, rows, each, DEPTH) for each in (HEADS, 2)),
            *[floats(rows, DEPTH // 2)] * 2,
        ),
        "rope": lambda: (K.rope, heads(), rows + 1),
        "matmul": lambda: (K.matmul, x(), floats(WIDTH, WIDTH)),
        "grouped_matmul": lambda: (K.grouped_matmul, x(), floats(4, WIDTH, 256), indices(5)),
        "int4_matmul": lambda: (K.int4_matmul, x(), indices(WIDTH, WIDTH // 8), floats(WIDTH, 32)),
        "attention": lambda: (K.attention, heads(), heads(), heads(), True),
        "attention_backward": lambda: (K.attention_backward, *(heads() for _ in range(5)), lse()),
        "varlen_attention": lambda: (
            K.varlen_attention,
            *(floats(rows, HEADS, DEPTH) for _ in range(3)),
            *(indices(5), True),
        ),
        "paged_attention": lambda: (
            K.paged_attention,
            *(floats(rows, HEADS, DEPTH), pages, pages, indices(rows, 16), indices(rows)),
        ),
    }


NAMES = list(calls(1, tile.spec))
