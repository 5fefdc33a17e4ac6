"""`tile.mma_scaled`, by conversion and by Blackwell's instructions, and its dtypes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.blackwell import block_scaled, cases

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.emit import fragments
from tiledsl.codegen.targets import UNTRIED_TARGETS

FORMATS = ["mxfp8", "mxfp8e5m2", "mxfp4", "nvfp4"]


@tile.entry
def gemm(
    z: tile.Out,
    x: tile.Tensor,
    x_scales: tile.Tensor | None,
    y: tile.Tensor,
    y_scales: tile.Tensor,
    steps: tile.Const[tuple[int, ...]],
):
    """`steps` has what a trip takes of each array's rows."""
    acc, (i, j) = tile.zeros(z.shape), (tile.block_id(0), tile.block_id(1))

    def part(array, side, step, k):
        return array.partition((z.shape[side], step)).load(((i, j)[side], k))

    for k in range(tile.cdiv(y.shape[1], steps[2])):
        of_rows = None if x_scales is None else part(x_scales, 0, steps[1], k)
        right, of_columns = part(y, 1, steps[2], k).T, part(y_scales, 1, steps[3], k).T
        acc = tile.mma_scaled(part(x, 0, steps[0], k), of_rows, right, of_columns, acc)
    z.store(acc)


