"""PyTorch tensors as arguments. These tests need a GPU and PyTorch."""

import itertools

import pytest
from support.host import copy
from tiledsl.kernels.elementwise import add
from tiledsl.kernels.products import gemm

import tiledsl as tile


@pytest.mark.parametrize("place", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "int64", "bool"])
def test_tensors_pass_with_their_strides(torch, place, dtype):
    x = (torch.randn(70, 50, device=place) * 9).to(getattr(torch, dtype))
    for view in (x, x.T, x[1:, 3:], x[::2], x[:1].expand(4, 50)):
        out = torch.zeros(view.shape, dtype=x.dtype, device=place)
        assert copy(tile.partition(out, (16, 32)), view) is out
        assert torch.equal(out, view)


def test_repeated_launches_follow_their_arguments(torch):
    matrices = torch.randint(-3, 4, (8, 256, 256), device="cuda").half()
    for x, y in [*itertools.pairwise(matrices)] * 2:
        z = gemm(tile.partition(torch.empty_like(x), (128, 128)), x, y)
        assert torch.equal(z, x @ y)


def test_offsets_past_32_bits(torch):
    x = torch.zeros((1 << 31) + 4096, dtype=torch.int8, device="cuda")
    x[-4096:] = torch.arange(4096, device="cuda").to(torch.int8)
    assert torch.equal(copy(tile.partition(torch.ones_like(x), (8192,)), x), x)
    rows = x.as_strided((3, 16), (1 << 30, 1), 7)
    assert torch.equal(copy(tile.partition(torch.ones(3, 16).to(x), (4, 16)), rows), rows)


def test_launches_join_the_current_stream_and_graphs(torch):
    x, z = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    add(tile.partition(z, (256,)), x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        add(tile.partition(z, (256,)), x.fill_(2), x)
        assert (z == 4).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(tile.partition(z, (256,)), x, x)
    x.fill_(5)
    graph.replay()
    assert (z == 10).all()


def test_autograd_sees_an_overwritten_tensor(torch):
    x = torch.randn(8, device="cuda", requires_grad=True)
    for _ in range(3):  # The third launch has a plan.
        saved = torch.softmax(x, 0)
        copy(tile.partition(saved, (8,)), x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_autograd_sees_a_write_through_a_shared_array(torch):
    saved = torch.softmax(torch.randn(8, device="cuda", requires_grad=True), 0)
    tile.device.asarray(saved)[...] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_tensors_that_cannot_be_used_are_named(torch, monkeypatch):
    x = torch.ones(8, device="cuda")
    out = tile.partition(torch.zeros_like(x), (8,))
    freed, pairs = x.clone(), torch.ones(8, device="cuda", dtype=torch.complex64)
    freed.untyped_storage().resize_(0)
    for like in (x, x, pairs.imag):  # These leave plans.
        copy(tile.partition(torch.zeros_like(x), (8,)), like)
    for bad, message in (
        (freed, "has no memory"),
        (pairs.conj().imag, "must be a plain"),
        (x.cpu(), "is on the CPU"),
        (x.to_sparse(), "must be a plain"),
        (x.cfloat(), "has dtype"),
    ):
        with pytest.raises(tile.LaunchError, match=f"`x` {message}"):
            copy(out, bad)
    monkeypatch.setenv("TILEDSL_DEVICE", "cpu")
    with pytest.raises(tile.LaunchError, match="`out` is on a GPU"):
        copy(out, x)
    assert not out.array.any()
