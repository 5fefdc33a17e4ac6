"""The dtypes as a type checker sees them. Nothing imports this at run time.

A kernel uses `tile.f16` both as a value and as the annotation of a scalar. Only a class can be
both, so here each dtype is a kind of `Tile` whose metaclass is a kind of `DType`.
"""

from .frontend.tiles import Tile
from .ir.dtypes import DType


class _AlsoDType(type, DType): ...


class _Scalar(Tile, metaclass=_AlsoDType): ...


class bool(_Scalar): ...


class i8(_Scalar): ...


class i16(_Scalar): ...


class i32(_Scalar): ...


class i64(_Scalar): ...


class u8(_Scalar): ...


class u16(_Scalar): ...


class u32(_Scalar): ...


class u64(_Scalar): ...


class f16(_Scalar): ...


class bf16(_Scalar): ...


class f32(_Scalar): ...


class f64(_Scalar): ...


class tf32(_Scalar): ...


class f8e4m3(_Scalar): ...


class f8e5m2(_Scalar): ...


class f8e8m0(_Scalar): ...


class f4e2m1(_Scalar): ...
