"""PyTorch and CuPy, whose arrays bring a current stream with them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

StreamReader = Callable[[int], int]
"""Gives a library's current stream on the GPU with some ordinal."""


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_cupy(value: Any) -> bool:
    return is_instance(value, "cupy", "ndarray")


def holder(array: Any) -> Any:
    """Keeps its memory of now allocated. PyTorch can give a tensor other memory, as `.to` does."""
    return array.detach() if is_torch(array) else array


def _torch_stream() -> StreamReader:
    # Ten times as fast as torch.cuda.current_stream, and what PyTorch's own compiler calls.
    reader: StreamReader = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return reader


def _cupy_stream(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)


def stream_reader(array: Any) -> StreamReader | None:
    """For an array on a GPU."""
    return _torch_stream() if is_torch(array) else _cupy_stream if is_cupy(array) else None


def torch_current_stream(ordinal: int) -> int:
    """PyTorch's current stream, or 0, the default one, if it is not using a GPU."""
    cuda = sys.modules.get("torch.cuda")
    return _torch_stream()(ordinal) if getattr(cuda, "_initialized", False) else 0


def current_streams(ordinal: int) -> list[int]:
    """Of each library that may be using the GPU."""
    streams = [_cupy_stream(ordinal)] if "cupy" in sys.modules else []
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        streams.append(_torch_stream()(ordinal))
    return streams


@functools.cache
def autograd_notifier() -> Callable[[Sequence[Any]], object]:
    """Tells autograd that tensors were written, so that one it saved cannot change unnoticed."""
    torch = sys.modules["torch"]
    if torch.__version__ >= "2.5":
        notify: Callable[[Sequence[Any]], object] = torch._C._increment_version
        return notify
    increment = torch.autograd.graph.increment_version
    return lambda tensors: [increment(tensor) for tensor in tensors if not tensor.is_inference()]
