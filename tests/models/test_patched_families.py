"""A patched model of each family computes what its original does."""

import copy
import os

import pytest
from support.language_models import (
    FAMILIES,
    WIDE,
    assert_same_step,
    batch_of,
    error_of,
    model_of,
    operations_of,
    pair,
    patch,
    results_of,
    torch,
    transformers,
    wide,
)

pytestmark = pytest.mark.usefixtures("cpu")
KINDS = "plain", "right", "left", "packed"
MASKS = "llama", "mistral", "gemma2"
"""Between them they have every kind of mask: plain, a window, and that of eager attention."""


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[] if kind == "plain" or family in MASKS else WIDE)
        for family in FAMILIES
        for kind in KINDS
    ],
)
def test_the_loss_and_gradients(family, kind):
    patched, original = pair(family)
    assert patch(patched).left == {}
    assert_same_step(patched, original, batch_of(kind))


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "plain"), ("gemma2", "right"), ("qwen3_moe", "packed")]
)
def test_none_of_the_replaced_code_runs(family, kind):
    patched, _ = pair(family, **{"output_router_logits": False})
    names = operations_of(lambda: patched(**batch_of(kind)))
    theirs = "scaled_dot_product_attention", "log_softmax", "rsqrt", "silu", "gelu", "tanh", "neg"
    assert not names & {f"aten::{name}" for name in theirs}
    assert any(name.startswith("tiledsl::") and "attention" in name for name in names)
    assert ("tiledsl::grouped_linear" in names) == (family == "qwen3_moe")
    if kind == "plain":  # Each of these would wait for a GPU
        assert not names & {"aten::_local_scalar_dense", "aten::nonzero"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", *wide("gemma2", "mixtral")])
def test_generate(family, cache):
    """With padding on the left, and past the end of the window."""
    batch = batch_of("left")
    del batch["labels"]
    options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    ours, theirs = (
        model.eval().generate(**batch, max_new_tokens=3, cache_implementation=cache, **options)
        for model in pair(family, **{"output_router_logits": False})
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert error_of(torch.stack(ours.logits), torch.stack(theirs.logits)) < 2e-5


@pytest.mark.parametrize(
    ("family", "is_autocast"), [("qwen3_moe", True), pytest.param("gemma2", False, marks=WIDE)]
)
def test_bf16_is_as_accurate_as_the_original(family, is_autocast):
    options = {"num_experts_per_tok": 4} if "moe" in family else {}  # Rounding cannot reroute
    models, batch = pair(family, **options), batch_of("right")
    exact = results_of(copy.deepcopy(models[1]), batch)
    ours, theirs = (
        results_of(
            model if is_autocast else model.bfloat16(),
            batch,
            around=lambda: torch.autocast("cpu", enabled=is_autocast),
        )
        for model in models
    )
    assert [x.dtype for x in ours.values()] == [x.dtype for x in theirs.values()]

    def error(results):
        return sum(error_of(results[name].float(), x) for name, x in exact.items()) / len(exact)

    assert error(ours) < 1.5 * error(theirs) < 0.2


def test_the_text_model_inside_a_gemma_3_with_images():
    """An image's tokens see each other, so that mask is not causal."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=model_of("gemma3_text").config.to_dict(),
        vision_config=vision | {"num_hidden_layers": 1, "num_attention_heads": 1},
        mm_tokens_per_image=4,
        image_token_index=0,
    )
    original = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(original.model.multi_modal_projector.mm_input_projection_weight)
    original.model.vision_tower.requires_grad_(False)
    patched, batch = copy.deepcopy(original), batch_of()
    assert "model.language_model" in patch(patched).replaced
    batch["input_ids"][:, 2:6] = 0
    batch["token_type_ids"] = (batch["input_ids"] == 0).long()
    assert_same_step(patched, original, batch | {"pixel_values": torch.randn(2, 3, 8, 8)})


@pytest.mark.skipif(not os.environ.get("TILEDSL_TEST_LLAMA"), reason="set TILEDSL_TEST_LLAMA=1")
def test_greedy_text_with_real_weights(monkeypatch):
    name, place = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    monkeypatch.setenv("TILEDSL_DEVICE", place)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(place)
    prompts = ["The capital of France is", "A compiler is a program that reads source code and"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True).to(place)

    count = 40 if place == "cuda" else 4  # A token takes the `cpu` device tens of seconds

    def text():
        return tokenizer.batch_decode(
            model.generate(**batch, max_new_tokens=count, do_sample=False)
        )

    expected = text()
    assert patch(model).left == {}
    assert text() == expected
    assert "Paris" in expected[0]
