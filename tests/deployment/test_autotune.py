import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_equal, example, poison, whole
from support.deployment import output_of

import tiledsl as tile
from tiledsl.codegen import toolchain
from tiledsl.deployment import search, trials

SPACE = {"z": [(16,), (32,)], "num_warps": [1, 2]}


@tile.entry
def accumulate(z: tile.Out, x: tile.Tensor):
    z.store(z.load() + x.load_like(z))


@tile.entry
def double(z: tile.Out, x: tile.Tensor):
    z.store(2 * x.load_like(z))


@tile.entry
def enqueue(queue: tile.Mut, count: tile.Mut, N: tile.Const[int]):
    places = count.atomic_add((tile.zeros((N,), tile.i32),), tile.ones((N,), tile.i32))
    assert tile.max(places) < queue.shape[0]
    queue.atomic_add((places,), tile.ones((N,), tile.i32))


@tile.entry
def add_through(to: tile.Pointer[tile.f32], source: tile.Pointer[tile.f32], N: tile.Const[int]):
    into, values = (tile.view(each, (8,)).partition((N,)) for each in (to, source))
    into.store((0,), into.load((0,)) + values.load((0,)))


@tile.entry
def slow(z: tile.Out, TRIPS: tile.Const[int], /, *, divisor: tile.Const[int] = 1):
    assert z.array_shape[0] % divisor == 0
    t = z.load()
    for _ in range(TRIPS):
        t = tile.sqrt(t * t)
    z.store(t + 1)


@pytest.fixture(autouse=True)
def races(monkeypatch, tmp_path):
    """Lets `cpu` and `sim` tune as a GPU does, and lists the size of each race."""
    sizes, timed_device = [], search.timed_device
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "timed_device", lambda call: timed_device(call) or "Test GPU")

    def race(scratch, launches):
        sizes.append(len(launches))
        return trials.race(scratch, launches)

    monkeypatch.setattr(search, "race", race)
    return sizes


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


def tuned_double(file, size=40):
    x = whole(size)
    assert_equal(tile.autotune(double, SPACE, file=file)(poison(size), x), 2 * x)


tunes = pytest.mark.devices("cpu", "sim-sm_90a", "cuda")


@tunes
@pytest.mark.parametrize("place", [np.array, tile.device.asarray])
def test_a_first_call_has_the_effect_of_one_launch(device, races, place):
    z, x = place(whole(100, seed=1)), place(whole(50))
    tuned = tile.autotune(accumulate, SPACE)
    for launches in (1, 2):
        tuned(z[1::2], x=x)
        assert_equal(np.asarray(z)[1::2], whole(100, seed=1)[1::2] + launches * whole(50))
        assert_equal(np.asarray(z)[::2], whole(100, seed=1)[::2])
    assert races == [4]


@tunes
def test_in_place(device):
    x = tile.device.asarray(whole(64))
    assert tile.autotune(double, {"z": [(16,), (32,)]})(x, x) is x
    assert_equal(x.numpy(), 2 * whole(64))


