"""`tile.differentiable`: a kernel whose launches PyTorch's autograd records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..deployment.tuning import TunedKernel
from ..runtime.kernel import Kernel
from .vjp import function_of


class Differentiable:
    """Called as its kernel is. Use the tensors that it returns, which have the gradients."""

    __iter__ = None  # Python would otherwise try every grid.

    def __init__(self, kernel: Kernel | TunedKernel, constants: dict[str, Any]) -> None:
        from . import autograd, operators

        self._name = function_of(kernel, "differentiable").name
        self._kernel, self._constants = kernel, constants
        self._eager, self._traced = autograd.launch, operators.launch
        self._key = operators.register((kernel, constants))

    def __repr__(self) -> str:
        return f"<tile.Differentiable {self._name}>"

    def __getitem__(self, grid: Any) -> _OnGrid:
        """The same, on an explicit grid."""
        return _OnGrid(self, grid)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._launch(None, args, kwargs)

    def _launch(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch.compile traces this, so it is plain Python."""
        import torch

        if torch.compiler.is_compiling():
            return self._traced(self._key, grid, args, kwargs)
        kernel = self._kernel if grid is None else self._kernel[grid]
        return self._eager(kernel, args, self._constants | kwargs)


class _OnGrid:
    def __init__(self, differentiable: Differentiable, grid: Any) -> None:
        self._differentiable, self._grid = differentiable, grid

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._differentiable._launch(self._grid, args, kwargs)


def differentiable(kernel: Kernel | TunedKernel, /, **constants: Any) -> Differentiable:
    """`kernel` for PyTorch, with a derived gradient for each tensor that requires one.

    `constants` fixes `tile.Const` parameters. Under torch.compile, a function can be given only so.
    """
    return Differentiable(kernel, constants)
