"""Python numbers as operands. An operator's schema has only tensors."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._host.arguments import refuse
from .._host.promotion import as_python

Operand: TypeAlias = Tensor | float


def as_tensors(
    a: Operand, b: Operand, beside: Tensor | None = None, is_fractional: bool = False
) -> tuple[Tensor, Tensor]:
    """A number becomes a tensor of no axes, with the dtype that the host functions give it."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a, b
    a, b = as_python(a), as_python(b)
    tensor: Any = a if isinstance(a, Tensor) else b if isinstance(b, Tensor) else beside
    if not isinstance(tensor, Tensor):
        raise refuse("a", "must be a tensor, since no other argument is one")
    dtype = tensor.dtype if isinstance(a, Tensor) or isinstance(b, Tensor) else torch.bool
    for each in a, b:
        if (
            is_fractional or isinstance(each, (float, torch.SymFloat))
        ) and not dtype.is_floating_point:
            dtype = torch.float64
        elif isinstance(each, (int, torch.SymInt)) and type(each) is not bool:
            dtype = torch.int64 if dtype is torch.bool else dtype
    return _as_tensor("a", a, tensor, dtype), _as_tensor("b", b, tensor, dtype)


def _as_tensor(name: str, operand: Operand, like: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(operand, (int, float, torch.SymInt, torch.SymFloat)):
        return operand
    if dtype.is_floating_point:  # PyTorch refuses what overflows, unless it is cast.
        return like.new_full((), operand, dtype=torch.float64).to(dtype)
    if dtype is not torch.bool and not torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max:
        raise refuse(name, f"is {operand}, which {dtype} cannot hold")
    return like.new_full((), operand, dtype=dtype)
