"""The same values in arrays that get different facts, and so different code."""

import numpy as np

STRIDES = ["dense", "transposed", "shifted", "padded", "spaced"]


def strided(array, how):
    *outer, length = array.shape
    if how == "transposed":
        return array.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    if how == "shifted":
        view = np.zeros(array.size + 1, array.dtype)[1:].reshape(array.shape)
    elif how == "padded":
        view = np.zeros((*outer, length + 2), array.dtype)[..., :length]
    elif how == "spaced":
        view = np.zeros((*outer, 2 * length), array.dtype)[..., ::2]
    else:
        return array
    view[...] = array
    return view
