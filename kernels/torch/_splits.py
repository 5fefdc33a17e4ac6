"""The axes along which each operator's work can be split among devices.

A rule labels the last axes of arguments and results, as einsum does. `*` stands for all the axes
before, which broadcast, and `_` for one that must be whole. An argument that is not named is whole,
and a result that is not given is dropped. A result without the label is a partial sum, and then an
argument marked `+` is one of its terms.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .._host.arguments import as_axis

Arguments = Mapping[str, Any]
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _sum(given: Arguments) -> str:
    rank = given["x"].ndim
    axes = range(rank) if given["axis"] is None else [as_axis(n, rank) for n in given["axis"]]
    kept = ["_" * given["keepdims"] if n in axes else _LETTERS[n] for n in range(rank)]
    return f"x:{_LETTERS[:rank]} -> *{''.join(kept)}"


def _cumsum(given: Arguments) -> str:
    if given["axis"] is None:
        return "-> *"
    rank = given["x"].ndim
    labels = _LETTERS[:rank].replace(_LETTERS[as_axis(given["axis"], rank)], "_")
    return f"x:{labels} -> *{labels}"


def _matmul(given: Arguments) -> str:
    k = "_" if "activation" in given else "k"
    m, n = "m" * (given["a"].ndim > 1), "n" * (given["b"].ndim > 1)
    return f"a:*{m}{k} b:*{k}{n} +bias:*{m}{n} -> *{m}{n}"


def _gated(given: Arguments) -> str:
    return f"x:*_ gate:h_ up:h_ down:_h +residual:*_ -> *{'h' if given['down'] is None else '_'}"


def _loss(given: Arguments) -> str:
    """A mean divides by what all the rows count."""
    return "-> *" if given["reduction"] == "mean" else "x:*_ logits:*_ targets:* -> *"


def _rope_qk(given: Arguments) -> str:
    """A single head would count as broadcast, but has a result of its own."""
    h = "_" if 1 in (*given["q"].shape[2:3], *given["k"].shape[2:3]) else "h"
    return f"q:bl{h}_ k:bl{h}_ cos:bl_ sin:bl_ -> bl{h}_ bl{h}_"


def _attention(arguments: str, result: str) -> Callable[[Arguments], str]:
    """What is dropped depends on an element's index in the whole."""
    rule = f"{arguments} sinks:h alibi_slopes:h -> {result}"
    return lambda given: "-> *" if given["dropout"] else rule


_BINARY = "add", "sub", "mul", "div", "pow", "fmod", "minimum", "maximum", "sum2", "mean2"
_RULES: dict[str, str | Callable[[Arguments], str]] = {
    **dict.fromkeys([*_BINARY, "where"], "condition:* a:* b:* -> *"),
    **dict.fromkeys(["clip", "scale", "silu", "gelu"], "x:* -> *"),
    "swiglu": "gate:* up:* -> *",
    "dropout": "-> *",
    "rope": "x:*__ -> *__",
    "rope_qk": _rope_qk,
    **dict.fromkeys(["softmax", "layer_norm", "rms_norm"], "x:*_ -> *_"),
    "residual_rms_norm": "x:*_ residual:*_ -> *_",
    **dict.fromkeys(["add_rms_norm", "topk"], "x:*_ residual:*_ -> *_ *_"),
    "transpose": "x:*mn -> *nm",
    "embedding": "table:_d indices:* -> *d",
    "sum": _sum,
    "cumsum": _cumsum,
    **dict.fromkeys(["matmul", "activated_matmul"], _matmul),
    "linear": "x:*k weight:nk +bias:n +residual:*n -> *n",
    **dict.fromkeys(["gated", "gated_inference"], _gated),
    **dict.fromkeys(["cross_entropy", "linear_cross_entropy"], _loss),
    "linear_cross_entropy_with_gradients": _loss,
    "attention": "q:bh__ k:bh__ v:bh__ -> bh__",
    "general_attention": _attention("q:bh__ k:bh__ v:bh__ mask:bh__ bias:bh__ key_mask:b_", "bh__"),
    "varlen_attention": _attention("q:_h_ k:_h_ v:_h_ mask:h__ bias:h__", "_h_"),
}


def rule_for(name: str, given: Arguments) -> tuple[dict[str, str], list[str], list[str]]:
    """The labels of the arguments by name, the names of the terms, and the results' labels."""
    rule = _RULES.get(name, "-> *")
    arguments, _, results = (rule if isinstance(rule, str) else rule(given)).partition("->")
    pairs = [each.split(":") for each in arguments.split()]
    terms = [name[1:] for name, _ in pairs if name.startswith("+")]
    return {name.lstrip("+"): labels for name, labels in pairs}, terms, results.split()
