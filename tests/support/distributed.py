"""Runs a function of a test's module in processes that make a group."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def _member(rank, function, shape, device, path):
    torch.set_num_threads(1)
    backend, size = "gloo" if device == "cpu" else "nccl", torch.Size(shape).numel()
    dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=size)
    function(init_device_mesh(device, shape))
    dist.destroy_process_group()


def on_mesh(function, shape, device, folder):
    """Each process calls `function(mesh)`. The first exception is raised here."""
    arguments = function, shape, device, folder / "store"
    torch.multiprocessing.spawn(_member, arguments, torch.Size(shape).numel())
