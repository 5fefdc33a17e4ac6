"""Small models of `transformers`, and comparisons of a patched one with its original."""

import contextlib
import copy
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from support import ROOT

torch = pytest.importorskip("torch")
if "kernels" not in sys.modules:  # This checkout's folder hides Hugging Face's package
    with pytest.MonkeyPatch.context() as hiding:
        hiding.setattr(sys, "path", [each for each in sys.path if Path(each).resolve() != ROOT])
        hub = importlib.util.find_spec("kernels") and importlib.import_module("kernels")
    sys.modules["kernels"] = hub
transformers = pytest.importorskip("transformers")

from tiledsl.kernels.transformers import patch  # noqa: E402

WIDE = pytest.mark.skipif(
    not (os.environ.get("TILEDSL_TEST_LLAMA") or torch.cuda.is_available()),
    reason="set TILEDSL_TEST_LLAMA=1",
)
"""For cases that CI has no time for."""
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 50,
    "initializer_range": 0.2,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_TWO = {"num_hidden_layers": 2}
_MIXED = _TWO | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _MIXED | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
_DENSE_FIRST = _TWO | {"mlp_only_layers": [0]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": _GEMMA,
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | _DENSE_FIRST | {"num_experts": 4, "moe_intermediate_size": 48},
}


def wide(*values):
    return [pytest.param(value, marks=WIDE) for value in values]


def model_of(family="llama", **options):
    """Gains and biases are random too, where `transformers` would leave them 0 and 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family] | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def pair(family="llama", **options):
    """A patched model, and its original."""
    original = model_of(family, **options)
    patched = copy.deepcopy(original)
    patch(patched)
    return patched, original


def batch_of(kind="plain"):
    tokens = torch.randint(1, 50, (2, 10), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "packed":
        batch["position_ids"] = torch.tensor([[0, 1, 2, *range(7)], [*range(6), 0, 0, 1, 2]])
    elif kind != "plain":
        real = (torch.arange(10) < torch.tensor([[10], [7]])).long()
        batch["attention_mask"] = real.flip(1) if kind == "left" else real
        batch["labels"][batch["attention_mask"] == 0] = -100
    return batch


def results_of(model, batch, loss_of=lambda output: output.loss, around=contextlib.nullcontext):
    model.zero_grad()
    torch.manual_seed(4)
    with around():
        loss = loss_of(model(**batch))
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), **gradients}


def error_of(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


def assert_same_step(patched, original, batch, allowed=2e-5, **options):
    """The loss and every gradient agree."""
    ours, theirs = (results_of(model, batch, **options) for model in (patched, original))
    errors = [error_of(*both) for both in zip(ours.values(), theirs.values(), strict=True)]
    assert {name: e for name, e in zip(ours, errors) if not e <= allowed} == {}


def operations_of(call):
    """The names of the operators that a call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        call()
    return {event.name for event in profiler.events()}
