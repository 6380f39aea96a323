"""A whole scan of the weights on the host."""

import math

import pytest
import torch
from torch import nn

from replay.record.hostcopy import read_all
from replay.record.model.weights import parameter_slots
from replay.record.nan.finite import WeightScan


def scanned(model):
    with torch.no_grad():
        scan = WeightScan(parameter_slots({"": model}), gradients=False)
    scan.complete(read_all(scan.tensors))
    return {entry.name: value for entry, value in scan.largest.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [4, 128])
@pytest.mark.parametrize("value", [-3.0, 3.0, math.inf, -math.inf, math.nan])
def test_one_cell_decides_a_weights_magnitude(dtype, width, value):
    model = nn.Linear(width, width, dtype=dtype)
    model.weight.data[-1, 1] = value
    found = scanned(model)
    assert found["weight"] == pytest.approx(abs(value), nan_ok=True) and found["bias"] < 1


def test_a_broadcast_weight_is_read_once():
    model = nn.ParameterList([torch.tensor(-2.0).expand(1 << 24, 1 << 24)])
    assert scanned(model) == {"0": 2.0}
