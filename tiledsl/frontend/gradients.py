"""Rules for gradients that the ops of a function would not give. A plain trace leaves them out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.ops.gradients import cotangent_type
from ..ir.ops.sums import wide_dtype
from . import gaps
from . import promotion as rules
from .context import builder, kernel_only, trace
from .tiles import Tile, describe

if TYPE_CHECKING:
    from .tiles import Operand

T = TypeVar("T")
Pullback = Callable[..., Sequence[Value]]


def _is_float(item: Any) -> bool:
    return isinstance(item, Tile) and item.dtype.is_float


def with_rule(
    values: Sequence[Value], inputs: Sequence[Value], pullback: Pullback, **attributes: bool
) -> Sequence[Value]:
    """`pullback` takes a cotangent for each value, and gives one for each input."""
    build = builder()
    if not trace().keeps_rules or trace().is_combining:
        return values
    location = build.location
    with build.region(*(Value(cotangent_type(value)) for value in values)) as region:
        build.finish(pullback(*region.arguments))
    build.location, types = location, [value.type for value in values]
    return build.op("with_gradient", [*values, *inputs], types, [region], **attributes).results


def _holding(tile: Tile, value: Value) -> Tile:
    """`tile`, with a value that has another gradient."""
    if value is tile._value:
        return tile
    twin = tile._twin
    if twin is not None:
        (twin,) = with_rule([twin], [value], lambda g: [builder().cast(g, value.dtype)])
    return Tile(value, tile._gaps, is_number=tile._is_number, twin=twin)


def with_pullback(result: Tile, source: Tile, pullback: Callable[[Tile], Tile]) -> Tile:
    if not result.dtype.is_float:
        return result
    (value,) = with_rule([result._value], [source._value], lambda g: [pullback(Tile(g))._value])
    return _holding(result, value)


def derivative(
    slopes: Callable[..., Sequence[Operand]],
) -> Callable[[Callable[..., Tile]], Callable[..., Tile]]:
    """For an elementwise function. `slopes` takes its result and operands, in f32 or f64."""

    def decorate(function: Callable[..., Tile]) -> Callable[..., Tile]:
        @functools.wraps(function)
        def differentiable(*operands: Any, **named: Any) -> Tile:
            result = function(*operands, **named)
            if not trace().keeps_rules or not _is_float(result):
                return result
            build, wide = builder(), wide_dtype(result.dtype)
            given = *operands, *named.values()
            y, *xs = (
                build.broadcast(rules.coerce(x, wide), result.shape) for x in (result, *given)
            )

            def pullback(g: Value) -> list[Value]:
                return [(Tile(g) * slope)._value for slope in slopes(*map(Tile, (y, *xs)))]

            return _holding(result, *with_rule([result._value], xs, pullback))

        return differentiable

    return decorate


def _expect_no_combining(name: str) -> None:
    if trace().keeps_rules and trace().is_combining:
        raise CompileError(f"a combining function cannot be differentiated with tile.{name} in it")


@kernel_only
def stop_gradient(t: T) -> T:
    """`t` itself, through which no gradient flows. A tuple is taken item by item."""
    if isinstance(t, tuple):
        return getattr(type(t), "_make", tuple)(map(stop_gradient, t))  # type: ignore[return-value]
    if not isinstance(t, Tile) or not t.dtype.is_float:
        return t
    _expect_no_combining("stop_gradient")
    return _holding(t, *with_rule([t._value], [], lambda g: []))  # type: ignore[return-value]


class _Custom:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _expect_no_combining("custom_gradient")
        state = trace()
        returned = state.call(self.function, *map(stop_gradient, args), **kwargs)
        if not isinstance(returned, tuple) or len(returned) != 2 or isinstance(returned[1], Tile):
            raise CompileError(
                "a function with @tile.custom_gradient returns its result and a pullback, as in"
                " `return y, lambda dy: dx`"
            )
        result, pullback = returned
        items = list(result) if isinstance(result, tuple) else [result]
        floats, inputs = (list(filter(_is_float, each)) for each in (items, args))

        def cotangents(*given: Value) -> list[Value]:
            tiles = iter(Tile(g, y._gaps) for g, y in zip(given, floats))
            found = state.call(pullback, *(next(tiles) if _is_float(y) else None for y in items))
            found = found if isinstance(found, tuple) else (found,)
            if len(found) != len(args):
                raise CompileError(
                    f"the pullback gives {len(found)} gradients, but the function has"
                    f" {len(args)} positional arguments; give None for one that has none"
                )
            return [_as_gradient(g, x) for g, x in zip(found, args) if _is_float(x)]

        if any(isinstance(each, tuple) and any(map(_is_float, each)) for each in (*args, *items)):
            raise CompileError("@tile.custom_gradient takes and gives tiles one by one, not nested")
        values, sources = ([each._value for each in group] for group in (floats, inputs))
        ruled = iter(with_rule(values, sources, cotangents, custom=True) if floats else ())
        items = [_holding(y, next(ruled)) if _is_float(y) else y for y in items]
        return (
            getattr(type(result), "_make", tuple)(items) if isinstance(result, tuple) else items[0]
        )


def _as_gradient(given: Any, primal: Tile) -> Value:
    given, dtype = 0 if given is None else given, wide_dtype(primal.dtype)
    value = rules.coerce(given, dtype)
    if value.shape not in ((), primal.shape):
        raise CompileError(
            f"the pullback gives {describe(given)} for {primal}; sum it to that shape"
        )
    value = gaps.filled(value, rules.gaps_of(given), Constant(0, dtype))
    return builder().broadcast(value, primal.shape)


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a helper function a gradient of its own. It returns its result, and a pullback.

    The pullback takes a cotangent for each result, and gives a gradient or None for each
    positional argument. Callers get only the result.
    """
    return _Custom(function)
