"""What the GPU offers, for choosing default tiles. The kernels themselves never ask."""

from tiledsl.codegen.targets import Target
from tiledsl.runtime.devices import device_for

__all__ = ["Target", "current_target"]


def current_target() -> Target:
    """Its `shared_bytes` is the card's own, which the target's name does not tell."""
    return device_for(()).target
