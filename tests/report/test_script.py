"""The script that `replay diagnose --export` writes."""

import math
from dataclasses import replace

import pytest

from replay.cuda.table import RULES
from replay.errors import ReplayError
from replay.report.script import standalone_script
from replay.results.finding import Finding
from tests.cuda.judging import judge

INDEX = Finding(
    "", None, None, "", "index", (2, 3), "int64", False, 9, (1, 2), 4, 0, 3, -100, 1, 0, 9, False
)
PROBABILITY = replace(
    INDEX, kind="probability", dtype="float32", value=math.nan, bound=None, ignore=None
)
REFUSED_BEFORE_ANY_OP = ("one_hot", "sparse_compressed_tensor")  # on a CPU
EXAMPLES = [(op, None) for op, rule in RULES.items() if rule.example]
EXAMPLES += [(op, operand) for op, rule in RULES.items() for operand in rule.example_by_operand]


def run_script(finding):
    return judge(exec, standalone_script(finding), {}, stop=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "operand"), EXAMPLES)
def test_each_exported_script_breaks_its_own_rule(op, operand):
    like = PROBABILITY if RULES[op].needs_recording else INDEX
    ran = run_script(replace(like, op=op, operand=operand or "any other"))
    assert ran.refused
    if op not in REFUSED_BEFORE_ANY_OP:
        (broken,) = ran.findings
        assert broken.op == op and operand in (None, broken.operand)


@pytest.mark.parametrize(
    "op", ["embedding", "index_select", "index_put", "gather", "scatter", "nll_loss"]
)
def test_an_empty_table_stays_empty(op):
    (broken,) = run_script(replace(INDEX, op=op, value=0, bound=0, high=-1)).findings
    assert (broken.op, broken.bound) == (op, 0)


def test_a_double_keeps_its_precision():
    finding = replace(
        PROBABILITY, op="binary_cross_entropy", operand="input", dtype="float64", value=1 + 1e-12
    )
    assert [broken.value for broken in run_script(finding).findings] == [1 + 1e-12]


def test_only_ops_that_never_assert_lack_an_example():
    assert RULES.keys() - dict(EXAMPLES).keys() == {
        "ctc_loss",
        "multilabel_margin_loss",
    }


def test_text_from_the_capture_stays_out():
    hostile = '"""; import os'
    assert "import os" not in standalone_script(
        replace(INDEX, op="gather", operand=hostile, dtype=hostile)
    )
    with pytest.raises(ReplayError, match="there is no script for"):
        standalone_script(replace(INDEX, op=hostile))
