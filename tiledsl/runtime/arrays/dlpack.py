"""Reads and makes DLPack capsules."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, NamedTuple

from ...ir import dtypes
from ...ir.types import dense_strides
from .strided import Strided, normalised

CPU, CUDA = 1, 2
ON_HOST, ON_GPU = (CPU, 3), (CUDA, 13)
"""Kinds of device, with pinned and with managed memory."""
_READ_ONLY, _IS_COPY = 1, 2

_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}
_OWN_CODES = {"bf16": 4, "f8e4m3": 10, "f8e5m2": 12, "f8e8m0": 14}
_FORMS = {
    dtype: (_OWN_CODES.get(dtype.name, _KIND_CODES[dtype.kind]), 8 * dtype.itemsize, 1)
    for dtype in dtypes.BY_LONG_NAME.values()
} | {dtypes.f4e2m1: (17, 4, 2)}
"""The code, the bits and the lanes of each."""
_DTYPES = {form: dtype for dtype, form in _FORMS.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), None
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer_in(capsule, name))
        if versioned.version[0] == 1:
            return versioned.tensor, versioned
    raise BufferError("its capsule is used up, or of a version of DLPack after 1")


class Loan(NamedTuple):
    view: Strided
    is_writable: bool
    capsule: Any
    """It is never marked as used, so it frees the tensor when Python drops it."""


def _ask(array: Any, stream: int | None, is_written: bool) -> Any:
    """Older producers know fewer of the keywords."""
    current: dict[str, Any] = {"max_version": (1, 1)}
    for keywords in [current | {"copy": False}, current] if is_written else [current]:
        with contextlib.suppress(TypeError):
            return array.__dlpack__(stream=stream, **keywords)
    return array.__dlpack__(stream=stream)


def borrow(array: Any, stream: int | None, is_written: bool) -> Loan:
    """The producer makes `stream` wait for its own work. Raises `BufferError`.

    `is_written` says that writes must reach `array` itself, so that a copy will not do.
    """
    capsule = _ask(array, stream, is_written)
    tensor, versioned = _opened(capsule)
    flags = versioned.flags if versioned else 0
    if is_written and flags & _IS_COPY:
        raise BufferError("its library gave a copy, so what the kernel writes would be lost")
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise BufferError(f"kernels do not take its dtype, {getattr(array, 'dtype', tensor.code)}")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    is_writable = not flags & _READ_ONLY
    return Loan(Strided(address, dtype, shape, normalised(shape, strides)), is_writable, capsule)


def lend(
    view: Strided,
    owner: Any,
    device: tuple[int, int],
    max_version: Any,
    *,
    is_writable: bool,
    is_copy: bool,
) -> Any:
    """NumPy makes the capsule, whose deleter is then C code that is safe on any thread."""
    capsule = view.phantom(owner, is_writable).__dlpack__(max_version=max_version)
    tensor, versioned = _opened(capsule)
    if versioned and is_copy:
        versioned.flags |= _IS_COPY
    tensor.device[:], (tensor.code, tensor.bits, tensor.lanes) = device, _FORMS[view.dtype]
    return capsule
