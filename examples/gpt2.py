"""Generates text with GPT-2: python examples/gpt2.py "The capital of France is"

The prompt goes through the library's kernels, and fills the key-value cache. After that, a token is
so little work that launches would cost more than it does. So a few fused kernels make a step, the
position stays on the device, and a CUDA graph repeats the step with no word from the host.

It needs `pip install huggingface_hub safetensors tokenizers`, and not PyTorch.
"""

import argparse
import json
import math
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tiledsl as tile
from tiledsl import kernels as K

BURST = 8
"""Steps between two looks at the tokens, for which the host has to wait."""
CHUNK = 64
"""Keys that one block attends to."""
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load_row(vector, size):
    return vector.partition((size,)).load((0,)).astype(tile.f32)


def gelu(x):
    return x * tile.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


@tile.entry
def embed(x: tile.Out, wte: tile.Tensor, wpe: tile.Tensor, tokens: tile.Tensor, last: tile.Tensor):
    """The vector of the token at position `last[0]`."""
    x.store(wte[tokens[last[0]]].load_like(x).astype(tile.f32) + wpe[last[0]].load_like(x))


@tile.entry
def linear(
    y: tile.Out,
    x: tile.Tensor,
    width: tile.Const[int],
    weight: tile.Tensor,
    bias: tile.Tensor | None,
    gain: tile.Tensor | None,
    shift: tile.Tensor | None,
    eps: float,
    activation: tile.Const[object],
    accumulate: tile.Const[bool],
):
    """Stores `activation(weight @ layer_norm(x) + bias)` in `y`, or with `accumulate` adds it."""
    rows = weight.partition((y.shape[0], width)).load((tile.block_id(0), 0))
    t = load_row(x, width)
    if gain is not None:  # Every block repeats this, which costs less than a launch
        t -= tile.mean(t)
        t = t * tile.rsqrt(tile.mean(t * t) + eps) * load_row(gain, width) + load_row(shift, width)
    t = tile.sum(rows * t, axis=1)
    if bias is not None:
        t += bias.load_like(y)
    if activation is not None:
        t = activation(t)
    y.store(y.load() + t if accumulate else t)


@tile.entry
def attend(parts: tile.Out, lse: tile.Out, q: tile.Tensor, cache: tile.Tensor, last: tile.Tensor):
    """One head attends to one chunk of the cache. `lse` gets the log of its softmax's sum."""
    head, j, depth = tile.block_id(0), tile.block_id(1), parts.shape[2]
    if j * CHUNK < last[0]:
        k, v = [cache[i, head, : last[0]].partition((CHUNK, depth)).load((j, 0)) for i in (0, 1)]
        s = tile.sum(k * load_row(q[head], depth), axis=1, keepdims=True) * depth**-0.5
        top = tile.max(s)
        p = tile.exp(s - top)
        parts.store(tile.sum(p * v, axis=0) / tile.sum(p))
        lse.store(top + tile.log(tile.sum(p)))


@tile.entry
def merge(
    out: tile.Out,
    parts: tile.Tensor,
    lse: tile.Tensor,
    qkv: tile.Tensor,
    cache: tile.Mut,
    last: tile.Tensor,
    chunks: tile.Const[int],
):
    """Weighs a head's parts against the new token, and adds that token to the cache."""
    head, depth, position = tile.block_id(0), out.shape[1], last[0]
    q, k, v = [load_row(qkv[i, head], depth) for i in (0, 1, 2)]
    new = tile.sum(q * k) * depth**-0.5
    old = load_row(lse[head, : tile.cdiv(position, CHUNK)], chunks)[:, None]
    top = tile.maximum(new, tile.max(old))
    new, old = tile.exp(new - top), tile.exp(old - top)
    total = new * v + tile.sum(old * parts[head].partition((chunks, depth)).load((0, 0)), axis=0)
    out.store(total / (new + tile.sum(old)))
    cache[0, head, position].partition((depth,)).store((0,), k)
    cache[1, head, position].partition((depth,)).store((0,), v)


@tile.entry
def perturb(
    out: tile.Out, logits: tile.Tensor, last: tile.Tensor, seed: tile.Tensor, temperature: float
):
    """Adds Gumbel noise, after which the greatest logit is a sample of their softmax."""
    offsets = last[0] * logits.shape[0] + out.origin[0] + tile.iota(out.shape[0])
    noise = -tile.log(-tile.log(tile.rand(seed[0], offsets)))
    out.store(logits.load_like(out) + temperature * noise)


@tile.entry
def append(tokens: tile.Mut, last: tile.Mut, logits: tile.Tensor, count: tile.Const[int]):
    position = last[0] + 1
    tokens[position], last[0] = tile.argmax(load_row(logits, count)), position


