"""Turing's shapes of mma.sync, with fragments placed as the PTX manual's formulas say."""

import numpy as np
import pytest
from support.sim_harness import run

LANES = np.arange(32)[:, None]
GROUP, MEMBER = LANES >> 2, LANES % 4


def multiply(instruction, left, right, total):
    """Each array has a row of elements for every lane. Gives the accumulator's rows."""
    arrays = [np.ascontiguousarray(a).view(np.uint32).T.copy() for a in (left, right, total)]
    names = [[f"%r{4 * n + i}" for i in range(len(array))] for n, array in enumerate(arrays)]
    a, b, c = ("{" + ", ".join(each) + "}" for each in names)
    loads = [
        f"ld.global.b32 {name}, [%w{n}+{128 * i}];"
        for n, each in enumerate(names)
        for i, name in enumerate(each)
    ]
    stores = [f"st.global.b32 [%w2+{128 * i}], {name};" for i, name in enumerate(names[2])]
    product = f"mma.sync.aligned.{instruction} {c}, {a}, {b}, {c};"
    run(" ".join([*loads, product, *stores]), *arrays, threads=32)
    return arrays[2].view(total.dtype).T


def test_m16n8k8():
    rng, i = np.random.default_rng(0), np.arange(4)
    a, b = (rng.integers(-9, 9, shape).astype(np.float16) for shape in ((16, 8), (8, 8)))
    c = rng.integers(-9, 9, (16, 8)).astype(np.float32)
    held = GROUP + 8 * (i // 2), 2 * MEMBER + i % 2
    out = multiply(
        "m16n8k8.row.col.f32.f16.f16.f32", a[held], b[2 * MEMBER + i[:2], GROUP], c[held]
    )
    np.testing.assert_array_equal(out, (a.astype(np.float32) @ b + c)[held])


@pytest.mark.parametrize(("name", "dtype"), [("s8", np.int8), ("u8", np.uint8)])
def test_m8n8k16(name, dtype):
    rng, i = np.random.default_rng(0), np.arange(4)
    a, b = (rng.integers(0, 256, shape).astype(dtype) for shape in ((8, 16), (16, 8)))
    c, held = rng.integers(-9, 9, (8, 8), np.int32), (GROUP, 2 * MEMBER + i[:2])
    factors = a[GROUP, 4 * MEMBER + i], b[4 * MEMBER + i, GROUP]
    out = multiply(f"m8n8k16.row.col.s32.{name}.{name}.s32", *factors, c[held])
    np.testing.assert_array_equal(out, (a.astype(np.int32) @ b + c)[held])
