"""Stops PyTorch from computing while a graph is recorded: it would do so once, and too early."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import LaunchError


class OnlyViews(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.literals: list[Any] = []

    def check_written(self, tensors: list[Any]) -> None:
        if any(torch._C._is_alias_of(a, b) for a in self.literals for b in tensors):
            raise LaunchError(
                "a tile.Graph cannot write what `torch.tensor` made while it was recorded, since no"
                " launch would set it again; use tile.device.asarray, or make it beforehand"
            )

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, PyTorch would import it, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        # In inference mode, `to` and `reshape` arrive whole. They count as views, but may copy.
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        # It comes from `torch.tensor`, or from `from_numpy`, whose memory cannot be resized.
        if name == "lift_fresh" and args[0].untyped_storage().resizable():
            self.literals.append(args[0])
        if operation.is_view or name.startswith(("empty", "new_empty", "sym_", "is_")):
            return operation(*args, **kwargs)
        raise LaunchError(
            f"a tile.Graph cannot record PyTorch's `{name}`, only views and empty tensors; to mix"
            " PyTorch's operations with kernels, capture both with torch.cuda.graph"
        )
