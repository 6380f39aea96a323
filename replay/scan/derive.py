"""Turn what a capture shows into tests that other samples can be put to."""

from __future__ import annotations

import dataclasses
import re

from ..analysis.causes.study import FaultStudy
from ..analysis.investigation import Investigation
from ..errors import ReplayError
from .criterion import LABEL_COLUMNS, TOKEN_COLUMNS, Criterion
from .loop_length import tokens_of, with_loop_length
from .needs import needs_of

_LARGEST_START = 2  # OPT and BART skip two rows of their positions
_FILLER_LABELS = (-100, -1, 255, 65535)
_OUT_OF_MEMORY = (
    "The job ran out of memory. These rows are closer in length to that batch than to any that passed, "
    "so some of them may still fit."
)
_NO_FAULT = (
    "The capture shows no fault, so the data was tested for what its models need of their inputs."
)


def criteria_for(investigation: Investigation) -> list[Criterion]:
    """Return the test for the capture's fault or, without one, for all that its models need."""
    if rows := investigation.long_rows:
        columns = tuple(dict.fromkeys(filter(None, (rows.field, rows.input, *TOKEN_COLUMNS))))
        return [
            Criterion(
                "length",
                columns,
                rows.limit,
                field=rows.input,
                tokens=rows.tokens,
                note=_OUT_OF_MEMORY,
            )
        ]
    if study := investigation.study:
        criterion = criterion_for(study)
        return [criterion, *_other_side(study, criterion)]
    needs = needs_of(investigation)
    if not needs:
        raise _nothing_to_test(investigation)
    note = _NO_FAULT
    tapped = (op for verdict in investigation.verdicts for op in verdict.batch.tapped)
    if own := sorted({op.op for op in tapped if not op.in_model}):
        note += f" The loop's own ops ({', '.join(own)}) were not tested."
    return [dataclasses.replace(need, note=note, is_of_a_fault=False) for need in needs]


def _other_side(study: FaultStudy, criterion: Criterion) -> list[Criterion]:
    """An encoder and a decoder that share a vocabulary both crash on a token outside it."""
    model = study.model
    sizes = {model.setting("vocab_size"), model.setting("decoder_vocab_size")} - {None}
    is_shared = model.config.get("is_encoder_decoder") and sizes == {criterion.bound}
    if not (is_shared and criterion.kind == "range" and study.is_vocabulary):
        return []
    is_of_source = criterion.columns[0] == "input_ids"
    field, ignore = ("labels", -100) if is_of_source else ("input_ids", None)
    other = Criterion(
        "range", (field,), criterion.high, ignore=ignore, field=field, bound=criterion.bound
    )
    return [
        dataclasses.replace(
            other, tokens=False, needs_own_column=True, wrong_mend=criterion.wrong_mend
        )
    ]


def _nothing_to_test(investigation: Investigation) -> ReplayError:
    gaps = (gap for verdict in investigation.verdicts for gap in verdict.gaps)
    if gap := next((gap for gap in gaps if gap.kind != "weights"), None):
        remedy = (
            gap.remedy
            if gap.remedy.startswith(("`", "-"))
            else gap.remedy[:1].upper() + gap.remedy[1:]
        )
        return ReplayError(f"the capture gives no test to scan for: {gap.what}. {remedy}.")
    return ReplayError(
        "the capture shows no fault to scan for, and its models look none of their inputs up in a table. "
        "Run `replay diagnose` to see what it does show."
    )


def criterion_for(study: FaultStudy) -> Criterion:
    """Return the test that the samples which would hit this fault fail."""
    trace = study.trace
    if trace.length and (length := _length_criterion(study)):
        return length
    if why := study.why_not_scannable():
        raise ReplayError(f"{why}. `replay diagnose` says how to fix it.")
    if share := trace.placeholders:
        columns = _columns(study, *TOKEN_COLUMNS)
        return Criterion(
            "count", columns, share.allowed, marker=share.marker, field=trace.loader_field
        )
    return _range_criterion(study)


