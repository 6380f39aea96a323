"""The cause of any index whose role does not explain it, told from its derivation and from experiments."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ...results.diagnosis import CauseId
from ...results.finding import show
from ...shadow.derivation.result import InputWrite, Root
from ..facts.inputs import Input
from .cause import FIND_THE_REST, Cause, Fix, checkpoint_price, first_batch_that
from .experiments import Difference, find_difference, unconfirmed_difference
from .growth import describe_growth, growth_to, is_plausible_id
from .numbering import numbering_of
from .phrases import describe_bound, describe_index, quoted
from .study import FaultStudy

_LARGEST_REAL_INDEX = 1 << 32
_SKIP_THE_OP = Fix("Skip the op where there is nothing to index, as for an empty sample")
_WRITTEN_BY_THE_LOOP = "No sample holds it: the loop writes it over the loader's values."
_IN_PLACE_STATEMENT = re.compile(r"([\w.]+) ([-+*%]|//)= (.+)")


def index_outside_range(study: FaultStudy) -> Cause | None:
    if study.finding.kind != "index":
        return None
    source = study.trace.source
    is_in_the_data = source is not None and source.is_direct
    if study.trace.sample_axis:
        return _counted_samples(study, *study.trace.sample_axis)
    if is_in_the_data:
        return _given_index(study)
    return _from_the_model_alone(study) or computed_index(study, find_difference(study))


def _cause(
    study: FaultStudy, sentences: Sequence[str | None], fixes: list[Fix], why_now: str | None = None
) -> Cause:
    title = f"index {study.index} is outside a size of {study.bound}"
    return Cause("index-outside-range", title, " ".join(filter(None, sentences)), fixes, why_now)


def _growth(study: FaultStudy) -> list[Fix]:
    """Return the fix that adds rows, where the index may be a real id of a fixed table."""
    if not is_plausible_id(study) or study.has_changing_bound:
        return []
    growth = growth_to(study, study.size_needed)
    text = f"Or, if {study.index} is a real id, give what it indexes {growth.new} rows"
    if not growth.layers:
        return [] if study.can_be_replayed else [Fix(text)]
    return [
        Fix(text, describe_growth(study, growth), checkpoint_price(study, "the table"), (growth,))
    ]


def _given_index(study: FaultStudy) -> Cause:
    """Explain an index that the op got just as the batch or the loop gave it."""
    trace = study.trace
    assert trace.source is not None
    sentences: list[str | None] = [
        f"`{trace.source.first}` holds {study.index}.",
        describe_bound(study),
    ]
    if trace.made_by == "loop":
        sentences.append(_WRITTEN_BY_THE_LOOP)
        return _cause(
            study,
            sentences,
            [Fix(f"Make the loop write a value below {study.bound}"), *_growth(study)],
        )
    if trace.in_loader and not trace.in_loader.copied:
        field = trace.in_loader
        sentences.append(
            f"The loop makes it from `{field.first}` of the loader's batch, which is {show(field.held[0].item())}."
        )
        fix = Fix(
            f"Correct or drop the samples with such a `{field.name}`, or widen the range that the loop maps it from"
        )
        return _cause(study, sentences, [fix, *_growth(study)])
    if trace.maker:
        sentences.append(
            f"It has the shape of what {trace.maker.name} returned for this batch, so it seems to be that."
        )
        return _cause(
            study,
            sentences,
            [Fix(f"Give this model a row for each id that {trace.maker.name} can return")],
        )
    if study.bound == 0:
        return _cause(study, sentences, [_SKIP_THE_OP])
    if replicas := _replicas_that_share_the_bound(study):
        sentences.append(
            f"That is one replica's part: DataParallel splits the batch among {replicas}."
        )
        fix = Fix(
            f"Compute `{trace.source.name}` inside `forward`, for the part that it gets, or use DDP"
        )
        return _cause(study, sentences, [fix])
    if study.has_changing_bound:
        sentences.append(
            "That size follows the batch, so either the index is wrong or the tensor is too short."
        )
        text = f"Number `{trace.source.name}` from 0, for the tensor as it is here, after any cut, filter or merge"
    else:
        text = f"Correct the value where the data is made; {FIND_THE_REST}"
    numbering = numbering_of(study)
    if numbering and numbering.starts_at_one:
        sentences.append(numbering.describe("value"))
        text = f"Number `{trace.source.name}` from 0, where the data is made"
    elif study.finding.max == study.bound:
        sentences.append(
            "That is one past the end, as with numbering from 1, or a size set to the largest id."
        )
    return _cause(study, sentences, [Fix(text), *_growth(study)])


def _counted_samples(study: FaultStudy, given: Input, axis: int) -> Cause:
    """Explain positions that are counted along the batch's axis."""
    size = given.values.shape[axis]
    counted = f"It counts along `{given.name}.size({axis})`, which is {size}: the batch size, and not a length."
    fixes = [
        Fix(
            f"Keep the batch size at {study.bound} at most, or give what it indexes a row for each sample"
        )
    ]
    if given.values.ndim > 1:
        text = f"If the model takes axis {axis} for the sequence, swap the axes of `{given.name}`, or set batch_first"
        fixes.insert(0 if study.is_table else 1, Fix(text))
    return _cause(study, [describe_index(study), counted, describe_bound(study)], fixes)


