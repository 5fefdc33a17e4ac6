"""AdamW, with all the parameters of a group in one launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._host.optimizers import adamw
from .._private import outside_dynamo

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class AdamW(torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, with the state that it has when it is fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, fused=True
        )
        self._step_supports_amp_scaling = False  # A GradScaler then unscales the gradients itself.

    @outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        with torch.no_grad():
            for group in self.param_groups:
                by_device: dict[torch.device, list[list[Tensor]]] = {}
                for param in group["params"]:
                    if param.grad is not None:
                        row = self._operands(param, param.grad, group["amsgrad"])
                        by_device.setdefault(param.device, []).append(row)
                for device, rows in by_device.items():
                    _update(group, device, *zip(*rows))
        return loss

    def _operands(self, param: Tensor, grad: Tensor, amsgrad: bool) -> list[Tensor]:
        """The step count; then the parameter, its gradient and its moments, in one order."""
        if grad.layout is not torch.strided:
            raise RuntimeError("AdamW does not support sparse gradients")
        state, names = self.state[param], _MOMENTS[: 2 + amsgrad]
        if not state:
            state["step"] = torch.zeros(())
            state.update({name: torch.zeros_like(param) for name in names})
        # A state that was loaded may have its count on the host, or moments in another layout.
        state["step"] = state["step"].to(param.device, torch.float32)
        state.update({name: _laid_out_like(param, state[name]) for name in names})
        tensors = [param, grad, *(state[name] for name in names)]
        if hasattr(param, "placements"):  # A DTensor: each device updates its own shard.
            tensors = [param.to_local(), *(_placed_like(param, x) for x in tensors[1:])]
            state.update(zip(names, tensors[2:]))
            tensors[1:] = [x.to_local() for x in tensors[1:]]
        tensors[1] = _laid_out_like(*tensors[:2])
        if not tensors[0].is_contiguous():
            order = sorted(range(param.ndim), key=tensors[0].stride, reverse=True)
            tensors = [each.permute(order) for each in tensors]
        return [state["step"], *tensors]


def _placed_like(param: Tensor, x: Tensor) -> Tensor:
    """What `redistribute` gives may be a view with holes."""
    if x.placements == param.placements:
        return x
    return torch.empty_like(param, dtype=x.dtype).copy_(x.redistribute(placements=param.placements))


def _laid_out_like(param: Tensor, x: Tensor) -> Tensor:
    if x.stride() == param.stride() or x.ndim < 2 or x.shape != param.shape:
        return x
    return torch.empty_like(param, dtype=x.dtype).copy_(x)


def _update(
    group: dict[str, Any], device: torch.device, steps: tuple[Tensor, ...], *lists: Any
) -> None:
    lr, (beta1, beta2) = group["lr"], map(float, group["betas"])
    if isinstance(lr, Tensor):  # On the device, a graph replays with its new value.
        lr = lr.reshape(()).float() if lr.device == device else float(lr)
    params, grads, means, squares, *peaks = lists
    settings = lr, (beta1, beta2), group["eps"], group["weight_decay"]
    options = {"peaks": peaks[0] if peaks else None, "maximize": group["maximize"]}
    adamw(params, grads, means, squares, steps, *settings, **options)
