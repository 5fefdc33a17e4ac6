"""Packed integers become floats by their bits, however their shifts are spelled."""

import numpy as np
import pytest
from support import assert_equal, poison

import tiledsl as tile

SHIFTS = {
    "nibbles": lambda i: i * 4,
    "doubled twice": lambda i: 2 * (i * 2),
    "reversed": lambda i: 28 - 4 * i,
    "three bits": lambda i: 3 * i,
}


@tile.entry
def unpacks(z: tile.Out, packed: tile.Tensor, shifts: tile.Const[object], mask: tile.Const[int]):
    words = packed.partition((16, 8)).load((0, 0))
    fields = words[:, :, None] >> shifts(tile.iota(8, packed.dtype)) & mask
    z.store((fields.reshape(16, 64).astype(tile.i32) - 8).astype(z.dtype))


@pytest.mark.parametrize(("word", "dtype"), [(tile.i32, tile.bf16), (tile.u32, tile.f16)], ids=str)
@pytest.mark.parametrize("mask", [15, 7, 31])
@pytest.mark.parametrize("shifts", SHIFTS)
def test_every_field_keeps_its_value(device, word, dtype, mask, shifts):
    packed = np.random.default_rng(0).integers(0, 2**32, (16, 8)).astype(word.numpy)
    fields = packed[:, :, None].astype(np.int64) >> SHIFTS[shifts](np.arange(8)) & mask
    z = tile.partition(poison((16, 64), dtype), (16, 64))
    assert_equal(unpacks(z, packed, SHIFTS[shifts], mask), fields.reshape(16, 64) - 8)


@pytest.mark.parametrize(("shifts", "by_bytes"), [*zip(SHIFTS, [True, True, False, False])])
def test_nibbles_in_order_are_taken_a_byte_at_a_time(shifts, by_bytes):
    z, packed = tile.spec((16, 64), tile.bf16), tile.spec((16, 8), tile.i32)
    text = unpacks.compile(z.partition((16, 64)), packed, SHIFTS[shifts], 15).scheduled_ir
    assert ("prmt" in text) == by_bytes


@tile.entry
def one_field(z: tile.Out, packed: tile.Tensor, shift: int):
    words = np.broadcast_to(packed[:16].load()[:, None], (16, 8))
    z.store((words >> shift & 15).astype(z.dtype))


def test_a_shift_that_is_one_number(device):
    packed, z = np.arange(16, dtype=np.int32) * 4321, poison((16, 8), tile.f16)
    one_field(tile.partition(z, (16, 8)), packed, 4)
    assert_equal(z, np.broadcast_to(packed[:, None] >> 4 & 15, z.shape))


@tile.entry
def converts(z: tile.Out, x: tile.Tensor):
    z.store(x.load_like(z).astype(z.dtype))


@pytest.mark.parametrize("byte", [np.int8, np.uint8])
def test_every_byte_as_bf16(device, byte):
    every = np.arange(256).astype(byte)
    assert_equal(converts(tile.partition(poison(256, tile.bf16), (256,)), every), every)
