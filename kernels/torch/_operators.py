"""Turns a host function into an operator of `torch.ops.tiledsl`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host.arguments import as_flag, refuse

Function = Callable[..., Any]


def define(
    schema: str, run: Function, fake: Function, gradient: Function | None = None
) -> Function:
    """`run` computes the results, and `fake` only allocates them.

    `gradient` takes `dy`, and gives the gradients of the leading arguments. Autograd casts them,
    and sums them along axes that were broadcast. Its other parameters name what is saved for it:
    an argument of the schema, or one of those that `_on_offer` adds.
    """
    name, _, signature = schema.partition("(")
    definition = torch.library.custom_op(
        f"tiledsl::{name}", run, mutates_args=(), schema=f"({signature}"
    )
    definition.register_fake(fake)
    operator = getattr(torch.ops.tiledsl, name).default
    types = {each.name: str(each.type) for each in operator._schema.arguments}
    if gradient is not None:
        _differentiate(definition, list(types), gradient)

    def call(*arguments: Any) -> Any:
        for (parameter, declared), each in zip(types.items(), arguments):
            _check_type(parameter, declared, each)
            # PyTorch would take the result's tangent to be zero, and say nothing.
            if isinstance(each, Tensor) and unpack_dual(each).tangent is not None:
                raise NotImplementedError(f"tiledsl's `{name}` has no forward-mode derivative")
        return operator(*arguments)

    return call


def _check_type(name: str, declared: str, value: Any) -> None:
    """PyTorch would read any number as a flag, and a tensor as a number that has no gradient."""
    if declared == "bool" and not isinstance(value, (bool, torch.SymBool)):
        as_flag(name, value)
    elif "Tensor" in declared:
        if not isinstance(value, Tensor) and (value is not None or declared == "Tensor"):
            raise refuse(name, f"must be a tensor, not {type(value).__name__}")
    elif isinstance(value, Tensor):
        raise refuse(name, "must be a number, not Tensor")


def _on_offer(ctx: Any, inputs: tuple[Any, ...], output: Any) -> dict[str, Any]:
    y, extra = output if isinstance(output, tuple) else (output, None)
    if extra is not None:
        ctx.mark_non_differentiable(extra)
    return {"y": y, "extra": extra, "shape": inputs[0].shape, "needed": ctx.needs_input_grad}


def _differentiate(definition: Any, arguments: list[str], gradient: Function) -> None:
    wanted = list(inspect.signature(gradient).parameters)[1:]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = dict(zip(arguments, inputs)) | _on_offer(ctx, inputs, output)
        ctx.tensor_names = [name for name in wanted if isinstance(values[name], Tensor)]
        ctx.others = {name: values[name] for name in wanted if name not in ctx.tensor_names}
        ctx.save_for_backward(*(values[name] for name in ctx.tensor_names))

    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        given = gradient(dy, **dict(zip(ctx.tensor_names, ctx.saved_tensors)), **ctx.others)
        given = [given] if isinstance(given, Tensor) else given
        return tuple(given[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))

    definition.register_autograd(backward, setup_context=save)


def like(x: Tensor, *_: Any) -> Tensor:
    """A dense tensor like the first argument, which is what most host functions give."""
    return x.new_empty(x.shape)


def like_second(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return like(x)
