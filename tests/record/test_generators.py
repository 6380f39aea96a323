"""Reading the generators from memory gives the states that their public methods do."""

import random
import struct

import numpy as np
import pytest

from replay.record.context import random_states


@pytest.mark.parametrize("draws", [0, 1, 700])
def test_the_states_follow_seeds_and_draws(draws):
    random_states(None)
    random.seed(draws), np.random.seed(draws)
    for _ in range(draws):
        random.random(), np.random.rand()
    states, (_, words, place, *_) = random_states(None), np.random.get_state()
    assert struct.unpack("<625I", states["rng.python"]) == random.getstate()[1]
    assert struct.unpack("<625I", states["rng.numpy"]) == (*words, place)


@pytest.mark.skipif(
    not hasattr(np.random, "set_bit_generator"), reason="this NumPy has one kind only"
)
def test_another_kind_of_numpy_generator_is_left_out():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        assert "rng.numpy" not in random_states(None)
    finally:
        np.random.set_bit_generator(before)
