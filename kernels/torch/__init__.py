"""The library as PyTorch operations with autograd: `from tiledsl.kernels import torch as T`.

Each function is an operator of `torch.ops.tiledsl`, which `torch.compile` keeps whole. Plain eager
calls go round the dispatcher.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "tiledsl.kernels.torch needs PyTorch: pip install torch. "
        "The rest of tiledsl.kernels works without it.",
        name="torch",
    )

from ._attention import attention, varlen_attention
from ._elementwise import (
    add,
    clip,
    div,
    dropout,
    fmod,
    gelu,
    maximum,
    mean2,
    minimum,
    mul,
    pow,
    rope,
    rope_qk,
    scale,
    silu,
    sub,
    sum2,
    swiglu,
    where,
)
from ._layers import gated_linear, gated_mlp, linear
from ._losses import cross_entropy, linear_cross_entropy
from ._optimizers import AdamW
from ._products import matmul
from ._rows import add_rms_norm, layer_norm, residual_rms_norm, rms_norm, softmax
from ._shapes import cumsum, embedding, sum, topk, transpose

__all__ = [
    "AdamW",
    "add",
    "add_rms_norm",
    "attention",
    "clip",
    "cross_entropy",
    "cumsum",
    "div",
    "dropout",
    "embedding",
    "fmod",
    "gated_linear",
    "gated_mlp",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "maximum",
    "mean2",
    "minimum",
    "mul",
    "pow",
    "residual_rms_norm",
    "rms_norm",
    "rope",
    "rope_qk",
    "scale",
    "silu",
    "softmax",
    "sub",
    "sum",
    "sum2",
    "swiglu",
    "topk",
    "transpose",
    "varlen_attention",
    "where",
]
