"""The cause of an index whose role does not explain it, from its derivation and experiments."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from ...results.diagnosis import CauseId
from ...results.finding import show
from ...shadow.protocol import InputWrite
from ..facts.inputs import Input
from ..trace.trace import BatchCells, RoleKind
from .cause import (
    Cause,
    Fix,
    checkpoint_price,
    describe_bound,
    describe_index,
    find_the_rest,
    first_batch_that,
    quoted,
)
from .experiments import Difference, find_difference, unconfirmed_difference
from .growth import describe_growth, growth_to, is_plausible_id
from .numbering import numbering_of
from .study import FaultStudy

_STORED_MARKS = {
    mark % 2**bits: (mark, f"uint{bits}") for mark in (-1, -100) for bits in (8, 16, 32)
}
_IDS: dict[RoleKind, CauseId] = {"token": "token-outside-vocab", "label": "label-outside-classes"}


def wrapped_negative(study: FaultStudy) -> Cause | None:
    """Explain a negative mark that was stored unsigned, and read back as a huge number."""
    if study.finding.kind != "index" or study.token or study.index not in _STORED_MARKS:
        return None
    if study.offending_values != [study.index] or study.index == study.bound:
        return None  # with other offenders, or right at the end, it is just a large id
    mark, dtype = _STORED_MARKS[study.index]
    if dtype == "uint8" and study.role != "label":
        return None
    summary = (
        f"{study.subject} holds {study.index}, which is how {dtype} stores {mark}. "
        "No other value is out of range, so it seems to be a mark that was written to an "
        "unsigned file, and not a real id."
    )
    repair = Fix(
        f"Write the data again, with a real id below {study.bound} in place of each {mark}"
        f"{find_the_rest(study)}"
    )
    title = f"{study.index} is {mark} stored as {dtype}"
    return Cause(_IDS.get(study.role, "index-outside-range"), title, summary, [repair])


_LARGEST_REAL_INDEX = 1 << 32
_SKIP_THE_OP = Fix("Skip the op where there is nothing to index, as for an empty sample")
_WRITTEN_BY_THE_LOOP = "No sample holds it: the loop writes it over the loader's values."
_IN_PLACE_STATEMENT = re.compile(r"([\w.]+) ([-+*%]|//)= (.+)")


def index_outside_range(study: FaultStudy) -> Cause | None:
    """Explain any index that no other rule has recognised."""
    if study.finding.kind != "index":
        return None
    if study.trace.sample_axis:
        return _counted_samples(study, *study.trace.sample_axis)
    if study.source and study.source.is_direct:
        return _given_index(study, study.source)
    return _from_the_model_alone(study) or computed_index(study, find_difference(study))


def _cause(
    study: FaultStudy, sentences: list[str], fixes: list[Fix], why_now: str | None = None
) -> Cause:
    title = f"index {study.index} is outside a size of {study.bound}"
    return Cause("index-outside-range", title, " ".join(sentences), fixes, why_now)


def _growth(study: FaultStudy) -> list[Fix]:
    """Return the fix that adds rows, where the index may be a real id of a fixed table."""
    if not is_plausible_id(study) or study.has_changing_bound:
        return []
    growth = growth_to(study, study.size_needed)
    text = f"Or, if {study.index} is a real id, give what it indexes {growth.new} rows"
    if not growth.layers:
        return [] if study.can_be_replayed else [Fix(text)]
    price = checkpoint_price(study, "the table")
    return [Fix(text, describe_growth(study, growth), price, (growth,))]


def _given_index(study: FaultStudy, source: BatchCells) -> Cause:
    """Explain an index that the op got just as the batch or the loop gave it."""
    trace = study.trace
    field = trace.in_loader
    sentences = [f"`{source.first}` holds {study.index}.", describe_bound(study)]
    may_grow = True
    if trace.made_by == "loop":
        sentences.append(_WRITTEN_BY_THE_LOOP)
        fix = Fix(f"Make the loop write a value below {study.bound}")
    elif field and not field.copied:
        sentences.append(
            f"The loop makes it from `{field.first}` of the loader's batch, "
            f"which is {show(field.held[0].item())}."
        )
        fix = Fix(
            f"Correct or drop the samples with such a `{field.name}`, "
            "or widen the range that the loop maps it from"
        )
    elif trace.maker:
        maker = trace.maker.name
        sentences.append(
            f"It has the shape of what {maker} returned for this batch, so it seems to be that."
        )
        fix = Fix(f"Give this model a row for each id that {maker} can return")
        may_grow = False
    elif study.bound == 0:
        fix = _SKIP_THE_OP
        may_grow = False
    elif replicas := _replicas_that_share_the_bound(study, source):
        sentences.append(
            f"That is one replica's part: DataParallel splits the batch among {replicas}."
        )
        fix = Fix(
            f"Compute `{source.name}` inside `forward`, for the part that it gets, or use DDP"
        )
        may_grow = False
    else:
        return _wrong_in_the_data(study, source, sentences)
    return _cause(study, sentences, [fix, *_growth(study)] if may_grow else [fix])


def _wrong_in_the_data(study: FaultStudy, source: BatchCells, sentences: list[str]) -> Cause:
    text = f"Correct the value where the data is made{find_the_rest(study)}"
    if study.has_changing_bound:
        sentences.append(
            "That size follows the batch, so either the index is wrong or the tensor is too short."
        )
        text = (
            f"Number `{source.name}` from 0, for the tensor as it is here, after any cut, "
            "filter or merge"
        )
    elif study.is_table and not is_plausible_id(study) and study.index > 0:
        text = (
            f"Map raw ids onto 0..{study.bound - 1}, or correct the value, where the data is made"
            f"{find_the_rest(study)}"
        )
    numbering = numbering_of(study)
    if numbering and numbering.starts_at_one:
        sentences.append(numbering.describe("value"))
        text = f"Number `{source.name}` from 0, where the data is made"
    elif study.finding.max == study.bound:
        sentences.append(
            "That is one past the end, as with numbering from 1, or a size set to the largest id."
        )
    return _cause(study, sentences, [Fix(text), *_growth(study)])


def _counted_samples(study: FaultStudy, given: Input, axis: int) -> Cause:
    """Explain positions that are counted along the batch's axis."""
    size = given.values.shape[axis]
    counted = (
        f"It counts along `{given.name}.size({axis})`, which is {size}: the batch size, "
        "and not a length."
    )
    fixes = [
        Fix(
            f"Keep the batch size at {study.bound} at most, "
            "or give what it indexes a row for each sample"
        )
    ]
    if given.values.ndim > 1:
        text = (
            f"If the model takes axis {axis} for the sequence, swap the axes of `{given.name}`, "
            "or set batch_first"
        )
        fixes.insert(0 if study.is_table else 1, Fix(text))
    return _cause(study, [describe_index(study), counted, describe_bound(study)], fixes)