def multiplied(left, right, piece, step=128, k=384, order="C", **options):
    """Checks the result, and gives the PTX."""
    shape = 3 * piece[0] - 8, piece[1] - 8
    *x, exact_x = block_scaled(shape[0], k, left, seed=0)
    *y, exact_y = block_scaled(shape[1], k, right, seed=2)
    arrays = [None if a is None else np.asarray(a, order=order) for a in (*x, *y)]
    steps = tuple(0 if a is None else a.shape[1] * step // k for a in arrays)
    kernel, arguments = (
        gemm.options(**options),
        (tile.partition(poison(shape), piece), *arrays, steps),
    )
    assert_equal(kernel(*arguments), exact_x @ exact_y.T)
    return lambda: kernel.compile(*arguments)


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
@cases(
    "left, right",
    [("bf16", "mxfp4"), ("nvfp4", "mxfp8")],
    [(name, name) for name in FORMATS],
)
def test_every_device_gives_the_exact_product(device, left, right):
    multiplied(left, right, (32, 32), 64, k=160)


def test_packed_values_are_read_from_their_buffer_by_the_threads_that_convert_them():
    weights = tile.spec((1024, 512), tile.f4e2m1), tile.spec((1024, 32), tile.f8e8m0)
    arguments = tile.spec((16, 1024), tile.bf16), None, *weights
    report = tile.precompile(K.scaled_matmul, [arguments], target="sm_90a")[0].explain()
    assert "load f4e2m1[32, 128]" in report and "relayout f4e2m1" not in report


@cases(
    "target, name, piece, details",
    [("sm_100a", "nvfp4", (128, 32), {"k": 256}), ("sm_120a", "mxfp4", (32, 32), {"k": 256})],
    list(
        itertools.product(
            UNTRIED_TARGETS,
            FORMATS,
            [(128, 128), (128, 48), (256, 64), (128, 288)],
            [{}, {"step": 256, "k": 416, "num_warps": 12}, {"order": "F"}],
        )
    ),
)
def test_blackwell_multiplies_them_as_they_are(monkeypatch, target, name, piece, details):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", target)
    compiled = multiplied(name, name, piece, **details)()
    assert "block_scale" in compiled.ptx or compiled._launch_info.is_piecewise
    assert compiled.cubin


@pytest.mark.parametrize("target", UNTRIED_TARGETS)
def test_a_negative_scale_does_not_lose_its_sign_in_silence(monkeypatch, target):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", target)
    (*x, left), (*y, right) = block_scaled(128, 64, "nvfp4", 0), block_scaled(16, 64, "nvfp4", 2)
    x[1][5, 3], y[1][9, 0], expected = -2, -1, left @ right.T
    expected[5] = expected[:, 9] = np.nan
    arguments = tile.partition(np.zeros((128, 16), np.float32), (128, 16)), *x, *y, (32, 4, 32, 4)
    np.testing.assert_array_equal(gemm(*arguments), expected)

    monkeypatch.setattr(fragments, "_unsigned", lambda writer, scales: scales)
    monkeypatch.setenv("TILEDSL_CACHE", "off")
    with pytest.raises(tile.TileError, match="ue4m3 has its top bit set"):
        gemm.options(stages=1)(*arguments)


def test_a_gradient_reaches_only_a_factor_with_no_scales(cpu):
    (x, _, _), (*y, exact) = block_scaled(16, 64, "bf16", 0), block_scaled(16, 64, "mxfp4", 2)
    arguments = tile.partition(poison((16, 16)), (16, 16)), x, None, *y, (32, 0, 16, 1)
    (dx,) = tile.vjp(gemm, "x")(*arguments)[1](np.eye(16, dtype=np.float32))
    assert_equal(dx, exact)
    with pytest.raises(tile.CompileError, match="cannot differentiate a block-scaled factor"):
        tile.vjp(gemm, "y_scales")(*arguments)


@cases(
    "left, piece, details",
    [],
    [
        ("mxfp8", (128, 32), {}),
        ("mxfp4", (64, 32), {}),
        ("mxfp4", (128, 32), {"step": 64}),
        ("mxfp4", (128, 32), {"precise": True}),
    ],
)
def test_what_tcgen05_cannot_take_is_converted(monkeypatch, left, piece, details):
    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    monkeypatch.setenv("TILEDSL_TARGET", "sm_100a")
    assert "kind::f16" in multiplied(left, "mxfp4", piece, **details)().ptx


@tile.entry
def dequantises(z: tile.Out, x: tile.Tensor, scales: tile.Tensor):
    eye = (tile.iota(32)[:, None] == tile.iota(32)).astype(tile.bf16)
    values = x.partition((256, 16)).load((0, 0))
    z.store(
        tile.mma_scaled(
            values, scales.partition((256, 1)).load((0, 0)), eye, None, tile.zeros(z.shape)
        )
    )


@pytest.mark.devices("cpu", "sim-sm_80", "cuda")
def test_every_pair_of_fp4_at_every_scale(device):
    pairs = (np.arange(256)[:, None] + 16 * np.arange(16)).astype(np.uint8)
    powers = np.arange(256)[:, None].clip(2, 251)  # Past those, f32's normal numbers end.
    scales = powers.astype(np.uint8).view(tile.f8e8m0.numpy)
    z = dequantises(
        tile.partition(poison((256, 32)), (256, 32)), pairs.view(tile.f4e2m1.numpy), scales
    )
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(256, 32)
    assert_equal(z, codes.view(ml_dtypes.float4_e2m1fn).astype(float) * 2.0 ** (powers - 127))


@tile.entry
def converts(z: tile.Out, x: tile.Tensor):
    z.store(x.load_like(z).astype(z.dtype))


def test_casts_of_scales(device):
    every = np.arange(256, dtype=np.uint8).view(tile.f8e8m0.numpy)
    floats = converts(tile.partition(np.zeros(256, np.float32), (256,)), every)
    np.testing.assert_array_equal(floats, [*2.0 ** np.arange(-127, 128), np.nan])
    others = [
        0,
        -0.0,
        -3,
        -np.inf,
        1.49,
        1.5,
        3e38,
        np.inf,
        -np.nan,
        1.4 * 2.0**-127,
        1.5 * 2.0**-127,
    ]
    x, codes = (
        np.append(floats, np.float32(others)),
        [*range(256), 0, 0, 0, 0, 127, 128, 254, 254, 255, 0, 1],
    )
    z = converts(tile.partition(np.zeros(len(x), every.dtype), (512,)), x)
    assert z.view(np.uint8).tolist() == codes
    assert tile.device.asarray(x, tile.f8e8m0).numpy().view(np.uint8).tolist() == codes


def test_pytorch_packs_them_alike(cpu):
    torch = pytest.importorskip("torch")
    pairs = torch.full((256, 16), 0x72, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    scales, z = torch.full((256, 1), 4.0).to(torch.float8_e8m0fnu), torch.empty(256, 32)
    dequantises(tile.partition(z, (256, 32)), pairs, scales)
    assert z[0].tolist() == [4.0, 24.0] * 16
    for tensor in pairs, scales:
        assert torch.from_dlpack(tile.device.asarray(tensor)).dtype == tensor.dtype


def traced(body):
    @tile.entry
    def kernel(z: tile.Out):
        pairs, scales = tile.zeros((32, 16), tile.f4e2m1), tile.ones((32, 1), tile.f8e8m0)
        z.store(body(pairs, scales, tile.zeros((32, 32))))

    kernel(tile.partition(whole((32, 32)), (32, 32)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda p, s, z: tile.mma_scaled(p, s, p.T, s, z), r"`b_scale` must have shape \(1, 32\)"),
        (lambda p, s, z: tile.mma_scaled(p, None, p.T, s.T, z), "f4e2m1 with no scales"),
        (lambda p, s, z: tile.mma_scaled(p, s.astype(tile.f32), p.T, s.T, z), "with f32 scales"),
        (lambda p, s, z: tile.mma_scaled(p[:, :8], s, p.T, s.T, z), "no multiple of 32"),
        (lambda p, s, z: tile.mma_scaled(p[None], s, p.T, s.T, z), "multiplies matrices"),
        (lambda p, s, z: tile.mma_scaled(p, s, p.T, s.T, z.astype(tile.f16)), "sums in f32"),
        (lambda p, s, z: p @ p.T, "use tile.mma_scaled"),
        (lambda p, s, z: p.astype(tile.f32), "holds two numbers"),
        (lambda p, s, z: z.astype(tile.f4e2m1), "holds two numbers"),
        (lambda p, s, z: s + s, "no arithmetic"),
    ],
)
def test_mistakes(cpu, body, words):
    with pytest.raises(tile.CompileError, match=words):
        traced(body)
