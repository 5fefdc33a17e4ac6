"""Every kernel that the library adds to `catalogue`, on pieces small enough to read the PTX of."""

import functools

import tiledsl as tile
from tiledsl import kernels as K

X = tile.spec(1024, tile.f32)
OUT = X.partition((32,))
ROWS = tile.spec((8, 1024), tile.f32)


def each(module, names, *arguments):
    return {name: (getattr(module, name), *arguments) for name in names.split()}


CASES = {
    **each(K.elementwise, "mul sub div pow fmod minimum maximum mean2 sum2", OUT, X, X),
    **each(K.elementwise, "equal greater greater_equal less less_equal", OUT, X, X),
    **each(K.elementwise, "where", OUT, X, X, X),
    **each(K.elementwise, "clip", OUT, X, -1.0, 1.0),
    **each(K.gradients, "mul_backward div_backward pow_backward", OUT, OUT, X, X, X),
    **each(K.gradients, "minimum_backward maximum_backward", OUT, OUT, X, X, X),
    **each(K.gradients, "sub_backward sum2_backward mean2_backward", OUT, OUT, X),
    **each(K.gradients, "where_backward", OUT, OUT, X, X),
    **each(K.gradients, "clip_backward", OUT, X, X, -1.0, 1.0),
    **each(K.movement, "copy", OUT, X),
    **each(K.reductions, "partial_sums", tile.spec(4, tile.f32).partition((1,)), X, 0, 32, 8),
    **each(K.reductions, "cumsum", X.partition((None,)), X, None, 0, 32),
}


@functools.cache
def compiled(name):
    kernel, *arguments = CASES[name]
    return kernel.compile(*arguments, target="sm_89")