def _replicas_that_share_the_bound(study: FaultStudy, source: BatchCells) -> int | None:
    """Return DataParallel's replicas, if the index is the whole batch's and the bound a part's."""
    split = study.fault.split
    if split is None:
        return None
    for rows in source.values.shape[split.dim : split.dim + 1]:
        is_a_part = math.ceil(rows / split.replicas) == study.bound
        if is_a_part and 0 <= study.index < rows and study.bound_layer is None:
            return split.replicas
    return None


def _from_the_model_alone(study: FaultStudy) -> Cause | None:
    """Explain an index that is a buffer's own value, whatever the batch holds."""
    roots = study.derivation.index_roots
    if len(roots) != 1 or roots[0].kind != "buffer" or study.derivation.index_line is not None:
        return None
    buffer = roots[0]
    sentences = [
        f"The index is the buffer `{buffer.name}`, which holds {study.index}. "
        "No input has a part in it.",
        describe_bound(study),
    ]
    if max(-study.finding.min, study.finding.max) < _LARGEST_REAL_INDEX:
        if _changed_state(study):
            sentences.append("It has changed during the job.")
        text = (
            f"Compute `{buffer.name}` for a size of {study.bound}, "
            "and again whenever that size changes"
        )
        return _cause(study, sentences, [Fix(text)])
    sentences.append("Values this large look like memory that nothing has written.")
    if not buffer.is_saved:
        sentences.append(
            "The buffer is not persistent, so no checkpoint fills it after `to_empty()` "
            "or a meta init."
        )
    text = f"Fill `{buffer.name}` once the model is loaded, with the code that first computes it"
    return _cause(study, sentences, [Fix(text)])


def _changed_state(study: FaultStudy) -> str | None:
    """Return the names of the model's state behind the fault that changed during the job."""
    call = study.fault.call
    settings = call.state if call else []
    changed = {f"{setting.owner}.{setting.key}".removeprefix(".") for setting in settings}
    roots = study.derivation.index_roots
    if study.has_changing_bound:
        roots = roots + study.derivation.bound_roots
    names = [f"`{root.name}`" for root in roots if root.name in changed and root.path is None]
    return " and ".join(dict.fromkeys(names)) or None


