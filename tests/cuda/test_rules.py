"""The rule table against real CPU kernels, on drawn operands, and where the two are known to
differ.
"""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from replay import torchapi
from replay.cuda.rules import rules_by_op, rules_of_gpu
from replay.cuda.table import RULES, passes_when_compiled, takes_class_labels
from tests.cuda.calls import (
    DETERMINISTIC,
    DISAGREEMENTS,
    EMPTY_TABLES,
    EXPERTS,
    INDEXING,
    PROBABILITIES,
    N,
    table,
)
from tests.cuda.judging import deterministic, judge
from tools import update_rules_doc

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def assert_agrees(op, call, operand):
    judged = judge(call, operand)
    assert op in judged.ops
    assert bool(judged.findings) == judged.refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "call"), INDEXING)
@seeded
@given(
    st.lists(
        st.integers(0, N - 1) | st.sampled_from([-100, -N - 1, -N, -1, N]), min_size=3, max_size=3
    )
)
def test_index_rules_agree_with_the_cpu(op, call, values):
    assert_agrees(op, call, torch.tensor(values))


@pytest.mark.parametrize(("op", "call"), PROBABILITIES)
@seeded
@given(
    st.lists(
        st.sampled_from([0.0, 0.0, 0.5, 1.0, 1.5, -0.25, math.nan, math.inf]),
        min_size=3,
        max_size=3,
    )
)
def test_probability_rules_agree_with_the_cpu(op, call, values):
    assert_agrees(op, call, torch.tensor(values))


@pytest.mark.parametrize(("op", "call", "values", "cuda"), DISAGREEMENTS)
def test_cuda_wins_where_the_cpu_differs(op, call, values, cuda):
    judged = judge(call, torch.tensor(values), stop=True)
    assert op in judged.ops and judged.on_cuda == cuda


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("call", "wraps"), DETERMINISTIC)
def test_deterministic_mode_wraps_what_goes_through_index_put(call, wraps):
    def asserting():
        return [
            index
            for index in (-N - 1, -N, -1, 0, N - 1, N)
            if judge(call, torch.tensor([index])).findings
        ]

    assert asserting() == [-N - 1, -N, -1, N]
    with deterministic():
        assert asserting() == ([-N - 1, N] if wraps else [-N - 1, -N, -1, N])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("call", "is_fault"), EMPTY_TABLES)
def test_no_index_fits_an_empty_table(call, is_fault):
    judged = judge(call, torch.tensor([0]), stop=True)
    assert judged.ops
    assert [(f.value, f.bound, f.count, f.min, f.max) for f in judged.findings] == [
        (0, 0, 1, 0, 0)
    ] * is_fault


@pytest.mark.parametrize(
    ("name", "capability", "cuda"),
    [
        ("NVIDIA H100", (9, 0), "asserts"),
        ("NVIDIA A100", (8, 0), "passes"),
        ("AMD Instinct MI300X", (9, 4), "passes"),
    ],
)
def test_only_some_gpus_check_the_offsets_of_groups(name, capability, cuda):
    with rules_of_gpu(name, capability):
        assert judge(EXPERTS, torch.tensor([5, 3]), stop=True).on_cuda == cuda


def test_every_rule_is_tested_and_names_real_kernels():
    tested = {entry[0] for entry in INDEXING + PROBABILITIES + DISAGREEMENTS}
    assert tested == {op for op, rule in RULES.items() if rule.kernels}
    bound = {name for op in rules_by_op() for name in (torchapi.op_name(op), op.__name__)}
    assert {
        name for rule in RULES.values() for names in rule.kernels for name in names.split()
    } <= bound


def test_the_manual_lists_the_rules_as_they_are():
    page = update_rules_doc.PAGE.read_text()
    assert update_rules_doc.updated(page) == page and all(f"| `{op}` |" in page for op in RULES)


def test_dropout_is_not_tapped():
    assert not judge(F.dropout, table()).ops


def test_the_first_offender_is_in_row_major_order_and_ignores_the_ignored():
    target = torch.tensor([[[1, 255, 2], [7, 9, 0]]])
    (found,) = judge(
        lambda t: F.cross_entropy(table(1, N, 2, 3), t, ignore_index=255), target
    ).findings
    assert (found.value, found.position, found.count, found.min, found.max) == (
        7,
        (0, 1, 0),
        2,
        0,
        9,
    )


def test_what_analysis_reads_from_the_table():
    (found,) = judge(lambda i: table().index_select(0, i), torch.tensor([1, -1])).findings
    assert passes_when_compiled(found)
    assert not passes_when_compiled(replace(found, max=N))
    assert not passes_when_compiled(replace(found, op="gather"))
    assert passes_when_compiled(replace(found, op="binary_cross_entropy", bound=None))
    assert takes_class_labels("nll_loss") and not takes_class_labels("gather")
    # A capture from a later release may name an op that this one has no rule for.
    assert not takes_class_labels("new") and not passes_when_compiled(replace(found, op="new"))
