"""Finds the replay for a call, by the metadata of its arguments.

Like a replay, the lookup is written out for the kernel's own parameters. Parameter `n` has a value
`vn`; a word `wn`, which is an address or a scalar; and perhaps an array `an`.
"""

from __future__ import annotations

import operator
import os
import sys
import types
from collections.abc import Hashable
from typing import Any

from ...codegen.access_facts import VECTOR_BYTES
from ...frontend.fingerprints import fingerprint
from ...frontend.parameters import Role
from ...ir.dtypes import DType
from ..arrays import Array, Partitioned
from ..interop.libraries import is_cupy
from .calls import as_result
from .plans import MAX_PLANS
from .replay import FORMATS, TENSOR_TYPES, Replay, argument_names, function_of, is_array, listed
from .spreading import Leaves

MOST_ALIASINGS = 4
"""Launches with one key may still differ in how their arrays overlap."""
MOST_LIST_PLANS = 32
"""A key has the address of each array in a list, and its replay keeps a table on the GPU."""

_LOOKUP = """\
def launch(kernel, values):
    [{values}] = values
    try:
        {read}
        key = (kernel._settings, setting(DEVICE), setting(TARGET), {key})
    except RuntimeError:  # A tensor is sparse or nested.
        return kernel._launch(dispatcher, values, None)
    for replay in replays.get(key, ()):
        if replay(kernel._stream, {arguments}):
            return {outs}
    return kernel._launch(dispatcher, values, key)
"""
_READ_OUT = "a{n}, piece{n} = v{n} if type(v{n}) is Partitioned else (v{n}, None)"
_READ_ARRAY = """\
if type(a{n}) in TENSOR_TYPES:
    w{n}, kind{n}, gpu{n} = a{n}.data_ptr(), a{n}.dtype, a{n}.get_device()
    shape{n}, strides{n} = a{n}.shape, a{n}.is_contiguous() or a{n}.stride()
else:
    w{n}, kind{n} = a{n}._glance if type(a{n}) is Array else glance(a{n})
    gpu{n} = shape{n} = strides{n} = None"""
_ARRAY_KEY = f"kind{{n}}, gpu{{n}}, shape{{n}}, strides{{n}}, w{{n}} & {VECTOR_BYTES - 1}"
_dtype_of = operator.attrgetter("dtype")


def _glance(value: Any) -> tuple[int, Any]:
    """The address of any other array, and all else that a launch depends on."""
    if is_cupy(value):
        return value.data.ptr, (value.dtype, value.shape, value.strides, value.device.id)
    return 0, type(value)


def _glance_at_list(value: Any) -> Hashable:
    if type(value) not in (list, tuple):
        return None
    if not value or not TENSOR_TYPES.issuperset(map(type, value)):
        return tuple([each._glance if type(each) is Array else _glance(each) for each in value])
    tensor = sys.modules["torch"].Tensor
    readers = tensor.data_ptr, tensor.get_device, tensor.size, tensor.stride, _dtype_of
    return tuple([tuple(map(read, value)) for read in readers])


class Dispatcher:
    """`deciding` numbers the scalars that choose among plans, and so are part of the key."""

    def __init__(self, parameters: Leaves, deciding: frozenset[int]) -> None:
        self.parameters, self.deciding = parameters, deciding
        self._most = MOST_LIST_PLANS if any(each.is_list for each in parameters) else MAX_PLANS
        self._replays: dict[Hashable, tuple[Replay, ...]] = {}
        read, key = ["pass"], []
        for n, parameter in enumerate(parameters):
            if parameter.is_list:
                read.append(f"w{n}, a{n} = None, v{n}")
                key.append(f"glance_at_list(v{n})")
                continue
            if is_array(parameter):
                is_out = parameter.role is Role.OUT
                read.append((_READ_OUT if is_out else "a{n} = v{n}").format(n=n))
                read += _READ_ARRAY.format(n=n).splitlines()
                key += [_ARRAY_KEY.format(n=n), *[f"piece{n}"] * is_out]
                continue
            key.append(f"type(v{n})")
            if parameter.dtype is not None:
                read.append(f"w{n} = v{n}")
            if parameter.dtype is None or parameter.dtype.name not in FORMATS or n in deciding:
                key.append(f"v{n} if type(v{n}) in PLAIN_TYPES else fingerprint(v{n})")
        outs = [f"a{n}" for n, each in enumerate(parameters) if each.is_returned]
        may_lack_outs = any(each.optional and each.is_returned for each in parameters)
        source = _LOOKUP.format(
            values=listed(f"v{n}" for n in range(len(parameters))),
            read="\n        ".join(read),
            key=listed(key),
            arguments=argument_names(parameters),
            outs=f"as_result([{listed(outs)}])" if may_lack_outs else ", ".join(outs),
        )
        environment: Any = os.environ  # Its own `get` takes as long as reading three tensors.
        names = {
            "setting": environment._data.get,
            "DEVICE": environment.encodekey("TILEDSL_DEVICE"),
            "TARGET": environment.encodekey("TILEDSL_TARGET"),
            "PLAIN_TYPES": {int, bool, str, DType, types.NoneType},
            "TENSOR_TYPES": TENSOR_TYPES,
            "Array": Array,
            "Partitioned": Partitioned,
            "glance": _glance,
            "glance_at_list": _glance_at_list,
            "fingerprint": fingerprint,
            "as_result": as_result,
            "replays": self._replays,
            "dispatcher": self,
        }
        self.launch = function_of(source, names)

    def remember(self, key: Hashable, replay: Replay) -> None:
        if len(self._replays) >= self._most:
            self._replays.clear()
        self._replays[key] = (replay, *self._replays.get(key, ()))[:MOST_ALIASINGS]
