"""Ordinary mistakes. Each function is the body of a kernel, and snapshots/errors has its report."""

import math
import random

import numpy as np

import tiledsl as tile

TABLE = np.ones(400)
MISTAKES = {}


def mistake(function):
    MISTAKES[function.__name__] = function
    return function


def normalise(t):
    return t / tile.sum(t, axis=1)


def forever(t):
    return forever(t + 1)


def positive_part(n):
    if n > 0:
        return n


@mistake
def shapes_do_not_broadcast(out, x, ids, t, n):
    out.store(t + tile.zeros((3,)))


@mistake
def in_a_helper(out, x, ids, t, n):
    out.store(normalise(t))


@mistake
def tile_as_condition(out, x, ids, t, n):
    if t > 0:
        out.store(t)


@mistake
def masks_joined_by_and(out, x, ids, t, n):
    out.store(tile.where(t > 0 and t < 1, t, 0))


@mistake
def set_on_one_branch(out, x, ids, t, n):
    if n > 0:
        u = t
    out.store(u)


@mistake
def branches_disagree(out, x, ids, t, n):
    u = t
    if n > 0:
        u = t.astype(tile.f16)
    out.store(u)


@mistake
def set_inside_a_loop(out, x, ids, t, n):
    for _ in range(n):
        u = t
    out.store(u)


@mistake
def carry_changes_dtype(out, x, ids, t, n):
    acc = tile.zeros((4, 8), tile.f16)
    for _ in range(n):
        acc += t
    out.store(acc)


@mistake
def carry_changes_gaps(out, x, ids, t, n):
    total = tile.zeros((4, 8))
    for j in range(n):
        total += tile.exp(x.partition((4, 8)).load((0, j)))
    out.store(total)


@mistake
def returns_on_some_paths(out, x, ids, t, n):
    out.store(positive_part(n))


@mistake
def kernel_returns_a_value(out, x, ids, t, n):
    return t


@mistake
def store_to_a_tensor(out, x, ids, t, n):
    x.partition((4, 8)).store((0, 0), t)


@mistake
def store_of_the_wrong_shape(out, x, ids, t, n):
    out.store(t.T)


@mistake
def store_of_floats_as_integers(out, x, ids, t, n):
    ids[0] = tile.sum(t)


@mistake
def numpy_on_a_tile(out, x, ids, t, n):
    out.store(np.linalg.inv(t))


@mistake
def math_on_a_tile(out, x, ids, t, n):
    out.store(math.exp(t))


@mistake
def python_max_of_a_tile(out, x, ids, t, n):
    out.store(max(t))


@mistake
def max_for_maximum(out, x, ids, t, n):
    out.store(tile.max(t, 0.0))


@mistake
def method_for_function(out, x, ids, t, n):
    out.store(t.exp())


@mistake
def run_time_shape(out, x, ids, t, n):
    out.store(tile.zeros((n, 8)))


@mistake
def run_time_index_into_a_tuple(out, x, ids, t, n):
    for i in range(n):
        out.store((t, -t)[i])


@mistake
def misspelt_name(out, x, ids, t, n):
    total = t
    out.store(totl)  # noqa: F821
    return total


@mistake
def misspelt_function(out, x, ids, t, n):
    out.store(tile.sqr(t))


@mistake
def name_from_elsewhere(out, x, ids, t, n):
    out.store(tile.program_id(0))


@mistake
def unsupported_syntax(out, x, ids, t, n):
    try:
        out.store(t)
    finally:
        pass


@mistake
def assignment_into_a_tile(out, x, ids, t, n):
    t[0, 0] = 1


@mistake
def append_to_a_list(out, x, ids, t, n):
    parts = []
    for _ in range(n):
        parts.append(t)


@mistake
def view_as_a_tile(out, x, ids, t, n):
    out.store(x + 1)


@mistake
def partition_of_the_wrong_rank(out, x, ids, t, n):
    x.partition((4,))


@mistake
def too_few_tile_indices(out, x, ids, t, n):
    x.partition((4, 8)).load((0,))


@mistake
def negative_view_index(out, x, ids, t, n):
    out.store(x[-1, 0])


@mistake
def tile_as_view_index(out, x, ids, t, n):
    out.store(x[tile.iota(4)[:, None]])


@mistake
def float_as_index(out, x, ids, t, n):
    out.store(x[n / 2, 0])


@mistake
def missing_scalar_as_condition(out, x, ids, t, n):
    if t[1, 1] > 0:
        out.store(t)


@mistake
def no_such_axis(out, x, ids, t, n):
    out.store(tile.sum(t, axis=2))


@mistake
def reshape_changes_the_size(out, x, ids, t, n):
    out.store(t.reshape((5, 6)))


@mistake
def inner_sizes_differ(out, x, ids, t, n):
    out.store(t @ t)


@mistake
def accumulator_of_the_wrong_shape(out, x, ids, t, n):
    out.store(tile.mma(t, t.T, t))


@mistake
def cat_of_unlike_shapes(out, x, ids, t, n):
    out.store(tile.cat((t, t.T)))


@mistake
def string_dtype(out, x, ids, t, n):
    out.store(t.astype("i8"))


@mistake
def arithmetic_on_fp8(out, x, ids, t, n):
    out.store(t.astype(tile.f8e4m3) * 2)


@mistake
def bits_of_floats(out, x, ids, t, n):
    out.store(t & 1)


@mistake
def literal_does_not_fit(out, x, ids, t, n):
    out.store(t.astype(tile.i8) + 300)


@mistake
def no_common_integer(out, x, ids, t, n):
    out.store(t.astype(tile.u64) + t.astype(tile.i32))


@mistake
def atomic_on_a_tensor(out, x, ids, t, n):
    x.atomic_add((0, 0), 1.0)


@mistake
def gather_with_too_few_indices(out, x, ids, t, n):
    out.store(x.gather(tile.iota(8)))


@mistake
def combiner_changes_dtype(out, x, ids, t, n):
    out.store(tile.reduce(t.astype(tile.i32), 1, 0, lambda a, b: (a + b) / 2))


@mistake
def missing_argument(out, x, ids, t, n):
    out.store(tile.where(t > 0, t))


@mistake
def constant_assert(out, x, ids, t, n):
    assert out.shape[0] == out.shape[1]


@mistake
def division_of_constants_by_zero(out, x, ids, t, n):
    out.store(1 // (out.shape[0] - 4))


@mistake
def global_array(out, x, ids, t, n):
    out.store(t * TABLE[0])


@mistake
def host_function(out, x, ids, t, n):
    out.store(random.random())


@mistake
def unpacking_the_wrong_count(out, x, ids, t, n):
    _, _, _ = out.shape


@mistake
def tile_too_large(out, x, ids, t, n):
    out.store(tile.sum(tile.zeros((1 << 15, 1 << 15))))


@mistake
def endless_recursion(out, x, ids, t, n):
    out.store(forever(t))


@mistake
def too_many_unrolled_trips(out, x, ids, t, n):
    for i in tile.static_range(1_000_000):
        out.store(i)


@mistake
def too_many_nested_trips(out, x, ids, t, n):
    for i in tile.static_range(1000):
        for j in tile.static_range(1000):
            out.store(i + j)


@mistake
def loops_nest_too_deep(out, x, ids, t, n):
    for _ in range(n):
        loops_nest_too_deep(out, x, ids, t, n)
