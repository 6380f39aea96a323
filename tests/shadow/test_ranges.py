"""Every entry of RANGES against the real kernel: whatever lies within the operands' ranges, the
result is in its.
"""

import contextlib
import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from replay import torchapi
from replay.cuda.limit import NeverFalls
from replay.shadow.engine.arithmetic import Counts, dtype_range, fit
from replay.shadow.engine.ranges import RANGES, RangeCall
from replay.shadow.engine.unknown import EMPTY_OPS
from replay.shadow.trees import tensors_in
from tests.shadow.range_cases import CASES

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.long, torch.long, *FLOATS]
SHAPES = [(2, 3), (2, 3), (2, 2), (3, 37), (0, 3), (2, 0)]  # 37 reaches the vectorised loops
SMALL = [0, 0, 1, 1, 2, 3, 7, 10, 0.1, 0.3, 0.5, 0.7, 1.5, 2.5, 1 - 2**-24]
# Where some dtype rounds, underflows or overflows.
EDGES = [
    127,
    128,
    255,
    257,
    300,
    2049,
    65504,
    2**24 + 1,
    2**31,
    2**53 + 1,
    2**63 - 1,
    3e38,
    1e300,
    6e-8,
    1e-40,
    1e-300,
]
NOT_FINITE = [math.nan, math.inf, -math.inf]
REFUSALS = (
    RuntimeError,
    TypeError,
    IndexError,
    OverflowError,
    ValueError,
)  # of arguments that an op does not take


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, waking other threads takes longer than the work."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def draw_number(chance):
    return chance.choice(EDGES if chance.random() < 0.3 else SMALL) * chance.choice([1, 1, -1])


def draw_stored(chance, dtype):
    """A finite number that ``dtype`` holds."""
    number = draw_number(chance)
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        return torch.tensor(float(min(max(number, -largest), largest)), dtype=dtype).item()
    low, high = dtype_range(dtype)
    return min(max(int(number), low), high)


def draw_tensor(chance, shape, dtype):
    """Values, often at the ends, and the range that the rule is told."""
    ends = sorted(draw_stored(chance, dtype) for _ in range(chance.choice([1, 2, 2, 3])))
    known = ends[0], ends[-1]
    between = (
        ends[0] / 3 + ends[-1] / 3 * 2 if dtype.is_floating_point else (ends[0] + ends[-1]) // 2
    )
    choices = chance.choice(
        [[ends[0]], [ends[-1]], ends, [*ends, min(max(between, ends[0]), ends[-1])]]
    )
    if dtype.is_floating_point and chance.random() < 0.1:
        known, choices = None, choices + NOT_FINITE
    return torch.tensor(chance.choices(choices, k=math.prod(shape)), dtype=dtype).view(shape), known


class Checker(TorchDispatchMode):
    """Asks one entry for its ranges, as the engine does, and holds the real results against
    them."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.told = {}  # by storage, which views share
        self.bounded = 0  # results of which the entry said something

    def range_of(self, value):
        if not isinstance(value, torch.Tensor):
            return (
                (+value, +value)
                if isinstance(value, (int, float)) and math.isfinite(value)
                else None
            )
        if torchapi.storage_id(value) in self.told:
            return self.told[torchapi.storage_id(value)]
        values = [+number for number in value.flatten().tolist()]
        return (min(values), max(values)) if values and all(map(math.isfinite, values)) else None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torchapi.op_name(op).rstrip("_") != self.name:
            return op(*args, **kwargs)
        named = dict(zip(torchapi.argument_names(op), args), **kwargs)
        before = {id(value): self.range_of(value) for value in tensors_in(named)}
        result = op(*args, **kwargs)
        try:
            found = RANGES[self.name](
                RangeCall(named, lambda v: before[id(v)] if id(v) in before else self.range_of(v))
            )
        except Exception as error:
            raise AssertionError(f"{op} takes {named}, and its entry does not") from error
        for number, output in enumerate(tensors_in(result)):
            known = fit(found[number] if isinstance(found, list) else found, output.dtype)
            if known is not None:
                assert holds(known, output), (
                    f"{op} of {named}, within {[*before.values()]}: {output} is not {known}"
                )
                self.bounded += bool(output.numel())
        return result


def holds(known, output):
    low, high = known
    values = output.flatten().tolist()
    if isinstance(known, NeverFalls) and values != sorted(values):
        return False
    if isinstance(known, Counts) and sum(values) > high:
        return False
    return low <= high and all(low <= value <= high for value in values)


def check_entry(name, draws):
    chance, checker = random.Random(name), Checker(name)
    torch.manual_seed(0)
    for case in CASES[name] * draws:
        shape, dtype = chance.choice(SHAPES), chance.choice(DTYPES)
        a, range_of_a = draw_tensor(chance, shape, dtype)
        b, range_of_b = draw_tensor(chance, shape, chance.choice([dtype, chance.choice(DTYPES)]))
        x = chance.choice(NOT_FINITE) if chance.random() < 0.05 else draw_number(chance)
        if name in ("div", "floor_divide") and traps(a, b, x):
            continue
        checker.told = {torchapi.storage_id(a): range_of_a, torchapi.storage_id(b): range_of_b}
        with checker, contextlib.suppress(*REFUSALS):
            case(a, b, x)
    assert checker.bounded, "no case got a range from this entry"


def traps(a, b, x):
    """The lowest integer divided by -1 kills the process."""
    is_lowest = a.dtype in (torch.int32, torch.long) and bool((a == torch.iinfo(a.dtype).min).any())
    return is_lowest and (x == -1 or abs(x) >= 2**31 or bool((b == -1).any()))


def test_every_entry_has_cases():
    assert set(CASES) == set(RANGES)


def test_memory_that_nothing_wrote_has_no_range():
    assert not EMPTY_OPS & set(RANGES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RANGES)
def test_each_entry_is_sound(name):
    check_entry(name, draws=50)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RANGES)
def test_each_entry_is_sound_on_many_more_draws(name):
    check_entry(name, draws=500)


def carried(name, ranges, **named):
    """The entry's range, given those of the tensors among its arguments."""
    told = {id(named[argument]): known for argument, known in ranges.items()}
    return RANGES[name](RangeCall(named, lambda value: told.get(id(value), (value, value))))


def test_cuda_divides_by_a_number_through_its_reciprocal():
    for divisor in range(1, 200):
        dividend = torch.tensor([float(divisor)])
        low, high = fit(
            carried("div", {"self": (divisor, divisor)}, self=dividend, other=divisor),
            torch.float32,
        )
        assert low <= dividend * torch.tensor(float(divisor)).reciprocal() <= high


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("term", [0.1, 0.7, 1.0, 3.0])
def test_cuda_keeps_a_running_sum_in_half_precision(dtype, term):
    terms, total = torch.full((900,), term, dtype=dtype), torch.zeros((), dtype=dtype)
    low, high = carried("cumsum", {"self": (terms[0].item(),) * 2}, self=terms, dim=0)
    for one in terms:
        total += one
    assert low <= total.item() <= high
