"""Turns a kernel into a PyTorch custom op, which `torch.compile` and `torch.export` can trace."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Sequence
from typing import Any

from ..errors import LaunchError
from ..frontend.parameters import Parameter, Role
from .arrays import Partitioned, partition
from .kernel import Kernel
from .launch.aliasing import OverlapError
from .launch.arguments import refuse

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
        operands, outs = [], []
        for parameter in self._parameters:
            value = values[parameter.name]
            if parameter.role is not Role.OUT:
                operands.append(value)
            elif value is None:
                operands += [None, []]
            elif isinstance(value, Partitioned):
                operands += [value.array, [size or _WHOLE_AXIS for size in value.piece]]
                outs.append(value.array)
            else:
                raise refuse(parameter, "is a tile.Out, so pass tile.partition(array, shape)")
        self.op(*operands, self._grid)
        return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def _constant_type(kernel: Kernel, name: str) -> str | None:
    annotation = kernel._definition.signature.parameters[name].annotation
    if isinstance(annotation, str):
        annotation = eval(annotation, getattr(inspect.unwrap(kernel), "__globals__", {}))
    if typing.get_origin(annotation) is typing.Union:  # Const[int] | None
        return _CONSTANTS.get(typing.get_args(annotation)[0].__origin__ | None)
    return _CONSTANTS.get(getattr(annotation, "__origin__", None))


def _declaration(kernel: Kernel, parameter: Parameter, number: int) -> str:
    name, dtype, optional = parameter.name, parameter.dtype, "?" * parameter.optional
    if parameter.role is Role.CONST:
        return f"{_constant_type(kernel, name)} {name}"
    if dtype is not None:
        return f"{'float' if dtype.is_float else 'SymInt' if dtype.is_integer else 'bool'} {name}"
    if parameter.role is Role.TENSOR:
        return f"Tensor{optional} {name}"
    written = f"Tensor(a{number}!){optional} {name}"
    return f"{written}, int[] {name}__piece" if parameter.role is Role.OUT else written


def _launch_on_old_inputs(kernel: Kernel, values: dict[str, Any]) -> None:
    """An input keeps the values that it had before the launch, in a copy if it has to.

    PyTorch's compiler takes that for granted: it drops copies that keep an input apart from an
    output, and adds some where the two are one.
    """
    definition = kernel._definition
    while True:
        try:
            definition.launch(kernel, [values[each.name] for each in definition.parameters])
            return
        except OverlapError as error:
            if error.input is None:
                raise
            values[error.input] = values[error.input].clone()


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
    fixable = [each.name for each in definition.parameters if each.role is Role.CONST]
    if unknown := constants.keys() - fixable:
        raise LaunchError(f"{kernel.name} has no tile.Const parameter `{min(unknown)}`")
    for each in fixable:
        if each not in constants and _constant_type(kernel, each) is None:
            if each not in defaults:
                raise LaunchError(f"PyTorch cannot pass `{each}`, so give torch_op its value")
            constants[each] = defaults[each]
    parameters = [each for each in definition.parameters if each.name not in constants]

    def launch(*operands: Any) -> None:
        given, values = iter(operands), dict(constants)
        for parameter in parameters:
            value = next(given)
            if parameter.role is Role.OUT:
                piece = tuple([size or None for size in next(given)])
                value = None if value is None else partition(value, piece)
            values[parameter.name] = tuple(value) if isinstance(value, list) else value
        grid = next(given)
        _launch_on_old_inputs(careful if grid is None else careful[grid], values)

    careful = kernel._keeping_inputs()
    schema = [_declaration(kernel, each, number) for number, each in enumerate(parameters)]
    written = (Role.OUT, Role.MUT, Role.POINTER)
    torch.library.custom_op(
        name,
        launch,
        mutates_args=[each.name for each in parameters if each.role in written],
        schema=f"({', '.join([*schema, 'SymInt[]? launch__grid'])}) -> ()",
    )
    defaults = {each: value for each, value in defaults.items() if each not in constants}
    op = getattr(getattr(torch.ops, parts[0]), parts[1]).default
    return TorchOp(op, parameters, defaults, None)
