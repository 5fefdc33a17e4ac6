"""examples/gpt2.py against `transformers`."""

import json
import os
import sys

import numpy as np
import pytest
from support import ROOT, example, poison, run_python, softmax

import tiledsl as tile

# `transformers` would take this checkout's folder `kernels` for Hugging Face's package.
sys.modules.setdefault("kernels", None)
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
gpt2 = example("gpt2")

TINY = {"n_layer": 2, "n_head": 2, "n_embd": 24, "n_positions": 300, "vocab_size": 51}


def random_model(folder, spread, **sizes):
    """Biases and gains are random too, where `transformers` would leave them 0 and 1."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        initializer_range=spread, bos_token_id=0, eos_token_id=0, **sizes
    )
    reference = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in reference.parameters():
        if parameter.ndim == 1:
            parameter += spread * torch.randn_like(parameter)
    reference.save_pretrained(folder)
    return reference


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, random_model(folder, 0.3, **TINY)


@pytest.fixture(scope="module")
def downloaded():
    try:
        return gpt2.fetch("openai-community/gpt2")
    except OSError as error:
        pytest.skip(f"cannot download GPT-2: {error}")


def logits_error(model, reference, length, steps):
    """Of `steps` replays after a random prompt, as a fraction of the logits' deviation."""
    prompt = np.random.default_rng(0).integers(reference.config.vocab_size, size=length).tolist()
    model.read(prompt)
    graph = tile.lazy(model.step).graph()
    logits = np.stack([graph.launch().numpy() for _ in range(steps)])
    tokens = model.tokens[: length + steps].numpy().tolist()
    assert tokens == prompt + logits.argmax(axis=1).tolist()
    expected = reference(torch.tensor([tokens[:-1]], device=reference.device)).logits[0, -steps:]
    return np.abs(logits - expected.cpu().numpy()).max() / expected.std().item()


def greedy(reference, prompt, count):
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
def test_logits_of_a_tiny_model(device, tiny):
    folder, reference = tiny
    assert logits_error(gpt2.GPT2(folder), reference, 5, 2) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "length", "allowed"),
    [(tile.f32, 1, 1e-4), (tile.f32, 256, 1e-4), (tile.f32, 298, 1e-4), (tile.f16, 9, 3e-2)],
)
def test_logits_from_an_empty_cache_to_a_full_one(cpu, tiny, dtype, length, allowed):
    folder, reference = tiny
    assert logits_error(gpt2.GPT2(folder, dtype), reference, length, 3) < allowed


@pytest.mark.parametrize(("dtype", "allowed"), [(tile.f32, 1e-4), (tile.f16, 3e-2)])
def test_logits_at_full_size(gpu, tmp_path, dtype, allowed):
    reference, model = random_model(tmp_path, 0.02).cuda(), gpt2.GPT2(tmp_path, dtype)
    errors = [logits_error(model, reference, *case) for case in ((1, 4), (250, 20), (1020, 5))]
    print(f"errors in {dtype}: {errors}")
    assert max(errors) < allowed


def test_generation_stops(cpu, tiny):
    folder, reference = tiny
    model, expected = gpt2.GPT2(folder), greedy(reference, [7, 8, 9], 11)
    assert list(model.generate([7, 8, 9], 11)) == expected
    assert list(model.generate([7, 8, 9], 0)) == []
    model.context = 6
    assert list(model.generate([7, 8, 9], 11)) == expected[:3]
    model.end_of_text = expected[2]
    assert list(model.generate([7, 8, 9], 11)) == expected[: expected.index(expected[2])]


def test_samples_follow_the_softmax(device):
    logits, count = np.array([0, 1, -1, 2, 0.5], np.float32), 1000
    repeated = np.tile(logits, count)
    noisy = gpt2.perturb(
        tile.partition(poison(5 * count), (1024,)), repeated, np.array([3]), np.array([1]), 2.0
    )
    found, expected = np.bincount(noisy.reshape(-1, 5).argmax(1)), softmax(logits / 2) * count
    assert (np.abs(found - expected) < 3 * np.sqrt(expected)).all()


def test_a_seed_repeats_its_text(cpu, tiny):
    model = gpt2.GPT2(tiny[0])
    model.end_of_text = None
    first, again, other = (list(model.generate([7], 6, 100.0, seed)) for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) > 3


def test_bad_prompts_and_other_architectures_are_refused(cpu, tiny, tmp_path):
    model = gpt2.GPT2(tiny[0])
    for prompt in ([], [1] * 301, [1, 51], [-1]):
        with pytest.raises(ValueError, match="a prompt is 1 to 300 tokens, each under 51"):
            model.read(prompt)
    (tmp_path / "config.json").write_text(json.dumps({"activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function is 'relu'"):
        gpt2.GPT2(tmp_path)


@pytest.mark.skipif(
    not os.environ.get("TILEDSL_TEST_GPT2"),
    reason="set TILEDSL_TEST_GPT2=1: it downloads 550 MB and takes a minute",
)
def test_real_weights_give_the_text_of_transformers(cpu, downloaded):
    prompt, tokenizer = (
        "Alan Turing was",
        gpt2.Tokenizer.from_file(str(downloaded / "tokenizer.json")),
    )
    reference = transformers.GPT2LMHeadModel.from_pretrained(downloaded, use_kernels=False)
    expected = tokenizer.decode(greedy(reference, tokenizer.encode(prompt).ids, 6))
    run = run_python(ROOT / "examples/gpt2.py", prompt, "--model", downloaded, "--tokens", 6)
    assert run.stdout == f"{prompt}{expected}\n", run.stderr
