"""The kernels whose generated code is kept in snapshots, and assembled for every target."""

import functools
import hashlib

import core_operations as core

import tiledsl as tile
from support import example
from tiledsl.inspection.ptx import without_line_info
from tiledsl.kernels import elementwise, movement, normalization, products


def f32(*shape):
    return tile.spec(shape, tile.f32)


def bf16(*shape):
    return tile.spec(shape, tile.bf16)


def whole(array):
    return array.partition(array.shape)


ROWS, SQUARE, HEADS = bf16(32768, 4096), bf16(4096, 4096), bf16(4, 32, 4096, 128)
CASES = {
    "core_reduce_sum": (core.reduce_sum, whole(f32(1)), f32(128)),
    "core_reduce_max": (core.reduce_max, whole(f32(1)), f32(128)),
    "core_scan": (core.scan_in_place, whole(f32(128))),
    "core_reduce_onto": (core.reduce_onto, whole(f32(128)), whole(f32(1))),
    "core_cat": (core.cat, whole(f32(128)), f32(64), f32(64)),
    "core_broadcast": (core.broadcast, whole(f32(128)), f32(128)),
    "core_iota": (core.iota, whole(tile.spec(128, tile.i32))),
    "core_permute": (core.permute, whole(f32(16, 8)), f32(8, 16)),
    "tutorial1_hello": (example("01_hello_world").hello[2, 2, 1],),
    "tutorial2_add": (
        example("02_vector_add").add,
        f32(32, 32).partition((4, 4)),
        *[f32(32, 32)] * 2,
    ),
    "tutorial3_saxpy": (example("03_saxpy").saxpy, f32(4, 8).partition((2, 2)), 2.0, f32(4, 8)),
    "tutorial4_gemm": (
        example("04_gemm").gemm,
        f32(64, 64).partition((16, 16)),
        *[f32(64, 64)] * 2,
        8,
    ),
    "tutorial5_softmax": (example("05_softmax").softmax, f32(4, 8).partition((2, 8)), f32(4, 8)),
    "tutorial6_attention": (
        example("06_attention").attention,
        f32(2, 32, 16).partition((1, 16, 16)),
        *[f32(1, 2, 32, 16)] * 3,
        0.25,
        16,
    ),
    "tutorial8_gemm": (
        example("08_mlp").gemm,
        f32(16, 16).partition((4, 4)),
        *[f32(16, 16)] * 2,
        4,
    ),
    "tutorial8_matvec": (
        example("08_mlp").matvec,
        f32(16).partition((4,)),
        f32(16, 16),
        f32(16, 1),
        4,
    ),
    "tutorial8_relu": (example("08_mlp").relu, f32(16).partition((4,))),
    "add": (elementwise.add, f32(1 << 27).partition((1024,)), *[f32(1 << 27)] * 2),
    "transpose": (movement.transpose, SQUARE.partition((64, 64)), SQUARE),
    "softmax": (normalization.softmax, ROWS.partition((1, 4096)), ROWS),
    "residual_rmsnorm": (
        normalization.fused_residual_rmsnorm,
        ROWS.partition((1, 4096)),
        ROWS,
        ROWS,
        bf16(4096),
    ),
    "gemm": (products.gemm, SQUARE.partition((128, 256)), SQUARE, SQUARE),
    "gemm_ragged": (
        products.gemm,
        bf16(4000, 5000).partition((128, 256)),
        bf16(4000, 3000),
        bf16(3000, 5000),
    ),
    "attention": (products.flash_attention, HEADS.partition((1, 1, 128, 128)), *[HEADS] * 3, 0.1),
}


@functools.cache
def compiled(name, target="sm_90a"):
    kernel, *arguments = CASES[name]
    return kernel.compile(*arguments, target=target)


def digest():
    """Of every stage of every kernel."""
    stages = [
        (c.source, c.ir, c.scheduled_ir, without_line_info(c.ptx)) for c in map(compiled, CASES)
    ]
    return hashlib.sha256(repr(stages).encode()).hexdigest()
