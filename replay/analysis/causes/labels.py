"""Causes in class labels, and in the marks that tell a loss to skip one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...frameworks.option_names import class_count_argument
from ...shadow.edits import Ignore, Replace, Shift
from .cause import FIND_THE_REST, Cause, Fix, checkpoint_price, first_batch_that
from .growth import describe_growth, growth_to, is_plausible_id
from .numbering import numbering_of
from .phrases import describe_index
from .resizing import resize_fix
from .study import FaultStudy

_WHITE = 255
_TELL_THE_READINGS_APART = Fix(
    "Run `replay scan`, which gives the lowest label of the whole dataset. If that is 1, number the labels from 0. "
    "If it is 0, correct the labels that it lists"
)


def object_stored_as_white(study: FaultStudy) -> Cause | None:
    """A two-class mask whose object is 255. Ignoring 255 would train on the background alone."""
    if study.trace.role.kind != "label" or study.finding.value != _WHITE or study.bound != 2:
        return None
    masks: list[np.ndarray | None] = [
        sequence.values for sequence in study.trace.sequences.values()
    ]
    masks = masks or [study.trace.operand]
    if any(mask is None or mask.size < 2 or not np.isin(mask, (0, _WHITE)).all() for mask in masks):
        return None
    summary = (
        f"In {study.subject}, the offending masks hold only 0 and {_WHITE}, and no 1. So {_WHITE} seems to be the "
        "object, as in a black and white image, and not a mark for pixels to skip."
    )
    code = f"mask = mask.masked_fill(mask == {_WHITE}, 1)"
    fix = Fix(
        f"Read {_WHITE} as class 1; {FIND_THE_REST}",
        code,
        edits=(Replace(study.source_paths, _WHITE, 1),),
    )
    return Cause(
        "label-outside-classes", f"label {_WHITE} is outside the 2 classes", summary, [fix]
    )


def _is_mark(study: FaultStudy) -> bool:
    """Arithmetic gives -1 and 255 too, so those count only where the data itself holds them."""
    trace, value = study.trace, study.finding.value
    if any(source and source.offset for source in (trace.source, trace.in_loader)):
        return False
    if value == -100:
        return True
    if value != -1 and not (value == _WHITE > study.bound and study.op != "embedding"):
        return False
    if trace.role.kind == "label" and (trace.source is None or trace.source.copied):
        return True
    from_data = trace.in_loader.copied if trace.in_loader else not study.fault.batch.fetches
    return (
        trace.source is not None
        and trace.source.copied
        and (from_data or trace.role.kind == "token")
    )


def ignore_label(study: FaultStudy) -> Cause | None:
    if study.finding.kind != "index" or not _is_mark(study):
        return None
    value, ignored, paths = study.index, study.finding.ignore, study.source_paths
    title = f"the ignore label {value} is used as an index"
    if ignored is not None and study.op == "nll_loss":
        summary = f"{study.subject} marks unlabelled items with {value}, but the loss ignores only {ignored}."
        tell = Fix(
            "Tell the loss which label to skip",
            f"cross_entropy(..., ignore_index={value})",
            edits=(Ignore(value),),
        )
        code = f"labels = labels.long().masked_fill(labels == {value}, {ignored})"
        relabel = Fix(
            f"Relabel those items as {ignored}", code, edits=(Replace(paths, value, ignored),)
        )
        return Cause(
            "ignore-label-as-index", title, summary, [relabel, tell] if paths else [tell, relabel]
        )
    if (
        value != -100
        and study.trace.role.kind != "label"
        and study.model.setting("pad_token_id") is None
    ):
        return _missing_value(study)
    summary = f"{study.subject} holds {value}, which marks items for a loss to skip. {study.op} reads it as an index."
    pad = 0
    if study.op == "embedding":
        stated = study.model.setting("pad_token_id")
        pad = stated if stated is not None and 0 <= stated < study.bound else 0
        text = "Keep the mark in the labels only, and pad the model's inputs with a real token"
        code = f"ids = ids.masked_fill(ids == {value}, {pad})"
    else:
        text = "Index with a valid stand-in at the marked places, and drop those places from the result"
        code = f"keep = index != {value}; index = index.masked_fill(~keep, 0)  # then multiply the result by keep"
    fix = Fix(text, code, edits=(Replace(paths, value, pad),))
    return Cause(
        "ignore-label-as-index",
        title,
        summary,
        [fix],
        first_batch_that(study, f"that holds {value}"),
    )


def _missing_value(study: FaultStudy) -> Cause:
    """Explain a mark in an input that no loss reads. Any id that stood in for it would take on its meaning."""
    value = study.index
    summary = (
        f"{study.subject} holds {value}, which is a usual mark for padding or for a missing value. "
        f"{study.op_in_prose} reads it as an index."
    )
    fixes = [
        Fix(
            f"If it is padding or a missing value, give it an id of its own, {study.bound}, and add a row for that"
        ),
        Fix(f"Otherwise correct the data; {FIND_THE_REST}"),
    ]
    why_now = first_batch_that(study, f"that holds {value}")
    return Cause(
        "ignore-label-as-index", f"the mark {value} is used as an index", summary, fixes, why_now
    )


def label_outside_classes(study: FaultStudy) -> Cause | None:
    if study.trace.role.kind != "label":
        return None
    bound, source = study.bound, study.trace.source
    title = f"label {study.index} is outside the {bound} classes"
    holder = study.op_in_prose
    summary = f"{study.subject} gives {study.index}, and {holder} has {bound} classes, numbered 0..{bound - 1}."
    if study.bound_layer and not study.is_table:
        summary += f" They are the outputs of the layer `{study.bound_layer}`."
    if study.op == "ctc_loss":
        summary += " One of them is CTC's blank, so an alphabet of n needs n + 1."
    if study.trace.role.evidence == "seems":
        summary = f"These seem to be class labels. {summary}"
    repair = Fix(f"Correct the label, or map raw ids onto 0..{bound - 1}; {FIND_THE_REST}")
    if study.trace.made_by == "loop":
        summary += " No sample holds it: the loop writes it over the loader's labels."
        repair = Fix(f"Or make the loop write a label within 0..{bound - 1}")
    elif study.is_computed:
        summary += f" {describe_index(study)}"
    elif source and source.offset:
        added = int(source.offset)
        summary += f" The data holds {study.index - added}, and the code adds {added} to it."
    widen = [_more_classes(study)] if is_plausible_id(study) else []
    numbering = None if study.is_vocabulary or study.op == "ctc_loss" else numbering_of(study)
    if numbering:
        summary += f" {numbering.describe('label')}"
    if numbering and numbering.starts_at_one:
        fixes = [_lower_by_one(study), *widen]
    elif numbering:
        fixes = [_TELL_THE_READINGS_APART, *widen]
    elif not study.is_vocabulary and (
        study.size_needed == bound + 1 or study.trace.made_by or _are_many(study)
    ):
        fixes = [*widen, repair]
    else:
        fixes = [repair, *widen]
    return Cause("label-outside-classes", title, summary, fixes)


def _are_many(study: FaultStudy) -> bool:
    """Whether several different labels offend, which stray records seldom bring about."""
    operand = study.trace.operand
    return (
        operand is not None
        and len(np.unique(operand[study.finding.allowed.offenders(operand)])) > 1
    )


def _more_classes(study: FaultStudy) -> Fix:
    size = study.size_needed
    text = f"Give the model {size} classes"
    if study.is_vocabulary:
        return replace(resize_fix(study, None, "the output layer"), text=text)
    growth = growth_to(study, size)
    code = f"{_class_count_argument(study)}={size}"
    if flag := study.flag("classes"):
        code = f"{flag} {size}"
    elif study.is_table or (len(growth.layers) > 1 and not study.model.config):
        code = describe_growth(study, growth) or code
    return Fix(
        text,
        code,
        checkpoint_price(study, "the table" if study.is_table else "the output layer"),
        (growth,),
    )


def _class_count_argument(study: FaultStudy) -> str:
    model = study.model
    if named := class_count_argument(model.classes.get("", ""), model.classes.values()):
        return named
    if model.config:
        return "num_labels"
    if study.op == "one_hot":
        return "num_classes"
    is_convolution = len(model.weight_shape(study.output_layer or "") or ()) > 2
    return "out_channels" if is_convolution else "out_features"


def _lower_by_one(study: FaultStudy) -> Fix:
    return Fix(
        "Number the labels from 0 where the dataset makes them",
        "labels = labels - 1",
        "every id changes meaning, so start again and do not resume",
        (Shift(study.source_paths, -1),),
    )
