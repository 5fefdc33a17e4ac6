"""Compiles and launches a kernel from a file of tile IR."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..codegen.targets import Options, find_target
from ..errors import CompileError, TileError
from ..frontend.dependencies import Dependencies
from ..frontend.parameters import Parameter, Role
from ..frontend.tracing import Traced
from ..ir import parse
from ..ir.core import Value
from ..ir.ops.arrays import parameters_reached
from ..ir.ops.kinds import KINDS
from ..ir.ops.memory import WRITES
from ..ir.types import TileType
from ..runtime import devices, settings
from ..runtime.arrays import Partitioned, Ragged
from ..runtime.compile.compiled import Compiled
from ..runtime.compile.sums import variants_of
from ..runtime.launch.arguments import ArrayArgument, read_array, read_scalar, refuse
from ..runtime.launch.array_lists import read_list
from ..runtime.launch.calls import Call
from .terminal import UsageError


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CompileError(f"{path} is not text in UTF-8; save it as that") from None


class IrFile:
    def __init__(self, path: str, options: Options, grid: tuple[int, ...]) -> None:
        self.text = read_text(path)
        self.path, self.kernel = path, parse(self.text, path)
        self.options, self.grid = options, grid

    @property
    def is_scheduled(self) -> bool:
        return bool(self.kernel.attributes) or any(
            KINDS[op.kind].meaning is None
            or any(isinstance(value.type, TileType) and value.type.layout for value in op.results)
            for op in self.kernel.body.walk()
        )

    def compile(self, args: Sequence[Any], kwargs: dict[str, Any], target: str | None) -> Compiled:
        call = self._call(args, kwargs)
        return call.compiled(call.grid(), find_target(target or settings.default_target()))

    def launch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Gives the arrays that it writes."""
        call = self._call(args, kwargs)
        devices.device_for(call.arrays).launch(call)
        return {a.parameter.name: a.source for a in call.arrays if a.is_written}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """The verifier checks types, but not all that the frontend keeps to, such as bounds."""
        try:
            yield
        except (TileError, UsageError, OSError, MemoryError):
            raise
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise CompileError(f"{self.path} is well formed, but it failed with {fault}") from None

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        if self.is_scheduled:
            raise UsageError(
                f"{self.path} is scheduled IR, which holds for only one launch's sizes;"
                " start from tile IR, as --stage ir prints it"
            )
        declared = self.kernel.body.arguments
        names = [value.name or f"arg{n}" for n, value in enumerate(declared)]
        grid = [(f"grid.{axis}", extent) for axis, extent in enumerate(self.grid)]
        given = [*zip(names, args), *kwargs.items(), *grid]
        if len(args) > len(names) or sorted(name for name, _ in given) != sorted(names):
            raise UsageError(f"`{self.kernel.name}` takes {', '.join(names) or 'no arguments'}")
        values = dict(given)
        arguments = [self._argument(v, name, values[name]) for v, name in zip(declared, names)]
        variants = variants_of(self.text, Traced(self.kernel, Dependencies(), {}))
        return Call(variants, arguments, (), self.options, None)

    def _argument(self, declared: Value, name: str, value: Any) -> Any:
        if declared.is_scalar:
            return read_scalar(Parameter(name, Role.SCALAR, declared.dtype), value)
        written = parameters_reached(self.kernel.find(*WRITES, "begin_sum"))
        parameter = Parameter(name, Role.MUT if declared in written else Role.TENSOR)
        if declared in parameters_reached(self.kernel.find("view")):
            parameter = Parameter(name, Role.POINTER, pointee=declared.dtype)
        for item in (op.result for op in self.kernel.find("item") if op.operands[0] is declared):
            arrays = read_list(replace(parameter, is_list=True), value)
            first = arrays.views[0]
            if (first.dtype, max(len(first.shape), 1)) != (item.dtype, item.rank):
                raise refuse(parameter, f"must hold arrays of {item.dtype}, of rank {item.rank}")
            return arrays
        if isinstance(value, Partitioned | Ragged):
            raise refuse(parameter, "takes no @piece, since the IR has the pieces' sizes in it")
        array: ArrayArgument = read_array(parameter, value)
        if (array.view.dtype, len(array.view.shape)) != (declared.dtype, declared.rank):
            raise refuse(
                parameter, f"must be an array of {declared.dtype}, of rank {declared.rank}"
            )
        return array
