"""Runs PTX on the CPU, and reports what would be undefined on a GPU."""

from .memory import Buffer
from .program import Program
from .reports import Kind, SimulationError
from .schedule import Schedule
from .tensor_maps import encode_tensor_map

__all__ = ["Buffer", "Kind", "Program", "Schedule", "SimulationError", "encode_tensor_map"]
