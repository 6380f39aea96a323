"""Every CUDA assert that data can trigger, one entry an op. Reading it does not import torch.

`python -m tools.update_rules_doc` writes it into docs/rules.md.
"""

from __future__ import annotations

import re

from ...results.finding import Finding
from . import counts, grouped, indexing, losses, sampling
from .entry import Repair, Rule

_FAMILIES = (indexing, losses, sampling, counts, grouped)
RULES: dict[str, Rule] = {rule.op: rule for family in _FAMILIES for rule in family.RULES}


def takes_class_labels(op: str) -> bool:
    """Whether the op is a loss whose checked operand holds each item's class."""
    return op in RULES and RULES[op].takes_class_labels


def repair_for(op: str) -> Repair:
    """Return the advice for counts that break the op's rule."""
    own = RULES[op].repair if op in RULES else None
    return own or Repair("Compute the sizes and their total from the same data")


def passes_when_compiled(finding: Finding, torch_version: str | None = None) -> bool:
    """Whether Inductor's kernel may accept this operand, on which the eager kernel asserts.

    ``torch_version`` is the job's. Without it, the newest release is meant.
    """
    rule = RULES.get(finding.op)
    if rule is None:
        return False
    if rule.compiled == "unchecked":
        return True
    release = tuple(map(int, re.findall(r"\d+", torch_version or "")[:2]))
    wrapped_then = release and release < (rule.compiled_wraps_before or ())
    if rule.compiled == "same" and not wrapped_then:
        return False
    bound = finding.bound or 0
    return -bound <= finding.min <= finding.max < bound


def example_of(finding: Finding) -> str | None:
    """Return code that makes the same kind of operand break the same rule, or None."""
    rule = RULES.get(finding.op)
    if rule is None:
        return None
    return rule.example_by_operand.get(finding.operand, rule.example)