@tunes
def test_every_trial_of_an_atomic_kernel_starts_from_the_callers_values(device, races):
    queue, count = tile.device.zeros(32, tile.i32), tile.device.zeros(1, tile.i32)
    tile.autotune(enqueue, {"N": [8, 32]})[lambda c: 32 // c["N"]](queue, count)
    assert races == [2] and count.numpy() == 32 and (queue.numpy() == 1).all()


@tunes
def test_pointers_that_overlap_are_tuned_and_bare_addresses_are_not(device, races, capsys):
    data = tile.device.ones(16)
    tile.autotune(add_through, {"N": [8, 16]})[1](data[8:], data)
    tile.autotune(add_through, {"N": [8, 16]})[1](data.ptr + 32, data.ptr)
    assert data.numpy().tolist() == [1] * 8 + [3] * 8 and races == [2]


@tunes
def test_the_fastest_wins_and_choice_writes_nothing(device):
    many = 20_000 if device == "cuda" else 200
    tuned, z = tile.autotune({"TRIPS": [many, 1, 2 * many]})(slow), tile.device.ones(8)
    assert tuned.choice(z.partition((8,))) == {"TRIPS": 1}
    assert (z.numpy() == 1).all()


def test_candidates_that_do_not_fit_are_skipped(compiling, races, capsys):
    x, y = whole((64, 64), tile.f16), whole((64, 64), tile.f16, seed=1)
    tuned = tile.autotune(example("04_gemm").gemm, {"z": [(64, 64), (64,)], "BK": [2048, 32]})
    assert_equal(tuned(whole((64, 64)), x, y), whole((64, 64)) + x.astype(float) @ y)
    assert races == [1] and "1 of 4 candidates fit" in capsys.readouterr().err


def test_tiles_that_overflow_are_tuned_if_there_are_no_others(compiling, races):
    x, y = whole((64, 64), tile.f16), whole((64, 64), tile.f16, seed=1)
    tuned = tile.autotune(example("04_gemm").gemm, {"z": [(64, 64), (64,)], "BK": [1024]})
    assert_equal(tuned(whole((64, 64)), x, y), whole((64, 64)) + x.astype(float) @ y)
    assert races == [1]


def test_a_choice_that_does_not_fit_a_like_size_gives_way(cpu, file, races):
    space = [{"TRIPS": 200, "divisor": 1}, {"TRIPS": 1, "divisor": 8}]
    for _ in range(2):
        tuned = tile.autotune(slow, space, file=file)
        for size in (32, 31, 32):
            assert (tuned(tile.partition(np.ones(size, np.float32), (32,))) == 2).all()
        assert tuned.choice(tile.partition(np.ones(24, np.float32), (32,))) == space[1]
    assert races == [2, 1]


def test_a_choice_outlasts_a_new_order_of_candidates(cpu, file, races):
    space = [{"N": 8, "num_warps": 1}, {"N": 32, "num_warps": 2}]
    for order in (space, space[::-1]):
        tuned = tile.autotune(enqueue, order, file=file)[lambda c: 32 // c["N"]]
        tuned(np.zeros(32, np.int32), np.zeros(1, np.int32))
    assert races == [2]


def test_a_tuned_out_takes_no_partition(cpu):
    with pytest.raises(tile.LaunchError, match="`z` has tuned pieces"):
        tile.autotune(double, SPACE)(tile.partition(poison(8), (8,)), whole(8))


def test_when_none_fits_the_error_says_why_and_nothing_is_written(cpu):
    z, tuned = np.ones(7, np.float32), tile.autotune(double, {"z": [(4, 4), (2, 2, 2)]})
    with pytest.raises(tile.LaunchError, match=r"no candidate(.|\n)*z=\(2, 2, 2\): argument `z`"):
        tuned(z, z)
    with pytest.raises(tile.LaunchError, match=r"^argument `x` must be"):
        tile.autotune(double, SPACE)(z, [1])
    with pytest.raises(tile.LaunchError, match="argument `z`"):
        tile.autotune(double, SPACE)(tile.partition(z, (4,)), z)
    with pytest.raises(tile.LaunchError, match="unexpected keyword argument 'divisor'"):
        tile.autotune(slow, {"divisor": [1]})(tile.partition(z, (4,)), 1, divisor=7)
    assert (z == 1).all()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"BK": [1]}, "cannot tune `BK`; this kernel has z, TRIPS, divisor, num_warps"),
        ({"z": (16, 16)}, "cannot tune `z`: a partition's shape"),
        ({"TRIPS": 4}, "a list of values"),
        ({"TRIPS": []}, "not empty"),
        ({"num_warps": [99]}, "from 1 to 32"),
        ([{"TRIPS": 1}, {"divisor": 1}], "the same parameters"),
        ({"TRIPS": [lambda: 1, lambda: 2]}, "name their functions apart"),
        ({"TRIPS": [object()]}, "cannot be saved"),
        (None, "a dict of lists"),
    ],
)
def test_bad_candidates(space, message):
    with pytest.raises(tile.CompileError, match=message):
        tile.autotune(slow, space)


def test_candidates_are_assembled_at_once(cpu, monkeypatch):
    monkeypatch.setattr(search.os, "cpu_count", lambda: 2)
    both, assemble = threading.Barrier(2, timeout=30), toolchain.assemble
    monkeypatch.setattr(toolchain, "assemble", lambda *all: (both.wait(), assemble(*all))[1])

    def compile_for_a_gpu(entry):
        assert entry.kernel.compile(*entry.values).cubin

    monkeypatch.setattr(search.Entry, "compile", compile_for_a_gpu)
    assert tile.autotune(double, {"z": [(3,), (5,)]}).choice(poison(15), whole(15))


@pytest.mark.parametrize("has_file", [True, False])
def test_choices_last_and_like_sizes_share_them(cpu, file, races, has_file):
    for size in (40, 33, 64):
        tuned_double(file if has_file else None, size)
    assert races == [4]
    tuned_double(file if has_file else None, 65)
    tile.autotune(double, {"z": [(8,)]}, file=file if has_file else None)(poison(40), whole(40))
    assert races == [4, 4, 1] and file.exists() == has_file


@pytest.mark.devices("cpu", "sim-sm_90a")
def test_cpu_and_sim_follow_the_file_or_take_the_first_that_fits(device, file, races, monkeypatch):
    tuned_double(file)
    content = json.loads(file.read_text())
    content["records"][0]["choice"] = {"z": [32], "num_warps": 2}
    file.write_text(saved := json.dumps(content))
    monkeypatch.setattr(search, "timed_device", lambda call: None)
    tuned = tile.autotune(double, SPACE, file=file)
    assert tuned.choice(poison(40), whole(40)) == {"z": (32,), "num_warps": 2}
    assert tuned.choice(poison(400), whole(400)) == {"z": (16,), "num_warps": 1}
    assert races == [4] and file.read_text() == saved


