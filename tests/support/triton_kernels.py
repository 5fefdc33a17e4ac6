"""Triton kernels whose PTX is an outside witness for the simulator."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell


@triton.jit
def gemm(
    z, x, y, K,
    M: tl.constexpr, N: tl.constexpr, BK: tl.constexpr, X_T: tl.constexpr, Y_T: tl.constexpr,
):  # fmt: skip
    rows, columns, steps = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BK)
    acc = tl.zeros((M, N), z.dtype.element_ty)
    for k in range(0, K, BK):
        across, down = k + steps[None, :], k + steps[:, None]
        left = tl.load(x + (across * M + rows if X_T else rows * K + across))
        right = tl.load(y + (columns * K + down if Y_T else down * N + columns))
        acc = tl.dot(left, right, acc, out_dtype=acc.dtype)
    tl.store(z + rows * N + columns, acc)


@triton.jit
def described_gemm(z, x, y, K, PIECES, SPECIALISE: tl.constexpr, Y_T: tl.constexpr):
    """Persistent, and by TMA."""
    M: tl.constexpr = z.block_shape[0]
    for piece in tl.range(0, PIECES, flatten=SPECIALISE, warp_specialize=SPECIALISE):
        acc = tl.zeros(z.block_shape, tl.float32)
        for k in range(0, K, x.block_shape[1]):
            right = y.load([0, k]).T if Y_T else y.load([k, 0])
            acc = tl.dot(x.load([piece * M, k]), right, acc)
        z.store([piece * M, 0], acc.to(z.dtype))


@triton.jit
def attention(z, q, k, v, LENGTH, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    depth = tl.arange(0, D)[None, :]
    own = tl.arange(0, M)[:, None] * D + depth
    queries, acc = tl.load(q + own), tl.zeros((M, D), tl.float32)
    peak, total = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    for start in range(0, LENGTH, N):
        places = (start + tl.arange(0, N))[:, None] * D + depth
        scores = tl.dot(queries, tl.load(k + places).T)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total, peak = total * shrink + tl.sum(weights, 1), higher
        acc = tl.dot(weights.to(queries.dtype), tl.load(v + places), acc * shrink[:, None])
    tl.store(z + own, acc / total[:, None])


@triton.jit
def scaled_gemm(
    z, x, x_scales, y, y_scales, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Both factors, and their scales, have k along their rows. A trip takes 128."""
    X_BYTES: tl.constexpr = 64 if X == "e2m1" else 128
    Y_BYTES: tl.constexpr = 64 if Y == "e2m1" else 128
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[:, None]
    acc = tl.zeros((M, N), tl.float32)
    for k in range(0, K // 128):
        left = tl.load(x + (rows * (K // 128) + k) * X_BYTES + tl.arange(0, X_BYTES))
        right = tl.load(y + (columns * (K // 128) + k) * Y_BYTES + tl.arange(0, Y_BYTES))
        groups = k * (128 // GROUP) + tl.arange(0, 128 // GROUP)
        of_rows = tl.load(x_scales + rows * (K // GROUP) + groups)
        of_columns = tl.load(y_scales + columns * (K // GROUP) + groups)
        acc = tl.dot_scaled(left, of_rows, X, right.T, of_columns, Y, acc)
    tl.store(z + rows * N + tl.arange(0, N)[None, :], acc)


@gluon.jit
def _places(layout: gl.constexpr, COLUMNS: gl.constexpr = 32):
    rows = gl.arange(0, 128, gl.SliceLayout(1, layout))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def round_trip(z, x, STORE: gl.constexpr, LOAD: gl.constexpr):
    """Through tensor memory, by instructions of two shapes."""
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 32), 4 // x.dtype.element_ty.itemsize)
    memory = blackwell.allocate_tensor_memory(x.dtype.element_ty, (128, 32), layout)
    memory.store(gl.load(x + _places(memory.get_reg_layout(instr_variant=STORE))))
    loaded: gl.constexpr = memory.get_reg_layout(instr_variant=LOAD)
    gl.store(z + _places(loaded), memory.load(loaded))


@gluon.jit
def _shared(x, COLUMNS: gl.constexpr, layout: gl.constexpr):
    tile = gl.load(x + _places(gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0]), COLUMNS))
    return gl.allocate_shared_memory(tile.dtype, tile.shape, layout, tile)


@gluon.jit
def _finish(z, memory, COLUMNS: gl.constexpr):
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.tcgen05_commit(done)
    blackwell.mbarrier.wait(done, 0)
    gl.store(z + _places(memory.get_reg_layout(), COLUMNS), memory.load())


@gluon.jit
def copy(z, x, SWIZZLE: gl.constexpr):
    source = _shared(x, 32, gl.NVMMASharedLayout(SWIZZLE, 32))
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 32), 1)
    memory = blackwell.allocate_tensor_memory(gl.float32, (128, 32), layout)
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(source, memory)
    _finish(z, memory, 32)
    source._keep_alive()


@gluon.jit
def copied_scales(z, x, x_scales, y, y_scales):
    """One product of e4m3, whose scales come through shared memory."""
    bits: gl.constexpr = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    rows: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    left, right = _shared(x, 128, rows), _shared(y, 128, rows)
    first = _shared(x_scales, 4, gl.SharedLinearLayout(bits))
    second = _shared(y_scales, 4, gl.SharedLinearLayout(bits))
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout()
    of_rows = blackwell.allocate_tensor_memory(gl.uint8, (128, 4), layout)
    of_columns = blackwell.allocate_tensor_memory(gl.uint8, (128, 4), layout)
    whole: gl.constexpr = blackwell.TensorMemoryLayout((128, 128), 1)
    acc = blackwell.allocate_tensor_memory(gl.float32, (128, 128), whole)
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(first, of_rows)
    blackwell.tcgen05_copy(second, of_columns)
    blackwell.tcgen05_mma_scaled(
        left, right.permute((1, 0)), acc, of_rows, of_columns, "e4m3", "e4m3", use_acc=False
    )
    _finish(z, acc, 128)
    left._keep_alive()
    right._keep_alive()
    first._keep_alive()
    second._keep_alive()
