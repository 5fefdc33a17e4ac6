"""The loads that most kernels begin with."""

import tiledsl as tile


def as_f32(x: tile.Tensor, out: tile.Out) -> tile.Tile:
    """The tile of `x` that lies where `out`'s piece lies, in f32."""
    return x.load_like(out).astype(tile.f32)


def widened(out: tile.Out, *arrays: tile.Tensor) -> list[tile.Tile]:
    """Such a tile of each array, in the dtype that `out` is computed in. No float is under f32."""
    dtypes = [out.dtype, *[x.dtype for x in arrays]]
    has_floats = any([each.is_float for each in dtypes])  # noqa: C419
    dtype = tile.f64 if tile.f64 in dtypes else tile.f32 if has_floats else out.dtype
    return [x.load_like(out).astype(dtype) for x in arrays]


def comparable(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> tuple[tile.Tile, tile.Tile]:
    """Tiles that compare as NumPy compares `a` and `b`."""
    x, y = a.load_like(out), b.load_like(out)
    if a.dtype.is_float or b.dtype.is_float:
        dtype = tile.f32 if _fits_f32(a.dtype) and _fits_f32(b.dtype) else tile.f64
        return x.astype(dtype), y.astype(dtype)
    if tile.u64 in (a.dtype, b.dtype):  # No dtype holds both it and negative numbers.
        return _unsigned(x, y), _unsigned(y, x)
    return x, y


def _fits_f32(dtype: tile.DType) -> bool:
    return dtype.bits <= (32 if dtype.is_float else 16)


def _unsigned(x: tile.Tile, other: tile.Tile) -> tile.Tile:
    """If one of the two is negative, it becomes 0 and the other 1."""
    return tile.where(other < 0, 1, tile.where(x < 0, 0, x.astype(tile.u64)))
