"""Shows a differentiable launch to torch.compile, as one operator for each pass.

The gradient is derived while the graph is traced, for the example's sizes. What the forward pass
saves is then an ordinary tensor, whose shape is a formula of the symbolic ones.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..deployment.tuning import TunedKernel
from ..errors import LaunchError
from ..frontend.parameters import Parameter, Role
from ..ir.core import Constant, Value
from ..ir.preamble import on_host, ops_behind
from ..runtime.arrays import Array, Partitioned, Ragged, Spec, partition
from ..runtime.arrays.specs import as_dtype
from ..runtime.kernel import Kernel
from ..runtime.launch.aliasing import OverlapError
from ..runtime.launch.calls import as_result
from ..runtime.queues.streams import current_context
from .autograd import Passes, record, requiring_grad
from .derivatives import Derivative, Outline, operands_of
from .vjp import derivative_of

_registered: list[Any] = []
"""An operator can take only a number in place of a Python object."""
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    **{kind: getattr(operator, kind) for kind in ("eq", "ne", "lt", "le")},
    "and": operator.and_,
    "or": operator.or_,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
}


def register(item: Any) -> int:
    _registered.append(item)
    return len(_registered) - 1


class _Slot(NamedTuple):
    """An item of one of an operator's lists."""

    list: str
    place: int


