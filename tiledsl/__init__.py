"""tiledsl: GPU kernels written over tiles, as plainly as NumPy. Use it as `import tiledsl as tile`.

The names listed here, `tiledsl.device`, `tiledsl.ir.parse`, `tiledsl.kernels` and
`tiledsl.testing` are the public interface. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

from . import device
from .deployment.export import export
from .deployment.exported import load_exported
from .deployment.tuning import TunedKernel, autotune
from .errors import (
    CompileError,
    CompileWarning,
    DeviceError,
    LaunchError,
    OutOfMemoryError,
    TileError,
)
from .frontend.functions import (
    abs,
    atan2,
    cdiv,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    fmod,
    inline_ptx,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    pow,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    where,
)
from .frontend.matrices import mma
from .frontend.ordering import argmax, argmin, argsort, sort, topk
from .frontend.parameters import Const
from .frontend.pointers import Pointer, view
from .frontend.python_builtins import block_id, num_blocks, static_range
from .frontend.randomness import rand, randint, randn
from .frontend.reductions import all, any, cumprod, cumsum, max, mean, min, prod, reduce, scan, sum
from .frontend.shapes import broadcast, cat, flip, full, iota, ones, permute, reshape, stack, zeros
from .frontend.tiles import Tile
from .frontend.views import Mut, Out, Tensor
from .ir.dtypes import DType
from .runtime.arrays import Array, partition, spec
from .runtime.compile.compiled import Compiled
from .runtime.kernel import Kernel, entry
from .runtime.lazy import DeviceOp, join, lazy
from .runtime.queues.graphs import Graph
from .runtime.queues.streams import Event, Stream
from .runtime.torch_op import torch_op

if TYPE_CHECKING:
    from ._dtype_annotations import (
        bf16,
        bool,
        f8e4m3,
        f8e5m2,
        f16,
        f32,
        f64,
        i8,
        i16,
        i32,
        i64,
        tf32,
        u8,
        u16,
        u32,
        u64,
    )
else:
    from .ir.dtypes import (
        bf16,
        f8e4m3,
        f8e5m2,
        f16,
        f32,
        f64,
        i8,
        i16,
        i32,
        i64,
        tf32,
        u8,
        u16,
        u32,
        u64,
    )
    from .ir.dtypes import boolean as bool

    def __getattr__(name):
        """The library and the test helpers are imported when they are first used."""
        if name in ("kernels", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__", "ir", "kernels", "testing"]


__version__ = "0.1.0"

__all__ = [
    "Array",
    "CompileError",
    "CompileWarning",
    "Compiled",
    "Const",
    "DType",
    "DeviceError",
    "DeviceOp",
    "Event",
    "Graph",
    "Kernel",
    "LaunchError",
    "Mut",
    "Out",
    "OutOfMemoryError",
    "Pointer",
    "Stream",
    "Tensor",
    "Tile",
    "TileError",
    "TunedKernel",
    "abs",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "atan2",
    "autotune",
    "bf16",
    "block_id",
    "bool",
    "broadcast",
    "cat",
    "cdiv",
    "ceil",
    "clip",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "device",
    "entry",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "export",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f32",
    "f64",
    "flip",
    "floor",
    "fma",
    "fmod",
    "full",
    "i8",
    "i16",
    "i32",
    "i64",
    "inline_ptx",
    "iota",
    "isinf",
    "isnan",
    "join",
    "lazy",
    "load_exported",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mma",
    "num_blocks",
    "ones",
    "partition",
    "permute",
    "pow",
    "prod",
    "rand",
    "randint",
    "randn",
    "reduce",
    "reshape",
    "round",
    "rsqrt",
    "scan",
    "sigmoid",
    "sin",
    "sinh",
    "sort",
    "spec",
    "sqrt",
    "stack",
    "static_range",
    "sum",
    "tan",
    "tanh",
    "tf32",
    "topk",
    "torch_op",
    "u8",
    "u16",
    "u32",
    "u64",
    "view",
    "where",
    "zeros",
]
