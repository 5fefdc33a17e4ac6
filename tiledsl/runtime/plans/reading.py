"""Reads a call's values into symbols, under guards on their types, ranks, dtypes and constants."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ...frontend.fingerprints import fingerprint
from ...ir.analysis.guards import WORD, Guards, Node
from ...ir.analysis.symbols import Symbol, concrete
from ...ir.dtypes import DType
from .. import driver
from ..arrays import Array, Ragged
from ..arrays.foreign import in_elements, is_foreign_array, locate
from ..arrays.memory import StandIn
from ..arrays.strided import Strided, normalised
from ..interop.libraries import StreamReader, is_cupy, is_torch, stream_reader
from ..programs.nodes import (
    Real,
    block,
    call,
    call_c,
    constant,
    integer,
    is_same,
    item,
    late,
    load,
    status_of,
)

_LEAST_ADDRESS = 1 << 32
"""A view of storage that has been freed has its offset for an address."""
_SIZE = 0, WORD[1]
_describe_own = operator.attrgetter("_view", "_memory.context", "_memory.is_writable")
_describe_cupy = operator.attrgetter("data.ptr", "dtype", "shape", "strides", "device.id")


class Unplannable(Exception):
    """Such calls always go the ordinary way."""


class Origin(NamedTuple):
    """The object that a stand-in's memory belongs to."""

    node: Node
    example: Any
    library: StreamReader | None


def _has_fingerprint(expected: Hashable, value: Any) -> bool:
    return fingerprint(value) == expected


def _is_only_fields(value: tuple[Any, ...]) -> bool:
    """As a `NamedTuple` is, so that it can be built again."""
    return hasattr(value, "_fields") and not hasattr(value, "__dict__")


def _describe_tensor(tensor: Any) -> Any:
    try:
        return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.get_device()
    except RuntimeError:  # It is sparse or nested, or has no storage.
        return None


@functools.cache
def _tensor_exchange() -> Any:
    """PyTorch's `dltensor_from_py_object_no_sync`, from DLPack's C exchange API, if it has one."""
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    signature = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    open_capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = (ctypes.c_uint64 * 6).from_address(open_capsule(capsule, b"dlpack_exchange_api"))
    is_known = table[0] % (1 << 32) == 1 and table[5]  # The major version comes first.
    return is_known and ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table[5])


