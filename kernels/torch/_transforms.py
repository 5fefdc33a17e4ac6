"""What `torch.func` needs. Its `grad` does not take an operator's registered gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch


def is_transformed() -> bool:
    """Whether a transform is on, and none that refuses an `autograd.Function`."""
    if torch.compiler.is_compiling():
        return False
    kinds = [each.key() for each in _functorch.get_interpreter_stack() or ()]
    return bool(kinds) and _functorch.TransformType.Functionalize not in kinds


def for_transforms(
    name: str,
    operator: Callable[..., Any],
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """The operator, in an `autograd.Function`."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(f"tiledsl's `{name}` has no autograd formula")

    members = {
        "forward": staticmethod(lambda *arguments: operator(*arguments)),
        "setup_context": staticmethod(save),
        "backward": staticmethod(backward or refuse),
        "generate_vmap_rule": True,
    }
    function: Any = type(f"tiledsl_{name}", (torch.autograd.Function,), members)
    return function.apply


def requires_grad(x: Tensor) -> bool:
    """Under `vmap` a tensor says that it does not, whatever the one inside it says."""
    while not torch.compiler.is_compiling() and _functorch.is_batchedtensor(x):
        x = _functorch.get_unwrapped(x)
    return bool(x.requires_grad)
