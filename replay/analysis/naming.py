"""Give the faulty operand one name, the one that the user knows it by, wherever it is shown."""

from __future__ import annotations

import math

import numpy as np

from ..results.finding import Finding, cell
from .causes.study import FaultStudy


def describe_fault(study: FaultStudy, finding: Finding) -> str:
    """The value and its rule. ``finding`` is the study's own, or one that is left after a fix."""
    source = study.trace.source
    if source is None or not source.is_direct or not len(source.cells):
        return finding.describe_value()
    if finding.site.operand_in_module != study.finding.site.operand_in_module:
        return finding.describe_value()
    if (finding.position, finding.shape) == (study.finding.position, study.finding.shape):
        return finding.describe_value(source.first)
    shape = source.tensor.values.shape
    if shape == study.finding.shape:
        return finding.describe_value(cell(source.name, finding.position))
    if (
        math.prod(shape) == math.prod(finding.shape) == math.prod(study.finding.shape)
    ):  # the op got it flattened
        position = np.unravel_index(np.ravel_multi_index(finding.position, finding.shape), shape)
        if source.tensor.values[position] == finding.value:
            return finding.describe_value(cell(source.name, tuple(map(int, position))))
    return finding.describe_value(f"a value of {source.name}")
