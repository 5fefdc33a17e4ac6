"""The kernel library: `from tiledsl import kernels as K`.

Host functions, such as `K.mul`, check their arguments, choose piece sizes and allocate. The kernels
behind them, such as `K.elementwise.mul`, use only the public language and are meant to be copied.
Those that docs/kernels.md does not list are private.
"""

import sys as _sys

from . import (
    elementwise,
    flash,
    gated,
    gradients,
    losses,
    movement,
    normalization,
    optimizers,
    products,
    reductions,
    scaled,
    selection,
    transformer,
)
from ._host.elementwise import (
    add,
    clip,
    div,
    equal,
    fmod,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    mean2,
    minimum,
    mul,
    pow,
    sub,
    sum2,
    where,
)
from ._host.flash import (
    attention,
    attention_backward,
    paged_attention,
    varlen_attention,
    varlen_attention_backward,
)
from ._host.gated import gated_linear, gated_linear_backward
from ._host.gradients import (
    clip_backward,
    div_backward,
    maximum_backward,
    mean2_backward,
    minimum_backward,
    mul_backward,
    pow_backward,
    sub_backward,
    sum2_backward,
    where_backward,
)
from ._host.linear_loss import linear_cross_entropy, linear_cross_entropy_backward
from ._host.losses import cross_entropy, cross_entropy_backward
from ._host.movement import transpose
from ._host.normalization import (
    add_rms_norm,
    layer_norm,
    layer_norm_backward,
    residual_rms_norm,
    rms_norm,
    rms_norm_backward,
    softmax,
    softmax_backward,
)
from ._host.optimizers import adamw
from ._host.products import grouped_matmul, int4_matmul, matmul
from ._host.reductions import cumsum, sum
from ._host.scaled import quantize, scaled_matmul
from ._host.selection import dropout, embedding, topk
from ._host.transformer import gelu, rope, rope_backward, rope_qk, scale, silu, swiglu

# Stored pickles name a host function by where it once was, as in `_products.matmul`.
for _kernels in (
    *(elementwise, flash, gradients, losses, movement),
    *(normalization, products, reductions, selection, transformer),
):
    _sys.modules["._".join(_kernels.__name__.rsplit(".", 1))] = _sys.modules[__name__]

__all__ = [
    "adamw",
    "add",
    "add_rms_norm",
    "attention",
    "attention_backward",
    "clip",
    "clip_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "div",
    "div_backward",
    "dropout",
    "elementwise",
    "embedding",
    "equal",
    "flash",
    "fmod",
    "gated",
    "gated_linear",
    "gated_linear_backward",
    "gelu",
    "gradients",
    "greater",
    "greater_equal",
    "grouped_matmul",
    "int4_matmul",
    "layer_norm",
    "layer_norm_backward",
    "less",
    "less_equal",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "losses",
    "matmul",
    "maximum",
    "maximum_backward",
    "mean2",
    "mean2_backward",
    "minimum",
    "minimum_backward",
    "movement",
    "mul",
    "mul_backward",
    "normalization",
    "optimizers",
    "paged_attention",
    "pow",
    "pow_backward",
    "products",
    "quantize",
    "reductions",
    "residual_rms_norm",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "rope_qk",
    "scale",
    "scaled",
    "scaled_matmul",
    "selection",
    "silu",
    "softmax",
    "softmax_backward",
    "sub",
    "sub_backward",
    "sum",
    "sum2",
    "sum2_backward",
    "swiglu",
    "topk",
    "transformer",
    "transpose",
    "varlen_attention",
    "varlen_attention_backward",
    "where",
    "where_backward",
]
