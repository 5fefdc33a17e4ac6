"""No size, alignment or stride decides whether a kernel compiles: what does not fit gives way."""

import dataclasses

import numpy as np
import pytest
from support import assert_close, assert_equal, attention, normal, poison, whole, wide
from support.strides import STRIDES, strided
from tiledsl.kernels.products import flash_attention

import tiledsl as tile
from tiledsl.codegen import program
from tiledsl.codegen.targets import KIB, TARGETS
from tiledsl.runtime import devices

GAVE_WAY = "passing whole tiles through shared memory"


@tile.entry
def gemm(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    BK: tile.Const[int],
    prologue: tile.Const[object] = None,
):
    xs, ys = x.partition((z.shape[0], BK)), y.partition((BK, z.shape[1]))
    acc = tile.zeros(z.shape, tile.f32 if z.dtype.is_float else tile.i32)
    for k in range(xs.count[1]):
        a, b = xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1)))
        acc = tile.mma(a, b, acc) if prologue is None else tile.mma(prologue(a), prologue(b), acc)
    z.store(acc)


@tile.entry
def mapped(z: tile.Out, x: tile.Tensor, function: tile.Const[object]):
    z.store(function(x.load_like(z)))


def relu(t):
    return tile.maximum(t, 0)


def as_tf32(t):
    return t.astype(tile.tf32)


def centred(t):
    return t - tile.max(t, axis=0, keepdims=True)


def running(t):
    return tile.cumsum(t, axis=0)


def gave_way(compiled):
    return any(remark.missed == GAVE_WAY for remark in compiled._compilation.remarks)


def assert_fits(compiled):
    assert compiled._launch_info.shared_bytes <= TARGETS[compiled.target].shared_bytes


def blank(shape, dtype, strides="dense"):
    return strided(np.zeros(shape, dtype.numpy), strides)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
@pytest.mark.parametrize(
    ("dtype", "tiles", "prologue"),
    [
        (tile.f16, (128, 128, 512), None),
        (tile.f16, (128, 256, 256), relu),
        (tile.i8, (16, 2048, 128), None),
        (tile.f32, (128, 128, 256), as_tf32),
    ],
    ids=["deep", "computed", "wide", "tf32"],
)
def test_products_compile_at_every_size_and_stride(target, dtype, tiles, prologue):
    for short, left, right in zip((0, 1, 8, 0, 0), STRIDES, ["dense", "dense", *STRIDES[1:]]):
        m, n, k = (2 * size - short for size in tiles)
        z = tile.spec((m, n), tile.f16 if dtype.is_float else tile.i32).partition(tiles[:2])
        x, y = blank((m, k), dtype, left), blank((k, n), dtype, right)
        assert_fits(gemm.compile(z, x, y, tiles[2], prologue, target=target))


@pytest.mark.parametrize("target", ["sm_75", "sm_120"])
@pytest.mark.parametrize(
    ("piece", "function"), [((32, 2048), centred), ((16, 2048), running), ((1, 65536), relu)]
)
def test_rows_compile_at_every_stride(target, piece, function):
    for how in "dense", "transposed", "shifted":
        x = blank(piece, tile.f64 if piece[0] > 1 else tile.f32, how)
        assert_fits(mapped.compile(tile.partition(x.copy(), piece), x, function, target=target))


def test_a_factor_too_large_for_registers_compiles_where_it_cannot_be_copied():
    z = tile.spec((16, 16), tile.i32).partition((16, 16))
    for how in "dense", "shifted":
        x = blank((16, 8192), tile.i8, how)
        assert_fits(gemm.options(num_warps=1).compile(z, x, x.T, 4352))


def test_more_stores_than_tma_has_parameters_for(tmp_path, monkeypatch):
    names = [f"z{n}" for n in range(25)]
    lines = [f"def copies({', '.join(f'{z}: tile.Out' for z in names)}, x: tile.Tensor):"]
    lines += ["    t = x.load_like(z0)", "    p = t @ t", *(f"    {z}.store(p)" for z in names)]
    (tmp_path / "many_stores.py").write_text("\n".join(["import tiledsl as tile", *lines, ""]))
    monkeypatch.syspath_prepend(tmp_path)
    x, kernel = tile.spec((64, 64), tile.f16), tile.entry(__import__("many_stores").copies)
    compiled = kernel.compile(*[x.partition((64, 64))] * len(names), x)
    assert program.parameter_bytes(compiled._compilation.scheduled) <= program.MAX_PARAMETER_BYTES


def test_explain_says_what_did_not_fit():
    x = tile.spec((512, 512), tile.f16)
    fits, large = (
        gemm.compile(x.partition((128, 128)), x, x, n, target="sm_86") for n in (64, 256)
    )
    missed = " ".join(large.explain().partition("not taken")[2].split())
    assert GAVE_WAY in missed and "131072 bytes, and sm_86 has 101376" in missed
    assert "test_fitting.py" in missed and not gave_way(fits)
    assert "cp.async.cg" in large.ptx and not large._compilation.assembly.spilled_bytes


@pytest.fixture
def cramped(device, monkeypatch):
    """Runs a kernel for a GPU with 48 KiB, in which small tiles already have to give way."""
    gpu = devices.device_for(())
    target = dataclasses.replace(gpu.target, shared_bytes=48 * KIB)
    monkeypatch.setattr(gpu, "target", target)
    monkeypatch.setitem(TARGETS, target.name, target)

    def run(kernel, *arguments):
        assert gave_way(kernel.compile(*arguments, target=target.name))
        return kernel(*arguments)

    return run


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize(
    ("dtype", "tiles", "prologue", "strides"),
    [
        (tile.f16, (64, 64, 392), None, ("dense", "transposed")),
        (tile.f16, (64, 64, 392), relu, ("shifted", "dense")),
        (tile.i8, (16, 400, 128), None, ("padded", "dense")),
        (tile.f32, (8, 64, 200), None, ("transposed", "spaced")),
    ],
    ids=["deep", "computed", "wide", "f32"],
)
def test_products_in_pieces(cramped, dtype, tiles, prologue, strides):
    m, n, k = tiles[0] - 3, tiles[1] - 8, tiles[2] + 40
    x, y = whole((m, k), dtype), whole((k + 8, n), dtype, 1)
    z = poison((m, n), tile.f32 if dtype.is_float else tile.i32)
    cramped(gemm, tile.partition(z, tiles[:2]), *map(strided, (x, y), strides), tiles[2], prologue)
    x, y = (np.maximum(wide(each), 0 if prologue else -np.inf) for each in (x, y[:k]))
    assert_equal(z, x @ y)


@pytest.mark.devices("sim-sm_80", "cuda")
def test_attention_in_pieces(cramped):
    q, k, v = (normal((1, 1, n, 128), tile.f16, seed) for seed, n in enumerate((60, 200, 200)))
    out = poison(q.shape)
    cramped(flash_attention, tile.partition(out, (1, 1, 64, 128)), q, k, v, 0.1, 192)
    assert_close(out, attention(q, k, v, 0.1), slack=1e-3)


@pytest.mark.devices("sim-sm_80", "cuda-sm_80")
@pytest.mark.parametrize(("function", "warps"), [(centred, 12), (running, 8)])
def test_columns_with_too_many_partial_results(cramped, function, warps):
    x = whole((24, 1056), tile.f64)
    z = cramped(
        mapped.options(num_warps=warps),
        tile.partition(poison(x.shape, tile.f64), x.shape),
        x,
        function,
    )
    assert_equal(z, x - x.max(axis=0) if function is centred else x.cumsum(axis=0))