def _length_criterion(study: FaultStudy) -> Criterion | None:
    """Return None for a generated sequence that does not continue the sample, as a decoder's."""
    trace, fault = study.trace, study.fault
    assert trace.length is not None
    long = (
        given.name for given in trace.inputs if given.values.shape[-1:] == (trace.length.actual,)
    )
    field = trace.loader_field or next((name for name in long if "mask" not in name), None)
    columns = (*TOKEN_COLUMNS, *_columns(study))
    criterion = Criterion(
        "length", columns, trace.length.limit, field=field, bound=study.finding.bound
    )
    if trace.length.actual is None:
        criterion = dataclasses.replace(criterion, field=None)
        prompts = tokens_of(fault.batch, criterion)
        if prompts is None or fault.call is None or study.model.config.get("is_encoder_decoder"):
            return None
        steps = fault.call.index - min(
            call.index for call in fault.batch.calls if call.phase == "generate"
        )
        if abs(prompts.width + steps - study.size_needed) > _LARGEST_START + 1:
            return None
    failing_first = sorted(study.verdicts, key=lambda verdict: verdict.batch is not fault.batch)
    criterion = with_loop_length(criterion, study.finding.site, failing_first)
    return dataclasses.replace(
        criterion, tokens=study.tokenizer is not None or bool(criterion.recorded)
    )


def _range_criterion(study: FaultStudy) -> Criterion:
    trace, finding = study.trace, study.finding
    source, in_loader = trace.source, trace.in_loader
    assert source is not None
    usual: tuple[str, ...] = LABEL_COLUMNS if trace.role.kind == "label" else ()
    if study.is_vocabulary:
        usual += TOKEN_COLUMNS
    offset = source.offset
    if (
        in_loader and source.tensor.key
    ):  # the loop may add to the loader's values, and the model to the loop's
        offset += in_loader.offset
    stored = (in_loader or source).tensor.values
    fetches = study.fault.batch.fetches
    is_batched = bool(fetches) and fetches[0].collation == "stacked"
    is_index = finding.kind == "index"
    note = None
    if _token_role(study) == "pad":
        note = "The pad token is the offender: any sample that gets padded fails, which stored data does not show."
    return Criterion(
        "range",
        _columns(study, *usual),
        float(finding.high) - offset,
        finding.low - offset,
        finding.ignore,
        field=trace.loader_field,
        note=note,
        value=int(study.index - offset) if is_index else None,
        tokens=study.is_vocabulary,
        sample_axes=stored.ndim - 1 if is_batched else None,
        bound=finding.bound if is_index else None,
        wrong_mend=_why_not_to_drop(study) if is_index else None,
        doubts=(note,) if note else (),
    )


def _token_role(study: FaultStudy) -> str | None:
    return study.tokenizer.role(study.index) if study.tokenizer and study.is_vocabulary else None


def _why_not_to_drop(study: FaultStudy) -> str | None:
    """Return why the fault lies in the job's setup rather than in some rows, where it does."""
    role = _token_role(study)
    if role == "pad":
        return "the offender is the pad token, which the job adds to any short sample"
    if role in ("bos", "eos", "cls", "sep", "mask", "unk"):
        return f"the offender is the tokenizer's {role} token, which the job may add to any sample"
    if study.trace.role.kind != "label" or study.is_vocabulary:
        return None
    if study.index in _FILLER_LABELS:
        return f"{study.index} usually marks a label to ignore, or stands for a class, and its samples are sound"
    if study.index == study.bound:
        return f"if the labels count from 1, or the model has too few outputs, all of class {study.index} is lost"
    return None


def _columns(study: FaultStudy, *usual: str) -> tuple[str, ...]:
    """Return the names that the field may have in a data file, likeliest first."""
    sources = filter(None, (study.trace.in_loader, study.trace.source))
    own = [re.sub(r"^batch|\[\d+\]", "", source.name).lstrip(".") for source in sources]
    last_parts = [name.rpartition(".")[2] for name in own]
    return tuple(dict.fromkeys(filter(None, (*own, *last_parts, *usual))))