def _replicas_that_share_the_bound(study: FaultStudy) -> int | None:
    """Return how many parts DataParallel made, if the index numbers rows of the whole batch and the bound a part's."""
    call = study.fault.call
    source = study.trace.source
    if call is None or call.split is None or call.split.replicas < 2 or source is None:
        return None
    rows = source.tensor.values.shape[call.split.dim : call.split.dim + 1]
    is_a_part = bool(rows) and math.ceil(rows[0] / call.split.replicas) == study.bound
    return (
        call.split.replicas
        if is_a_part and 0 <= study.index < rows[0] and study.bound_layer is None
        else None
    )


def _from_the_model_alone(study: FaultStudy) -> Cause | None:
    """Explain an index that is a buffer's own value, whatever the batch holds."""
    roots = study.derivation.index_roots
    if len(roots) != 1 or roots[0].kind != "buffer" or study.derivation.index_line is not None:
        return None
    buffer = roots[0]
    sentences = [
        f"The index is the buffer `{buffer.name}`, which holds {study.index}. No input has a part in it.",
        describe_bound(study),
    ]
    if max(-study.finding.min, study.finding.max) < _LARGEST_REAL_INDEX:
        changed = _changed_state(study)
        return _cause(
            study,
            [*sentences, changed and "It has changed during the job."],
            [_fit_the_buffer(study, buffer)],
        )
    sentences.append("Values this large look like memory that nothing has written.")
    if not buffer.is_saved:
        sentences.append(
            "The buffer is not persistent, so no checkpoint fills it after `to_empty()` or a meta init."
        )
    fix = Fix(
        f"Fill `{buffer.name}` once the model is loaded, with the code that first computes it"
    )
    return _cause(study, sentences, [fix])


def _fit_the_buffer(study: FaultStudy, buffer: Root) -> Fix:
    return Fix(
        f"Compute `{buffer.name}` for a size of {study.bound}, and again whenever that size changes"
    )


def _changed_state(study: FaultStudy) -> str | None:
    """Return the names of the model's own state behind the index or the bound that has changed during the job."""
    call = study.fault.call
    settings = call.state if call else []
    changed = {f"{setting.owner}.{setting.key}".removeprefix(".") for setting in settings}
    roots = [
        *study.derivation.index_roots,
        *(study.derivation.bound_roots if study.has_changing_bound else []),
    ]
    names = [f"`{root.name}`" for root in roots if root.name in changed and root.path is None]
    return " and ".join(dict.fromkeys(names)) or None


