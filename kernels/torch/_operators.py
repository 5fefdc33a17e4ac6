"""Turns a host function into an operator of `torch.ops.tiledsl`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from tiledsl import DType, LaunchError

from .._host.arguments import as_flag, refuse
from ._transforms import for_transforms, is_transformed, requires_grad

Function = Callable[..., Any]
_TENSORS, _NUMBERS = {Tensor, torch.nn.Parameter}, {int, float, bool, str, tuple, NoneType}
_PLAIN = {
    "Tensor": "type({0}) in _TENSORS",
    "Optional[Tensor]": "({0} is None or type({0}) in _TENSORS)",
}
"""Whether an argument may take the short way."""
_DECLINED = LaunchError, RuntimeError
_ON_OFFER = {"shape": "{0}.shape", "needed": "ctx.needs_input_grad"}
"""The first argument's shape, and which gradients are wanted."""

# Each operator's functions are written out, since loops over its arguments would cost as much as
# a launch. The dispatcher would cost several times that.
_CALL = """\
def call({arguments}):
    if not torch.compiler.is_compiling() and _is_unwatched() and {are_plain}:
        try:
            if not (torch.is_grad_enabled() and ({any_requires_grad})):
                return _run({arguments})
            if _recorded and not torch.is_inference_mode_enabled():
                return _recorded({arguments})
        except _DECLINED:
            pass  # The dispatcher knows more kinds of tensor, and words any error.
    return _dispatch(call, {arguments})
"""
_AUTOGRAD = """\
def forward(ctx, {arguments}):
    _output = _run({arguments})
    {saving}
    return _output

def save(ctx, inputs, output):
    ({arguments},), _output = inputs, output
    {saving}

def backward(ctx, {cotangents}*_):
    ({tensors}), ({others}), _needed = ctx.saved_tensors, ctx.others, ctx.needs_input_grad
    if {first} is None:
        return (None,) * len(_needed)
    _given = _gradient({cotangents}{wanted})
    _given = (_given,) if isinstance(_given, Tensor) else _given
    return ({gradients})
"""


def define(
    schema: str, run: Function, fake: Function, gradient: Function | None = None
) -> Function:
    """`run` computes the results, and `fake` only allocates them.

    Results are called `y` and `extra`, unless the schema names them. `gradient` first takes `dy`,
    and likewise the cotangent of each further result that is differentiable. It gives the gradients
    of the leading arguments. Autograd casts them, and sums them along axes that were broadcast. Its
    other parameters name what is saved for it: an argument, a result, or one of `_ON_OFFER`.
    """
    name, _, signature = schema.partition("(")
    definition = torch.library.custom_op(
        f"tiledsl::{name}", run, mutates_args=(), schema=f"({signature}"
    )
    definition.register_fake(fake)
    operator = getattr(torch.ops.tiledsl, name).default
    types = {each.name: str(each.type) for each in operator._schema.arguments}
    tensors = [each for each, declared in types.items() if declared in _PLAIN]
    text = _CALL.format(
        arguments=", ".join(types),
        are_plain=" and ".join(
            _PLAIN.get(t, "type({0}) in _NUMBERS").format(n) for n, t in types.items()
        ),
        any_requires_grad=" or ".join(f"{n} is not None and {n}.requires_grad" for n in tensors),
    )
    unnamed = itertools.chain(["y", "extra"], itertools.repeat("_"))
    results = [each.name or usual for each, usual in zip(operator._schema.returns, unnamed)]
    if gradient:
        save, backward, recorded = _differentiate(name, run, types, results, gradient)
        definition.register_autograd(backward, setup_context=save)
        transformed = for_transforms(name, operator, save, backward)
    else:
        recorded, transformed = None, for_transforms(name, operator)
    dispatch = functools.partial(_dispatch, operator, transformed, name, types)
    return _defined(text, _run=run, _recorded=recorded, _dispatch=dispatch)["call"]


def _defined(text: str, **names: Any) -> dict[str, Function]:
    """The functions of some source text, which see these names and the module's own."""
    inner = "".join(f"    {line}\n" for line in text.splitlines())
    scope: dict[str, Function] = {}
    exec(f"def enclose({', '.join(names)}):\n{inner}    return locals()", globals(), scope)
    functions: dict[str, Function] = scope["enclose"](**names)
    return functions


