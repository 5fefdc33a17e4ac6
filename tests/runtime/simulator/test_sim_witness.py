"""Triton's PTX for Blackwell, which has run on such cards, must be right here and cause no report.

TILEDSL_BLACKWELL=all runs the wider set.
"""

import re
import struct

import ml_dtypes
import numpy as np
import pytest
from support import whole
from support.blackwell import IS_WIDE, cases
from support.sim_harness import SCHEDULES, address_of

from tiledsl.runtime.simulator import Buffer, Program, encode_tensor_map

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("support.triton_kernels")

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
}
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


@pytest.fixture(autouse=True)
def triton_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")


def matrix(shape, name, seed):
    """Small integers, whose products and sums are exact."""
    return whole(shape, limit=3, seed=seed).astype(DTYPES[name])


def run(kernel, arguments, constants, uses, capability=100, boxes=None, **options):
    """Yields the first argument after a run in each schedule. `boxes` makes arrays tensor maps."""
    types, names = [], kernel.arg_names
    for number, value in enumerate(arguments):
        name = "i32" if isinstance(value, int) else NAMES[value.dtype]
        if boxes and number < len(boxes):
            types.append(f"tensordesc<{name}[{boxes[number][0]},{boxes[number][1]}]>")
        else:
            types.append(name if isinstance(value, int) else f"*{name}")
    aligned = [n for n, t in enumerate(types) if "*" in t or (t == "i32" and not arguments[n] % 16)]
    is_gluon = kernel.is_gluon()
    source = (triton.experimental.gluon.GluonASTSource if is_gluon else triton.compiler.ASTSource)(
        kernel,
        dict(zip(names, types + ["constexpr"] * len(constants), strict=True)),
        dict(zip(names[len(types) :], constants)),
        {(number,): [["tt.divisibility", 16]] for number in aligned},
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options=options)
    ptx, about = compiled.asm["ptx"], compiled.metadata
    assert not [instruction for instruction in uses.split() if instruction not in ptx]

    parameters = []
    for number, value in enumerate(arguments):
        if not types[number].startswith("tensordesc"):
            word = value if isinstance(value, int) else address_of(number)
            parameters.append(struct.pack("<Q", word))
            continue
        details = about.tensordesc_meta[number]
        place = address_of(number), value.itemsize, value.shape[::-1], value.strides[:1]
        swizzle = (0, 32, 64, 128)[details["swizzle"]]
        parameters.append(encode_tensor_map(*place, details["block_size"][::-1], swizzle))
        parameters += [struct.pack("<Q", n) for n in (*value.shape, value.shape[1], 1)]
    if boxes:
        # TMA overwrites the word that tcgen05.alloc wrote, with no proxy fence between the two.
        ptx = re.sub(r"tcgen05\.relinquish[^;]*;", r"\g<0> fence.proxy.async;", ptx)
    # Triton orders tensor memory by barriers alone.
    program = Program(ptx, needs_tcgen05_fences=False)
    for schedule in SCHEDULES if IS_WIDE else SCHEDULES[:2]:
        arguments[0].view(np.uint8)[:] = 0xFF
        program.launch(
            grid=(1, 1, 1),
            threads=32 * about.num_warps,
            shared_bytes=about.shared,
            parameters=[*parameters, bytes(8), bytes(8)],  # It has two workspaces.
            buffers=[
                Buffer(names[n], address_of(n), value.reshape(-1).view(np.uint8), writable=n == 0)
                for n, value in enumerate(arguments)
                if not isinstance(value, int)
            ],
            schedule=schedule,
        )
        yield arguments[0]


ORDERS = ["nn", "nt", "tn", "tt"]


@cases(
    "capability, dtype, total, shape, order, warps, uses",
    [
        (100, "bf16", "fp32", (128, 64, 32), "tn", 4, "kind::f16"),
        (100, "fp8e4nv", "fp32", (64, 32, 64), "nt", 4, "kind::f8f6f4"),
        (120, "fp8e5", "fp32", (32, 32, 64), "nt", 4, "f32.e5m2.e5m2"),
    ],
    [
        *(
            (100, dtype, total, (*sides, k), order, warps, f"kind::{kind}")
            for dtype, total, k, kind in [
                ("fp16", "fp32", 64, "f16"),
                ("bf16", "fp32", 16, "f16"),
                ("fp16", "fp16", 32, "f16"),
                ("fp32", "fp32", 32, "tf32"),
                ("fp8e4nv", "fp32", 128, "f8f6f4"),
                ("fp8e5", "fp32", 32, "f8f6f4"),
                ("i8", "i32", 64, "i8"),
            ]
            for order, sides, warps in zip(
                ORDERS * 2,
                [(128, 256), (64, 64), (256, 32), (64, 128), (64, 16), (128, 128), (128, 64)],
                [8, 4, 8, 8, 4, 4, 4],
            )
        ),
        *(
            (120, dtype, total, (64, 64, 64), order, 4, "mma.sync")
            for dtype, total in [("bf16", "fp32"), ("fp8e4nv", "fp32"), ("i8", "i32")]
            for order in ORDERS
        ),
    ],
)
def test_gemm(capability, dtype, total, shape, order, warps, uses):
    (m, n, step), flips = shape, [letter == "t" for letter in order]
    x, y = matrix((m, 5 * step), dtype, 0), matrix((5 * step, n), dtype, 1)
    stored = [np.ascontiguousarray(a.T if flip else a) for a, flip in zip((x, y), flips)]
    arguments = [np.zeros((m, n), DTYPES[total]), *stored, 5 * step]
    for z in run(kernels.gemm, arguments, [*shape, *flips], uses, capability, num_warps=warps):
        np.testing.assert_array_equal(z, x.astype(float) @ y.astype(float))


