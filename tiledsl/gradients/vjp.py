"""`tile.vjp`: a launch that also gives its pullback."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..deployment.tuning import TunedKernel
from ..errors import LaunchError, TileError
from ..frontend.parameters import Parameter, Role
from ..runtime.arrays import Partitioned
from ..runtime.compile.variants import Variants
from ..runtime.interop.tracers import outside_dynamo
from ..runtime.kernel import Grid, Kernel
from ..runtime.launch.arguments import refuse
from ..runtime.launch.calls import Call, as_result
from ..runtime.launch.definitions import Function
from ..runtime.launch.spreading import members_of
from ..runtime.plans import DECLINED, Plans
from .derivatives import Derivative, operands_of
from .reports import CompiledGradient, compile_gradient

T = TypeVar("T")
Pullback = Callable[..., tuple[Any, ...]]
_derivatives: weakref.WeakKeyDictionary[Variants, dict[Any, Derivative]] = (
    weakref.WeakKeyDictionary()
)


def function_of(kernel: Kernel | TunedKernel, caller: str) -> Function:
    plain = kernel._kernel if isinstance(kernel, TunedKernel) else kernel
    if not isinstance(plain, Kernel):
        raise LaunchError(f"tile.{caller} takes a kernel, not {kernel!r}")
    if not isinstance(plain._definition, Function):
        raise LaunchError("an exported kernel has no source from which to derive a gradient")
    return plain._definition


def with_values(
    kernel: Kernel | TunedKernel, args: Sequence[Any], kwargs: dict[str, Any], use: Callable[..., T]
) -> T:
    """`use` takes a plain kernel, and a value for each of its parameters."""
    if isinstance(kernel, TunedKernel):
        return kernel._with_entry(
            args, kwargs, lambda entry: use(entry.kernel, tuple(entry.values))
        )
    return use(kernel, kernel._definition.bind(args, kwargs))


def derivative_of(
    kernel: Kernel, call: Call, leaves: list[Parameter], wrt: Sequence[int]
) -> Derivative:
    assert isinstance(kernel._definition, Function)
    if call.aliases:
        read, written = (leaves[place] for place in call.aliases[0])
        raise refuse(
            written, f"overwrites `{read.name}`, which its gradient needs; pass another array"
        )
    for place in wrt:
        if leaves[place].dtype is not None:
            raise refuse(leaves[place], "needs a gradient, so pass it as an array of no axes")
        if not (dtype := call.arguments[place].view.dtype).is_float:
            raise refuse(leaves[place], f"holds {dtype}, which has no gradient")
    known, key = _derivatives.setdefault(call.variants, {}), (call.options, *wrt)
    if key not in known or not known[key].is_current():
        known[key] = Derivative(kernel._definition, call, leaves, wrt)
    return known[key]


def find_derivative(
    kernel: Kernel, values: Sequence[Any], leaves: list[Parameter], wrt: tuple[int, ...]
) -> Derivative:
    """Checks a call. Its plans launch nothing, and give the derivative."""

    def ordinary(grid: Grid, values: Sequence[Any]) -> Derivative:
        call = kernel._prepare_launch(grid, values)
        call.check_offsets()
        return derivative_of(kernel, call, leaves, wrt)

    known, key = kernel._definition.plans, (kernel._options, wrt)
    plans: Plans = known.get(key) or known.setdefault(key, Plans())
    if (found := plans.first(None, kernel._grid, values)) is DECLINED:
        found = plans.run(ordinary, None, kernel._grid, values)
    if found.is_current():
        return found  # type: ignore[no-any-return]
    plans.clear()
    return ordinary(kernel._grid, values)


def backward_of(kernel: Kernel, *wrt: int) -> Callable[..., None]:
    """For a kernel whose gradient does not read its first `Out`. `wrt` has places of inputs.

    It is called as a hand-written one would be: with each gradient, then the cotangent, then the
    kernel's inputs. The first gradient is partitioned as the output is, and takes its place if the
    forward pass has to run again for what it saves. With further `Out`s, the cotangent is a tuple.
    """

    def launch(*arguments: Any) -> None:
        gradients, (cotangent, *inputs) = arguments[: len(wrt)], arguments[len(wrt) :]
        values = gradients[0], *inputs
        leaves, operands = operands_of(kernel._definition.parameters, values, None)
        call = kernel._prepare_launch(None, values)
        places = [1 + sum(each is not None for each in inputs[:place]) for place in wrt]
        derivative = derivative_of(kernel, call, leaves, places)
        assert not derivative.is_read[0]
        saved = derivative.run_forward(operands) if derivative.program.saved else ()
        arrays = [each.array if type(each) is Partitioned else each for each in gradients]
        cotangents = cotangent if type(cotangent) is tuple else [cotangent]
        derivative.run_backward(operands, saved, cotangents, gradients=arrays)

    return launch


def run_backward(kernel: Kernel, gradients: dict[str, Any], cotangent: Any, *values: Any) -> None:
    """As `backward_of`, for gradients that are unlike the output. They are named by their leaves,
    and `values` are the kernel's own, with a `tile.spec` for the output."""
    leaves, operands = operands_of(kernel._definition.parameters, values, None)
    call, names = (
        kernel._prepare(kernel._definition.parameters, values, None),
        [e.name for e in leaves],
    )
    derivative = derivative_of(kernel, call, leaves, list(map(names.index, gradients)))
    assert not derivative.program.saved and not derivative.is_read[0]
    derivative.run_backward(operands, (), [cotangent], gradients=list(gradients.values()))


