"""Outputs whose logits are computed only if they are read."""

from collections import OrderedDict
from dataclasses import InitVar, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

_FIRST = "loss", "aux_loss", "logits"


class DeferredLogits:
    """What an output holds in place of its logits. Reading `output.logits` computes them."""

    def __init__(self, hidden: Tensor, weight: Tensor, softcap: float | None) -> None:
        self.hidden, self.weight, self.softcap = hidden, weight, softcap
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device)
        self.dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        # A version counter would miss fused optimisers and writes to `.data`.
        self.column = weight.detach()[:, 0].clone()
        self.version = None if torch.compiler.is_compiling() else _version_of(hidden)
        self.value: Tensor | None = None
        self.is_widened = False

    def float(self) -> "DeferredLogits":
        """Accelerate's mixed precision asks this of whatever has a `dtype` of 16 bits."""
        self.is_widened, self.value = True, None
        return self

    def compute(self) -> Tensor:
        if self.value is not None:
            return self.value
        if not torch.compiler.is_compiling() and not self._is_current():
            raise RuntimeError(
                "tiledsl computes the logits when they are read, but lm_head has changed since the"
                " forward pass. Read them before the optimiser's step, or patch the model with"
                ' leave=["loss"].'
            )
        if self.version is not None and self.version != _version_of(self.hidden):
            raise RuntimeError(
                "tiledsl computes the logits when they are read, but the last hidden state has been"
                ' changed in place. Read them first, or patch the model with leave=["loss"].'
            )
        with torch.enable_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            logits = nn.functional.linear(self.hidden.to(self.dtype), self.weight.to(self.dtype))
            if self.softcap is not None:
                logits = torch.tanh(logits / self.softcap) * self.softcap
            self.value = logits.float() if self.is_widened else logits
        return self.value

    def _is_current(self) -> bool:
        if not self.weight.untyped_storage().nbytes():  # FSDP has sharded it again
            return False
        now = self.weight.detach()[:, 0].to(self.column)
        return bool(torch.allclose(now, self.column, rtol=0, atol=0, equal_nan=True))

    def __repr__(self) -> str:
        return "<logits that are computed when they are read by name>"


def _version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else int(x._version)


def _computed(value: Any) -> Any:
    return value.compute() if isinstance(value, DeferredLogits) else value


class _Deferring:
    """Wrappers of a model look through its output, and must not cause the logits to be computed.

    Accelerate and DDP walk `items()`, which holds the placeholder. FSDP walks the dataclass's
    fields, so the logits are not one.
    """

    def __post_init__(self: Any, logits: Any) -> None:
        if logits is not None:
            OrderedDict.__setitem__(self, "logits", logits)  # Dynamo 2.11 would skip the setter.
            for name in [key for key in self if key not in _FIRST]:
                self.move_to_end(name)
        super().__post_init__()  # type: ignore[misc]

    @property
    def logits(self: Any) -> Any:
        return self.get("logits")

    @logits.setter
    def logits(self: Any, value: Any) -> None:
        OrderedDict.__setitem__(self, "logits", value)

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, int):  # `to_tuple` would read them all
            key = list(self.keys())[key]
        return _computed(super().__getitem__(key))  # type: ignore[misc]

    def get(self: Any, key: str, default: Any = None) -> Any:
        return _computed(super().get(key, default))  # type: ignore[misc]

    def __repr__(self: Any) -> str:
        return f"{type(self).__name__}({dict(self.items())})"

    def __reduce__(self: Any) -> Any:
        """A copy is an ordinary output."""
        return type(self).__bases__[1], ({key: self[key] for key in self},)


@dataclass(repr=False)
class Output(_Deferring, CausalLMOutputWithPast):  # type: ignore[misc, unused-ignore]
    logits: InitVar[Any] = None  # type: ignore[misc, unused-ignore]


@dataclass(repr=False)
class MoeOutput(_Deferring, MoeCausalLMOutputWithPast):  # type: ignore[misc, unused-ignore]
    logits: InitVar[Any] = None  # type: ignore[misc, unused-ignore]


del Output.logits, MoeOutput.logits  # These defaults would hide the property.
