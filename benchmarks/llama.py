"""Times a training step of `transformers`' Llama on one GPU: python benchmarks/llama.py

A step is one forward and backward pass in bf16, with random weights. Each contender has its own
process, since Liger changes `transformers` for all models. They compile at once, and are timed in
turn.
"""

import argparse
import collections
import json
import multiprocessing
import random
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

# Models load lazily, and would take this checkout's folder `kernels` for Hugging Face's package.
sys.modules.setdefault("kernels", None)
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
    "use_cache": False,  # As `Trainer` sets it
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 1024, "sliding_window_pattern": 2},
    "mixtral": {"intermediate_size": 4096},
}
BATCHES = {"long": (2, 4096), "short": (4, 128), "padded": (2, 4096), "packed": (1, 8192)}
SAMPLE = 1 << 16
TOLERANCE = 0.05
"""Of each parameter's gradient, by norm. The contenders round to bf16 in different places."""


def with_tiledsl(model):
    from tiledsl.kernels.transformers import patch

    patch(model)


def with_liger(model):
    import liger_kernel.transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


def compiled(model):
    model.compile(dynamic=False)


def compiled_by_layer(model):
    """Masks are then made outside the graph, where `transformers` can see that none is needed."""
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


CONTENDERS = {
    "shipped": [],
    "liger": [with_liger],
    "compile": [compiled],
    "compile_layers": [compiled_by_layer],
    "tiledsl": [with_tiledsl],
    "tiledsl_compile": [with_tiledsl, compiled],
}


def batch_of(kind):
    (rows, length), generator = BATCHES[kind], torch.Generator().manual_seed(1)
    tokens = torch.randint(SIZES["vocab_size"], (rows, length), generator=generator)
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "padded":
        batch["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [3000]])).long()
        batch["labels"][batch["attention_mask"] == 0] = -100
    if kind == "packed":
        lengths = 3000, 200, 1500, 700, 92, 2700
        batch["position_ids"] = torch.cat(list(map(torch.arange, lengths)))[None]
        batch["labels"][batch["position_ids"] == 0] = -100
    return {name: tensor.cuda() for name, tensor in batch.items()}


# These run in a contender's process, which keeps its model and batches here.
own = argparse.Namespace()


def step(kind):
    own.model.zero_grad()
    loss = own.model(**own.batches[kind]).loss
    loss.backward()
    return loss


def fix_routes(model):
    """Rounding would change a router's choices, and then no two contenders' gradients agree."""

    def reroute(router, _, output):
        logits, chosen = output[0], routes[: len(output[0])]
        return logits, logits.float().gather(1, chosen).softmax(-1), chosen

    tokens, config = max(rows * length for rows, length in BATCHES.values()), model.config
    routes = torch.rand(tokens, config.num_local_experts).topk(config.num_experts_per_tok)[1].cuda()
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(reroute)


def prepare(contender, family, kinds):
    """For each batch, the loss and a sample of each gradient."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    with torch.device("cuda"):
        own.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if family == "mixtral":
        fix_routes(own.model)
    for change in CONTENDERS[contender]:
        change(own.model.train())
    own.batches, results = {kind: batch_of(kind) for kind in kinds}, {}
    for kind in kinds:
        for _ in range(3):
            results[kind] = {"loss": step(kind).detach().float().cpu().numpy()}
        for name, parameter in own.model.named_parameters():
            sample = parameter.grad.flatten()[:: parameter.numel() // SAMPLE | 1]
            results[kind][name] = sample.float().cpu().numpy()
    return results


def milliseconds(kind, steps):
    step(kind)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step(kind)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / steps


def peak_gib(kind):
    """Weights and gradients are included."""
    own.model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    step(kind)
    return torch.cuda.max_memory_allocated() / 2**30


def profile(kind, steps=3):
    """Each kernel's launches and milliseconds a step, and how often a step waits for the GPU."""
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step(kind)
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step(kind)
        torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type.name == "CUDA"]
    kernels, busy_until = collections.defaultdict(lambda: [0, 0]), 0
    for event in sorted(events, key=lambda each: each.time_range.start):
        # A dependent launch starts early, and waits for the kernel before it.
        start = max(event.time_range.start, busy_until)
        busy_until = max(event.time_range.end, busy_until)
        kernels[event.name][0] += 1 / steps
        kernels[event.name][1] += (busy_until - start) / 1e3 / steps
    return dict(kernels), sum("called a synchronizing" in str(each.message) for each in waits)


