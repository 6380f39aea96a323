"""An operand that is measured where it lies gives the finding that a blocking look does."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from replay.cuda.limit import describe_breach, measure
from replay.cuda.rules import rules_by_op
from replay.jsonform import to_json
from replay.record.hostcopy import read_all
from replay.record.measuring import describe_operand, gather, read_extremes
from replay.results.finding import Site
from replay.store.filing.chunks import judge, unpack
from replay.store.filing.events import Measured, OpSite, TrainerStep
from tests.cuda.test_rules import INDEXING, PROBABILITIES, N, table

seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
SHAPED = [
    lambda i: table(3, N, 4).gather(1, i[:, None, None].expand(3, 2, 4)),
    lambda i: table(4, N).gather(1, i.expand(4, 3)),
    lambda i: F.embedding(i.int().repeat(2, 1).t(), table()),
    lambda i: table(0, 2).index_select(0, i),
]


class FirstOp(TorchDispatchMode):
    limits = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in rules_by_op():
            self.limits = rules_by_op()[op].limits(args, kwargs or {})
            raise InterruptedError
        return op(*args, **(kwargs or {}))


def assert_same(call, operand):
    """Few values are copied, more come with their extremes, and yet more are searched where they
    lie.
    """
    for few, budget in ((512, 1 << 20), (0, 1 << 20), (0, 0)):
        with mock.patch("replay.record.measuring._FEW_VALUES", few):
            assert_same_within(budget, call, operand)


def assert_same_within(budget, call, operand):
    with FirstOp() as mode, pytest.raises(InterruptedError):
        call(operand)
    limits, site = mode.limits, Site("op", None, None, "operand")
    gathered = [gather(limit, limits, budget) for limit in limits]
    operands = [describe_operand(limit, *each, site) for limit, each in zip(limits, gathered)]
    event = Measured(OpSite("loop", None, None, TrainerStep(), []), operands, "no", None)
    chunks = [chunk for _, own, _ in gathered for chunk in own]
    data = iter(read_all([*chunks, *(piece for _, _, own in gathered for piece in own.values())]))
    passed, breached, pieces = judge(event, data)

    extremes = measure(limits) if limits else []
    assert np.array_equal(read_extremes(limits), extremes, equal_nan=True)
    assert [op.extremes for op in passed.ops] == extremes[: len(passed.ops)]
    assert all(
        limit.allowed.covers(*seen) for limit, seen in zip(limits, extremes[: len(passed.ops)])
    )
    assert (breached is None) == (len(passed.ops) == len(limits))
    if breached:
        limit = limits[len(passed.ops)]
        assert to_json(breached.finding) == to_json(
            describe_breach(limit, extremes[len(passed.ops)], site)
        )
        if not budget:
            return
        blobs, offenders = unpack(breached.pieces, iter(pieces)).blobs, limit.offenders()
        assert blobs["operand"].data == read_all([limit.operand])[0]
        if offenders.dim():
            assert (
                blobs["rows"].to_array().tolist()
                == offenders.reshape(len(offenders), -1).any(1).tolist()
            )


@seeded
@given(st.lists(st.integers(-N - 2, N + 2) | st.just(-100), min_size=3, max_size=3))
def test_indices(values):
    for call in [*(call for _, call in INDEXING), *SHAPED]:
        assert_same(call, torch.tensor(values))


@seeded
@given(
    st.lists(
        st.sampled_from([0.0, 0.5, 1.0, 1.001, -1e-30, 3e38, math.inf, math.nan]),
        min_size=3,
        max_size=3,
    )
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_probabilities(dtype, values):
    for op, call in PROBABILITIES:
        if op != "binary_cross_entropy" or dtype == torch.float32:
            assert_same(call, torch.tensor(values).to(dtype))
