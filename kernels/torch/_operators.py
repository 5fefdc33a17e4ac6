"""Turns a host function into an operator of `torch.ops.tiledsl`."""

import inspect
from collections.abc import Callable
from operator import contains, itemgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

import tiledsl as tile

from .._host.arguments import as_flag, refuse

Function = Callable[..., Any]
_TENSORS, _NUMBERS = {Tensor, torch.nn.Parameter}, {int, float, bool, str, tuple, NoneType}
_PLAIN = {"Tensor": _TENSORS, "Optional[Tensor]": _TENSORS | {NoneType}}
"""The types that an argument may have on the short way."""


def define(
    schema: str, run: Function, fake: Function, gradient: Function | None = None
) -> Function:
    """`run` computes the results, and `fake` only allocates them.

    `gradient` takes `dy`, and gives the gradients of the leading arguments. Autograd casts them,
    and sums them along axes that were broadcast. Its other parameters name what is saved for it:
    an argument of the schema, or one of `_ON_OFFER`.
    """
    name, _, signature = schema.partition("(")
    definition = torch.library.custom_op(
        f"tiledsl::{name}", run, mutates_args=(), schema=f"({signature}"
    )
    definition.register_fake(fake)
    operator = getattr(torch.ops.tiledsl, name).default
    types = {each.name: str(each.type) for each in operator._schema.arguments}
    eager = gradient and _differentiate(definition, name, run, types, gradient)
    plain = [_PLAIN.get(declared, _NUMBERS) for declared in types.values()]

    def call(*arguments: Any) -> Any:
        # The dispatcher would cost several times as much as the launch.
        if (
            not is_compiling()
            and _is_unwatched()
            and all(map(contains, plain, map(type, arguments)))
        ):
            is_recorded = is_grad_enabled() and torch._C._any_requires_grad(*arguments)
            try:
                if not is_recorded:
                    return run(*arguments)
                if eager and not torch.is_inference_mode_enabled():
                    return eager(*arguments)
            except (tile.LaunchError, RuntimeError):
                pass  # The dispatcher knows more kinds of tensor, and words any error.
        for (parameter, declared), each in zip(types.items(), arguments):
            _check_type(parameter, declared, each)
            # PyTorch would take the result's tangent to be zero, and say nothing.
            if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
                raise NotImplementedError(f"tiledsl's `{name}` has no forward-mode derivative")
        return operator(*arguments)

    return call


def _is_unwatched() -> bool:
    """Whether no mode, transform, tracer or profiler wants to see the operator."""
    native = torch._C
    return forward_ad._current_level < 0 and not (
        native._len_torch_dispatch_stack()
        or native._is_torch_function_mode_enabled()
        or native._are_functorch_transforms_active()
        or native._is_tracing()
        or profiler._is_profiler_enabled
    )


def _check_type(name: str, declared: str, value: Any) -> None:
    """PyTorch would read any number as a flag, and a tensor as a number that has no gradient."""
    if declared == "bool" and not isinstance(value, (bool, torch.SymBool)):
        as_flag(name, value)
    elif "Tensor" in declared:
        if not isinstance(value, Tensor) and (value is not None or declared == "Tensor"):
            raise refuse(name, f"must be a tensor, not {type(value).__name__}")
    elif isinstance(value, Tensor):
        raise refuse(name, "must be a number, not Tensor")


_ON_OFFER = {"y": "Tensor", "extra": "Tensor", "shape": "", "needed": ""}
"""The result, its second part, the first argument's shape, and which gradients are wanted."""


def _differentiate(
    definition: Any, name: str, run: Function, types: dict[str, str], gradient: Function
) -> Any:
    """Gives the same as a function that autograd records with no dispatcher."""
    offered, wanted = types | _ON_OFFER, list(inspect.signature(gradient).parameters)[1:]
    tensors = [each for each in wanted if "Tensor" in offered[each]]
    others = [each for each in wanted if each not in tensors]
    pick_tensors, pick_others = (_picker(list(offered), names) for names in (tensors, others))
    in_order = _picker(tensors + others, wanted)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        y, extra = output if isinstance(output, tuple) else (output, None)
        if extra is not None:
            ctx.mark_non_differentiable(extra)
        values = *inputs, y, extra, inputs[0].shape, ctx.needs_input_grad
        ctx.save_for_backward(*pick_tensors(values))
        ctx.others = pick_others(values)

    def forward(ctx: Any, *inputs: Any) -> Any:
        save(ctx, inputs, output := run(*inputs))
        return output

    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        given = gradient(dy, *in_order(ctx.saved_tensors + ctx.others))
        given = [given] if isinstance(given, Tensor) else given
        return tuple(
            [given[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad)]
        )

    definition.register_autograd(backward, setup_context=save)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    recorded: Any = type(f"tiledsl_{name}", (torch.autograd.Function,), methods)
    recorded._backward_cls.apply = backward  # It would otherwise look `backward` up each time.
    return super(torch.autograd.Function, recorded).apply  # The rest of `apply` is for transforms.


def _picker(names: list[str], wanted: list[str]) -> Callable[[Any], Any]:
    """It takes a tuple with a value for each name, and gives a tuple of those that are wanted."""
    places = [names.index(each) for each in wanted]
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def like(x: Tensor, *_: Any) -> Tensor:
    """A dense tensor like the first argument, which is what most host functions give."""
    return x.new_empty(x.shape)


def like_second(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return like(x)
