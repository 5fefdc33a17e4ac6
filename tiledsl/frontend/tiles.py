"""`Tile`, the value that a kernel computes with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType
from . import advice
from .context import ACTIVE
from .gaps import Gaps
from .numpy_calls import MEMBERS, method

CONSTANT_ADVICE = "; use a tile.Const parameter, or loop over tile.static_range"


def _binary(kind: str, *, reflected: bool = False) -> Callable[[Tile, Operand], Tile]:
    def operator(self: Tile, other: Operand) -> Tile:
        return arithmetic.binary(kind, *((other, self) if reflected else (self, other)))

    return operator


class Tile:
    """An immutable array of constant shape, held by one block. A scalar has shape `()`.

    Tiles take Python's operators, and broadcast as NumPy arrays do.
    """

    __slots__ = ("_gaps", "_is_number", "_twin", "_value")

    def __init__(
        self, value: Value, gaps: Gaps = (), *, is_number: bool = False, twin: Value | None = None
    ) -> None:
        self._value = value
        self._gaps = gaps
        # A run-time Python number: it takes the dtype of the tile that it meets.
        self._is_number = is_number
        # For a weak float: the same computation in f64.
        self._twin = twin

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return shapes.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tile:
        """The tile with its last two axes exchanged."""
        return self.swapaxes(-2, -1)

    @property
    def size(self) -> int:
        """The number of positions, missing ones too."""
        return math.prod(self.shape)

    @property
    def real(self) -> Tile:
        """The tile itself, since there are no complex dtypes."""
        return self

    @property
    def at(self) -> Any:
        """`t.at[index].set(value)` and `.add(value)` give a changed copy."""
        return MEMBERS["at"](self)

    def astype(self, dtype: DType, *, random: Tile | None = None) -> Tile:
        """Convert. Floats round to nearest even; to an integer they truncate and saturate.

        With `random`, a tile of uniform u32, both round up or down so as to be right on average.
        """
        if random is None:
            return arithmetic.astype(self, dtype)
        rounded: Tile = MEMBERS["astype"](self, dtype, random)
        return rounded

    def bitcast(self, dtype: DType) -> Tile:
        """The same bits, read as another dtype. One of another width scales the last axis."""
        reread: Tile = MEMBERS["bitcast"](self, dtype)
        return reread

    def item(self) -> Any:
        """The one element, as a Python number."""
        return MEMBERS["item"](self)

    def fill(self, value: Operand) -> Tile:
        """A full tile, with `value` wherever this one is missing."""
        return arithmetic.fill(self, value)

    def reshape(self, shape: int | Sequence[int], *more: int) -> Tile:
        return shapes.reshape(self, _spread(shape, more))

    def broadcast(self, shape: int | Sequence[int], *more: int) -> Tile:
        return shapes.broadcast(self, _spread(shape, more))

    def permute(self, axes: int | Sequence[int], *more: int) -> Tile:
        return shapes.permute(self, _spread(axes, more))

    def transpose(self, axes: int | Sequence[int] | None = None, *more: int) -> Tile:
        return self.T if axes is None else self.permute(axes, *more)

    all = method("all")
    any = method("any")
    argmax = method("argmax")
    argmin = method("argmin")
    argsort = method("argsort")
    clip = method("clip")
    conj = method("conj")
    copy = method("copy")
    cumprod = method("cumprod")
    cumsum = method("cumsum")
    diagonal = method("diagonal")
    dot = method("dot")
    max = method("max")
    mean = method("mean")
    min = method("min")
    prod = method("prod")
    ravel = method("ravel")
    repeat = method("repeat")
    round = method("round")
    searchsorted = method("searchsorted")
    squeeze = method("squeeze")
    std = method("std")
    sum = method("sum")
    swapaxes = method("swapaxes")
    take = method("take")
    trace = method("trace")
    var = method("var")
    conjugate, flatten, view = conj, ravel, bitcast

    def __getitem__(self, key: Any) -> Tile:
        return subscripts.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no length")
        return self.shape[0]

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", reflected=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __and__, __rand__ = _binary("and"), _binary("and", reflected=True)
    __or__, __ror__ = _binary("or"), _binary("or", reflected=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", reflected=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", reflected=True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", reflected=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return arithmetic.binary("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return arithmetic.binary("ne", self, other)

    def __matmul__(self, other: Tile) -> Tile:
        return matrices.matmul(self, other)

    def __neg__(self) -> Tile:
        return arithmetic.apply("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return arithmetic.apply("abs", self)

    def __round__(self) -> NoReturn:
        raise CompileError("Python's round does not take a tile; use tile.round")

    def __invert__(self) -> Tile:
        return arithmetic.apply("not", self)

    def __repr__(self) -> str:
        return describe(self)

    def __bool__(self) -> NoReturn:
        raise not_constant(f"a constant is needed here, not {self}{CONSTANT_ADVICE}", self)

    __index__ = __float__ = __bool__

    def __iter__(self) -> NoReturn:
        raise CompileError(f"cannot unpack or loop over {self}; index it, or reduce it")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CompileError(advice.IMMUTABLE)


Operand: TypeAlias = Tile | int | float | bool


def _spread(first: Any, more: tuple[int, ...]) -> Any:
    return first if isinstance(first, Sequence) and not more else (first, *more)


def number(value: Value) -> Any:
    """The Python number for a 64-bit or bool scalar: itself, if it is known now."""
    return value.number if isinstance(value, Constant) else Tile(value, is_number=True)


def not_constant(message: str, *things: Any) -> CompileError:
    """The error for `things` that have to be constants, which unrolling a loop may make them."""
    if state := ACTIVE.get():
        state.unrolling.blame_values(message, [t._value for t in things if isinstance(t, Tile)])
    return CompileError(message)


def describe(thing: object) -> str:
    """How an error message refers to something in a kernel."""
    if isinstance(thing, Tile):
        if thing._is_number:
            name = "float" if thing.dtype.is_float else "int" if thing.dtype.is_integer else "bool"
            return f"a run-time {name}"
        article = "an" if thing.dtype.name[0] in "if" else "a"
        kind = f"tile of shape {thing.shape}" if thing.shape else "scalar"
        return f"{article} {thing.dtype} {kind}"
    text = getattr(thing, "__name__", None) or repr(thing)
    return text if len(text) < 60 else f"a {type(thing).__name__}"


# These build on `Tile`, and its methods on them.
from . import arithmetic, matrices, shapes, subscripts  # noqa: E402
