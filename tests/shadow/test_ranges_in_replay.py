"""Whatever the unknown values really are, the real result lies in the range that was carried."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.shadow.engine.dispatch import Engine
from replay.shadow.engine.guesses import Guesses
from replay.shadow.engine.ledger import OpLedger
from replay.shadow.engine.tape import Tape
from replay.shadow.engine.unknown import unknown


def partly_written(a, b):
    out = a.clone()
    out[0] = b[0]
    out[1].mul_(2)
    return out


def rewritten_after_the_test(a, b):
    a = a.clone()
    positive = a > 0
    a.sub_(9)
    return torch.where(positive, a, 1)


OPS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    torch.minimum,
    torch.lt,
    torch.ge,
    torch.eq,
    torch.ne,
    torch.logical_and,
    torch.logical_or,
    partly_written,
    lambda a, b: 3 - a,
    lambda a, b: torch.where((a >= 0) & (a < b), a, 1),
    lambda a, b: torch.where(~((a <= 1) | (b == 2)), a, b),
    lambda a, b: a.masked_fill(a == -1, 2) + b.masked_fill(b > 0.5, 0),
    rewritten_after_the_test,
    lambda a, b: a // (b.abs() + 1),
    lambda a, b: a % (b.abs() + 1),
    lambda a, b: a.fmod(b.abs() + 1),
    lambda a, b: a.div(-3, rounding_mode="trunc"),
    lambda a, b: (a / 3).round().long() + (b * 0.7).floor().long() + (a / 2).ceil().long(),
    lambda a, b: a.clamp(-2, 3).abs().pow(2) - b.relu(),
    lambda a, b: a.clamp(min=b),
    lambda a, b: torch.where(a > b, a, 7).masked_fill(b == 0, -9),
    lambda a, b: torch.cat([a, -b]).cumsum(0),
    lambda a, b: a.sum(1) + b.sum(),
    lambda a, b: a.topk(2).values + b.sort(0).indices[:, :2] + a.argmax(),
    lambda a, b: torch.nn.functional.pad(a, (1, 0), value=-11).tril(),
    lambda a, b: a.scatter(1, b.argmin(1, keepdim=True), 12),
    lambda a, b: (a.abs() & b) + (~(a > 0) | (b > 0)),
    lambda a, b: (a * 100).to(torch.uint8),
    lambda a, b: (a > 0).any(0) + a.count_nonzero(),
]
spans = st.tuples(st.integers(-6, 6), st.integers(0, 5)).map(lambda pair: (pair[0], sum(pair)))


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(spans, spans)
def test_ranges_are_sound(op, first, second):
    operands = [unknown((2, 3), torch.long) for _ in range(2)]
    operands[0].contents.range = first
    operands[1].contents.range = second
    with Engine(OpLedger({}), Guesses(), Tape({}), on_host=False) as engine:
        result = op(*operands)
    low, high = engine.range_of(result)
    draw = torch.Generator().manual_seed(0)
    for _ in range(20):
        real = op(
            *(torch.randint(lo, hi + 1, (2, 3), generator=draw) for lo, hi in (first, second))
        )
        assert low <= real.min() and real.max() <= high
    assert high - low < 1000
