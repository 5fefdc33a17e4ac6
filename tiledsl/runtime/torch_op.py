"""Turns a kernel into a PyTorch custom op, which `torch.compile` and `torch.export` can trace."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import LaunchError
from ..frontend.parameters import Parameter, Role
from .arrays import Partitioned, Ragged, partition
from .kernel import Kernel
from .launch.aliasing import OverlapError
from .launch.arguments import refuse
from .launch.spreading import check_members, replace_arrays

_CONSTANTS: dict[Any, str] = {int: "int", float: "float", bool: "bool", str: "str"}
_CONSTANTS |= {kind | None: f"{name}?" for kind, name in _CONSTANTS.items()}
_CONSTANTS |= {tuple[int, ...]: "int[]"}
_WHOLE_AXIS = 0
"""Stands for None in the shape of a piece."""


class TorchOp:
    """Called as its kernel is. It launches through `.op`, the operator in `torch.ops`."""

    __iter__ = None  # Python would otherwise try every grid.

    def __init__(
        self,
        op: Any,
        parameters: Sequence[Parameter],
        defaults: dict[str, Any],
        grid: Sequence[Any] | None,
    ) -> None:
        self.op, self._parameters, self._defaults, self._grid = op, parameters, defaults, grid

    def __getitem__(self, grid: Any) -> TorchOp:
        extents = grid if isinstance(grid, tuple | list) else [grid]
        return TorchOp(self.op, self._parameters, self._defaults, extents)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """torch.compile traces this, so it is plain Python."""
        names = [parameter.name for parameter in self._parameters]
        values = {**self._defaults, **dict(zip(names, args)), **kwargs}
        is_repeated = any(name in kwargs for name in names[: len(args)])
        if len(args) > len(names) or is_repeated or sorted(values) != sorted(names):
            raise LaunchError(f"this op takes the arguments ({', '.join(names)})")
        given = [pair for each in self._parameters for pair in _flattened(each, values[each.name])]
        operands, extras, outs = _operands(given)
        _refuse_tangents([*operands, *extras])
        self.op(*operands, self._grid, *extras)
        return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def _flattened(parameter: Parameter, value: Any) -> list[tuple[Parameter, Any]]:
    if parameter.role is not Role.TUPLE:
        return [(parameter, value)]
    check_members(parameter, value)
    return [
        pair for member, item in zip(parameter.members, value) for pair in _flattened(member, item)
    ]


def _operands(given: list[tuple[Parameter, Any]]) -> tuple[list[Any], list[Any], list[Any]]:
    """Those before the grid, those after it, and the arrays that a launch returns.

    After it come the offsets, and a tensor or None for each scalar.
    """
    operands, scalars, outs, offsets = [], [], [], []
    for parameter, value in given:
        if parameter.dtype is not None:
            is_read_late = _is_beside(value, given)
            unused = 0 if parameter.dtype.is_integer else 0.0 if parameter.dtype.is_float else False
            operands.append(unused if is_read_late else value)
            scalars.append(value if is_read_late else None)
        elif parameter.role is not Role.OUT:
            operands.append(value)
            if parameter.is_returned and value is not None:
                outs.append(value)
        elif value is None:
            operands += [None, []]
        elif isinstance(value, Partitioned | Ragged) and value.piece is not None:
            operands += [value.array, [size or _WHOLE_AXIS for size in value.piece]]
            outs.append(value.array)
            offsets.append(value.offsets if isinstance(value, Ragged) else None)
            if offsets[-1] is not offsets[0]:
                raise refuse(parameter, "must be partitioned by the same offsets as the others")
        else:
            raise refuse(parameter, "is a tile.Out, so pass tile.partition(array, shape)")
    return operands, [offsets[0] if offsets else None, *scalars], outs


def _is_beside(scalar: Any, given: list[tuple[Parameter, Any]]) -> bool:
    """Whether it is a tensor of no axes where the arrays are. PyTorch reads any other at once."""
    import torch

    if not isinstance(scalar, torch.Tensor) or scalar.ndim:
        return False
    for parameter, value in given:
        array = value[0] if isinstance(value, tuple | list) and value else value
        if parameter.dtype is None and isinstance(array, torch.Tensor):
            return bool(array.device == scalar.device)
    return False


def _refuse_tangents(operands: Sequence[Any]) -> None:
    """PyTorch would take the outputs' tangents to be zero, and say nothing."""
    import torch
    from torch.autograd.forward_ad import unpack_dual

    for each in operands:
        if isinstance(each, tuple | list):
            _refuse_tangents(each)
        elif isinstance(each, torch.Tensor) and unpack_dual(each).tangent is not None:
            raise NotImplementedError("a tile.torch_op has no forward-mode derivative")


def _constant_type(parameter: Parameter) -> str | None:
    name = _CONSTANTS.get(parameter.annotation)
    return _CONSTANTS.get(parameter.annotation | None) if name and parameter.optional else name


