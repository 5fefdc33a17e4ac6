"""`tiledsl.kernels.torch` against PyTorch's own operations and autograd."""

import io

import pytest
from support import ROOT, run_python
from support.manual import run
from support.operations import (
    NAMES,
    assert_near,
    cases,
    compare,
    gradients,
    normal,
    strided_like,
)

import tiledsl as tile

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
F = torch.nn.functional


CONSTANTS = "cos", "sin", "class_weights"
# An error, as a fraction of the largest value. A bf16 gradient is rounded several times.
ALLOWED = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def check(name, device, dtype):
    ours, theirs, shapes = cases(5)[name]
    inputs = normal(shapes, device, dtype)
    compare(ours(*inputs), theirs, inputs, ALLOWED[dtype])


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients(device, name):
    check(name, device, torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_in_bf16(gpu, name):
    check(name, gpu, torch.bfloat16)


@pytest.mark.devices("sim-sm_90a")
@pytest.mark.parametrize("name", ["fmod", "silu", "gelu", "gelu-erf", "swiglu", "embedding"])
def test_kernels_that_only_autograd_uses(device, name):
    check(name, "cpu", torch.bfloat16)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tiledsl":
            self.calls.setdefault(operator, arguments)
        return operator(*arguments, **(keywords or {}))


def opcheck(name, device, **options):
    """Of each operator that a case reaches, in bf16 with f32 beside it where the two may mix."""
    ours, _, shapes = cases(5)[name]
    inputs = normal(shapes, device, torch.bfloat16)
    if not name.startswith(("matmul", "attention", "varlen", "linear", "gated")):
        inputs[1:] = normal(shapes[1:], device)
    with Recorder() as recorder:
        gradients(ours(*inputs), inputs)
        with torch.no_grad():
            ours(*inputs)
    assert recorder.calls
    for operator, arguments in recorder.calls.items():
        has_gradient = not operator.name().endswith(("_backward", "activated_matmul", "_inference"))
        leaves = [
            x.detach().requires_grad_(
                has_gradient and x.is_floating_point() and declared.name not in CONSTANTS
            )
            if isinstance(x, torch.Tensor)
            else x
            for x, declared in zip(arguments, operator._schema.arguments)
        ]
        torch.library.opcheck(operator, leaves, **options)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(gpu, name):
    opcheck(name, gpu)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck_without_tracing(cpu, name):
    """Tracing is slow, and the compiled graph below covers it."""
    opcheck(name, cpu, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))


def test_every_function_has_a_case_and_a_line_in_the_manual():
    assert {name.partition("-")[0] for name in NAMES} == set(T.__all__) - {"AdamW"}
    manual = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    assert [name for name in T.__all__ if f"`{name}" not in manual] == []


