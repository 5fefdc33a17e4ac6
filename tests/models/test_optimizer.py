"""`T.AdamW` and `K.adamw` against PyTorch's AdamW in f64."""

import copy
import re

import numpy as np
import pytest
from support import assert_close, normal, wide

import tiledsl as tile
from tiledsl import kernels as K

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")

SHAPES = [(3, 1000), (7,), (), (0, 4), (2, 3, 4, 5)]


def parameters(place="cpu", dtype=torch.float32):
    values = [torch.tensor(normal(shape)).to(place, dtype) for shape in SHAPES]
    values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
    return list(map(torch.nn.Parameter, values))


def train(optimizer, params, steps):
    """Each step leaves out one parameter, so their counts differ."""
    for step in steps:
        for i, param in enumerate(params):
            grad = torch.tensor(normal(param.shape, seed=step + 1)).to(param) / 4**step
            param.grad = None if i == step else grad
        optimizer.step()


def assert_alike(ours, theirs):
    for pair in zip(ours, theirs, strict=True):
        torch.testing.assert_close(*(x.detach().cpu().double() for x in pair), rtol=0, atol=2e-6)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "options",
    [
        {"lr": torch.tensor(0.125)},
        {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.01, "amsgrad": True, "maximize": True},
    ],
    ids=["plain", "amsgrad"],
)
def test_it_follows_pytorchs(device, options):
    ours, theirs = parameters(device), parameters(dtype=torch.float64)
    for kind, params in ((T.AdamW, ours), (torch.optim.AdamW, theirs)):
        groups = [{"params": params[:1], "weight_decay": 0.5}, {"params": params[1:]}]
        train(kind(groups, **options), params, range(4))
    assert_alike(ours, theirs)


@pytest.mark.devices("cpu", "cuda")
def test_state_dicts_interchange(device):
    ours, theirs, state = parameters(device), parameters(dtype=torch.float64), None
    train(torch.optim.AdamW(theirs, 0.1), theirs, range(6))
    for turn, kind in enumerate([torch.optim.AdamW, T.AdamW, torch.optim.AdamW]):
        optimizer = kind(ours, 0.1)
        if state:
            optimizer.load_state_dict(state)
        train(optimizer, ours, [2 * turn, 2 * turn + 1])
        state = copy.deepcopy(optimizer.state_dict())
    assert_alike(ours, theirs)


def test_a_scaler_a_schedule_and_a_closure(cpu):
    param = torch.nn.Parameter(torch.ones(3))
    optimizer, scaler = T.AdamW([param], 0.5, eps=1.0, weight_decay=0), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    schedule.step()
    assert optimizer.step(lambda: 7) == 7
    assert_alike([param], [torch.full((3,), 1 - 0.25 - 0.125)])


def test_a_graph_replays_steps(torch):
    ours, theirs = parameters("cuda"), parameters(dtype=torch.float64)
    optimizers = T.AdamW(ours, torch.tensor(0.125).cuda()), torch.optim.AdamW(theirs, 0.125)
    for each in zip(optimizers, (ours, theirs)):
        train(*each, [1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizers[0].step()
    for _ in range(2):
        graph.replay()
        optimizers[1].step()
    assert_alike(ours, theirs)


def test_mixed_dtypes_in_one_call(device):
    params, grads = ([normal(2100, tile.bf16, i), normal((3, 5), seed=i)] for i in (0, 1))
    means, squares = ([np.ones(each.shape, np.float32) for each in params] for _ in range(2))
    steps, first = [np.array(4, np.float32), np.array(0, np.float32)], list(map(wide, params))
    K.adamw(params, grads, means, squares, steps, 0.5, (0.5, 0.75), 0.0, 0.25)
    assert steps == [5, 1]
    for param, old, g, step in zip(params, first, map(wide, grads), (5, 1)):
        mean, square = (1 + g) / 2 / (1 - 0.5**step), (3 + g * g) / 4 / (1 - 0.75**step)
        assert_close(param, old * 0.875 - 0.5 * mean / np.sqrt(square))


MISTAKES = {
    "`grads` must be a list": {"grads": []},
    "`means[0]` has shape (3,), not (2, 3)": {"means": [normal(3)]},
    "`squares[0]` must be a vector, or dense": {"squares": [normal((3, 2)).T]},
    "`steps[0]` must be a NumPy": {"steps": [1]},
    "`betas` is 1,": {"betas": (0.9, 1)},
    "`lr` is -1,": {"lr": -1},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_changes_nothing(cpu, message):
    arguments = {name: [normal((2, 3))] for name in ("params", "grads", "means", "squares")}
    with pytest.raises(tile.LaunchError, match=re.escape(f"argument {message}")):
        K.adamw(**arguments | {"steps": [np.zeros((), np.float32)]} | MISTAKES[message])
    assert (arguments["params"][0] == normal((2, 3))).all()


def test_a_compiled_step():
    ours, theirs = parameters(), parameters()
    optimizer = T.AdamW(ours, lr=0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(optimizer, ours, range(2))
    train(torch.optim.AdamW(theirs, lr=0.1), theirs, range(2))
    assert_alike(ours, theirs)
