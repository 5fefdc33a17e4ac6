"""The signature, dtypes and constants that a kernel was traced with, and calls as text."""

from __future__ import annotations

import dataclasses
import inspect
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...codegen.access_facts import VECTOR_BYTES, Geometry
from ...codegen.targets import Options, Target
from ...frontend.entry import CallForm
from ...frontend.parameters import Parameter, Role
from ...ir.core import Kernel
from ..arrays.strided import Strided


class Interface(NamedTuple):
    signature: inspect.Signature
    parameters: Sequence[Parameter]
    call: CallForm
    pieces_read: dict[str, set[str | None]]

    def snapshot(self) -> Interface:
        """The caller may go on to change a list that it passed as a constant."""
        return self._replace(call=self.call._replace(forms=_copied(list(self.call.forms), depth=8)))


def _copied(value: Any, depth: int) -> Any:
    if depth and type(value) in (list, tuple):  # A list may hold itself.
        return type(value)(_copied(item, depth - 1) for item in value)
    return value


def show_call(
    kernel: Kernel,
    interface: Interface | None,
    arguments: Sequence[Any],
    aliases: Sequence[tuple[int, int]],
    target: Target,
    options: Options,
) -> str:
    """For example `add(z=f32[1000] in pieces of (256,), x=f32[1000], BK=64) on sm_90a`."""
    parameters, shown = kernel.body.arguments, {}
    for parameter, argument in zip(parameters, arguments):
        is_array = isinstance(argument, Geometry)
        shown[parameter.name] = (
            _show_array(parameter.dtype, argument) if is_array else f"{argument}"
        )
    for read, written in aliases:
        shown[parameters[read].name] = parameters[written].name
    for declared, form in zip(interface.call.leaves, interface.call.forms) if interface else ():
        if declared.role is Role.CONST or declared.name not in shown:
            shown[declared.name] = getattr(form, "__name__", None) or reprlib.repr(form)
        elif declared.is_list:
            length = next(
                a for p, a in zip(parameters, arguments) if p.name == declared.name
            ).shape[0]
            shown[declared.name] = f"{length} of {form.dtype}[{', '.join(':' * form.rank)}]"
        elif declared.role is Role.OUT:
            shown[declared.name] += f" in pieces of {form.piece}"
    listed = ", ".join(f"{name}={text}" for name, text in shown.items())
    changed = [
        f", {field.name}={getattr(options, field.name)}"
        for field in dataclasses.fields(options)
        if getattr(options, field.name) != field.default
    ]
    return f"{kernel.name}({listed}) on {target.name}{''.join(changed)}"


def _show_array(dtype: Any, array: Geometry) -> str:
    text = f"{dtype}{list(array.shape)}"
    if array.strides != Strided.dense(0, dtype, array.shape).strides:
        text += f" with strides {array.strides}"
    if array.misalignment % VECTOR_BYTES:
        text += f" at {array.misalignment % VECTOR_BYTES} bytes past a multiple of {VECTOR_BYTES}"
    return text
