"""Whether a fusion may skip a module, or take a tensor.

They are asked on every call, since adapters, hooks and casts may come after `patch`.
"""

from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from transformers import activations

FLOATS = torch.float32, torch.float16, torch.bfloat16
_ACTIVATIONS = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu",
    activations.NewGELUActivation: "gelu",
    activations.GELUActivation: "gelu_erf",
}


def is_served(x: Tensor) -> bool:
    """Subclasses are left out, since a quantised or sharded weight is one."""
    is_plain = type(x) is Tensor or type(x) is nn.Parameter
    return is_plain and x.dtype in FLOATS and (x.is_cuda or x.is_cpu) and x.numel() > 0


def is_watched(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or has_own_forward(module)
    )


def has_own_forward(module: nn.Module) -> bool:
    """Not counting a kernel of Hugging Face's hub, which stands for the class's code as ours do."""
    if "forward" not in module.__dict__:
        return False
    repository = module.__dict__.get("_kernel_repo")
    if repository is None or not isinstance(module.forward, MethodType):
        return True
    return bool(module.forward.__func__.__qualname__ != f"{repository.layer_name}.forward")


def why_not_fused(linear: nn.Module) -> str | None:
    """Why `x @ linear.weight.T` may not stand for a call."""
    if type(linear) is not nn.Linear:
        return "is not a plain nn.Linear"
    if is_watched(linear):
        return "has hooks"
    if linear.bias is not None:
        return "has a bias"
    return why_not_a_factor(linear.weight)


def why_not_a_factor(weight: Tensor) -> str | None:
    if not is_served(weight):
        return "has a weight of another dtype, class or device"
    is_f32 = weight.dtype == torch.float32 and weight.is_cuda and not torch.is_autocast_enabled()
    return "is faster in tf32, outside autocast" if is_f32 and _allows_tf32() else None


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


torch.compiler.assume_constant_result(_allows_tf32)


def activation_of(module: nn.Module) -> str | None:
    """The library's name for it, if it has one and may be skipped."""
    name = _ACTIVATIONS.get(type(module))
    return None if name is None or is_watched(module) else name