def test_each_gpu_has_its_own_record_and_all_else_in_the_file_stays(cpu, file, races, tmp_path):
    tuned_double(file)
    content = json.loads(file.read_text()) | {"note": "größe"}
    content["records"][0] |= {"device": "Another GPU", "by": "me"}
    text = json.dumps(content, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    file.write_bytes(text.encode("utf-8-sig"))
    file.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(file)
    tuned_double(link)
    after = json.loads(file.read_text())
    assert after["note"] == "größe" and after["records"][0] == content["records"][0]
    assert len(after["records"]) == 2 and file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "line 2"),
        (lambda text: text.replace("[\n", "[\n<<<<<<< HEAD\n"), "line 2"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "its version is 2"),
        (lambda text: text.replace('"choice"', '"chioce"'), 'record 1 has no proper "choice"'),
        (lambda text: '{"learning_rate": 3}', "does not say"),
        (lambda text: "[" * 100_000, "recursion"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_kept(cpu, file, edit, message):
    tuned_double(file)
    file.write_text(damaged := edit(file.read_text()))
    z = np.zeros(400, np.float32)
    with pytest.raises(tile.TileError, match=f"tuning.json cannot be used.*{message}"):
        tile.autotune(double, SPACE, file=file)(z, whole(400))
    assert file.read_text() == damaged and not z.any()


def test_a_mistyped_choice_is_an_error(cpu, file):
    tuned_double(file)
    file.write_text(file.read_text().replace('"num_warps"', '"warps"'))
    with pytest.raises(tile.TileError, match=r'"warps".*not one of its candidates'):
        tuned_double(file)


def test_a_file_that_cannot_be_written_fails_no_launch(cpu, file, races, capsys):
    file.with_suffix(".json.lock").mkdir()
    tuned = tile.autotune(double, SPACE, file=file)
    for size in (40, 41):
        assert_equal(tuned(poison(size), whole(size)), 2 * whole(size))
    assert races == [4] and "cannot save the tuning" in capsys.readouterr().err


SHARERS = """
import multiprocessing, sys
import numpy as np
import tiledsl as tile
from tiledsl.deployment import search

@tile.entry
def clear(z: tile.Out):
    z.store(0)

def tune(rank):
    def race(scratch, launches):
        together.wait()
        return [float(number != rank) for number in range(4)]

    search.timed_device, search.race = lambda call: "Test GPU", race
    tuned = tile.autotune(clear, {"z": [(1,), (2,), (3,), (4,)]}, file=sys.argv[1])
    return [tuned.choice(np.ones(size))["z"][0] for size in (4, 8 << rank)]

context = multiprocessing.get_context("fork")
together = context.Barrier(4, timeout=60)
with context.Pool(4) as pool:
    print(*np.transpose(pool.map(tune, range(4), 1)).flat)
"""


def test_processes_that_share_a_file_agree_and_lose_no_record(cpu, file, tmp_path):
    (script := tmp_path / "sharers.py").write_text(SHARERS)
    choices = output_of(script, file)
    assert len(set(choices[:4])) == 1 and choices[4:] == ["1", "2", "3", "4"]
    assert len(json.loads(file.read_text())["records"]) == 5


def test_threads_tune_once(cpu, races):
    tuned = tile.autotune(accumulate, SPACE)
    with ThreadPoolExecutor(4) as pool:
        for z in pool.map(lambda _: tuned(np.ones(40, np.float32), whole(40)), range(4)):
            assert_equal(z, 1 + whole(40))
    assert races == [4]


def test_with_jit_off_nothing_is_tuned(cpu, file, monkeypatch):
    tuned_double(file)
    monkeypatch.setenv("TILEDSL_JIT", "off")
    tuned_double(file)
    with pytest.raises(tile.CompileError, match=r"no choice is saved for .*f32\[512\]"):
        tuned_double(file, 400)


def test_a_kernel_that_prints_does_so_once(cpu, capsys):
    @tile.autotune({"N": [1, 2]})
    @tile.entry
    def hello(N: tile.Const[int]):
        print("hello")

    hello[1]()
    assert capsys.readouterr().out == "hello\n"


def test_a_terminal_shows_progress(cpu, capsys, monkeypatch):
    monkeypatch.setattr(search.sys.stderr, "isatty", lambda: True)
    tuned_double(None)
    assert "tuning double:   0%" in capsys.readouterr().err


@tunes
def test_a_graph_is_not_timed_and_a_later_call_is(device, races):
    z, x, tuned = tile.device.zeros(40), tile.device.ones(40), tile.autotune(accumulate, SPACE)
    graph = tile.lazy(tuned, z, x).graph()
    assert not races
    graph.launch()
    tuned(z, x)
    assert races == [4] and (z.numpy() == 2).all()


def test_pytorchs_streams_and_graphs(torch, races):
    z, x = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    tuned, graph = tile.autotune(accumulate, {"z": [(256,), (1024,)]}), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuned(z, x)
    assert not races
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x += 1
        version = z._version
        tuned(z, x)
        assert z._version == version + 1
        graph.replay()
        assert (z == 2).all() and races == [2]