@cases(
    "capability, dtype, columns, specialises, flips",
    [(100, "fp16", 64, True, False)],
    [
        (100, "bf16", 128, True, True),
        (100, "fp8e4nv", 128, True, True),
        (100, "fp16", 256, False, False),
        (100, "fp8e5", 64, False, False),
        (120, "fp16", 64, False, False),
        (120, "fp8e4nv", 64, False, True),
    ],
)
def test_persistent_gemm_by_tma(capability, dtype, columns, specialises, flips):
    x, y = matrix((384, 256), dtype, 0), matrix((256, columns), dtype, 1)
    arguments = [np.zeros((384, columns), np.float16), x, y.T.copy() if flips else y, 256, 3]
    boxes = [(128, columns), (128, 64), (columns, 64) if flips else (64, columns)]
    uses = (
        "cp.async.bulk.tensor" + " tcgen05.mma" * (capability == 100) + " setmaxnreg" * specialises
    )
    for z in run(kernels.described_gemm, arguments, [specialises, flips], uses, capability, boxes):
        np.testing.assert_array_equal(z, x.astype(float) @ y.astype(float))


@cases(
    "capability, shape, warps",
    [(100, (64, 64, 32), 4)],
    [(100, (128, 128, 64), 4), (100, (128, 64, 128), 8), (120, (64, 64, 64), 4)],
)
def test_attention(capability, shape, warps):
    rows, step, depth = shape
    q, k, v = (matrix((n, depth), "fp16", n + i) / 4 for i, n in enumerate([rows, *[4 * step] * 2]))
    weights = np.exp2(q.astype(float) @ k.T.astype(float))
    arguments = [np.zeros(q.shape, np.float32), q, k, v, len(k)]
    uses = "tcgen05.mma" if capability == 100 else "mma.sync"
    for z in run(kernels.attention, arguments, shape, uses, capability, num_warps=warps):
        np.testing.assert_allclose(z, weights @ v / weights.sum(1, keepdims=True), atol=5e-4)


def scaled_factor(rows, k, name, group, seed):
    """Its bytes, its scales, and its values."""
    element = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": DTYPES["fp8e4nv"], "e5m2": DTYPES["fp8e5"]}
    values = (whole((rows, k), limit=8, seed=seed) / 2).astype(element[name])
    data = values.view(np.uint8)
    data = data[:, ::2] | data[:, 1::2] << 4 if name == "e2m1" else data
    powers = whole((rows, k // group), limit=2, seed=seed + 1).astype(int)
    scales = (
        (powers + 127).astype(np.uint8) if group == 32 else (powers + 3).astype(element["e4m3"])
    )
    exact = values.astype(float) * (2.0**powers if group == 32 else powers + 3).repeat(group, 1)
    return data, scales, exact


@cases(
    "capability, sides, left, right, group, uses",
    [
        (100, (128, 128), "e2m1", "e2m1", 16, "kind::mxf4nvf4"),
        (120, (32, 32), "e2m1", "e2m1", 32, "scale_vec::2X"),
    ],
    [
        (100, (128, 128), "e4m3", "e5m2", 32, "kind::mxf8f6f4"),
        (100, (128, 256), "e4m3", "e4m3", 32, "kind::mxf8f6f4"),
        (100, (128, 128), "e4m3", "e2m1", 32, "kind::mxf8f6f4"),
        (100, (128, 64), "e2m1", "e2m1", 32, "kind::mxf4."),
        (100, (128, 256), "e2m1", "e2m1", 32, "kind::mxf4."),
        (120, (64, 32), "e4m3", "e5m2", 32, "scale_vec::1X"),
        (120, (32, 64), "e2m1", "e2m1", 16, "scale_vec::4X"),
    ],
)
def test_scaled_gemm(capability, sides, left, right, group, uses):
    *x, exact_x = scaled_factor(sides[0], 512, left, group, 0)
    *y, exact_y = scaled_factor(sides[1], 512, right, group, 2)
    constants = [512, *sides, left, right, group]
    arguments = [np.zeros(sides, np.float32), *x, *y]
    for z in run(kernels.scaled_gemm, arguments, constants, uses, capability):
        np.testing.assert_array_equal(z, exact_x @ exact_y.T)


@cases(
    "dtype, stored, loaded",
    [("fp32", "16x128b", "32x32b"), ("fp32", "32x32b", "16x256b")],
    [
        ("fp32", "16x256b", "32x32b"),
        ("fp32", "32x32b", "16x64b"),
        ("fp32", "16x64b", "16x128b"),
        ("fp16", "16x128b", "32x32b"),
        ("fp16", "32x32b", "16x256b"),
    ],
)
def test_shapes_of_loads_and_stores(dtype, stored, loaded):
    x = np.arange(128 * 32).reshape(128, 32).astype(DTYPES[dtype])
    uses = f"st.sync.aligned.{stored} ld.sync.aligned.{loaded}"
    for z in run(kernels.round_trip, [np.zeros_like(x), x], [stored, loaded], uses):
        np.testing.assert_array_equal(z, x)


@cases("swizzle", [128], [32, 64])
def test_copy_from_shared_memory(swizzle):
    x = np.arange(128 * 32, dtype=np.float32).reshape(128, 32)
    for z in run(kernels.copy, [np.zeros_like(x), x], [swizzle], "tcgen05.cp"):
        np.testing.assert_array_equal(z, x)


def test_scales_that_are_copied():
    (*x, exact_x), (*y, exact_y) = (scaled_factor(128, 128, "e4m3", 32, n) for n in (0, 2))
    for z in run(kernels.copied_scales, [np.zeros((128, 128), np.float32), *x, *y], [], "warpx4"):
        np.testing.assert_array_equal(z, exact_x @ exact_y.T)