class Reader:
    def __init__(self, *, is_native: bool, pins_sizes: bool = False) -> None:
        self.guards, self.is_native, self.pins_sizes = Guards(), is_native, pins_sizes
        self._offsets: dict[int, tuple[Node, Any]] = {}
        self.origins: dict[Array, Origin] = {}
        """Of each stand-in that is a whole object, and not a view that was made of one."""

    def require_same(self, node: Node, value: Any) -> None:
        self.guards.require(is_same(node, value), 1, 1)

    def read(self, node: Node, value: Any) -> Any:
        """`value` with symbols for its numbers, and stand-ins for its arrays."""
        kind = type(value)
        if value is None or kind is bool or kind is DType:
            self.require_same(node, value)
            return value
        self.require_same(Node("type", node), kind)
        if kind is int and WORD[0] <= value <= WORD[1]:
            return Symbol.of(self.guards, integer(node), value)
        if kind is int and 0 < value < 1 << 64:
            wrapped = integer(call(operator.sub, node, 1 << 64))
            self.guards.require(wrapped, WORD[0], -1)  # Nothing else may read it.
            return Symbol.of(self.guards, wrapped, value - (1 << 64)) + (1 << 64)
        if kind is float:
            return Real(self.guards, node, value)
        if isinstance(value, np.integer | np.float16 | np.float32 | np.float64):
            return self.read(call(kind.item, node), value.item())
        if kind is list:
            return list(self.read(call(tuple, node), tuple(value)))
        if kind is dict:
            keys = concrete(self.read(call(tuple, node), tuple(value)))
            return {key: self.read(call(dict.get, node, key), value[key]) for key in keys}
        if kind is str:
            self.require_same(call(operator.eq, node, value), True)
            return value
        if kind is Ragged:
            return self.ragged(self.items(node, 3), value)
        if kind is tuple or (isinstance(value, tuple) and _is_only_fields(value)):
            items = self.items(node, len(value))
            return tuple.__new__(kind, list(map(self.read, items, value)))
        if kind is Array or is_foreign_array(value):
            return self.array(node, value)
        is_number = hasattr(kind, "__index__") or hasattr(kind, "__float__")
        if is_number and not isinstance(value, int | float | np.generic):
            raise Unplannable  # Its value may change while it stays the same object.
        self.require_same(call(_has_fingerprint, constant(fingerprint(value)), node), True)
        return value

    def ragged(self, nodes: list[Node], value: Ragged[Any]) -> Ragged[Any]:
        """The `Out`s of a launch must have the very same offsets."""
        if id(value.offsets) in self._offsets:
            first, offsets = self._offsets[id(value.offsets)]
            self.require_same(call(operator.is_, first, nodes[2]), True)
        else:
            offsets = self.read(nodes[2], value.offsets)
            self._offsets[id(value.offsets)] = nodes[2], offsets
        return Ragged(self.read(nodes[0], value.array), self.read(nodes[1], value.piece), offsets)

    def items(self, node: Node, count: int) -> list[Node]:
        self.guards.require(Node("length", node), count, count)
        return [item(node, place) for place in range(count)]

    def array(self, node: Node, value: Any) -> Array:
        place = value._place() if type(value) is Array else locate(value)
        if place.gpu is None:
            raise Unplannable
        if type(value) is Array:
            view_node, *kinds = self.items(call(_describe_own, node), 3)
            for kind, example in zip(kinds, _describe_own(value)[1:]):
                self.require_same(kind, example)
            view = self.read(view_node, place.view)
        elif is_cupy(value):
            *fields, device = self.read(call(_describe_cupy, node), _describe_cupy(value))
            view, _ = in_elements(*fields), concrete(device)
        elif is_torch(value) and type(value) in _plain_tensors():
            view = self.tensor(node, value, place.view.dtype)
        else:
            raise Unplannable
        if self.pins_sizes:
            view = Strided(view.address, *concrete(view[1:]))
        if 0 not in view.shape:
            if view.address < _LEAST_ADDRESS:
                concrete(view.address)
            concrete(view.address % view.dtype.itemsize)
        view = view._replace(strides=normalised(view.shape, view.strides))
        return self.stand_in(node, value, view, driver.context(place.gpu), place.is_writable)

    def stand_in(
        self, node: Node, example: Any, view: Strided, context: driver.Context, is_writable: bool
    ) -> Array:
        origin = Origin(node, example, stream_reader(example))
        self.origins[array := Array(StandIn(context, is_writable, origin), view)] = origin
        return array

    def tensor(self, node: Node, tensor: Any, dtype: DType) -> Strided:
        address, shape, strides = self.tensor_fields(node, tensor)
        self.require_same(late(call(sys.modules["torch"].Tensor.is_neg, node)), False)
        return Strided(address, dtype, shape, strides)

    def tensor_fields(self, node: Node, tensor: Any) -> tuple[Any, Any, Any]:
        """The address, the shape and the strides. The device, rank and dtype get guards."""
        exchange = self.is_native and _tensor_exchange()
        # To DLPack, a dtype such as uint4 is one of 8 bits.
        if not exchange or tensor.dtype.itemsize == 1:
            self.require_same(call(operator.attrgetter("dtype"), node), tensor.dtype)
        if not exchange:
            described = self.read(call(_describe_tensor, node), _describe_tensor(tensor))
            address, shape, strides, device = described
            concrete(device)
            return address, shape, strides
        # A DLTensor's words are: data, device, rank and dtype, shape, strides, byte offset.
        example, memory = (ctypes.c_int64 * 6)(), block(*[0] * 6)
        exchange(tensor, example)
        self.guards.require(status := status_of(call_c(exchange, node, memory)), 0, 0)
        fields = Node("add", memory, status)  # So that they are read after the call.
        for place in 1, 2:
            self.guards.require(load(fields, place), example[place], example[place])
        if example[5]:
            start = Node("add", load(fields), load(fields, 5))
        else:
            self.guards.require(load(fields, 5), 0, 0)
            start = load(fields)

        def numbers(place: int, values: Any) -> tuple[Any, ...]:
            array = load(fields, place)
            nodes = (load(array, axis, _SIZE) for axis in range(len(values)))
            return tuple([Symbol.of(self.guards, *pair) for pair in zip(nodes, values)])

        address = Symbol.of(self.guards, start, tensor.data_ptr())
        return address, numbers(3, tensor.shape), numbers(4, tensor.stride())

    def address_of(self, node: Node, example: Any, address: int) -> Any:
        """Of a new array that is like `example`. It has `address` for the rehearsal."""
        self.require_same(Node("type", node), type(example))
        if type(example) is Array:
            view, context, _ = self.items(call(_describe_own, node), 3)
            self.require_same(context, example._context)
            return Symbol.of(self.guards, integer(item(view, 0)), address)
        own = self.tensor_fields(node, example)[0]
        return own + 0 if type(own) is int else Symbol(self.guards, own.terms, 0, address)


def _plain_tensors() -> tuple[type, type]:
    """A subclass may have no memory, or give its own meaning to anything."""
    torch = sys.modules["torch"]
    return torch.Tensor, torch.nn.Parameter
