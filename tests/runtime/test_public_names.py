"""A name that is public stays for ever, so a new one has to be added here and to the manual."""

import copy
import pickle
import re

import pytest
from support import run_python
from support.host import PIECE, increment
from support.manual import read

import tiledsl as tile

MEMBERS = {
    "Array": "T copy dtype ndim numpy partition permute ptr reshape shape strides",
    "Compiled": "cubin explain ir llvm name ptx scheduled_ir source target",
    "DeviceOp": "graph numpy partition sync then",
    "Event": "is_done seconds_since synchronize",
    "Graph": "launch result",
    "Kernel": "bind compile lazy name options",
    "Stream": "handle synchronize wait",
    "TunedKernel": "choice name options",
}


def test_each_member_is_deliberate_and_in_the_manual(cpu):
    array, op = tile.device.zeros(1), tile.lazy(int)
    compiled, tuned = increment.compile(array.partition(PIECE)), tile.autotune(increment, [{}])
    objects = array, compiled, op, tile.Event(), op.graph(), increment, tile.Stream(), tuned
    found = {type(o).__name__: " ".join(n for n in dir(o) if n[0] != "_") for o in objects}
    assert found == MEMBERS
    code = " ".join(re.findall("`[^`\n]+`", read("docs/host.md") + read("docs/deployment.md")))
    names = {*" ".join(MEMBERS.values()).split(), *MEMBERS, *tile.device.__all__}
    assert names - set(re.findall(r"\w+", code)) == set()


def test_the_library_and_the_test_helpers_need_no_import_of_their_own():
    script = "import tiledsl as tile; print(tile.kernels.softmax.__name__, tile.testing.__name__)"
    assert run_python("-c", script).stdout.split() == ["softmax", "tiledsl.testing"]
    assert not hasattr(tile, "kernel")


def test_kernels_are_copied_and_pickled_as_functions_are():
    """A model that holds one can then be cloned."""
    kernels = [increment, increment.options(num_warps=1)[2], tile.autotune(increment, [{}])]
    assert copy.deepcopy(kernels) == kernels
    assert pickle.loads(pickle.dumps(increment)) is increment
    with pytest.raises(pickle.PicklingError):  # Its name would lose its options.
        pickle.dumps(kernels[1])
    for kernel in kernels:
        with pytest.raises(TypeError, match="not iterable"):
            iter(kernel)


def test_a_pickled_array_names_only_what_is_public(cpu):
    assert re.findall(rb"tiledsl[\w.]*", pickle.dumps(tile.device.zeros(1), 0)) == [
        b"tiledsl.device"
    ]


def test_stored_pickles_open_though_their_modules_have_moved():
    """In a new process, where unpickling is what imports the library."""
    names = {
        "kernels._products": "kernels.matmul",
        "kernels._normalization": "kernels.softmax",
        "runtime.arrays": "partition",
    }
    stored = [f"ctiledsl.{old}\n{new.split('.')[-1]}\n.".encode() for old, new in names.items()]
    expected = ", ".join(f"tiledsl.{name}" for name in names.values())
    script = f"import pickle, tiledsl; print([*map(pickle.loads, {stored})] == [{expected}])"
    assert run_python("-c", script).stdout.split() == ["True"]
    spec = b"ctiledsl.runtime.arrays\nSpec\n."
    assert pickle.loads(spec) is type(tile.spec(1, tile.f32))