def on_stream_of(kernel: Kernel) -> contextlib.AbstractContextManager[Any]:
    return kernel._stream or contextlib.nullcontext()


@contextlib.contextmanager
def without_frames() -> Iterator[None]:
    try:
        yield
    except TileError as error:
        raise error.with_traceback(None) from None


def _expect_differentiable(parameter: Parameter) -> None:
    if parameter.role is Role.TUPLE:
        return
    is_number = parameter.dtype is not None and parameter.dtype.is_float
    if parameter.is_list or not (is_number or parameter.role is Role.TENSOR):
        what = "a list; make it a tuple" if parameter.is_list else f"{parameter.role.value}"
        raise LaunchError(f"wrt names tile.Tensor parameters, but `{parameter.name}` is {what}")


def _named(parameter: Parameter, value: Any, leaf: Callable[[str], Any]) -> Any:
    """The same tuples, with something for each tensor's name."""
    if value is not None and parameter.role is Role.TUPLE:
        members = members_of(parameter, value)
        return tuple(
            [
                _named(*pair, leaf)
                if pair[0].role in (Role.TENSOR, Role.TUPLE) and not pair[0].is_list
                else None
                for pair in members
            ]
        )
    return None if value is None else leaf(parameter.name)


class Vjp:
    """Called as its kernel is. It gives the kernel's result, and a pullback."""

    __iter__ = None  # Python would otherwise try every grid.

    def __init__(self, kernel: Kernel | TunedKernel, wrt: str | Sequence[str]) -> None:
        function, names = function_of(kernel, "vjp"), [wrt] if isinstance(wrt, str) else list(wrt)
        declared = [each.name for each in function.parameters]
        if not names or len(set(names)) < len(names):
            raise LaunchError(f"wrt names one or more parameters, each once, not {wrt!r}")
        for name in names:
            if name not in declared:
                raise LaunchError(
                    f"{function.name} has no parameter `{name}`; it has {', '.join(declared)}"
                )
            _expect_differentiable(function.parameters[declared.index(name)])
        self._kernel, self._parameters = kernel, function.parameters
        self._places = list(map(declared.index, names))

    def __repr__(self) -> str:
        names = ", ".join(self._parameters[place].name for place in self._places)
        return f"<tile.Vjp of {self._kernel.name} by {names}>"

    def __getitem__(self, grid: Any) -> Vjp:
        """The same, on an explicit grid."""
        placed = copy.copy(self)
        placed._kernel = self._kernel[grid]
        return placed

    def _shaped(self, values: Sequence[Any], leaf: Callable[[str], Any]) -> tuple[Any, ...]:
        return tuple([_named(self._parameters[n], values[n], leaf) for n in self._places])

    def _wrt(self, values: Sequence[Any], leaves: list[Parameter]) -> tuple[int, ...]:
        names, wanted = [leaf.name for leaf in leaves], list[str]()
        self._shaped(values, wanted.append)
        if not wanted:
            raise LaunchError("every parameter that wrt names was given None")
        return tuple(map(names.index, wanted))

    @outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
        with without_frames():
            return with_values(self._kernel, args, kwargs, self._launch)

    def _launch(self, kernel: Kernel, values: Sequence[Any]) -> tuple[Any, Pullback]:
        leaves, operands = operands_of(self._parameters, values, kernel._grid)
        derivative = find_derivative(kernel, values, leaves, self._wrt(values, leaves))
        with on_stream_of(kernel):
            saved = derivative.forward(operands)

        @outside_dynamo
        def pullback(*cotangents: Any) -> tuple[Any, ...]:
            """Takes a cotangent or None for each result, and gives an array for each of `wrt`."""
            if len(cotangents) != len(derivative.returned):
                names = ", ".join(leaves[place].name for place in derivative.returned)
                raise LaunchError(f"the pullback takes a cotangent, or None, for each of ({names})")
            with without_frames(), on_stream_of(kernel):
                gradients = iter(derivative.backward(operands, saved, cotangents))
            return self._shaped(values, lambda _: next(gradients))

        return as_result([operands[place] for place in derivative.returned]), pullback

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> CompiledGradient:
        """Every kernel of such a call, and of a pullback with every cotangent. It needs no GPU."""

        def compiled(kernel: Kernel, values: Sequence[Any]) -> CompiledGradient:
            grid = kernel._grid_to_compile(values)
            leaves, operands = operands_of(self._parameters, values, grid)
            call = kernel._prepare(self._parameters, values, grid)
            derivative = derivative_of(kernel, call, leaves, self._wrt(values, leaves))
            return compile_gradient(derivative, operands, target)

        with without_frames():
            return with_values(self._kernel, args, kwargs, compiled)


def vjp(kernel: Kernel | TunedKernel, wrt: str | Sequence[str]) -> Vjp:
    """Derive the gradients of `kernel` by the float `tile.Tensor` parameters that `wrt` names.

    The result is called as the kernel is, and gives the usual result and a pullback. That takes a
    cotangent for each `Out` and `Sum`, and gives a tuple of new arrays.
    """
    return Vjp(kernel, wrt)
