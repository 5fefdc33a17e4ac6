"""Times examples/gpt2.py beside `transformers` on one GPU: python benchmarks/gpt2.py

The model is GPT-2 (124M) with random weights, and generation is greedy at a batch of one. A time is
that of a whole call, from the prompt on the host to the last token on the host.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import tiledsl as tile

# Models load lazily, and would take this checkout's folder `kernels` for Hugging Face's package.
sys.modules.setdefault("kernels", None)
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def ours(reference, dtype):
    spec = importlib.util.spec_from_file_location(
        "gpt2_example", Path(__file__).parents[1] / "examples" / "gpt2.py"
    )
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        model = example.GPT2(folder, dtype)
    return lambda prompt, count: list(model.generate(prompt, count))


def generate(reference):
    def run(prompt, count):
        prompt = torch.tensor([prompt], device="cuda")
        tokens = reference.generate(prompt, max_new_tokens=count, do_sample=False)
        return tokens[0, -count:].tolist()

    return run


class GraphLoop:
    """`transformers` at its least overhead: no `generate`, and a step in one CUDA graph."""

    def __init__(self, reference, length, compiled=False):
        self.model, self.slots = reference, torch.arange(length, device="cuda")
        self.cache = transformers.StaticCache(reference.config, max_cache_len=length)
        self.token, self.position = self.slots.new_zeros(1, 1), self.slots.new_zeros(1, 1)
        self.tokens, self.graph = self.slots.new_zeros(1, length + 1), torch.cuda.CUDAGraph()
        step = torch.compile(self.step) if compiled else self.step
        self.read([0, 0])
        for _ in range(2):
            step()
        with torch.cuda.graph(self.graph):
            step()

    def read(self, prompt):
        self.cache.reset()
        self.model.transformer(torch.tensor([prompt[:-1]], device="cuda"), self.cache)
        self.token.fill_(prompt[-1])
        self.position.fill_(len(prompt) - 1)

    def step(self):
        mask = (self.slots <= self.position)[None, None]
        output = self.model(self.token, self.cache, position_ids=self.position, attention_mask=mask)
        self.token.copy_(output.logits.argmax(-1))
        self.tokens.scatter_(1, self.position.add_(1), self.token)

    def __call__(self, prompt, count):
        self.read(prompt)
        for _ in range(count):
            self.graph.replay()
        return self.tokens[0, len(prompt) : len(prompt) + count].tolist()


def check(name, reference, prompt, tokens, count):
    """Rounding can break a near tie either way, so each token need only be nearly the best."""
    logits = (
        reference(torch.tensor([prompt + tokens[:-1]], device="cuda")).logits[0, -count:].float()
    )
    shortfall = logits.max(-1).values - logits[range(count), tokens]
    if len(tokens) != count or not shortfall.max() <= 16 * torch.finfo(reference.dtype).eps + 1e-4:
        raise SystemExit(
            f"{name} is wrong: a token's logit is {shortfall.max():.2g} under the best"
        )


def prepare(dtype, length, count, compiled):
    """The contenders, warmed up and checked, and a prompt."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None)
    with torch.device("cuda"):
        reference = transformers.GPT2LMHeadModel(config).to(DTYPES[dtype]).eval()
    reference.requires_grad_(False)
    prompt = torch.randint(config.vocab_size, (length,)).tolist()
    contenders = {
        "tiledsl": ours(reference, getattr(tile, dtype)),
        "transformers, `generate`": generate(reference),
        "transformers, static cache, CUDA graph": GraphLoop(reference, length + count),
    }
    if compiled:
        name = "transformers, static cache, torch.compile, CUDA graph"
        contenders[name] = GraphLoop(reference, length + count, compiled=True)
    for name, run in contenders.items():
        check(name, reference, prompt, run(prompt, count), count)
    return contenders, prompt


def measure(contenders, prompt, count, rounds):
    """Tokens a second, in rounds that alternate between the contenders."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run(prompt, count)
            seconds[name].append(time.perf_counter() - start)
    return {name: count / statistics.median(own) for name, own in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=256, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")
    if arguments.prompt < 2 or not 1 <= arguments.tokens <= 1024 - arguments.prompt:
        parser.error("the prompt needs 2 tokens or more, and the context holds 1024 in all")

    count = arguments.tokens
    contenders, prompt = prepare(arguments.dtype, arguments.prompt, count, not arguments.no_compile)
    rates = measure(contenders, prompt, count, arguments.rounds)
    machine = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__},"
        f" transformers {transformers.__version__}"
    )
    print(f"{machine}\n\n| GPT-2 in {arguments.dtype} | Tokens a second | tiledsl's ratio |")
    print("|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rates['tiledsl'] / rate:.2f} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rates": rates}, indent=2) + "\n")


if __name__ == "__main__":
    main()
