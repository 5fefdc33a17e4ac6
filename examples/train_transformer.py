"""Trains a small transformer on tiledsl's operations, and again on PyTorch's, and compares losses.

The task is to repeat a run of random tokens, which the model can learn only through attention.
"""

import argparse
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from tiledsl.kernels import torch as T

VOCABULARY = 64
IGNORED = -100


def rope(x, theta=10000.0):
    length, pairs = x.shape[-2], x.shape[-1] // 2
    frequency = theta ** (-torch.arange(pairs, device=x.device) / pairs)
    angle = torch.arange(length, device=x.device)[:, None] * frequency
    (a, b), cos, sin = x.chunk(2, -1), angle.cos(), angle.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


PYTORCH = SimpleNamespace(
    embedding=lambda table, indices: F.embedding(indices, table),
    rms_norm=lambda x, weight: F.rms_norm(x, weight.shape, weight, eps=1e-5),
    matmul=torch.matmul,
    rope=rope,
    attention=lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    swiglu=lambda gate, up: F.silu(gate) * up,
    cross_entropy=lambda logits, targets: F.cross_entropy(logits.mT, targets, reduction="none"),
)


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) * rows**-0.5)


class Block(nn.Module):
    def __init__(self, ops, width, heads):
        super().__init__()
        self.ops, self.heads = ops, heads
        self.gains = nn.Parameter(torch.ones(2, width))
        self.qkv, self.mix = matrix(width, 3 * width), matrix(width, width)
        self.gate_and_up, self.down = matrix(width, 6 * width), matrix(3 * width, width)

    def forward(self, x):
        ops = self.ops
        qkv = ops.matmul(ops.rms_norm(x, self.gains[0]), self.qkv)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = ops.attention(ops.rope(q), ops.rope(k), v, causal=True)
        x = x + ops.matmul(attended.transpose(1, 2).flatten(2), self.mix)
        gate, up = ops.matmul(ops.rms_norm(x, self.gains[1]), self.gate_and_up).chunk(2, -1)
        return x + ops.matmul(ops.swiglu(gate, up), self.down)


class Transformer(nn.Module):
    """`ops` is `tiledsl.kernels.torch` or `PYTORCH`."""

    def __init__(self, ops, width, heads, layers):
        super().__init__()
        self.ops = ops
        self.table = nn.Parameter(torch.randn(VOCABULARY, width))
        self.blocks = nn.Sequential(*(Block(ops, width, heads) for _ in range(layers)))
        self.gain, self.head = nn.Parameter(torch.ones(width)), matrix(width, VOCABULARY)

    def forward(self, tokens, targets):
        """The mean loss of the targets that are not ignored."""
        x = self.blocks(self.ops.embedding(self.table, tokens))
        logits = self.ops.matmul(self.ops.rms_norm(x, self.gain), self.head)
        return self.ops.cross_entropy(logits, targets).sum() / (targets != IGNORED).sum()


def make_batch(size, length):
    """Each row holds one run twice. Nothing can predict the first, so its targets are ignored."""
    rows = torch.randint(VOCABULARY, (size, length // 2)).repeat(1, 2)
    targets = rows.roll(-1, 1)
    targets[:, : length // 2 - 1] = targets[:, -1:] = IGNORED
    return rows, targets


def train(ops, place, steps=100, bf16=True, batch=(64, 48), sizes=(256, 4, 2), compiled=False):
    """The loss of each step. The weights and the data are the same on every call."""
    torch.manual_seed(0)
    model = Transformer(ops, *sizes).to(place)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    forward = torch.compile(model, fullgraph=True) if compiled else model
    losses = []
    for _ in range(steps):
        tokens, targets = (each.to(place) for each in make_batch(*batch))
        with torch.autocast(place, torch.bfloat16, enabled=bf16):
            loss = forward(tokens, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--f32", action="store_true", help="do not autocast to bf16")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("training needs a GPU, and a build of PyTorch with CUDA")
    ours, theirs = (train(ops, "cuda", arguments.steps, not arguments.f32) for ops in (T, PYTORCH))
    print("step  tiledsl  PyTorch")
    for step in sorted({*range(0, arguments.steps, 10), arguments.steps - 1}):
        print(f"{step + 1:4} {ours[step]:8.4f} {theirs[step]:8.4f}")
    print(f"The largest gap is {(ours - theirs).abs().max():.2g}.")


if __name__ == "__main__":
    main()
