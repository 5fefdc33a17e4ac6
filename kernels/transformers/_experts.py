"""A mixture's experts, as a function of the experts interface. It never waits for the device."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

import tiledsl as tile

from .._device.activations import BY_NAME
from .._host import products
from .._host.arguments import check
from .._private import planned
from .._tiling import configs, pieces
from ..torch._operators import Function, define
from . import _expert_kernels as kernels
from ._checks import activation_of, is_served, is_watched, why_not_a_factor
from ._families import is_stock_class, stock_class

_PREFIX = "tiledsl_"
_GATE_PIECE = 4, 512


@planned
def _run_outer(x: Tensor, y: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
    config = configs.for_matmul(out.shape, tile.cdiv(x.shape[0], out.shape[0]), check("x", x))
    partition = tile.partition(out, (1, *config.piece))
    return config.applied_to(kernels.grouped_outer)(partition, x, y, offsets, config.step)


def _like_weights(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return dy.new_empty((offsets.shape[0] - 1, dy.shape[1], x.shape[1]))


_grouped_outer = define(
    "grouped_outer(Tensor dy, Tensor x, Tensor offsets) -> Tensor",
    lambda dy, x, offsets: _run_outer(dy, x, offsets, _like_weights(dy, x, offsets)),
    _like_weights,
)
_grouped_linear: Function = define(
    "grouped_linear(Tensor x, Tensor weights, Tensor offsets) -> Tensor",
    lambda x, weights, offsets: products.grouped_matmul(x, weights.mT, offsets),
    lambda x, weights, offsets: x.new_empty((x.shape[0], weights.shape[1])),
    lambda dy, x, weights, offsets, needed: (
        _grouped_linear(dy, weights.mT, offsets) if needed[0] else None,
        _grouped_outer(dy, x, offsets) if needed[1] else None,
    ),
)


def _like_tokens(rows: Tensor, places: Tensor, *_: Tensor) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


def _run_combine(rows: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    out = _like_tokens(rows, places)
    piece = pieces.fitted(out.shape, pieces.ELEMENTWISE)
    return kernels.sum_rows(tile.partition(out, piece), rows, places, places.shape[1])


# Row `r` belongs to token `tokens[r]`, and token `t` has the rows `places[t]`. Each of these is the
# other's gradient, so neither needs atomics.
_combine: Function = define(
    "combine_rows(Tensor rows, Tensor places, Tensor tokens) -> Tensor",
    _run_combine,
    _like_tokens,
    lambda dy, places, tokens: _dispatch(dy, places, tokens),
)
_dispatch: Function = define(
    "dispatch_rows(Tensor x, Tensor places, Tensor tokens) -> Tensor",
    lambda x, places, tokens: x.index_select(0, tokens),
    lambda x, places, tokens: x.new_empty((tokens.shape[0], x.shape[1])),
    lambda dy, places, tokens: _combine(dy, places, tokens),
)
_GATES: dict[str | None, tile.Differentiable] = {
    name: tile.differentiable(kernels.weighted_gate, activation=activation)
    for name, activation in BY_NAME.items()
}


def why_not_served(experts: nn.Module) -> str | None:
    if not is_stock_class(type(experts)) or "_apply_gate" in experts.__dict__:
        return "it may compute something else"
    if activation_of(experts.act_fn) is None:
        return f"its activation, {type(experts.act_fn).__name__}, is not the library's or has hooks"
    if is_watched(experts) or getattr(experts, "_is_expert_parallel", False):
        return "it has hooks, or shares its experts with other processes"
    reason = why_not_a_factor(experts.gate_up_proj) or why_not_a_factor(experts.down_proj)
    return reason and f"it {reason}"


def run(original: str, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """The interface's function."""
    if kwargs or not is_served(args[0]) or why_not_served(module):
        return _function(module, original)(module, *args, **kwargs)
    x, choices, weights = args
    is_cast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    gate_up, down = module.gate_up_proj, module.down_proj
    if is_cast:
        gate_up, down = gate_up.to(dtype), down.to(dtype)

    experts, order = choices.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(down) + 1, device=x.device))
    rows = torch.arange(len(order), device=x.device)
    places = torch.empty_like(order).scatter_(0, order, rows).view(choices.shape)
    tokens = order // choices.shape[1]

    both = _grouped_linear(_dispatch(x.to(dtype), places, tokens), gate_up, offsets)
    gated = tile.partition(both.new_empty((len(order), down.shape[2])), _GATE_PIECE)
    shares = weights.flatten().gather(0, order)[:, None]
    gated = _GATES[activation_of(module.act_fn)](gated, both.unflatten(1, (2, -1)), shares)
    return _combine(_grouped_linear(gated, down, offsets), places, tokens).to(x.dtype)


def _function(module: nn.Module, original: str) -> Any:
    if original != "eager":
        return ALL_EXPERTS_FUNCTIONS[original]
    return stock_class(module).forward.__wrapped__


def choose(config: Any, is_ours: bool) -> None:
    """Each of our names holds the one that it stands in for."""
    original = (config._experts_implementation or "eager").removeprefix(_PREFIX)
    if is_ours:
        _register(original)
    config._experts_implementation = _PREFIX + original if is_ours else original


def _register(original: str) -> None:
    ExpertsInterface.register(_PREFIX + original, functools.partial(run, original))


for _name in ["eager", *ALL_EXPERTS_FUNCTIONS]:  # An unpickled model calls no `patch`
    _register(_name)