@pytest.mark.devices("cpu", "cuda")
def test_one_compiled_graph_serves_every_size(device):
    functions = [ours for ours, _, _ in cases(5).values()]
    compiled = torch.compile(
        lambda inputs: [function(*each) for function, each in zip(functions, inputs)],
        fullgraph=True,
        dynamic=True,
        backend="inductor" if device == "cuda" else "aot_eager",
    )
    for n, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs = [normal(shapes, device) for _, _, shapes in cases(n).values()]
        with torch.compiler.set_stance(stance):
            results = compiled(inputs)
        torch.autograd.backward(results, [strided_like(y) for y in results])
        for y, (_, theirs, _), each in zip(results, cases(n).values(), inputs):
            compare(y, theirs, each, ALLOWED[torch.float32], [x.grad for x in each])


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["matmul-epilogue", "attention", "gated_linear"])
def test_autocast(device, name):
    ours, theirs, shapes = cases(5)[name]
    inputs = normal(shapes, device)
    with torch.autocast(device, torch.bfloat16):
        y = ours(*inputs)
        with torch.no_grad():
            fused = ours(*inputs)
    assert y.dtype == fused.dtype == torch.bfloat16
    assert_near(fused, y.detach().cpu().double(), ALLOWED[torch.bfloat16])
    compare(y, theirs, inputs, ALLOWED[torch.bfloat16])


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["rms_norm", "cross_entropy", "matmul", "attention", "embedding"])
def test_a_gradient_that_repeats_one_element(device, name):
    ours, theirs, shapes = cases(5)[name]
    inputs = normal(shapes, device)
    compare(ours(*inputs).sum(), lambda *exact: theirs(*exact).sum(), inputs, 1e-5)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_index_outside_the_table_adds_to_no_row(device, deterministic):
    (table,) = normal([(3, 2)], device)
    torch.use_deterministic_algorithms(deterministic)
    try:
        T.embedding(table, torch.tensor([2, -1, 0, 3, 2], device=device)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert table.grad.tolist() == [[1, 1], [0, 0], [2, 2]]


def test_empty_batches_and_frozen_arguments(cpu):
    table, gain, weight = normal([(3, 4), (4,), (4, 5)], cpu)
    x = T.rms_norm(T.embedding(table, torch.zeros((2, 0), dtype=torch.int64)), gain)
    T.sum(T.matmul(T.sub(x, gain.detach()), weight)).backward()
    assert not any(each.grad.any() for each in (table, gain, weight))
    T.matmul(table, weight.detach()).sum().backward()
    assert torch.allclose(table.grad, weight.sum(1).expand(3, 4))


def test_the_gradient_of_a_bias_has_its_own_range(cpu):
    bias, x = torch.zeros(4, requires_grad=True), torch.ones((8, 4), dtype=torch.float16)
    T.layer_norm(x, None, bias).backward(x * 2**15)
    assert bias.grad.tolist() == [2**18] * 4


def test_export_checkpoints_and_inference_mode(cpu):
    class Gated(torch.nn.Module):
        def forward(self, x):
            return T.swiglu(T.softmax(x), x)

    def theirs(x):
        return F.silu(x.softmax(-1)) * x

    (x,), saved = normal([(3, 19)], cpu), io.BytesIO()
    torch.export.save(torch.export.export(Gated(), (x,)), saved)
    compare(torch.export.load(saved).module()(x), theirs, [x], 1e-5)
    compare(torch.utils.checkpoint.checkpoint(Gated(), x, use_reentrant=False), theirs, [x], 1e-5)
    with torch.inference_mode():
        assert torch.allclose(Gated()(x.clone()), theirs(x))


def test_derivatives_that_are_not_offered_raise(cpu):
    (x,) = normal([(3,)], cpu)
    (dx,) = torch.autograd.grad(T.silu(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dx.sum().backward()
    with pytest.raises(NotImplementedError, match="`silu` has no forward-mode derivative"):
        torch.func.jvp(T.silu, (x,), (x,))


def test_errors_name_the_argument(cpu):
    x = torch.ones(2, 3)
    for call, message in (
        (lambda: T.mul(x, x.T), "`b` has axes"),
        (lambda: T.softmax(x.double()), "`x` has dtype"),
        (lambda: T.matmul(x.char(), x.T.char()), "`a` has dtype"),
        (lambda: T.matmul(x, x.T, activation="tanh"), "`activation` is 'tanh'"),
        (lambda: T.mul(x, "2"), "`b` must be a tensor, not str"),
        (lambda: T.scale(x, x.sum()), "`factor` must be a number, not Tensor"),
        (lambda: T.attention(*[x[None, None]] * 3, 0.5), "`causal` must be True or False"),
    ):
        with pytest.raises(tile.LaunchError, match=message):
            call()


def test_pytorch_is_optional():
    script = (
        "import sys; sys.modules['torch'] = None; import tiledsl.kernels; print('imported');"
        "import tiledsl.kernels.torch"
    )
    result = run_python("-c", script)
    assert result.stdout == "imported\n"
    assert "ModuleNotFoundError: tiledsl.kernels.torch needs PyTorch" in result.stderr


def test_importing_leaves_out_dynamo():
    """It takes seconds to import."""
    result = run_python("-c", "import sys, tiledsl.kernels.torch; print(*sys.modules)")
    assert {"torch", "torch._dynamo"} & set(result.stdout.split()) == {"torch"}


def test_the_manual_runs(cpu, monkeypatch):
    run(ROOT / "docs/pytorch.md", monkeypatch)
