"""Changes the `forward` of one module, by giving it a subclass.

A `forward` set on the instance would be bound to it, so `DataParallel`'s replicas would all run the
first, and the cycle would keep a deleted model's memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]
"""A replacement takes the module, the original `forward`, and the arguments of the call."""

_ORIGINALS: dict[type, Any] = {}


@functools.cache
def _subclass(original: Any, replacement: Forward) -> type:
    @functools.wraps(original.forward)  # `Trainer` and `generate` read the signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, original.forward, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original, replacement), self.__getstate__()

    # `save_pretrained` writes the name, and `transformers` looks a model up by its name and file.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members: dict[str, Any] = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "replacement": staticmethod(replacement),
    }
    members["kernel_condition"] = staticmethod(lambda _: False)  # `train()` would add the hub's
    subclass = type(original.__name__, (original,), names | members)
    _ORIGINALS[subclass] = original
    return subclass


def _new(original: type, replacement: Forward) -> Any:
    return object.__new__(_subclass(original, replacement))


def original_class(module: nn.Module) -> Any:
    return _ORIGINALS.get(type(module), type(module))


def replace_forward(module: nn.Module, replacement: Forward | None) -> None:
    """`None` brings back the original."""
    original = original_class(module)
    module.__class__ = original if replacement is None else _subclass(original, replacement)
    if replacement is not None and vars(module).pop("_kernel_repo", None):  # A kernel of the hub
        vars(module).pop("forward", None)


def runs(module: nn.Module, replacement: Forward) -> bool:
    """Whether its own class has that replacement, and not one that it derives from."""
    cls: Any = type(module)
    return "replacement" in cls.__dict__ and cls.replacement is replacement
