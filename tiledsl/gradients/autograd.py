"""Records a launch for PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..deployment.tuning import TunedKernel
from ..frontend.parameters import Parameter, Role
from ..runtime.kernel import Kernel
from ..runtime.launch.arguments import refuse
from ..runtime.launch.calls import as_result
from .derivatives import Derivative, Outline, operands_of
from .vjp import find_derivative, on_stream_of, with_values, without_frames


class Passes(NamedTuple):
    """As those of a `Derivative`, which a tracer cannot see into."""

    forward: Callable[[Sequence[Any]], Sequence[Tensor]]
    backward: Callable[[Sequence[Any], Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]


def _has_tangent(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(_has_tangent, operand))
    return isinstance(operand, Tensor) and forward_ad.unpack_dual(operand).tangent is not None


def requiring_grad(leaves: Sequence[Parameter], operands: Sequence[Any]) -> tuple[int, ...]:
    if forward_ad._current_level >= 0 and any(map(_has_tangent, operands)):
        raise NotImplementedError("a tile.differentiable has no forward-mode derivative")
    places = []
    for place, (leaf, operand) in enumerate(
        zip(leaves, operands) if torch.is_grad_enabled() else ()
    ):
        members = operand if leaf.is_list else [operand]
        if any(isinstance(each, Tensor) and each.requires_grad for each in members):
            if leaf.is_list or leaf.role is not Role.TENSOR:
                what = "a list" if leaf.is_list else f"a {leaf.role.value}"
                raise refuse(leaf, f"requires grad, but is {what}, which gets none; detach it")
            places.append(place)
    return tuple(places)


class _Launch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, passes: Passes, operands: Any, *_: Tensor) -> Any:
        saved, operands = passes.forward(operands), list(operands)
        for place in derivative.returned:  # The caller's own tensors stay outside the graph.
            operands[place] = operands[place].detach()
        results = [operands[place] for place in derivative.returned]
        tensors: dict[int, Tensor] = {}
        for place, (operand, is_read) in enumerate(zip(operands, derivative.is_read)):
            if isinstance(operand, Tensor):
                operands[place] = Outline.of(operand.shape, operand.stride())
                tensors |= {place: operand} if is_read else {}
        ctx.save_for_backward(*tensors.values(), *saved)
        ctx.passes, ctx.operands, ctx.places = passes, operands, list(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[each for each in results if not each.is_floating_point()])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a tile.differentiable has no second derivative; drop create_graph")
        if all(each is None for each in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        operands, tensors = list(ctx.operands), ctx.saved_tensors
        for place, tensor in zip(ctx.places, tensors):
            operands[place] = tensor
        gradients = ctx.passes.backward(tuple(operands), tensors[len(ctx.places) :], cotangents)
        return None, None, None, *gradients


def record(derivative: Derivative, passes: Passes, operands: Sequence[Any]) -> Any:
    for place in derivative.returned:
        if not isinstance(operands[place], Tensor):
            raise refuse(derivative.leaves[place], "must be a PyTorch tensor, to carry a gradient")
    inputs = [operands[place] for place in derivative.wrt]
    return as_result(_Launch.apply(derivative, passes, operands, *inputs))


def _launch(kernel: Kernel, values: Sequence[Any]) -> Any:
    leaves, operands = operands_of(kernel._definition.parameters, values, kernel._grid)
    if not (wrt := requiring_grad(leaves, operands)):
        return kernel._run(values)
    derivative = find_derivative(kernel, values, leaves, wrt)
    with on_stream_of(kernel):
        return record(derivative, Passes(derivative.forward, derivative.backward), operands)


def launch(kernel: Kernel | TunedKernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with without_frames():
        return with_values(kernel, args, kwargs, _launch)
