"""Puts the library's operations into a model of `transformers`: `patch(model)`.

Attention, its masks and a mixture's experts go through the interfaces that `transformers` has for
them. Every other module gets a subclass whose `forward` calls the original one for whatever it
cannot serve.
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "tiledsl.kernels.transformers needs transformers: pip install transformers. "
        "The rest of tiledsl.kernels works without it.",
        name="transformers",
    )

from ._patch import patch
from ._report import Report

__all__ = ["Report", "patch"]
