"""The host's objects inside a kernel. Whatever is read of one is read again before each launch."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.dtypes import DType
from .context import FUNCTIONS, trace
from .fingerprints import MISSING, fingerprint
from .lists import FrozenList, ListOrTuple

_ATOMS = {int, float, bool, complex, str, bytes, range, DType, types.NoneType, types.EllipsisType}
_COLLECTIONS = {tuple, FrozenList, ListOrTuple, list, dict, set, frozenset, slice}
_CLOSED = enum.Enum, np.dtype, np.generic, type, types.ModuleType, types.FunctionType
_SHORT = 16
MAX_TABLE = 256
_TRACING = "tiledsl.frontend.", "tiledsl.array_api."
_FIXED_MODULES = ("tiledsl", "math", "numpy", "operator")
_OF_ANY_RECORD = {"__new__", "__repr__", "__getnewargs__", "__replace__", "__annotate__"}


def as_constant(value: Any, name: str | Callable[[], str]) -> Any:
    """A host value as a kernel sees it: lists are frozen, and NumPy scalars are Python numbers."""
    kind = type(value)
    if kind is list or (kind is tuple and len(value) > _SHORT):
        known = trace().constants  # One list stays one list, and a table is gone through once.
        if id(value) not in known:
            known[id(value)] = value, _frozen(value, name)
        return known[id(value)][1]
    if kind is tuple:
        return _frozen(value, name)
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(kind, "__dlpack__"):
        name = name if isinstance(name, str) else name()
        raise CompileError(f"`{name}` is an array outside the kernel; pass it as an argument")
    return value


def as_variable(value: Any, name: str | Callable[[], str]) -> Any:
    """As `as_constant`, but a small NumPy array, such as a filter's taps, is a tile."""
    if type(value) is not np.ndarray or not 0 < value.size <= MAX_TABLE:
        return as_constant(value, name)
    for read in ("@.tobytes()", "@.shape", "@.dtype"):
        trace().dependencies.watch(read, value)
    return as_tile(value)


def as_tile(array: np.ndarray[Any, Any]) -> Any:
    """NumPy's floats are f64 by default, so those are weak, as Python's are."""
    dtype = None if array.dtype == float else array.dtype
    return FUNCTIONS["asarray"](as_constant(array.tolist(), "an array"), dtype)


def _frozen(value: Sequence[Any], name: str | Callable[[], str]) -> Sequence[Any]:
    items = [as_constant(item, name) for item in value]
    if type(value) is list:
        return FrozenList(items)
    return value if all(map(operator.is_, items, value)) else tuple(items)


def is_traced(value: Any) -> bool:
    """Whether this exists only while a kernel is traced, as a tile or a view does."""
    return type(value).__module__.startswith(_TRACING) and not isinstance(value, tuple)


def is_stand_in(value: Any) -> bool:
    """Whether it is traced in place of one of Python's objects, whose type it `stands_for`."""
    return is_traced(value) and hasattr(value, "stands_for")


def leaves(value: Any) -> Iterator[Any]:
    """`value` and all that lies in it, but for numbers, strings and the built-in collections."""
    kind = type(value)
    if kind not in _ATOMS and kind not in _COLLECTIONS:
        yield value
    if kind is slice:
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = (*dict.keys(value), *dict.values(value))
    if isinstance(value, tuple | set | frozenset) and not _ATOMS.issuperset(map(type, value)):
        for item in value:
            yield from leaves(item)


def _operators(kind: type) -> list[types.FunctionType]:
    return [
        method
        for base in kind.__mro__
        for name, method in vars(base).items()
        if isinstance(method, types.FunctionType)
        and name.startswith("__")
        and name not in _OF_ANY_RECORD
    ]


def _is_open(value: Any) -> bool:
    """Whether an operator may read state of `value` that its fingerprint does not have."""
    if is_traced(value) or isinstance(value, _CLOSED):
        return False
    if isinstance(value, Iterator):
        raise CompileError("a kernel cannot use up an iterator of the host's; make it a tuple")
    return not isinstance(value, tuple) or bool(_operators(type(value)))


def observe(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` in Python, and not as a kernel would."""
    operands = (*args, *kwargs.values())
    if isinstance(function, types.BuiltinMethodType):
        operands += (function.__self__,)
    inside = list(leaves(operands))
    objects = [each for each in inside if _is_open(each)]
    if not objects:
        return function(*args, **kwargs)
    call = functools.partial(function, *args, **kwargs)
    if any(map(is_traced, inside)):
        result, is_watched = call(), False
    else:
        result, is_watched = trace().dependencies.watch_code(fingerprint(call), "@()", call)
    if not is_watched:
        for each in objects:
            _watch_reach(each, _operators(type(each)))
    return result


def item(container: Any, key: Any) -> Any:
    """A tuple or a dict is watched as a whole, where its name is read."""
    if type(container) in _COLLECTIONS and type(key) in _ATOMS:
        return container[key]
    return observe(operator.getitem, container, key)


def attribute(owner: Any, name: str) -> Any:
    """MISSING if there is none."""
    kind = type(owner)
    if (
        kind in _ATOMS
        or kind in _COLLECTIONS
        or is_traced(owner)
        or (kind is types.ModuleType and owner.__name__ in _FIXED_MODULES)
        or (isinstance(owner, tuple) and name in getattr(kind, "_fields", ()))
    ):
        return getattr(owner, name, MISSING)
    if any(map(is_traced, leaves(owner))):
        value, is_watched = getattr(owner, name, MISSING), False
    else:
        value, is_watched = trace().dependencies.watch_code((id(owner), name), f"@.{name}", owner)
    if not is_watched:
        declared = trace().dependencies.watch(f"@.{name}", kind)
        if isinstance(declared, property) and isinstance(declared.fget, types.FunctionType):
            _watch_reach(owner, [declared.fget])
    return value


def _watch_reach(owner: Any, methods: list[types.FunctionType]) -> None:
    """Methods that ran on tiles cannot run again at a launch, so watch all that they can name."""
    watch, objects, names = trace().dependencies.watch, {id(owner): owner}, set[str]()
    pending: list[Any] = list(methods)
    read: set[tuple[int, str]] = set()
    while pending:
        value = pending.pop()
        if id(value) in objects or type(value) in _ATOMS or is_traced(value):
            continue
        module = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", "")
        if str(module).partition(".")[0] in (*_FIXED_MODULES, "builtins"):
            continue
        objects[id(value)] = value
        if isinstance(value, types.FunctionType):
            used = _names_in(watch("@.__code__", value))
            names |= used
            pending += [watch(f"@[{n!r}]", value.__globals__) for n in used & {*value.__globals__}]
            pending += [watch("@.cell_contents", cell) for cell in value.__closure__ or ()]
        elif isinstance(value, property):
            pending.append(value.fget)
        for each in objects.values():
            for name in [name for name in names if (id(each), name) not in read]:
                read.add((id(each), name))
                stored = inspect.getattr_static(each, name, MISSING)
                if isinstance(stored, property | types.FunctionType):
                    pending.append(stored)
                elif stored is not MISSING and not name.startswith("__"):
                    pending.append(watch(f"@.{name}", each))


def _names_in(code: types.CodeType) -> set[str]:
    nested = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(filter(str.isidentifier, code.co_names)).union(*map(_names_in, nested))