class _Template(NamedTuple):
    """A value whose tensors and numbers are passed beside it."""

    value: Any
    use: Callable[..., Any]

    def filled(self, **lists: Sequence[Any]) -> Any:
        return _mapped(self.value, lambda v: lists[v.list][v.place] if type(v) is _Slot else v)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list) and not isinstance(value, _Slot | Spec):
        items = [_mapped(each, change) for each in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return change(value)


def _arguments(value: Any, use: Callable[..., Any], written: Sequence[Any] = ()) -> tuple[Any, ...]:
    """For an operator that calls `use(*value)`."""
    lists: dict[str, list[Any]] = {"written": [], "read": [], "integers": [], "floats": []}

    def slot(item: Any) -> Any:
        if isinstance(item, Tensor):
            name = "written" if any(item is each for each in written) else "read"
        elif isinstance(item, torch.SymInt | torch.SymFloat):
            name = "integers" if isinstance(item, torch.SymInt) else "floats"
        else:
            return item
        lists[name].append(item)
        return _Slot(name, len(lists[name]) - 1)

    template = _Template(_mapped(value, slot), use)
    return register(template), *lists.values()


def _run_launch(key: int, written: Any, read: Any, integers: Any, floats: Any) -> None:
    template = _registered[key]
    lists = {"written": written, "integers": integers, "floats": floats}
    try:
        template.use(*template.filled(read=read, **lists))
    except OverlapError:  # PyTorch's compiler drops a copy that kept an input apart from an output.
        template.use(*template.filled(read=[each.clone() for each in read], **lists))


def _run_pullback(key: int, written: Any, read: Any, integers: Any, floats: Any) -> list[Tensor]:
    template = _registered[key]
    derivative, *given = template.filled(read=read, integers=integers, floats=floats)
    return list(derivative.backward(*given))


def _like_inputs(key: int, written: Any, read: Any, integers: Any, floats: Any) -> list[Tensor]:
    derivative, operands, *_ = _registered[key].filled(read=read, integers=integers, floats=floats)
    return [
        read[0].new_empty(operands[place].shape, dtype=_torch_dtype(derivative.values[place]))
        for place in derivative.wrt
    ]


_LISTS = "Tensor[] read, SymInt[] integers, float[] floats"
_derived = torch.library.custom_op(
    "tiledsl::derived",
    _run_launch,
    mutates_args=["written"],
    schema=f"(int key, Tensor(a!)[] written, {_LISTS}) -> ()",
)
_pullback = torch.library.custom_op(
    "tiledsl::pullback",
    _run_pullback,
    mutates_args=(),
    schema=f"(int key, Tensor[] written, {_LISTS}) -> Tensor[]",
)
_pullback.register_fake(_like_inputs)


def _torch_dtype(array: Value) -> Any:
    return getattr(torch, array.dtype.numpy.name)


def _symbolically(values: Sequence[Value], arguments: dict[Value, Any]) -> list[Any]:
    """As `on_host`, on PyTorch's symbols. An op that they lack fixes the sizes behind it."""
    known = dict(arguments)
    for op in ops_behind(values):
        operands = [v.number if isinstance(v, Constant) else known[v] for v in op.operands]
        if op.kind == "dim":
            known[op.result] = (
                len(operands[0])
                if type(operands[0]) in (list, tuple)
                else operands[0].shape[op["axis"]]
            )
        elif op.kind in _SYMBOLIC:
            known[op.result] = _SYMBOLIC[op.kind](*operands)
        else:
            sizes = {v: _sized(each, int) for v, each in arguments.items()}
            (known[op.result],) = on_host([op.result], sizes)
    return [v.number if isinstance(v, Constant) else known[v] for v in values]


def _sized(item: Any, number: Callable[[Any], int]) -> Any:
    if isinstance(item, Tensor):
        return Outline.of(list(map(number, item.shape)), list(map(number, item.stride())))
    return number(item) if isinstance(item, torch.SymInt) else item


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def _example(value: Any, make: Callable[..., Any] = Spec) -> Any:
    def leaf(item: Any) -> Any:
        is_array = isinstance(item, Tensor)
        return (
            make(tuple(map(_hint, item.shape)), as_dtype(item.dtype)) if is_array else _hint(item)
        )

    return _mapped(value, leaf)


def _fixed(parameter: Parameter, value: Any) -> Any:
    """What is compiled into a kernel cannot be a symbol, and nor can a flag."""
    if parameter.role is Role.CONST or isinstance(value, torch.SymBool):
        pin = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
        return _mapped(value, lambda item: pin[type(item)](item) if type(item) in pin else item)
    if parameter.role is Role.TUPLE and value is not None:
        return tuple(_fixed(parameter.member(n), each) for n, each in enumerate(value))
    return value


def _run_forward(derivative: Derivative, operands: Sequence[Any], saved: Sequence[Tensor]) -> None:
    if not derivative.is_current():
        raise LaunchError(
            "a global of this kernel has changed since torch.compile derived its gradient"
        )
    derivative.forward(operands, saved)


def _written(leaves: Sequence[Parameter], operands: Sequence[Any]) -> list[Any]:
    pairs = [(leaf, each) for leaf, each in zip(leaves, operands) if leaf.is_written]
    return [array for leaf, each in pairs for array in (each if leaf.is_list else [each])]


def _forward(derivative: Derivative, operands: Sequence[Any]) -> list[Tensor]:
    like, sizes = operands[derivative.wrt[0]], dict(zip(derivative.values, operands))
    saved = [
        like.new_empty(_symbolically(each.extents, sizes), dtype=_torch_dtype(each.array))
        for each in derivative.program.saved
    ]
    written = _written(derivative.leaves, operands) + saved
    _derived(*_arguments((derivative, operands, saved), _run_forward, written))
    return saved


def _backward(*given: Any) -> Any:
    return _pullback(*_arguments(given, Derivative.run_backward))


def _run_plainly(kernel: Kernel, grid: Any, values: Sequence[Any]) -> None:
    (kernel if grid is None else kernel[grid])._keeping_inputs()._run(values)


def _packed(value: Any) -> Any:
    """A graph's node can take plain tuples, but no records. torch.compile traces this."""
    if isinstance(value, Partitioned | Ragged):
        return {
            "array": value[0],
            "piece": value[1],
            "offsets": value[2] if len(value) > 2 else None,
        }
    return tuple([_packed(each) for each in value]) if isinstance(value, tuple | list) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        piece = value["piece"] and tuple(size and int(size) for size in value["piece"])
        return partition(value["array"], piece, offsets=value["offsets"])
    return tuple(map(_unpacked, value)) if isinstance(value, tuple) else value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _record(key: int, grid: Any, args: Any, names: Any, named: Any) -> Any:
    kernel, constants = _registered[key]
    args, kwargs = _unpacked(args), constants | dict(zip(names, _unpacked(named)))
    if is_tuned := isinstance(kernel, TunedKernel):
        tuned, given = (
            kernel if grid is None else kernel[_example(grid)],
            kernel._search.bind(args, kwargs),
        )
        candidate = tuned._rehearse(
            None, _example(given, functools.partial(Array._empty, current_context()))
        )
        _, kernel, completed = tuned._entry(candidate, given)
        values = tuple(completed)
    else:
        values = kernel._definition.bind(args, kwargs)
    parameters = kernel._definition.parameters
    values = tuple(map(_fixed, parameters, values))
    grid = kernel._grid if grid is None else grid if isinstance(grid, tuple) else (grid,)
    leaves, operands = operands_of(parameters, values, grid)
    call = kernel._prepare(parameters, _example(values), _example(grid))
    # Another size may need another trace, or another candidate.
    traced = call.variants.traced.kernel
    checks = [
        op.operands[0] for op in traced.find("require") if is_tuned or "static" in op.attributes
    ]
    all(_symbolically(checks, dict(zip(traced.body.arguments, operands))))
    if wrt := requiring_grad(leaves, operands):
        derivative = derivative_of(kernel, call, leaves, wrt)
        passes = (functools.partial(each, derivative) for each in (_forward, _backward))
        return record(derivative, Passes(*passes), operands)
    with torch.no_grad():
        _derived(*_arguments((kernel, grid, values), _run_plainly, _written(leaves, operands)))
    return as_result([each for leaf, each in zip(leaves, operands) if leaf.is_returned])


def launch(key: int, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _record(
        key, _packed(grid), _packed(args), tuple(kwargs), _packed(tuple(kwargs.values()))
    )
