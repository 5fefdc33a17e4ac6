import functools
import itertools
import json
import zipfile

import numpy as np
import pytest
from support import assert_equal, poison, sample_kernels, whole
from support.deployment import output_of

import tiledsl as tile

VECTOR = tile.spec(64, tile.f32)
OUT = VECTOR.partition((32,))


@tile.entry
def scale(z: tile.Out, x: tile.Tensor, c: tile.Const[object] = 1):
    z.store(x.load_like(z) * c)


@tile.entry
def apply(z: tile.Out, x: tile.Tensor, function: tile.Const[object]):
    z.store(function(x.load_like(z)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernels.tiledsl"


@pytest.fixture
def round_trip(path, monkeypatch):
    """From then on, only what is in the file can run."""

    def load(variants):
        tile.export(path, variants)
        monkeypatch.setenv("TILEDSL_CACHE", "off")
        monkeypatch.setenv("TILEDSL_JIT", "off")
        return tile.load_exported(path)

    return load


def scaled(kernel, x, *constants):
    return kernel(tile.partition(poison(len(x)), (32,)), x, *constants)


LOADER = """
import sys
import numpy as np
import tiledsl as tile

x, z = np.ones((256, 128), np.float16), np.empty((256, 256), np.float16)
print(tile.load_exported(sys.argv[1])["gemm"](tile.partition(z, (64, 64)), x, x.T.copy()).min())
print(*[name for name in sys.modules if "llvm" in name or "codegen.schedule" in name])
"""


def test_a_process_launches_without_the_source_llvm_or_the_scheduler(compiling, path):
    square = tile.spec((128, 128), tile.f16)
    tile.export(path, sample_kernels.gemm.compile(square.partition((64, 64)), square, square))
    assert output_of("-c", LOADER, path, TILEDSL_CACHE="off") == ["128.0"]


def test_a_call_gets_the_right_answer_or_is_refused(compiling, round_trip):
    """The simulator, too, reports a misaligned vector and an access past the edge."""
    base = whole(4200)
    cases = list(itertools.product((1024, 1000, 1001), (0, 2, 1), [1]))
    cases += [(1024, 0, 2), (1001, 1, 2)]

    def arguments(size, offset, step):
        return tile.partition(poison(size), (512,)), base[offset::step][:size]

    made = [scale.compile(*arguments(*case), 3) for case in cases]
    assert all(variant.cubin for variant in made)
    kernels = [round_trip(variant)["scale"] for variant in made]
    accepted = set()
    for (made_for, kernel), case in itertools.product(zip(cases, kernels), cases):
        z, x = arguments(*case)
        try:
            assert_equal(kernel(z, x, 3), 3 * x)
            accepted.add((made_for, case))
        except tile.CompileError:
            assert np.isnan(z.array).all()
    assert {(case, case) for case in cases} <= accepted
    assert {((1001, 1, 2), case) for case in cases} <= accepted
    assert [case for made_for, case in accepted if made_for == (1024, 0, 1)] == [(1024, 0, 1)]


def test_the_variant_that_assumes_most_is_taken_whatever_the_order(round_trip):
    ragged = np.zeros(2001, np.float32)[::2]
    calls = [
        (tile.spec(1024, tile.f32).partition((512,)), tile.spec(1024, tile.f32)),
        (tile.spec(1000, tile.f32).partition((512,)), tile.spec(1000, tile.f32)),
        (tile.partition(ragged.copy(), (512,)), ragged),
    ]
    made = [scale.compile(*call) for call in calls]
    assert len({variant.ptx for variant in made}) == 3
    for order in (made, made[::-1]):
        loaded = round_trip(order)["scale"]
        assert [loaded.compile(*call).cubin for call in calls] == [each.cubin for each in made]


@tile.entry
def shifted(z: tile.Out, x: tile.Tensor):
    z.store(x.gather((z.origin[0] + 3 + tile.iota(32),), pad=0))


def test_a_variant_does_not_insist_on_the_bounds_or_the_strides_of_a_gather(compiling, round_trip):
    z, x = poison(64), whole(200)
    made = shifted.compile(tile.partition(z, (32,)), x)
    loaded = round_trip(made)["shifted"]
    assert loaded.compile(tile.partition(z, (32,)), x[:100]).ptx == made.ptx
    for other in (x[:50], x[::2]):
        assert_equal(loaded(tile.partition(z, (32,)), other), np.pad(other, (0, 20))[3:67])


@tile.entry
def aligned_gather(z: tile.Out, x: tile.Tensor):
    z.store(x.gather((z.origin[0] + tile.iota(32),), pad=0))


def test_a_variant_does_not_insist_on_vectors_that_held_bounds_allowed(compiling, round_trip):
    z, x = poison(64), whole(71)
    loaded = round_trip(aligned_gather.compile(tile.partition(z, (32,)), x))["aligned_gather"]
    assert_equal(loaded(tile.partition(z, (32,)), x[:61]), np.pad(x[:61], (0, 3)))


def test_code_that_sends_a_slice_by_tma_is_preferred(round_trip):
    z, x = tile.spec((64, 64), tile.f32).partition((64, 64)), np.zeros((100, 64), np.float16)
    made = [sample_kernels.gram.compile(z, each, 77) for each in (x[::-1], x)]
    assert ["cp.async.bulk.tensor.2d.shared" in each.ptx for each in made] == [False, True]
    for order in (made, made[::-1]):
        assert round_trip(order)["gram"].compile(z, x, 77).ptx == made[1].ptx


def test_a_missing_variant_is_compiled_unless_that_is_off(compiling, round_trip, monkeypatch):
    loaded, x = round_trip(scale.compile(OUT, VECTOR, 3))["scale"], whole(70)
    with pytest.raises(tile.CompileError) as caught:
        scaled(loaded, x, 3)
    wanted, had, needs = str(caught.value).splitlines()
    assert "no exported variant fits scale(z=f32[70] in pieces of (32,), x=f32[70], c=3)" in wanted
    assert "x=f32[64]" in had and "needs sizes that its tiles divide" in needs
    monkeypatch.setenv("TILEDSL_JIT", "on")
    assert_equal(scaled(loaded, x, 3), 3 * x)


def test_constants_pick_their_own_trace(compiling, round_trip):
    constants = 0.0, -0.0, 1, 1.0, float("inf")
    loaded = round_trip(scale.compile(OUT, VECTOR, c) for c in constants)["scale"]
    x = np.ones(64, np.float32)
    for c in constants:
        assert scaled(loaded, x, c).tobytes() == (x * c).tobytes()
    assert_equal(scaled(loaded, x), x)
    with pytest.raises(tile.LaunchError, match=r"c=True\) was not exported(.|\n)*c=-0.0"):
        scaled(loaded, x, True)
    with pytest.raises(tile.LaunchError, match=r"x=f16\[:\], c=1\) was not exported"):
        scaled(loaded, x.astype(np.float16))


def test_a_list_is_exported_as_it_was_when_compiled(cpu, round_trip):
    @tile.entry
    def add_first(z: tile.Out, x: tile.Tensor, terms: tile.Const[list]):
        z.store(x.load_like(z) + terms[0])

    made = add_first.compile(OUT, VECTOR, terms := [5])
    terms[0] = 6
    assert_equal(scaled(round_trip(made)["add_first"], whole(64), [5]), whole(64) + 5)


def test_a_function_is_named_in_text(cpu, round_trip):
    loaded = round_trip(apply.compile(OUT, VECTOR, tile.abs))["apply"]
    assert_equal(scaled(loaded, whole(64), "abs"), abs(whole(64)))
    with pytest.raises(tile.LaunchError, match="pass a function's name"):
        scaled(loaded, whole(64), abs)


def test_targets_options_and_aliases_have_to_fit(round_trip):
    x = whole(64)
    loaded = round_trip(
        [
            scale.compile(OUT, VECTOR, 1, target="sm_90a"),
            scale.options(precise=True, num_warps=1).compile(OUT, VECTOR, 2, target="sm_86"),
            scale.compile(tile.partition(x, (32,)), x, 3),
        ]
    )["scale"]
    assert loaded.options(precise=True).compile(OUT, VECTOR, 2, target="sm_120").target == "sm_86"
    assert loaded.compile(OUT, VECTOR, 3).ptx == loaded.compile(tile.partition(x, (32,)), x, 3).ptx
    for kernel, arguments, target, need in [
        (loaded, (OUT, VECTOR, 1), "sm_100", "another GPU"),
        (loaded, (OUT, VECTOR, 2), "sm_80", "another GPU"),
        (loaded.options(precise=True), (OUT, VECTOR, 1), "sm_90a", "precise=False"),
        (loaded.options(num_warps=2), (OUT, VECTOR, 2), "sm_86", "num_warps=1"),
        (loaded, (tile.partition(x, (32,)), x, 1), "sm_90a", "an output that is not also an input"),
    ]:
        with pytest.raises(tile.CompileError, match=f"needs {need}"):
            kernel.compile(*arguments, target=target)


def test_a_loaded_variant_says_what_it_lacks(round_trip):
    made = scale.compile(OUT, VECTOR)
    loaded = round_trip(made)["scale"].compile(OUT, VECTOR)
    assert (loaded.source, loaded.ir, loaded.ptx) == (made.source, made.ir, made.ptx)
    for read in (lambda: loaded.scheduled_ir, lambda: loaded.llvm, loaded.explain):
        with pytest.raises(tile.CompileError, match="compile the Python kernel"):
            read()


def test_a_refused_export_leaves_the_old_file(path):
    tile.export(path, scale.compile(OUT, VECTOR))
    before = path.read_bytes()
    lambdas = [apply.compile(OUT, VECTOR, f) for f in (lambda t: t + 1, lambda t: t + 2)]
    unsaved = apply.compile(OUT, VECTOR, functools.partial(tile.maximum, 1))
    for variants, message in [
        (lambdas, "differ in meaning"),
        (unsaved, "constant `function`: a partial cannot be saved"),
        ([scale], "what a Python kernel's `compile` gives"),
        ([], "no variants"),
    ]:
        with pytest.raises(tile.TileError, match=message):
            tile.export(path, variants)
    with pytest.raises(tile.TileError, match="cannot write"):
        tile.export(path / "inside", lambdas[0])
    with pytest.raises(tile.TileError, match="a path and then the variants"):
        tile.export(lambdas[0], str(path))
    assert path.read_bytes() == before
    tile.export(path, scale.compile(OUT, VECTOR))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_damaged_file_is_refused_or_the_damage_is_harmless(path):
    made = scale.compile(OUT, VECTOR)
    tile.export(path, made)
    data = path.read_bytes()
    places = [*range(0, len(data), 97), *range(len(data) - 350, len(data), 3)]
    flipped = [data[:n] + bytes([data[n] ^ 0x41]) + data[n + 1 :] for n in places]
    for damaged in [*flipped, b"", data[:-30], data.replace(b"\n", b"\r\n")]:
        path.write_bytes(damaged)
        try:
            loaded = tile.load_exported(path)["scale"].compile(OUT, VECTOR)
        except tile.TileError as error:
            assert str(path) in str(error)
        else:
            assert (loaded.cubin, loaded._launch_info) == (made.cubin, made._launch_info)


def test_a_newer_or_missing_file(path):
    with pytest.raises(tile.TileError, match="cannot read"):
        tile.load_exported(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "tiledsl export", "version": 2}))
    with pytest.raises(tile.TileError, match=r"export version 2.*upgrade"):
        tile.load_exported(path)
