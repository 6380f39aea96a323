"""Phrases that several parts of the analysis share."""

from __future__ import annotations

from ..results.finding import Extremes


def possible_values(extremes: Extremes, bound: int) -> str:
    """Says what an undecided index can be, and at which end that breaks its rule."""
    rule = f"stay below {bound}" if extremes.highest >= bound else f"not be {extremes.lowest}"
    return f"can be {extremes.lowest}..{extremes.highest}, and must {rule}"