def _dispatch(
    operator: Function,
    transformed: Function,
    name: str,
    types: dict[str, str],
    call: Function,
    *arguments: Any,
) -> Any:
    for (parameter, declared), each in zip(types.items(), arguments):
        _check_type(parameter, declared, each)
        # PyTorch would take the result's tangent to be zero, and say nothing.
        if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"tiledsl's `{name}` has no forward-mode derivative")
    if any([isinstance(each, Tensor) and hasattr(each, "placements") for each in arguments]):  # noqa: C419
        from ._sharding import on_shards  # DTensor takes seconds to import.

        return on_shards(name, call, dict(zip(types, arguments)))
    return transformed(*arguments) if is_transformed() else operator(*arguments)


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


def _differentiate(
    name: str,
    run: Function,
    types: dict[str, str],
    results: list[str],
    gradient: Function,
) -> Any:
    """What saves, what goes back, and a function that autograd records with no dispatcher."""
    parameters = list(inspect.signature(gradient).parameters)
    cotangents = [each for each, result in zip(parameters, results) if each == f"d{result}"]
    wanted = parameters[len(cotangents) :]
    sources = {each: _ON_OFFER.get(each, each).format(*types) for each in wanted}
    for place, each in enumerate(results):
        sources[each] = f"_output[{place}]" if len(results) > 1 else "_output"
    tensors = [each for each in wanted if each in results or types.get(each) in _PLAIN]
    others = [each for each in wanted if each not in tensors]
    saving = (
        f"ctx.save_for_backward({_listed(map(sources.get, tensors))});"
        f" ctx.others = ({_listed(map(sources.get, others))})"
    )
    if len(results) > len(cotangents):
        # Autograd would fill a cotangent with zeros for each of the others.
        assert len(cotangents) == 1
        saving += "; ctx.mark_non_differentiable(*_output[1:]); ctx.set_materialize_grads(False)"
    # The dispatcher drops trailing arguments that have their defaults.
    gradients = (
        f"_given[{place}] if True in _needed[{place}:{place + 1}] else None"
        if declared in _PLAIN
        else None
        for place, declared in enumerate(types.values())
    )
    text = _AUTOGRAD.format(
        arguments=", ".join(types),
        saving=saving,
        cotangents=_listed(cotangents),
        first=cotangents[0],
        tensors=_listed(tensors),
        others=_listed(others),
        wanted=_listed(wanted),
        gradients=_listed(gradients),
    )
    functions = _defined(text, _run=run, _gradient=gradient)
    methods = {each: staticmethod(functions[each]) for each in ("forward", "backward")}
    recorded: Any = type(f"tiledsl_{name}", (torch.autograd.Function,), methods)
    recorded._backward_cls.apply = functions["backward"]  # It would look that up each time.
    apply = super(torch.autograd.Function, recorded).apply  # The rest of it is for transforms.
    return functions["save"], functions["backward"], apply


def _listed(items: Iterable[object]) -> str:
    return "".join(f"{item}, " for item in items)


def needs_gradient(*values: object) -> tuple[bool, ...]:
    is_on = torch.is_grad_enabled()
    return tuple([is_on and isinstance(x, Tensor) and requires_grad(x) for x in values])


def check_constant(**tensors: Tensor | None) -> None:
    """For arguments that get no gradient."""
    for name, x in tensors.items():
        if needs_gradient(x)[0]:
            raise refuse(name, "requires a gradient, but gets none; detach it")


def named(names: Sequence[str], needed: Sequence[bool]) -> tuple[str, ...]:
    return tuple(itertools.compress(names, needed))


def with_blanks(found: Iterable[Tensor], needed: Sequence[bool], x: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so each gradient that is not needed is an empty tensor."""
    rest = iter(found)
    return tuple([next(rest) if each else x.new_empty(0) for each in needed])


def like_needed(inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Tensor, ...]:
    return with_blanks(map(like, itertools.compress(inputs, needed)), needed, inputs[0])


def like(x: Tensor, *_: Any) -> Tensor:
    """A dense tensor like the first argument, which is what most host functions give."""
    return x.new_empty(x.shape)


def like_second(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return like(x)


def as_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)
