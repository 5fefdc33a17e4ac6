"""The PyTorch operations on DTensors, against the same on one process."""

import itertools
import os
import random

import pytest
from support.operations import NAMES, T, assert_near, cases, normal, strided_like, torch

import tiledsl as tile

EVERY_PLACEMENT = bool(os.environ.get("TILEDSL_FUZZ_SHARDING"))
FEW = "mul", "dropout", "sum-axis", "cumsum-axis", "embedding", "matmul-batches", "cross_entropy"


def check(mesh, function, shapes, splits, expected_placement=None):
    """`splits` has, for each input, an axis or None for each axis of the mesh."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    plain = normal(shapes, mesh.device_type)
    placements = [[Replicate() if n is None else Shard(n) for n in own] for own in splits]
    spread = [
        distribute_tensor(x.detach(), mesh, p).requires_grad_() for x, p in zip(plain, placements)
    ]
    y, expected = function(*spread), function(*plain)
    assert expected_placement in (None, str(y.placements[0]))
    dy, y = strided_like(expected), y.full_tensor()
    found = [y, *(each.full_tensor() for each in torch.autograd.grad(y, spread, dy))]
    for each, wanted in zip(found, [expected, *torch.autograd.grad(expected, plain, dy)]):
        assert_near(each, wanted.cpu().double(), 1e-5)


def check_any_placement(mesh):
    rng = random.Random(0)
    for name in NAMES if EVERY_PLACEMENT else FEW:
        function, _, shapes = cases(5)[name]
        axes = [(which, n) for which, shape in enumerate(shapes) for n in range(len(shape))]
        choices = list(itertools.product(axes, repeat=mesh.ndim))
        for choice in rng.sample(choices, min(len(choices), 14 if EVERY_PLACEMENT else 3)):
            splits = [
                [n if which == i else None for which, n in choice] for i in range(len(shapes))
            ]
            try:
                check(mesh, function, shapes, splits)
            except Exception as error:
                error.add_note(f"{name}, split along {splits}")
                raise


def check_tensor_parallelism(mesh):
    x, heads = (2, 5, 8), [(2, 4, 5, 16), (2, 2, 5, 16), (2, 2, 5, 16)]
    for function, shapes, axes, placement in (
        (T.rms_norm, [x, (8,)], [1, None], "S(1)"),
        (T.linear, [x, (6, 8), (6,)], [None, 0, 0], "S(2)"),
        (T.linear, [x, (6, 8), (6,)], [2, 1, None], "P(sum)"),
        (
            lambda *inputs: T.gated_mlp(*inputs, residual=inputs[0]),
            *([x, (6, 8), (6, 8), (8, 6)], [None, 0, 0, 1], "P(sum)"),
        ),
        (T.attention, heads, [1, 1, 1], "S(1)"),
        (T.attention, [heads[0], (2, 1, 5, 16), (2, 1, 5, 16)], [1, None, None], "S(1)"),
    ):
        check(mesh, function, shapes, [[n] for n in axes], placement)


def check_the_optimizer(mesh):
    """The gradient and a moment are placed otherwise than the parameter."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    for axis in 0, 1:
        weight, gradient = (x.detach() for x in normal([(5, 3)] * 2, mesh.device_type))
        spread = distribute_tensor(weight.clone(), mesh, [Shard(axis)])
        ours, theirs = T.AdamW([spread], 0.1), torch.optim.AdamW([weight], 0.1)
        for factor in 1, -2, 3:
            weight.grad = gradient * factor
            spread.grad = distribute_tensor(weight.grad, mesh)
            ours.step()
            theirs.step()
            state = ours.state[spread]
            state["exp_avg"] = state["exp_avg"].redistribute(placements=[Replicate()])
        assert_near(spread.full_tensor(), weight.cpu().double(), 1e-5)


def check_shapes_that_do_not_broadcast(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    a, b = (distribute_tensor(x, mesh, [Shard(0)]) for x in normal([(4,), (2,)], mesh.device_type))
    with pytest.raises(tile.LaunchError, match="do not broadcast"):
        T.add(a, b)


def check_compiled(mesh):
    def layer(x, gain, weight):
        return T.linear(T.rms_norm(x, gain), weight)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    check(mesh, compiled, [(4, 8), (8,), (6, 8)], [[0], [None], [None]], "S(0)")


def check_all(mesh):
    for each in check_tensor_parallelism, check_the_optimizer, check_any_placement, check_compiled:
        each(mesh)
    check_shapes_that_do_not_broadcast(mesh)


@pytest.mark.devices("cpu", "cuda")
def test_shards_give_what_one_process_does(device, tmp_path):
    """NCCL allows one process for each GPU."""
    from support.distributed import on_mesh

    on_mesh(check_all, (2 if device == "cpu" else 1,), device, tmp_path)


@pytest.mark.skipif(not EVERY_PLACEMENT, reason="set TILEDSL_FUZZ_SHARDING=1")
def test_a_mesh_of_two_axes(cpu, tmp_path):
    from support.distributed import on_mesh

    on_mesh(check_any_placement, (2, 2), cpu, tmp_path)
