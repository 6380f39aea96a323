"""Causes in the masks of a segmentation, which have been through an image's handling."""

from __future__ import annotations

import numpy as np

from ...shadow.edits import Replace
from .cause import Cause, Fix, find_the_rest
from .labels import outside_classes
from .study import FaultStudy

_WHITE = 255
_FEWEST_BLENDS = 3
_MOST_SOLID_IN_A_SEAM = 0.25
_LEAST_SOLID_IN_A_REGION = 0.5


def object_stored_as_white(study: FaultStudy) -> Cause | None:
    """Explain a two-class mask whose object is 255. To ignore it would leave only background."""
    if study.role != "label" or study.finding.value != _WHITE or study.bound != 2:
        return None
    masks: list[np.ndarray | None] = [part.values for part in study.trace.parts.values()]
    for mask in masks or [study.trace.operand]:
        if mask is None or mask.size < 2 or not np.isin(mask, (0, _WHITE)).all():
            return None
    summary = (
        f"In {study.subject}, the offending masks hold only 0 and {_WHITE}, and no 1. "
        f"So {_WHITE} seems to be the object, as in a black and white image, "
        "and not a mark for pixels to skip."
    )
    fix = Fix(
        f"Read {_WHITE} as class 1{find_the_rest(study)}",
        f"mask = mask.masked_fill(mask == {_WHITE}, 1)",
        edits=(Replace(study.source_paths, _WHITE, 1),),
    )
    return outside_classes(study, summary, [fix])


def blended_mask(study: FaultStudy) -> Cause | None:
    """Explain offenders that lie in thin seams between solid regions of valid labels."""
    mask = study.trace.operand
    if study.role != "label" or mask is None or mask.ndim < 3 or study.finding.min < 0:
        return None
    if len(study.offending_values) < _FEWEST_BLENDS:
        return None
    inner = mask[..., :-1, :-1]
    is_solid = (inner == mask[..., 1:, :-1]) & (inner == mask[..., :-1, 1:])
    offends = study.finding.allowed.offenders(inner)
    if offends.all() or not offends.any():
        return None
    is_a_seam = is_solid[offends].mean() <= _MOST_SOLID_IN_A_SEAM
    if not is_a_seam or is_solid[~offends].mean() < _LEAST_SOLID_IN_A_REGION:
        return None
    summary = (
        f"{study.subject} holds {len(study.offending_values)} different labels outside the "
        f"{study.bound} classes, and they form no solid region. So they seem to be blends of "
        "neighbouring labels, as smooth resizing or JPEG makes them."
    )
    fixes = [
        Fix("Resize and rotate masks with nearest-neighbour interpolation, and store them as PNG"),
        Fix(f"Otherwise correct the masks{find_the_rest(study)}"),
    ]
    return outside_classes(study, summary, fixes)
