"""A derived kernel, as one that the runtime can launch."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..autodiff.flow import WRITES
from ..autodiff.parameters import Size
from ..frontend.dependencies import Dependencies
from ..frontend.entry import CallForm
from ..frontend.parameters import Parameter, Role
from ..frontend.tracing import Traced
from ..ir import core as ir
from ..ir.ops.arrays import parameters_reached
from ..runtime.compile.sums import variants_of
from ..runtime.compile.variants import Variants
from ..runtime.kernel import Kernel
from ..runtime.launch.definitions import Definition


class _Derived(Definition):
    def __init__(self, source: str, kernel: ir.Kernel, parameters: list[Parameter]) -> None:
        super().__init__(kernel.name, inspect.Signature())
        self._parameters = parameters
        self._variants = variants_of(source, Traced(kernel, Dependencies(), {}))

    @property
    def parameters(self) -> list[Parameter]:
        return self._parameters

    def variants(self, key: Hashable, form: CallForm, arguments: Sequence[Any]) -> Variants:
        return self._variants


class Launcher:
    def __init__(
        self,
        source: str,
        kernel: ir.Kernel,
        declared: Mapping[ir.Value, Parameter],
        options: dict[str, Any],
    ) -> None:
        """`declared` has the forward kernel's own parameters."""
        self.values, written = (
            kernel.body.arguments,
            parameters_reached(kernel.find(*WRITES, "begin_sum")),
        )
        parameters = [_parameter(v, declared.get(v), v in written) for v in self.values]
        launcher = object.__new__(Kernel)
        launcher._define(_Derived(source, kernel, parameters), dict(options))
        self.kernel = launcher[()]

    def arguments(self, given: Mapping[ir.Value, Any], sizes: Mapping[ir.Value, Any]) -> list[Any]:
        """`sizes` has the geometry of each array."""
        return [
            (sizes[v.array].shape if v.kind == "dim" else sizes[v.array].strides)[v.axis]
            if isinstance(v, Size)
            else given[v]
            for v in self.values
        ]


def _parameter(value: ir.Value, declared: Parameter | None, is_written: bool) -> Parameter:
    if value.is_scalar:
        return Parameter(value.name, Role.SCALAR, value.dtype)
    if declared and declared.role is Role.POINTER:
        return declared
    is_list = bool(declared and declared.is_list)
    return Parameter(value.name, Role.MUT if is_written else Role.TENSOR, is_list=is_list)
