"""Causes in class labels."""

from __future__ import annotations

from dataclasses import replace

from ...frameworks.option_names import class_count_argument
from ...shadow.edits import Grow, Renumber, Shift
from ...store.tree import leaves
from ...text import counted
from .cause import (
    Cause,
    Fix,
    checkpoint_price,
    describe_bound,
    describe_index,
    find_the_rest,
)
from .growth import describe_growth, growth_to, is_plausible_id, resize_fix, sizing_layer
from .numbering import class_codes, numbering_of
from .study import FaultStudy

_MOST_CODES_LISTED = 20
_USE_A_LOSS_FOR_ONE_OUTPUT = Fix(
    "Or keep the one output, and use a loss that suits it: binary_cross_entropy_with_logits for "
    "two classes, or mse_loss for a number"
)


def coded_classes(study: FaultStudy) -> Cause | None:
    """Explain labels that name the model's classes by other numbers than 0, 1, 2."""
    found = class_codes(study) if study.role == "label" and not study.is_vocabulary else None
    if found is None or not found.are_the_classes or numbering_of(study):
        return None
    codes = found.codes
    summary = (
        f"The recorded labels in {study.subject} take {len(codes)} values, from {codes[0]} to "
        f"{codes[-1]}, and {study.op_in_prose} has as many classes. So they seem to be the classes "
        "themselves, under other numbers."
    )
    listed = list(codes) if len(codes) <= _MOST_CODES_LISTED else "sorted(set(all_labels))"
    renumber = Fix(
        f"Map the labels onto 0..{study.bound - 1} where the dataset makes them",
        f"label = {listed}.index(label)",
        "labels change their meaning, so start again and do not resume",
        (Renumber(study.source_paths, codes),),
    )
    widen = [_more_classes(study)] if is_plausible_id(study) else []
    drop = Fix(f"Or, if {study.index} is no class, drop the samples that have it")
    return outside_classes(study, summary, [renumber, *widen, drop])


def label_outside_classes(study: FaultStudy) -> Cause | None:
    """Explain a label for which the model has no class."""
    if study.role != "label":
        return None
    bound = study.bound
    source = study.source
    summary = (
        f"{study.subject} gives {study.index}, and {study.op_in_prose} has "
        f"{counted(bound, 'class', 'classes')}, numbered 0..{bound - 1}."
    )
    if cause := _label_is_a_place(study, summary):
        return cause
    if study.bound_layer and not study.is_table:
        layers = " or ".join(f"`{name}`" for name in (study.bound_layer, *study.like_layers))
        summary += f" They are the outputs of the layer {layers}."
    if study.op == "ctc_loss":
        summary += " One of them is CTC's blank, so an alphabet of n needs n + 1."
    if study.trace.role.evidence == "seems":
        summary = f"These seem to be class labels. {summary}"
    repair = Fix(f"Correct the label, or map raw ids onto 0..{bound - 1}{find_the_rest(study)}")
    if study.trace.made_by == "loop":
        summary += " No sample holds it: the loop writes it over the loader's labels."
        repair = Fix(f"Or make the loop write a label within 0..{bound - 1}")
    elif study.is_computed:
        summary += f" {describe_index(study)}"
    elif source and source.offset:
        added = int(source.offset)
        summary += f" The data holds {study.index - added}, and the code adds {added} to it."
        if study.index - added == study.finding.ignore:
            repair = Fix(f"Add {added} only to labels other than {study.finding.ignore}")
    is_known_to_the_model = False
    if sizing_layer(study) is None:
        if study.derivation.bound_line or study.derivation.indexed:
            summary += f" {describe_bound(study)}"
        width = _width_of_the_last_layer(study)
        is_known_to_the_model = bound <= study.index < width
        if is_known_to_the_model:
            summary += f" The model's last layer has {width} outputs, so the label may be sound."
    widen = [_more_classes(study)] if is_plausible_id(study) else []
    numbering = None if study.is_vocabulary or study.op == "ctc_loss" else numbering_of(study)
    if numbering:
        summary += f" {numbering.describe('label')}"
        first = _lower_by_one(study) if numbering.starts_at_one else _tell_the_readings_apart(study)
        fixes = [first, *widen]
    elif is_known_to_the_model or _seems_to_lack_classes(study):
        fixes = [*widen, repair]
    else:
        fixes = [repair, *widen]
    if bound == 1 and study.op == "nll_loss":
        fixes.append(_USE_A_LOSS_FOR_ONE_OUTPUT)
    return outside_classes(study, summary, fixes)


def _width_of_the_last_layer(study: FaultStudy) -> int:
    last = study.model.last_layer()
    width = 0 if last is None else study.model.weight_shape(last)[0]
    return 0 if width == study.model.setting("hidden_size") else width


def outside_classes(study: FaultStudy, summary: str, fixes: list[Fix]) -> Cause:
    title = f"label {study.index} is outside the {counted(study.bound, 'class', 'classes')}"
    return Cause("label-outside-classes", title, summary, fixes)


