"""Attention's options beside FlexAttention, or cuDNN where it has them, in a model's layout."""

from functools import partial

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tiledsl.kernels import torch as T

from .library import Case, by_autograd, case, normal, offsets_of

WINDOW, CAP = 1024, 50.0
torch._functorch.config.donated_buffer = False  # A backward pass runs many times.


def flex(q, keeps, adjust=None):
    """The arguments are its `mask_mod` and `score_mod`. The mask of blocks is made beforehand."""
    torch._dynamo.reset()
    blocks = create_block_mask(keeps, q.shape[0], None, q.shape[2], q.shape[2])
    attend = torch.compile(flex_attention, dynamic=False)
    return partial(attend, score_mod=adjust, block_mask=blocks, enable_gqa=True)


def cudnn(**options):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    return attend


def ours(**options):
    return partial(T.attention, transposed=True, **options)


def is_causal(b, h, i, j):
    return j <= i


# Each gives our function of `q`, `k` and `v`, and one that makes the peer's.


def window(q):
    def keeps(b, h, i, j):
        return (j <= i) & (i - j < WINDOW)

    return ours(causal=True, window=WINDOW), partial(flex, q, keeps)


def cap(q):
    def adjust(s, b, h, i, j):
        return CAP * torch.tanh(s / CAP)

    return ours(causal=True, softcap=CAP), partial(flex, q, is_causal, adjust)


def alibi(q):
    slopes = 2 ** (-8 * torch.arange(1, q.shape[1] + 1, device="cuda") / q.shape[1])

    def adjust(s, b, h, i, j):
        return s + slopes[h] * (j - i)

    return ours(causal=True, alibi_slopes=slopes), partial(flex, q, is_causal, adjust)


def padding(q):
    """The first sequence is whole, and the last has half of the length."""
    lengths = torch.linspace(1, 0.5, q.shape[0], device="cuda") * q.shape[2]
    is_real = torch.arange(q.shape[2], device="cuda") < lengths[:, None]

    def keeps(b, h, i, j):
        return (j <= i) & is_real[b, j]

    return ours(causal=True, key_mask=is_real), partial(flex, q, keeps)


def mask(q):
    seen = torch.rand(q.shape[0], 1, q.shape[2], q.shape[2], device="cuda") < 0.5
    return ours(mask=seen), partial(cudnn, attn_mask=seen)


def bias(q):
    added = normal(1, q.shape[1], q.shape[2], q.shape[2])
    return ours(bias=added), partial(cudnn, attn_mask=added)


def packed(q):
    """Each row of the batch has four sequences, of a tenth to four tenths of its length."""
    batch, _, length, _ = q.shape
    lengths = [length * n // 10 for n in (3, 1, 2)]
    lengths = [*lengths, length - sum(lengths)]
    offsets = offsets_of(lengths * batch)
    owners = torch.bucketize(torch.arange(length, device="cuda"), offsets, right=True)

    def attend(*inputs):
        tokens = (x.transpose(1, 2).flatten(0, 1) for x in inputs)
        return T.varlen_attention(*tokens, offsets, True).unflatten(0, (batch, -1)).transpose(1, 2)

    return attend, partial(flex, q, lambda b, h, i, j: (j <= i) & (owners[i] == owners[j]))


def inputs_of(batch, heads, key_heads, length, depth):
    return [normal(batch, length, n, depth).transpose(1, 2) for n in (heads, key_heads, key_heads)]


def forward(option, *sizes):
    inputs = inputs_of(*sizes)
    attend, make_peer = option(inputs[0])
    return Case(partial(attend, *inputs), partial(make_peer(), *inputs))


def backward(option, *sizes):
    inputs, dy = inputs_of(*sizes), inputs_of(*sizes)[0]
    attend, make_peer = option(inputs[0])
    return Case(by_autograd(attend, dy, *inputs), by_autograd(make_peer(), dy, *inputs))


USUAL = 2, 32, 8, 4096, 128
SIZES = {window: [USUAL, (2, 8, 4, 4096, 256)], cap: [USUAL, (2, 8, 4, 4096, 256)]}
for each in window, cap, alibi, padding, mask, bias, packed:
    sizes = SIZES.get(each, [USUAL])
    case(f"attention bf16, with {each.__name__}", *sizes)(partial(forward, each))
    case(f"attention_backward bf16, with {each.__name__}", *sizes)(partial(backward, each))