def computed_index(
    study: FaultStudy, difference: Difference | None, cause_id: CauseId = "index-outside-range"
) -> Cause:
    """Explain an index that code worked out, by what it was made from and by what is new in the batch."""
    sentences = [describe_index(study), describe_bound(study)]
    fixes = []
    why_now = None
    if state := _changed_state(study):
        sentences.append(f"{state} changed during the job, so earlier batches have a part in it.")
        fixes.append(
            Fix(f"Reset, wrap or rebuild {state} before the index passes {study.bound - 1}")
        )
        if (
            difference and difference.has_precedent
        ):  # no fix follows from it: a replay cannot rerun that history
            sentences.append(difference.describe())
    elif difference:
        sentences.append(difference.describe())
        fixes.append(_keep_within(study, difference))
        if difference.has_precedent:
            why_now = first_batch_that(study, f"in which {difference.subject} goes this far")
    if dtype := study.derivation.rounds_to:
        sentences.append(
            f"On its way the index is held in {dtype}, which rounds whole numbers of this size."
        )
        fixes.insert(0, Fix(f"Compute the index in integers or in float32, and not in {dtype}"))
    if study.trace.made_by == "loop":
        sentences.append(_WRITTEN_BY_THE_LOOP)
    elif study.trace.samples and study.trace.source and not difference and not state:
        fixes.append(Fix("Correct or drop the samples that this report names"))
    fixes.append(_change_the_line(study, is_first=not fixes))
    if (
        not study.can_be_replayed
        and study.trace.source is None
        and study.finding.max == study.bound
    ):
        fixes.append(
            Fix(
                f"Or, if {study.index} is a choice that the code means to make, give it a place of its own"
            )
        )
    cause = _cause(
        study, sentences, [*fixes, *_growth(study)], why_now or unconfirmed_difference(study)
    )
    return replace(cause, id=cause_id)


def _keep_within(study: FaultStudy, difference: Difference) -> Fix:
    limit = difference.usual if difference.limit is None else difference.limit
    if difference.partner:
        return Fix(
            f"Make {difference.subject} equal `{difference.partner.name}`",
            edits=(difference.edit(limit),),
        )
    side = "most" if difference.is_too_high else "least"
    if not difference.is_size:
        return Fix(f"Correct, rescale or drop the samples that take {difference.subject} this far")
    how = (
        "resize, crop or split what is larger" if difference.is_too_high else "pad what is smaller"
    )
    return Fix(
        f"Keep {difference.subject} at {show(limit)} at {side}: {how}",
        edits=(difference.edit(limit),),
    )


def _change_the_line(study: FaultStudy, is_first: bool) -> Fix:
    line = study.derivation.index_line
    maker = f"the line at {line.source}" if line else "the code that computes the index"
    text = f"{'Change' if is_first else 'Or change'} {maker} so that it gives 0..{study.bound - 1}"
    if study.bound == 0:
        return _SKIP_THE_OP
    if study.finding.max == study.bound:
        text += ". It is one too high, as with numbering from 1, rounding up, or an inclusive upper limit"
    elif study.index == -1:
        text += ". It is one too low, as with a length or a count of 0, less 1"
    return Fix(text)


def rounded_index(study: FaultStudy) -> Cause | None:
    """Explain a float that is in range until mixed precision rounds it."""
    dtype = study.trace.rounded_to
    given = study.trace.in_loader or study.trace.source
    if dtype is None or given is None:
        return None
    summary = (
        f"{given.first} is {show(float(given.held[0]))}, which is in range. On its way to {study.op} it is cast to "
        f"{dtype}, which rounds it to {study.index}."
    )
    fix = Fix(
        "Pass it as an integer: mixed precision casts only floats",
        "values = values.long()  # before the model",
    )
    return _cause(study, [summary], [fix])


def written_twice(study: FaultStudy) -> Cause | None:
    """Explain an input that the model changes in place, and that it has been given a second time."""
    write = study.trace.repeated_write
    if write is None:
        return None
    name = next(given.name for given in study.trace.inputs if given.path == write.path)
    sentences = [
        f"{quoted(write.line)} writes into `{name}` in place, and so changes the caller's tensor.",
        "These rows seem to have been through it before: with that change undone once, they are in the usual range.",
        f"The second time takes the index to {study.index}.",
        describe_bound(study),
    ]
    fix = Fix(f"Leave the input as it is, at {write.line.source}", _out_of_place(write, name))
    return _cause(
        study,
        sentences,
        [fix],
        "It is the first recorded batch whose rows the model has already changed.",
    )


def _out_of_place(write: InputWrite, name: str) -> str:
    statement = _IN_PLACE_STATEMENT.fullmatch((write.line.text or "").partition("  #")[0])
    if statement is None:
        return f"{name} = {name}.clone()  # before that line"
    target, operator, operand = statement.groups()
    return f"{target} = {target} {operator} {operand if re.fullmatch(r'[A-Za-z0-9_.]+', operand) else f'({operand})'}"