class GPT2:
    def __init__(self, folder, dtype=tile.f32):
        """`folder` has config.json and model.safetensors. `dtype` is for the weights and cache."""
        config = json.loads((Path(folder) / "config.json").read_text(encoding="utf-8"))
        for name, value in ARCHITECTURE.items():
            if config.get(name, value) != value:
                raise ValueError(f"the model's {name} is {config[name]!r}, not {value!r}")
        self.width, self.heads = config["n_embd"], config["n_head"]
        self.context, self.eps = config["n_positions"], config["layer_norm_epsilon"]
        self.end_of_text, self.depth = config["eos_token_id"], self.width // self.heads
        self.weights = {}
        for name, values in load_file(Path(folder) / "model.safetensors").items():
            if not name.endswith((".attn.bias", ".attn.masked_bias")):  # These are causal masks
                # With a row for each output, a block of `linear` reads one run of memory.
                values = values.T if ".c_" in name else values
                self.weights[name.removeprefix("transformer.")] = tile.device.asarray(values, dtype)
        self.tables = self.weights["wte.weight"], self.weights["wpe.weight"]
        shape = config["n_layer"], 2, self.heads, self.context, self.depth
        self.cache = tile.device.empty(shape, dtype)
        self.tokens = tile.device.empty(self.context + 1, tile.i64)
        self.last, self.seed = tile.device.zeros(1, tile.i64), tile.device.zeros(1, tile.i64)
        self.graph, self.temperature = None, None

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def read(self, prompt):
        """Starts a text, and caches all of it but the last token, which the first `step` takes."""
        count, (wte, wpe) = len(prompt) - 1, self.tables
        if not 0 <= count < self.context or not all(0 <= token < len(wte) for token in prompt):
            raise ValueError(f"a prompt is 1 to {self.context} tokens, each under {len(wte)}")
        self.tokens[: count + 1], self.last[...] = prompt, count

        def dense(x, name, **options):
            weight, bias = self.pair(name)
            return K.matmul(x, weight.T, bias=bias, **options)

        def by_head(x, parts):
            return x.reshape(count, parts, self.heads, self.depth).permute((1, 2, 0, 3))

        x = K.add(K.embedding(wte, self.tokens[:count]), wpe[:count])
        for i, cache in enumerate(self.cache):
            h = K.layer_norm(x, *self.pair(f"h.{i}.ln_1"), self.eps)
            qkv = by_head(dense(h, f"h.{i}.attn.c_attn"), 3)
            cache[:, :, :count] = qkv[1:]
            K.attention(qkv[:1], qkv[1:2], qkv[2:], causal=True, out=by_head(h, 1))
            x = K.add(x, dense(h, f"h.{i}.attn.c_proj"))
            h = K.layer_norm(x, *self.pair(f"h.{i}.ln_2"), self.eps)
            h = dense(h, f"h.{i}.mlp.c_fc", activation="gelu")
            x = K.add(x, dense(h, f"h.{i}.mlp.c_proj"))

    def project(self, x, name, norm=None, activation=None, onto=None):
        weight, bias = self.pair(name)
        gain, shift = self.pair(norm) if norm else (None, None)
        y = tile.device.empty(len(weight)) if onto is None else onto
        # A GPU wants many small blocks, and the interpreter a few large ones.
        pieces = y.partition((128 if tile.device.name() == "cpu" else 4,))
        return linear(pieces, x, len(x), weight, bias, gain, shift, self.eps, activation, y is onto)

    def attention(self, qkv, cache):
        """A dozen heads would leave most of a GPU idle, so each is split into chunks of keys."""
        heads, depth, chunks = self.heads, self.depth, tile.cdiv(self.context, CHUNK)
        qkv, out = qkv.reshape(3, heads, depth), tile.device.empty((heads, depth))
        parts, lse = tile.device.empty((heads, chunks, depth)), tile.device.empty((heads, chunks))
        attend(parts.partition((1, 1, depth)), lse.partition((1, 1)), qkv[0], cache, self.last)
        merge(out.partition((1, depth)), parts, lse, qkv, cache, self.last, chunks)
        return out.reshape(-1)

    def step(self, temperature=0.0):
        """Appends a token, and returns the logits that chose it. There must be room."""
        x = tile.device.empty(self.width)
        embed(x.partition((self.width,)), *self.tables, self.tokens, self.last)
        for i, cache in enumerate(self.cache):
            qkv = self.project(x, f"h.{i}.attn.c_attn", norm=f"h.{i}.ln_1")
            self.project(self.attention(qkv, cache), f"h.{i}.attn.c_proj", onto=x)
            h = self.project(x, f"h.{i}.mlp.c_fc", norm=f"h.{i}.ln_2", activation=gelu)
            self.project(h, f"h.{i}.mlp.c_proj", onto=x)
        logits = self.project(x, "wte", norm="ln_f")
        if temperature:
            noisy = tile.device.empty(len(logits)).partition((1024,))
            logits = perturb(noisy, logits, self.last, self.seed, temperature)
        append[1](self.tokens, self.last, logits, len(logits))
        return logits

    def generate(self, prompt, count, temperature=0.0, seed=0):
        """Yields up to `count` tokens. It stops at the end of the text or of the context."""
        self.read(prompt)
        self.seed[...] = seed
        if temperature != self.temperature:
            self.graph, self.temperature = tile.lazy(self.step, temperature).graph(), temperature
        end = min(len(prompt) + count, self.context)
        for first in range(len(prompt), end, BURST):
            burst = self.tokens[first : min(first + BURST, end)]
            for _ in range(len(burst)):
                self.graph.launch()
            for token in burst.numpy().tolist():
                if token == self.end_of_text:
                    return
                yield token


def fetch(name):
    """The folder `name`, or else a download of that model from Hugging Face."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["f32", "f16", "bf16"], default="f32")
    arguments = parser.parse_args()
    if not arguments.temperature >= 0:
        parser.error("the temperature must be 0 or more")
    folder = fetch(arguments.model)
    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    model = GPT2(folder, getattr(tile, arguments.dtype))
    prompt = tokenizer.encode(arguments.prompt).ids or [model.end_of_text]
    print(arguments.prompt, end="", flush=True)
    text = DecodeStream(skip_special_tokens=False)  # A character may span several tokens
    for token in model.generate(prompt, arguments.tokens, arguments.temperature, arguments.seed):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"gpt2.py: {error}") from None