def worst_error(result, expected):
    def norm(x):
        return float((x.astype("float64") ** 2).sum() ** 0.5)

    errors = {name: norm(result[name] - x) / norm(x) for name, x in expected.items()}
    return max(errors.items(), key=lambda item: (item[1] != item[1], item[1]))  # NaN is the worst


def measure(workers, kind, rounds):
    """The order changes, since whatever follows a slow contender finds the card cooler."""
    times, steps = collections.defaultdict(list), 10 if kind == "short" else 3
    for _ in range(rounds):
        for name in random.sample(list(workers), len(workers)):
            times[name].append(workers[name].submit(milliseconds, kind, steps).result())
    return {
        name: {"ms": statistics.median(times[name]), "gib": worker.submit(peak_gib, kind).result()}
        for name, worker in workers.items()
    }


def print_table(titles, rows):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_profile(name, kernels, waits, total):
    ordered = sorted(kernels.items(), key=lambda item: -item[1][1])
    counts, times = zip(*kernels.values())
    rows = [(f"`{kernel[:130]}`", *figures) for kernel, figures in ordered[:30]]
    rest = [figures for _, figures in ordered[30:]]
    rows.append(("Other kernels", sum(n for n, _ in rest), sum(ms for _, ms in rest)))
    rows.append(("All kernels", sum(counts), sum(times)))
    print_table(
        [f"{name}: a step of {total:.2f} ms, with {waits} waits for the GPU", "Launches", "ms"],
        [(kernel, f"{count:.0f}", f"{ms:.3f}") for kernel, count, ms in rows],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="llama")
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=["long", "short"])
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=["liger", "compile", "compile_layers", "tiledsl"],
        help="besides the model as it is shipped, which they are checked against",
    )
    parser.add_argument(
        "--profile",
        nargs="*",
        choices=CONTENDERS,
        help="say where the time of these contenders goes; by default, tiledsl's",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")

    profiled = ["tiledsl"] if arguments.profile == [] else arguments.profile or []
    spawn, kinds = multiprocessing.get_context("spawn"), arguments.batches
    names = dict.fromkeys(["shipped", *arguments.contenders, *profiled])
    workers = {name: ProcessPoolExecutor(1, spawn) for name in names}
    jobs = {name: workers[name].submit(prepare, name, arguments.family, kinds) for name in names}
    results, failures = {}, []
    for name, job in jobs.items():
        if name != "shipped" and job.exception():
            failures.append(f"{name} failed: {job.exception().__cause__ or job.exception()}")
            workers.pop(name).shutdown()
        else:
            results[name] = job.result()

    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    report = {"machine": f"{torch.cuda.get_device_name()}, {versions}"}
    print(report["machine"])
    for kind in kinds:
        figures = report[kind] = measure(workers, kind, arguments.rounds)
        for name, row in figures.items():
            what, row["error"] = worst_error(results[name][kind], results["shipped"][kind])
            if not row["error"] <= TOLERANCE:
                failures.append(f"{name} is wrong: the error of {what} is {row['error']:.2g}")
        best = min(row["ms"] for name, row in figures.items() if not name.startswith("tiledsl"))
        title = "{}, {}: {} x {} tokens".format(arguments.family, kind, *BATCHES[kind])
        print_table(
            [title, "ms", "Peak GiB", "Ratio to the best peer", "Worst error"],
            [
                (name, f"{ms:.2f}", f"{gib:.2f}", f"{best / ms:.3f}", f"{error:.3f}")
                for name, (ms, gib, error) in ((k, row.values()) for k, row in figures.items())
            ],
        )
        for name in filter(workers.__contains__, profiled):
            print_profile(name, *workers[name].submit(profile, kind).result(), figures[name]["ms"])
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
