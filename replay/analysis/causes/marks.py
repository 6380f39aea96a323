"""Causes in the marks, such as -100, that tell a loss to skip a label."""

from __future__ import annotations

import numpy as np

from ...shadow.edits import Ignore, Replace
from ..trace.role import names_positions
from .cause import Cause, Fix, find_the_rest, first_batch_that
from .numbering import class_codes
from .study import FaultStudy

_VOID = 255


def _is_mark(study: FaultStudy) -> bool:
    """Return whether the offender marks an item to skip.

    Arithmetic gives -1 and 255 too, so those count only where the data itself holds them.
    """
    source = study.source
    in_loader = study.trace.in_loader
    value = study.finding.value
    if any(cells and cells.offset for cells in (source, in_loader)):
        return False
    if value == -100:
        return True
    is_void_pixel = value == _VOID > study.bound and study.op != "embedding"
    if value != -1 and not is_void_pixel:
        return False
    if source is None:
        return study.role == "label"
    is_from_the_data = in_loader.copied if in_loader else not study.fault.batch.fetches
    return source.copied and (is_from_the_data or study.role in ("label", "token"))


def ignore_label(study: FaultStudy) -> Cause | None:
    """Explain a mark for items to skip, which an op has read as an index."""
    if study.finding.kind != "index" or not _is_mark(study):
        return None
    value = study.index
    title = f"the ignore label {value} is used as an index"
    ignored = study.finding.ignore
    if ignored is not None and study.op == "nll_loss":
        return _loss_ignores_another(study, ignored, title)
    if study.source and names_positions(study.source):
        return _position_of_padding(study)
    stated_pad = study.model.setting("pad_token_id")
    if value != -100 and study.role != "label" and stated_pad is None:
        return _missing_value(study)
    summary = (
        f"{study.subject} holds {value}, which marks items for a loss to skip. "
        f"{study.op} reads it as an index."
    )
    pad = 0
    if study.op == "embedding":
        if stated_pad is not None and 0 <= stated_pad < study.bound:
            pad = stated_pad
        text = "Keep the mark in the labels only, and pad the model's inputs with a real token"
        code = f"ids = ids.masked_fill(ids == {value}, {pad})"
    else:
        text = (
            "Index with a valid stand-in at the marked places, "
            "and drop those places from the result"
        )
        code = (
            f"keep = index != {value}; index = index.masked_fill(~keep, 0)"
            "  # then multiply the result by keep"
        )
    fixes = [Fix(text, code, edits=(Replace(study.source_paths, value, pad),))]
    if labels := _labels_that_share_the_ids(study):
        summary += f" It equals `{labels}`, so masking those seems to have overwritten the ids."
        copy = Fix("Mask a copy of the ids", "labels = input_ids.clone()  # of a list, .copy()")
        fixes.insert(0, copy)
    why_now = first_batch_that(study, f"that holds {value}")
    return Cause("ignore-label-as-index", title, summary, fixes, why_now)


def _labels_that_share_the_ids(study: FaultStudy) -> str | None:
    """Return the other input that equals the ids, if their marks are not just end padding."""
    source = study.source
    if source is None or study.op != "embedding" or not source.values.ndim:
        return None
    is_marked = source.values == study.index
    if not (is_marked[..., :-1] & ~is_marked[..., 1:]).any():
        return None
    others = (given for given in study.trace.inputs if given.path != source.tensor.path)
    return next((one.name for one in others if np.array_equal(one.values, source.values)), None)


def _position_of_padding(study: FaultStudy) -> Cause:
    value = study.index
    summary = (
        f"{study.subject} holds {value}, which is no position. "
        "It usually stands at padding, where `mask.cumsum(-1) - 1` gives -1."
    )
    fix = Fix(
        "Give the padding a position that exists",
        f"position_ids = position_ids.masked_fill(position_ids == {value}, 0)",
        edits=(Replace(study.source_paths, value, 0),),
    )
    return _mark_as_index(study, summary, [fix])


def _loss_ignores_another(study: FaultStudy, ignored: int, title: str) -> Cause:
    value = study.index
    may_be_a_class = value == -1 and class_codes(study) is not None
    marks = "seems to mark" if may_be_a_class else "marks"
    summary = (
        f"{study.subject} {marks} unlabelled items with {value}, "
        f"but the loss ignores only {ignored}."
    )
    tell = Fix(
        "Tell the loss which label to skip",
        f"cross_entropy(..., ignore_index={value})",
        None if ignored == -100 else f"the loss no longer skips {ignored}",
        (Ignore(value),),
    )
    relabel = Fix(
        f"Relabel those items as {ignored}",
        f"labels = labels.long().masked_fill(labels == {value}, {ignored})",
        edits=(Replace(study.source_paths, value, ignored),),
    )
    # Where the model is given the labels, the loss is its own, and harder to change.
    fixes = [relabel, tell] if study.source_paths else [tell, relabel]
    if may_be_a_class:
        fixes.append(Fix("Or, if -1 is one of the classes, number them from 0"))
    return Cause("ignore-label-as-index", title, summary, fixes)


def _missing_value(study: FaultStudy) -> Cause:
    """Explain a mark in an input that no loss reads.

    Any id that stood in for it would take on its meaning.
    """
    value = study.index
    summary = (
        f"{study.subject} holds {value}, which is a usual mark for padding or for a missing value. "
        f"{study.op_in_prose} reads it as an index."
    )
    fixes = [
        Fix(
            f"If it is padding or a missing value, give it an id of its own, {study.bound}, "
            "and add a row for that"
        ),
        Fix(f"Otherwise correct the data{find_the_rest(study)}"),
    ]
    return _mark_as_index(study, summary, fixes)


def _mark_as_index(study: FaultStudy, summary: str, fixes: list[Fix]) -> Cause:
    title = f"the mark {study.index} is used as an index"
    why_now = first_batch_that(study, f"that holds {study.index}")
    return Cause("ignore-label-as-index", title, summary, fixes, why_now)