def _label_is_a_place(study: FaultStudy, summary: str) -> Cause | None:
    """Explain a loss that scores the places of an input or the rows of the batch, not classes."""
    if study.is_vocabulary or study.is_table or study.trace.made_by:
        return None
    last = study.bound - 1
    has_a_layer = sizing_layer(study) is not None
    is_made_by_code = not study.trace.samples and not study.trace.is_copy_of_the_data
    if is_made_by_code and study.finding.shape == (study.bound,):
        sentences = [
            "No sample was found to hold it, and the scores are square. "
            "So they seem to compare the batch's rows with each other, as in a contrastive loss."
        ]
        if study.is_computed:
            sentences.append(describe_index(study))
        text = (
            f"Number the labels 0..{last}, by the rows that are scored. "
            "A last batch may be short, and other ranks' rows count only once they are gathered"
        )
        fixes = [Fix(text), _more_scores(study)] if has_a_layer else [Fix(text)]
        return outside_classes(study, " ".join([summary, *sentences]), fixes)
    if has_a_layer:
        return None
    if name := _input_that_sets_the_bound(study):
        summary += f" That number is a size of `{name}`, so the label picks a place in that input."
        text = (
            f"Make each label point inside `{name}`, as it is after any truncation or crop, "
            f"or leave out the sample{find_the_rest(study)}"
        )
        return outside_classes(study, summary, [Fix(text)])
    return None


def _input_that_sets_the_bound(study: FaultStudy) -> str | None:
    """Return the input whose size the scores have, by their derivation or by an output's shape."""
    call = study.fault.call
    if call is None:
        return None
    roots = study.output_derivation.bound_roots
    measured = {root.path for root in roots} if all(root.kind == "size" for root in roots) else ()
    own = (passing.outcome for passing in study.passing_calls if passing.call is call)
    starts = {shape[:2] for outcome in own for shape in outcome.output_shapes}
    for leaf in leaves(call.inputs):
        is_measured = leaf.path in measured and study.bound in leaf.shape[1:]
        is_kept = leaf.shape[:2] in starts and leaf.shape[1:2] == (study.bound,)
        if is_measured or is_kept:
            return leaf.name
    return None


def _tell_the_readings_apart(study: FaultStudy) -> Fix:
    if study.why_not_scannable():
        return Fix(
            "Look up the lowest label of the whole dataset. If that is 1, "
            "number the labels from 0. If it is 0, correct the labels that are too high"
        )
    return Fix(
        "Run `replay scan`, which gives the lowest label of the whole dataset. If that is 1, "
        "number the labels from 0. If it is 0, correct the labels that it lists"
    )


def _seems_to_lack_classes(study: FaultStudy) -> bool:
    """Return whether too small a model is likelier than a stray record."""
    if study.is_vocabulary:
        return False
    is_one_short = study.size_needed == study.bound + 1
    return is_one_short or bool(study.trace.made_by) or len(study.offending_values) > 1


def _more_classes(study: FaultStudy) -> Fix:
    size = study.size_needed
    text = f"Give the model {size} classes"
    if study.is_vocabulary:
        return replace(resize_fix(study, None, "the output layer"), text=text)
    growth = growth_to(study, size)
    if study.like_layers:
        text += ", in whichever of those layers gives these scores"
    if flag := study.flag("classes"):
        code = f"{flag} {size}"
    elif argument := _class_count_argument(study, growth):
        code = f"{argument}={size}"
    elif (study.is_table or not study.model.config) and (layers := describe_growth(study, growth)):
        code = layers
    else:
        return _more_scores(study)
    price = checkpoint_price(study, "the table" if study.is_table else "the output layer")
    return Fix(text, code, price, (growth,) if growth.layers else ())


def _more_scores(study: FaultStudy) -> Fix:
    """Return the fix for scores whose number is not known to be a layer's width."""
    return Fix(
        f"If {study.index} is a real class, find the code that allows for {study.bound} here, "
        f"and make it {study.size_needed}"
    )


def _class_count_argument(study: FaultStudy, growth: Grow) -> str | None:
    """Return the one argument that sets the number of classes, if there is one."""
    model = study.model
    needs_several = len(set(growth.layers) - set(study.like_layers)) > 1
    if study.is_table or (needs_several and not model.config):
        return None
    if named := class_count_argument(model.classes.get("", ""), model.classes.values()):
        return named
    if model.config:
        is_a_head = study.bound != model.setting("hidden_size") and growth.layers
        counts = (study.bound, study.bound - 1)  # a detector adds a class for "no object"
        return "num_labels" if is_a_head or model.setting("num_labels") in counts else None
    if study.op == "one_hot":
        return "num_classes"
    shape = model.weight_shape(growth.layers[0]) if growth.layers else ()
    if len(shape) < 2:
        return None
    return "out_channels" if len(shape) > 2 else "out_features"


def _lower_by_one(study: FaultStudy) -> Fix:
    return Fix(
        "Number the labels from 0 where the dataset makes them",
        "labels = labels - 1",
        "every id changes meaning, so start again and do not resume",
        (Shift(study.source_paths, -1),),
    )
