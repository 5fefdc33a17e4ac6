"""What `kernel.bind` returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import devices
from .interop.libraries import is_torch
from .replay import as_result, make_replay, replay_arguments

if TYPE_CHECKING:
    from .kernel import Kernel


def bind(kernel: Kernel, values: Sequence[Any], in_full: Callable[[], Any]) -> Callable[[], Any]:
    parameters = kernel._definition.parameters
    call = kernel._prepare_launch(values)
    device = devices.device_for(call.arrays, call.stream)
    device.plan(call)
    if (replay := make_replay(parameters, call, device)) is None:
        return in_full
    repeat = functools.partial(replay, call.stream, *replay_arguments(parameters, values, call))
    result = as_result([array.source for array in call.arrays if array.piece is not None])
    # PyTorch can give a tensor other memory, and free what it had.
    tensors = [array.source for array in call.arrays if is_torch(array.source)]
    address_of: Any = sys.modules["torch"].Tensor.data_ptr if tensors else id
    addresses = [*map(address_of, tensors)]

    def launch() -> Any:
        return result if [*map(address_of, tensors)] == addresses and repeat() else in_full()

    return launch