def computed_index(
    study: FaultStudy, difference: Difference | None, cause_id: CauseId = "index-outside-range"
) -> Cause:
    """Explain an index that code worked out: what it was made from, and what is new here."""
    sentences = [describe_index(study), describe_bound(study)]
    fixes = []
    why_now = None
    if state := _changed_state(study):
        sentences.append(f"{state} changed during the job, so earlier batches have a part in it.")
        text = f"Reset, wrap or rebuild {state} before the index passes {study.bound - 1}"
        fixes.append(Fix(text))
        # No fix follows from a difference here, since a replay cannot rerun that history.
        if difference and difference.has_precedent:
            sentences.append(difference.describe())
    elif difference:
        sentences.append(difference.describe())
        fixes.append(_keep_within(difference))
        if difference.has_precedent:
            why_now = first_batch_that(study, f"in which {difference.subject} goes this far")
    if study.derivation.is_drawn:
        sentences.append("A random draw has a part in the index.")
    if dtype := study.derivation.rounds_to:
        sentences.append(
            f"On its way the index is held in {dtype}, which rounds whole numbers of this size."
        )
        fixes.insert(0, Fix(f"Compute the index in integers or in float32, and not in {dtype}"))
    if study.trace.made_by == "loop":
        sentences.append(_WRITTEN_BY_THE_LOOP)
    elif study.trace.samples and study.source and not difference and not state:
        fixes.append(Fix("Correct or drop the samples that this report names"))
    fixes.append(_change_the_line(study, is_first=not fixes))
    may_be_a_choice = not study.can_be_replayed and study.source is None
    if may_be_a_choice and study.finding.max == study.bound:
        text = (
            f"Or, if {study.index} is a choice that the code means to make, "
            "give it a place of its own"
        )
        fixes.append(Fix(text))
    fixes += _growth(study)
    cause = _cause(study, sentences, fixes, why_now or unconfirmed_difference(study))
    return replace(cause, id=cause_id)


def _keep_within(difference: Difference) -> Fix:
    subject = difference.subject
    limit = difference.usual if difference.limit is None else difference.limit
    if difference.partner:
        text = f"Make {subject} equal `{difference.partner.name}`"
    elif not difference.is_size:
        return Fix(f"Correct, rescale or drop the samples that take {subject} this far")
    elif difference.is_too_high:
        text = f"Keep {subject} at {show(limit)} at most: resize, crop or split what is larger"
    else:
        text = f"Keep {subject} at {show(limit)} at least: pad what is smaller"
    return Fix(text, edits=(difference.edit(limit),))


def _change_the_line(study: FaultStudy, is_first: bool) -> Fix:
    line = study.derivation.index_line
    maker = f"the line at {line.source}" if line else "the code that computes the index"
    text = f"{'Change' if is_first else 'Or change'} {maker} so that it gives 0..{study.bound - 1}"
    if study.bound == 0:
        return _SKIP_THE_OP
    if study.finding.max == study.bound:
        text += (
            ". It is one too high, as with numbering from 1, rounding up, "
            "or an inclusive upper limit"
        )
    elif study.index == -1:
        text += ". It is one too low, as with a length or a count of 0, less 1"
    return Fix(text)


def rounded_index(study: FaultStudy) -> Cause | None:
    """Explain a float that is in range until mixed precision rounds it."""
    dtype = study.trace.rounded_to
    given = study.trace.in_loader or study.source
    if dtype is None or given is None:
        return None
    summary = (
        f"{given.first} is {show(float(given.held[0]))}, which is in range. "
        f"On its way to {study.op} it is cast to {dtype}, which rounds it to {study.index}."
    )
    fix = Fix(
        "Pass it as an integer: mixed precision casts only floats",
        "values = values.long()  # before the model",
    )
    return _cause(study, [summary], [fix])


def written_twice(study: FaultStudy) -> Cause | None:
    """Explain an input that the model changes in place, and has been given a second time."""
    write = study.trace.repeated_write
    if write is None:
        return None
    name = next(given.name for given in study.trace.inputs if given.path == write.path)
    sentences = [
        f"{quoted(write.line)} writes into `{name}` in place, and so changes the caller's tensor.",
        "These rows seem to have been through it before: with that change undone once, "
        "they are in the usual range.",
        f"The second time takes the index to {study.index}.",
        describe_bound(study),
    ]
    fix = Fix(f"Leave the input as it is, at {write.line.source}", _out_of_place(write, name))
    why_now = "It is the first recorded batch whose rows the model has already changed."
    return _cause(study, sentences, [fix], why_now)


def _out_of_place(write: InputWrite, name: str) -> str:
    statement = _IN_PLACE_STATEMENT.fullmatch((write.line.text or "").partition("  #")[0])
    if statement is None:
        return f"{name} = {name}.clone()  # before that line"
    target, operator, operand = statement.groups()
    if not re.fullmatch(r"[A-Za-z0-9_.]+", operand):
        operand = f"({operand})"
    return f"{target} = {target} {operator} {operand}"
