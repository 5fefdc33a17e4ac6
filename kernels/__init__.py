"""The kernel library: `from tiledsl import kernels as K`.

Host functions, such as `K.mul`, check their arguments, choose piece sizes and allocate. The kernels
behind them, such as `K.elementwise.mul`, use only the public language and are meant to be copied.
"""

from . import elementwise, gradients, movement, normalization, products, reductions
from ._elementwise import (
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
from ._gradients import (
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
from ._reductions import cumsum, sum

__all__ = [
    "add",
    "clip",
    "clip_backward",
    "cumsum",
    "div",
    "div_backward",
    "elementwise",
    "equal",
    "fmod",
    "gradients",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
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
    "pow",
    "pow_backward",
    "products",
    "reductions",
    "sub",
    "sub_backward",
    "sum",
    "sum2",
    "sum2_backward",
    "where",
    "where_backward",
]
