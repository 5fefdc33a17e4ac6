"""The classes of `transformers` whose code the replacements follow."""

import inspect
import sys
from typing import Any

from torch import nn

from ._checks import has_own_forward
from ._subclasses import original_class

PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
}
"""Each family's `model_type`, and how the names of its classes begin."""
_ROLES = {
    "RMSNorm": "norm",
    "MLP": "mlp",
    "Experts": "experts",
    "Attention": "attention",
    "RotaryEmbedding": "rotary",
    "DecoderLayer": "layer",
    "Model": "decoder",
    "ForCausalLM": "loss",
}
_KNOWN = {
    (f"transformers.models.{family}.modeling_{family}", prefix + suffix): role
    for family, prefix in PREFIXES.items()
    for suffix, role in _ROLES.items()
}
_GEMMA3 = "transformers.models.gemma3.modeling_gemma3"
_KNOWN[_GEMMA3, "Gemma3TextModel"] = _KNOWN.pop((_GEMMA3, "Gemma3Model"))  # That one has images


def _role(cls: type) -> str | None:
    return _KNOWN.get((cls.__module__, cls.__name__))


def role_of(module: nn.Module) -> str | None:
    """That of the known class that it is an instance of."""
    return next(filter(None, map(_role, type(module).__mro__)), None)


def is_stock_class(cls: type) -> bool:
    return _role(cls) is not None


def stock_class(module: nn.Module) -> Any:
    """Its nearest class that `transformers` wrote for a model, known to us or not."""
    classes = type(module).__mro__
    return next(cls for cls in classes if cls.__module__.startswith("transformers.models."))


def why_not_stock(module: nn.Module) -> str | None:
    """Why a module may run other code than `transformers` gave it."""
    cls = original_class(module)
    if not is_stock_class(cls):
        return f"its class is {cls.__name__}, which may compute something else"
    if has_own_forward(module):
        return "its `forward` has been wrapped or replaced"
    home = sys.modules[cls.__module__]
    functions = {"forward": cls.forward}
    if _role(cls) == "attention":
        functions["apply_rotary_pos_emb"] = home.apply_rotary_pos_emb
    for name, function in functions.items():
        # Anyone's wrapper can copy the names, but not the file that its code is in.
        if not all(_is_from_transformers(each) for each in _wrappers(function)):
            return f"`{name}` has been replaced in its class or file"
    return None


def _wrappers(function: object) -> list[object]:
    inner = getattr(function, "__wrapped__", None)
    return [function, *([] if inner is None else _wrappers(inner))]


def _is_from_transformers(function: object) -> bool:
    """Or `no_grad`; or the hub's package, which wraps a `forward` and makes a function a module."""
    function = type(function).forward if isinstance(function, nn.Module) else function
    home = function.__globals__["__name__"] if inspect.isfunction(function) else ""
    return str(home).startswith(("transformers.", "kernels.", "torch.utils._contextlib"))