def _leaves(parameter: Parameter) -> list[Parameter]:
    if parameter.role is not Role.TUPLE:
        if parameter.role is Role.CONST and _constant_type(parameter) is None:
            raise LaunchError(f"PyTorch cannot pass `{parameter.name}`; move it out of its tuple")
        return [parameter]
    if parameter.repeats or parameter.optional:
        raise LaunchError(f"an op's tuples have fixed lengths, and `{parameter.name}` has none")
    members = map(parameter.member, range(len(parameter.members)))
    return [leaf for member in members for leaf in _leaves(member)]


def _operand_name(leaf: Parameter) -> str:
    return leaf.name.replace(".", "__")


def _declaration(leaf: Parameter, number: int) -> str:
    name, dtype = _operand_name(leaf), leaf.dtype
    if leaf.role is Role.CONST:
        return f"{_constant_type(leaf)} {name}"
    if dtype is not None:
        return f"{'float' if dtype.is_float else 'SymInt' if dtype.is_integer else 'bool'} {name}"
    tensor = f"Tensor(a{number}!)" if leaf.is_written else "Tensor"
    declared = f"{tensor}{'[]' * leaf.is_list}{'?' * leaf.optional} {name}"
    return f"{declared}, int[] {name}__piece" if leaf.role is Role.OUT else declared


def _assembled(
    parameter: Parameter, operands: Iterator[Any], extras: Iterator[Any], offsets: Any
) -> Any:
    """Undoes `_operands`."""
    if parameter.role is Role.TUPLE:
        return tuple([_assembled(each, operands, extras, offsets) for each in parameter.members])
    value = next(operands)
    if parameter.dtype is not None and (array := next(extras, None)) is not None:
        return array
    if parameter.role is Role.OUT:
        piece = tuple([size or None for size in next(operands)])
        return None if value is None else partition(value, piece, offsets=offsets)
    return tuple(value) if isinstance(value, list) else value


def _launch_on_old_inputs(kernel: Kernel, values: list[Any]) -> None:
    """An input keeps the values that it had before the launch, in a copy if it has to.

    PyTorch's compiler takes that for granted: it drops copies that keep an input apart from an
    output, and adds some where the two are one.
    """
    definition = kernel._definition
    while True:
        try:
            kernel._run(values)
            return
        except OverlapError as error:
            if error.input is None:
                raise
            copy = functools.partial(_copy_if_named, error.input)
            values = replace_arrays(definition.parameters, values, copy)


def _copy_if_named(name: str, leaf: Parameter, tensor: Any) -> Any:
    return tensor.clone() if leaf.name == name else tensor


def torch_op(kernel: Kernel, name: str, /, **constants: Any) -> TorchOp:
    """Register `kernel` as the operator `namespace::name`, which writes what the kernel writes.

    `constants` fixes `tile.Const` parameters, as those of a type that PyTorch lacks need.
    """
    import torch

    if not isinstance(kernel, Kernel):
        raise LaunchError(f"torch_op takes a tile.Kernel, not {kernel!r}")
    parts = name.split("::")
    if len(parts) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise LaunchError(f"an op's name has the form `namespace::name`, not {name!r}")
    definition = kernel._definition
    declared = definition.signature.parameters.values()
    defaults = {each.name: each.default for each in declared if each.default is not each.empty}
    fixable = {each.name: each for each in definition.parameters if each.role is Role.CONST}
    if unknown := constants.keys() - fixable:
        raise LaunchError(f"{kernel.name} has no tile.Const parameter `{min(unknown)}`")
    for each, constant in fixable.items():
        if each not in constants and _constant_type(constant) is None:
            if each not in defaults:
                raise LaunchError(f"PyTorch cannot pass `{each}`, so give torch_op its value")
            constants[each] = defaults[each]
    parameters = [each for each in definition.parameters if each.name not in constants]
    leaves = [leaf for parameter in parameters for leaf in _leaves(parameter)]
    count = len(leaves) + sum(leaf.role is Role.OUT for leaf in leaves)

    def launch(*given: Any) -> None:
        operands, grid, extras = iter(given), given[count], iter(given[count + 1 :])
        offsets = next(extras, None)  # PyTorch leaves out the last ones, if they are None.
        values = [
            constants[p.name] if p.name in constants else _assembled(p, operands, extras, offsets)
            for p in definition.parameters
        ]
        _launch_on_old_inputs(careful if grid is None else careful[grid], values)

    careful = kernel._keeping_inputs()
    schema = [_declaration(leaf, number) for number, leaf in enumerate(leaves)]
    schema += ["SymInt[]? launch__grid", "Tensor? launch__offsets=None"]
    schema += [f"Tensor? {_operand_name(leaf)}__array=None" for leaf in leaves if leaf.dtype]
    torch.library.custom_op(
        name,
        launch,
        mutates_args=[_operand_name(leaf) for leaf in leaves if leaf.is_written],
        schema=f"({', '.join(schema)}) -> ()",
    )
    defaults = {each: value for each, value in defaults.items() if each not in constants}
    op = getattr(getattr(torch.ops, parts[0]), parts[1]).default
    return TorchOp(op, parameters, defaults, None)
