"""Random work on several streams has the effect of doing it in program order."""

import random

import numpy as np
import pytest
from support import assert_equal
from support.host import PIECE, add

import tiledsl as tile
from tiledsl.device import full

SIZE, ARRAYS = 40, 5


@pytest.mark.parametrize("seed", range(3))
def test_streams_plans_graphs_and_frees_keep_program_order(fake, seed):
    draw = random.Random(seed)
    streams = [tile.Stream(0), tile.Stream(0), tile.Stream(), tile.Stream(), tile.Stream(1 << 20)]
    pairs = [(full(SIZE, n, tile.i32), np.full(SIZE, n, np.int32)) for n in range(ARRAYS)]
    prepared = []

    def step(number):
        (z, z_model), (x, x_model), (y, y_model) = draw.choices(pairs, k=3)
        arguments, stream = (z.partition(PIECE), x, y), draw.choice([None, *streams])

        def effect():
            z_model[:] = x_model + y_model

        match draw.randrange(9):
            case 0 | 1:
                add.options(stream=stream)(*arguments), effect()
            case 2:
                prepared.append((add.options(stream=stream).bind(*arguments), effect))
            case 3:
                prepared.append((add.lazy(*arguments).graph().launch, effect))
            case 4 if prepared:
                launch, effect = draw.choice(prepared)
                launch(), effect()
                del prepared[:-3]
            case 5:
                z[number % SIZE :] = z_model[number % SIZE :] = number
            case 6:
                z[::-1], z_model[::-1] = x, x_model.copy()
            case 7:
                pairs[number % ARRAYS] = x.copy(), x_model.copy()
            case 8 if number % 4 == 0:
                assert_equal(x.numpy(), x_model)

    for number in range(200):
        if number % 3:
            step(number)
        else:
            with draw.choice(streams):
                step(number)
    assert_equal(np.stack([array.numpy() for array, _ in pairs]), [model for _, model in pairs])
    pairs.clear(), prepared.clear(), tile.device.synchronize()
    assert not fake.buffers and not fake.graphs
