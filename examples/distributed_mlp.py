"""Trains tutorial 8's network on several processes, each with its own share of the batch.

    torchrun --nproc-per-node 2 examples/distributed_mlp.py

Kernels do the arithmetic, and `torch.distributed` adds up the gradients. Both work on PyTorch's
current stream, so neither has to wait on the host. The processes share one compile cache.
"""

import argparse
import importlib
import os

import torch
import torch.distributed as dist

import tiledsl as tile

tutorial = importlib.import_module("08_mlp")
BATCH, FEATURES, HIDDEN, RATE, SIZE = 50, 24, 40, 0.05, 32


@tile.entry
def loss_gradient(dz: tile.Out, losses: tile.Out, out: tile.Tensor, wanted: tile.Tensor):
    """Of the mean squared error over the whole batch, back through the ReLU."""
    y = out.load_like(dz)
    error = y - wanted.load_like(dz)
    losses.store(error * error / BATCH)
    dz.store(tile.where(y > 0, 2 * error / BATCH, 0))


@tile.entry
def descend(weights: tile.Out, gradient: tile.Tensor):
    weights.store(weights.load() - RATE * gradient.load_like(weights))


def pieces(tensor):
    return tile.partition(tensor, (SIZE,) * tensor.ndim)


def gemm(x, y):
    return tutorial.gemm(pieces(x.new_empty(len(x), y.shape[1])), x, y, SIZE)


def matvec(x, vector):
    return tutorial.matvec(pieces(x.new_empty(len(x))), x, vector[:, None], SIZE)


def step(data, wanted, w0, w1):
    hidden = gemm(data, w0)
    out = tutorial.relu(pieces(matvec(hidden, w1)))
    dz, losses = loss_gradient(*(pieces(torch.empty_like(out)) for _ in range(2)), out, wanted)
    dw0, dw1 = gemm(matvec(data.T, dz)[:, None], w1[None, :]), matvec(hidden.T, dz)
    loss = losses.sum()
    for total in (dw0, dw1, loss):
        dist.all_reduce(total)
    descend(pieces(w0), dw0)
    descend(pieces(w1), dw1)
    return loss


def problem():
    """The same on every process: data, what a hidden teacher makes of it, and first weights."""
    torch.manual_seed(0)
    data = torch.randn(BATCH, FEATURES)
    wanted = (data @ torch.randn(FEATURES) / FEATURES**0.5).relu()
    w0, w1 = torch.randn(FEATURES, HIDDEN) / FEATURES**0.5, torch.randn(HIDDEN) / HIDDEN**0.5
    return data, wanted, w0, w1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start it as: torchrun --nproc-per-node 2 {__file__}")

    gpus = torch.cuda.device_count() if tile.device.name() == "cuda" else 0
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each process.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    data, wanted, w0, w1 = (tensor.to(device) for tensor in problem())
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    for number in range(steps):
        loss = step(data[mine], wanted[mine], w0, w1)
        if dist.get_rank() == 0:
            print(f"step {number}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
