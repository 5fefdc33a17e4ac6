"""A kernel's parameters, as its annotations declare them."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import re
import types
import typing
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeAlias, TypeVar

from ..errors import CompileError
from ..ir.dtypes import DType, boolean, f64, i64, spelled, tf32
from .fingerprints import MISSING, read_cell
from .pointers import Pointer
from .source import Source
from .sums import Sum
from .views import Mut, Out, Tensor


class Role(enum.Enum):
    TENSOR = "tile.Tensor"
    OUT = "tile.Out"
    MUT = "tile.Mut"
    SUM = "tile.Sum"
    POINTER = "tile.Pointer"
    CONST = "tile.Const"
    NUMBER = "a Python number"
    SCALAR = "a scalar of a dtype"
    TUPLE = "a tuple"


T = TypeVar("T")
Const: TypeAlias = Annotated[T, Role.CONST]
"""`Const[int]` annotates a parameter whose value is compiled into the kernel."""

_VIEWS: dict[Any, Role] = {Tensor: Role.TENSOR, Out: Role.OUT, Mut: Role.MUT, Sum: Role.SUM}
_NUMBERS: dict[Any, DType] = {int: i64, float: f64, bool: boolean}


@dataclass(frozen=True, eq=False)
class Parameter:
    """Those that are made from it are made once, since launches tell them apart by identity."""

    name: str
    role: Role
    dtype: DType | None = None
    """Of a scalar."""
    pointee: DType | None = None
    optional: bool = False
    is_list: bool = False
    """Whether it is a list of arrays that have this role."""
    members: tuple[Parameter, ...] = ()
    """Of a tuple. If that `repeats`, its one member stands for any number."""
    repeats: bool = False
    fields: tuple[str, ...] = ()
    annotation: Any = None
    """The class of a `NamedTuple`, or the `T` of `Const[T]`."""
    stands_for: Parameter | None = None
    """Of an array that is not declared: the scalar that it holds, or the `Out` that it cuts."""
    _placed: dict[int, Parameter] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_written(self) -> bool:
        return self.role in (Role.OUT, Role.MUT, Role.SUM, Role.POINTER)

    @property
    def is_returned(self) -> bool:
        return self.role in (Role.OUT, Role.SUM)

    @property
    def has_fixed_length(self) -> bool:
        return not (self.repeats or self.is_list)

    def member(self, place: int) -> Parameter:
        """Of a tuple or a list."""
        if (known := self._placed.get(place)) is not None:
            return known
        if self.is_list:
            return self._placed.setdefault(place, Parameter(f"{self.name}[{place}]", self.role))
        name = f"{self.name}.{self.fields[place] if self.fields else place}"
        member = replace(self.members[0 if self.repeats else place], name=name)
        return self._placed.setdefault(place, member)

    @functools.cached_property
    def length(self) -> Parameter:
        """The constant that says how many members a tuple was given, or that it is None."""
        return Parameter(self.name, Role.CONST)

    @functools.cached_property
    def as_array(self) -> Parameter:
        return Parameter(self.name, Role.TENSOR, stands_for=self)

    @functools.cached_property
    def offsets(self) -> Parameter:
        return Parameter(f"{self.name}.offsets", Role.TENSOR, stands_for=self)

    @property
    def is_offsets(self) -> bool:
        return self.stands_for is not None and self.stands_for.role is Role.OUT


def annotation_scope(function: types.FunctionType) -> dict[str, Any]:
    """What the names in postponed annotations mean now, while their definition is on the stack."""
    texts = [each for each in function.__annotations__.values() if isinstance(each, str)]
    names = {name for text in texts for name in re.findall(r"(?<![.\w])\w+", text)}
    code, frame = function.__code__, inspect.currentframe()
    cells = zip(code.co_freevars, map(read_cell, function.__closure__ or ()))
    scope = {name: value for name, value in cells if value is not MISSING and name in names}
    while names and (frame := frame and frame.f_back):
        if any(constant is code for constant in frame.f_code.co_consts):
            code = frame.f_code
            is_function = code.co_flags & inspect.CO_OPTIMIZED
            own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} & names
            if own or not is_function:
                variables = frame.f_locals
                scope = {name: variables[name] for name in names if name in variables} | scope
                names -= own
    return scope


def read_parameters(
    function: types.FunctionType, source: Source, scope: dict[str, Any]
) -> list[Parameter]:
    nodes = {n.arg: n for n in ast.walk(source.definition.args) if isinstance(n, ast.arg)}
    parameters = []
    for name, declared in inspect.signature(function).parameters.items():
        try:
            if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
                raise CompileError("a kernel cannot take *args or **kwargs")
            annotation = declared.annotation
            for _ in range(2):  # One that is postponed may be in quotes as well.
                if isinstance(annotation, str):
                    annotation = _resolved(annotation, function, source, scope)
            parameters.append(_parameter(name, annotation, scope))
        except CompileError as error:
            raise CompileError(error.message, source.locate(nodes[name], None)) from None
    return parameters


def _resolved(
    text: str, function: types.FunctionType, source: Source, scope: dict[str, Any]
) -> Any:
    try:
        tree = ast.parse(text.strip(), mode="eval")
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        if lost := names & source.outer_names - scope.keys():
            raise NameError(
                f"`{min(lost)}` belongs to a function that has returned. Apply @tile.entry inside"
                " that function, or drop `from __future__ import annotations`"
            )
        return eval(text, function.__globals__, scope)
    except Exception as error:
        raise CompileError(f"cannot read the annotation `{text}`: {error}") from None


def _record(name: str, record: Any, scope: dict[str, Any]) -> Parameter:
    try:
        hints = typing.get_type_hints(record, localns=scope, include_extras=True)
    except Exception as error:
        raise CompileError(f"cannot read the annotations of `{record.__name__}`: {error}") from None
    members = [_parameter(f"{name}.{each}", hints.get(each), scope) for each in record._fields]
    return Parameter(
        name, Role.TUPLE, members=tuple(members), fields=record._fields, annotation=record
    )


def _parameter(name: str, annotation: Any, scope: dict[str, Any]) -> Parameter:
    choices = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated and Role.CONST in choices[1:]:
        return Parameter(name, Role.CONST, annotation=choices[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [choice for choice in choices if choice is not types.NoneType]
        if len(others) == 1 and (inner := _parameter(name, others[0], scope)).dtype is None:
            return replace(inner, optional=True)
    elif typing.get_origin(annotation) is Pointer:
        if (pointee := spelled(choices[0])) and pointee is not tf32:
            return Parameter(name, Role.POINTER, pointee=pointee)
    elif typing.get_origin(annotation) is list:
        if choices not in ((Tensor,), (Mut,)):
            raise CompileError(
                f"a list holds tile.Tensor or tile.Mut; for others, annotate `{name}` tuple[X, ...]"
            )
        return Parameter(name, _VIEWS[choices[0]], is_list=True)
    elif typing.get_origin(annotation) is tuple:
        repeats = choices[1:] == (...,)
        listed = enumerate(choices[:1] if repeats else choices)
        members = tuple(_parameter(f"{name}[{place}]", each, scope) for place, each in listed)
        return Parameter(name, Role.TUPLE, members=members, repeats=repeats)
    elif isinstance(annotation, type) and hasattr(annotation, "_fields"):
        return _record(name, annotation, scope)
    elif isinstance(annotation, type) and annotation in _VIEWS:
        return Parameter(name, _VIEWS[annotation])
    elif isinstance(annotation, type) and annotation in _NUMBERS:
        return Parameter(name, Role.NUMBER, _NUMBERS[annotation])
    elif dtype := spelled(annotation):
        return Parameter(name, Role.SCALAR, dtype)
    raise CompileError(
        f"annotate `{name}` as tile.Tensor, tile.Out, tile.Mut, tile.Sum, tile.Pointer[dtype],"
        " tile.Const[...], int, float, bool, a dtype, a list of views, or a tuple of these"
    )
