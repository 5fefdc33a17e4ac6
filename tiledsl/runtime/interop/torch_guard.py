"""Stops PyTorch from computing while a graph is recorded: it would do so once, and too early."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import LaunchError


class OnlyViews(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, PyTorch would import it, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operation.overloadpacket.__name__
        if operation.is_view or name.startswith(("empty", "new_empty", "sym_", "is_")):
            return operation(*args, **(kwargs or {}))
        raise LaunchError(
            f"a tile.Graph cannot record PyTorch's `{name}`, only views and empty tensors; to mix"
            " PyTorch's operations with kernels, capture both with torch.cuda.graph"
        )
