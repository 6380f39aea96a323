"""Derive from a capture the tests that a scan puts samples to.

A fault is about an operand deep in a model, and a data file holds what that operand was made
from. The diagnosis has already traced the one to the other, so the kernel's rule is carried back
along that trace: to the field's names, and past any constant that was added on the way.

For example, a model looks up `batch["user"] + 1` in a table of 100 rows, and fails on 100. The
kernel allows 0..99 and the trace has an offset of 1. So the test is that the column `user` has a
value outside -1..98. A fault in a table of positions gives a test on length, and one in the
number of placeholders a test on a count.

A capture without a fault has no trace, so faults are provoked. One recorded call of each model is
replayed with a value that no table holds planted in one input. The fault that follows gives that
input's range. A table of positions is found by replaying shorter inputs: its highest index follows
their length, one for one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..analysis.causes.study import FaultStudy
from ..analysis.facts.fingerprint import Fingerprint
from ..analysis.facts.inputs import Input, axes_of_length, call_inputs, callee, integer_fields
from ..analysis.investigation import Investigation
from ..analysis.survey.verdicts import BatchVerdict, bounds_at
from ..analysis.trace.layout import samples_at
from ..cuda.table import takes_class_labels
from ..errors import ReplayError
from ..results.finding import Finding, Site
from ..shadow.edits import Replace, Resize
from ..shadow.protocol import Outcome
from ..store.records import CallRecord
from .criterion import LABEL_COLUMNS, TOKEN_COLUMNS, Criterion, distinct
from .loop_length import tokens_of, with_loop_length

_LARGEST_START = 2  # RoBERTa, OPT and BART skip two rows of their positions
_FILLER_LABELS = (-100, -1, 255, 65535)
_OUT_OF_MEMORY = (
    "The job ran out of memory. These rows are closer in length to that batch than to any that "
    "passed, so some of them may still fit."
)
_NO_FAULT = (
    "The capture shows no fault, so the data was tested for what its models need of their inputs."
)

_LOOKUPS = ("embedding", "embedding_bag", "one_hot")
_LARGEST_OFFSET = 64  # that a model adds to an input before it looks it up
_MOST_MODELS = 8
_MOST_ROWS_LOOKED_UP = 256
_MADE_BY_THE_JOB = re.compile("mask|position")
_NOT_THE_SOURCE_TOKENS = re.compile("type|^decoder")


def criteria_for(investigation: Investigation) -> list[Criterion]:
    """Return the test for the capture's fault or, without one, for all that its models need."""
    if rows := investigation.long_rows:
        columns = distinct(rows.field, rows.input, *TOKEN_COLUMNS)
        criterion = Criterion(
            "length", columns, rows.limit, field=rows.input, tokens=rows.tokens, note=_OUT_OF_MEMORY
        )
        return [criterion]
    if study := investigation.study:
        criterion = _criterion_for(study)
        return [criterion, *_other_side(study, criterion)]
    needs = _needs_of(investigation)
    if not needs:
        raise _nothing_to_test(investigation)
    note = _NO_FAULT
    tapped = (op for verdict in investigation.verdicts for op in verdict.batch.tapped)
    if own := sorted({op.op for op in tapped if not op.in_model}):
        note += f" The loop's own ops ({', '.join(own)}) were not tested."
    return [replace(need, note=note, is_of_a_fault=False) for need in needs]


def _other_side(study: FaultStudy, criterion: Criterion) -> list[Criterion]:
    """Return the same test for the other of an encoder and a decoder that share a vocabulary."""
    model = study.model
    sizes = {model.setting("vocab_size"), model.setting("decoder_vocab_size")} - {None}
    is_shared = model.config.get("is_encoder_decoder") and sizes == {criterion.bound}
    if not (is_shared and criterion.kind == "range" and study.is_vocabulary):
        return []
    field = "labels" if criterion.columns[0] == "input_ids" else "input_ids"
    other = Criterion(
        "range",
        (field,),
        criterion.high,
        ignore=-100 if field == "labels" else None,
        field=field,
        tokens=False,
        bound=criterion.bound,
        needs_own_column=True,
        wrong_mend=criterion.wrong_mend,
    )
    return [other]


def _nothing_to_test(investigation: Investigation) -> ReplayError:
    gaps = (gap for verdict in investigation.verdicts for gap in verdict.gaps)
    if gap := next((gap for gap in gaps if gap.kind != "weights"), None):
        remedy = gap.remedy[:1].upper() + gap.remedy[1:]
        return ReplayError(f"the capture gives no test to scan for: {gap.what}. {remedy}.")
    return ReplayError(
        "the capture shows no fault to scan for, and its models look none of their inputs up in "
        "a table. Run `replay diagnose` to see what it does show."
    )


def _criterion_for(study: FaultStudy) -> Criterion:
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
    """Return a test on length, or None if the sequence does not continue the sample.

    What a decoder generates does not.
    """
    trace = study.trace
    fault = study.fault
    assert trace.length is not None
    columns = (*TOKEN_COLUMNS, *_columns(study))
    criterion = Criterion("length", columns, trace.length.limit, bound=study.finding.bound)
    if (actual := trace.length.actual) is not None:
        long = (given.name for given in trace.inputs if given.values.shape[-1:] == (actual,))
        field = trace.loader_field or next((name for name in long if "mask" not in name), None)
        criterion = replace(criterion, field=field)
    else:
        prompts = tokens_of(fault.batch, criterion)
        if prompts is None or fault.call is None or study.model.config.get("is_encoder_decoder"):
            return None
        first = min(call.index for call in fault.batch.calls if call.phase == "generate")
        generated = fault.call.index - first
        if abs(prompts.width + generated - study.size_needed) > _LARGEST_START + 1:
            return None
    failing_first = sorted(study.verdicts, key=lambda verdict: verdict.batch is not fault.batch)
    criterion = with_loop_length(criterion, study.site, failing_first)
    return replace(criterion, tokens=bool(study.tokenizer or criterion.recorded))


def _range_criterion(study: FaultStudy) -> Criterion:
    trace = study.trace
    finding = study.finding
    source = trace.source
    in_loader = trace.in_loader
    assert source is not None
    usual: tuple[str, ...] = LABEL_COLUMNS if trace.role.kind == "label" else ()
    if study.is_vocabulary:
        usual += TOKEN_COLUMNS
    offset = source.offset
    # The loop may add to the loader's values, and the model to the loop's.
    if in_loader and source.tensor.key:
        offset += in_loader.offset
    stored = (in_loader or source).tensor.values
    fetches = study.fault.batch.fetches
    is_batched = bool(fetches) and fetches[0].collation == "stacked"
    is_index = finding.kind == "index"
    note = None
    if _token_role(study) == "pad":
        note = (
            "The pad token is the offender: any sample that gets padded fails, "
            "which stored data does not show."
        )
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
        seen=_single_values(study) if is_index else (),
    )


def _single_values(study: FaultStudy) -> tuple[tuple[int, int], ...]:
    """Return the row and the value of recorded samples, if the failing field has one for each."""
    failing = study.fault.batch
    seen: dict[int, int] = {}
    for batch in study.rank.batches:
        if batch.phase != failing.phase or len(batch.fetches) != 1:
            continue
        (fetch,) = batch.fetches
        values = integer_fields(batch).get(study.trace.loader_field or "")
        if values is None or fetch.collation != "stacked" or values.size != fetch.size:
            continue
        for sample, value in zip(samples_at(fetch), values.reshape(-1).tolist()):
            row = sample.dataset_index if sample.source_index is None else sample.source_index
            if row is not None:
                seen[row] = value
    return tuple(sorted(seen.items())[:_MOST_ROWS_LOOKED_UP])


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
        return (
            f"{study.index} usually marks a label to ignore, or stands for a class, "
            "and its samples are sound"
        )
    if study.index == study.bound:
        return (
            "if the labels count from 1, or the model has too few outputs, "
            f"all of class {study.index} is lost"
        )
    return None


def _columns(study: FaultStudy, *usual: str) -> tuple[str, ...]:
    """Return the names that the field may have in a data file, likeliest first."""
    sources = filter(None, (study.trace.in_loader, study.source))
    own = [re.sub(r"^batch|\[\d+\]", "", source.name).lstrip(".") for source in sources]
    last_parts = [name.rpartition(".")[2] for name in own]
    return distinct(*own, *last_parts, *usual)


def _needs_of(investigation: Investigation) -> list[Criterion]:
    """Return a test for each input that a model looks up, and for each sequence that it numbers."""
    found: dict[tuple[str, tuple[str, ...]], Criterion] = {}
    for probe in _probes(investigation):
        for test in probe.tests():
            known = found.setdefault((test.kind, test.stored_columns), test)
            if test.high < known.high:
                found[test.kind, test.stored_columns] = test
    tests = list(found.values())
    return [replace(test, needs_own_column=test.field != tests[0].field) for test in tests]


def _probes(investigation: Investigation) -> list[_CallProbe]:
    """Return a probe for one clean call of each model."""
    probes: dict[object, _CallProbe] = {}
    for verdict in investigation.verdicts:
        for call, outcome in verdict.replays:
            if outcome.checked and outcome.fault is None:
                probe = _CallProbe(investigation, verdict, call, outcome)
                probes.setdefault(callee(call), probe)
    return list(probes.values())[:_MOST_MODELS]


@dataclass
class _CallProbe:
    """Finds what one call needs of its inputs, by replaying it with changed ones."""

    investigation: Investigation
    verdict: BatchVerdict
    call: CallRecord
    outcome: Outcome  # of the call as it was recorded

    def tests(self) -> Iterator[Criterion]:
        looked_up: set[tuple[str, str | None, str]] = set()
        sequences: dict[int, Criterion] = {}
        for given in filter(self._comes_from_the_data, call_inputs(self.call)):
            planted, faults = self._plant_in(given)
            if not faults:
                continue
            looked_up.update(fault.site.operand_in_module for fault in faults)
            tightest = min(faults, key=lambda fault: fault.high - fault.value)
            test = self._range_test(given, tightest, planted)
            yield test
            if given.values.ndim > 1:
                sequences.setdefault(given.values.shape[-1], test)
        for width, test in sequences.items():
            yield from self._length_tests(width, test, looked_up)

    def _comes_from_the_data(self, given: Input) -> bool:
        """Whether an input may be a stored field, and not made by the job or an earlier call."""
        if not given.is_integer or not given.values.size or _MADE_BY_THE_JOB.search(given.name):
            return False
        first = self.verdict.batch.calls[0]
        return self.call is first or any(
            np.array_equal(given.values, other.values) for other in call_inputs(first)
        )

    def _plant_in(self, given: Input) -> tuple[int, list[Finding]]:
        """Return a value that no table holds, and the faults that it provokes in this input."""
        largest = max(tally.bound or 0 for tally in self.outcome.checked.values())
        planted = min(2 * (largest + _LARGEST_OFFSET), int(np.iinfo(given.values.dtype).max))
        flat = given.values.reshape(-1)
        old = int(flat[flat >= 0][-1]) if (flat >= 0).any() else int(flat[-1])
        edit = Replace((given.path,), old, planted)
        outcome = self.investigation.surveyor.replay(
            self.verdict.batch, self.call, edits=(edit,), stop_at_fault=False
        )
        faults = []
        for fault in filter(None, (outcome.fault, *outcome.later_faults)):
            is_table = fault.op in _LOOKUPS or takes_class_labels(fault.op)
            has_one_size = len(bounds_at(self.investigation.verdicts, fault.site)) == 1
            if is_table and has_one_size and abs(fault.value - planted) <= _LARGEST_OFFSET:
                faults.append(fault)
        return planted, faults

    def _range_test(self, given: Input, fault: Finding, planted: int) -> Criterion:
        is_label = takes_class_labels(fault.op)
        is_sequence = fault.op == "embedding" and given.values.ndim > 1
        is_tokens = is_sequence and not _NOT_THE_SOURCE_TOKENS.search(given.name)
        columns = [given.name, given.last_name]
        if is_label:
            columns += LABEL_COLUMNS
        elif is_tokens:
            columns += TOKEN_COLUMNS
        offset = fault.value - planted
        return Criterion(
            "range",
            distinct(*columns),
            fault.high - offset,
            fault.low - offset,
            fault.ignore,
            field=given.name,
            tokens=is_tokens,
            sample_axes=given.values.ndim - 1,
            bound=fault.bound,
        )

    def _length_tests(
        self, width: int, of: Criterion, looked_up: set[tuple[str, str | None, str]]
    ) -> Iterator[Criterion]:
        """Yield a test for each table of positions that numbers the input of the test ``of``."""
        tables = [
            key
            for key in self.outcome.checked
            if key not in looked_up and key[0] in ("embedding", "index")
        ]
        if not tables or width < 3:
            return
        batch = self.verdict.batch
        replay = self.investigation.surveyor.replay
        axes = axes_of_length(self.call, width)
        short = replay(batch, self.call, edits=(Resize(axes, most=2),)).checked
        longer = replay(batch, self.call, edits=(Resize(axes, most=3),)).checked
        model = Fingerprint(self.investigation.capture.rank(batch.rank), self.call)
        own_first = sorted(self.investigation.verdicts, key=lambda one: one is not self.verdict)
        for key in tables:
            bound = self.outcome.checked[key].bound
            is_fixed = all(key in run and run[key].bound == bound for run in (short, longer))
            if bound is None or not is_fixed:
                continue
            # A table of relative distances counts up too, until the model clamps them.
            if model.config and abs((model.stated_positions or 0) - bound) > _LARGEST_START:
                continue
            highest = longer[key].extremes.highest
            start = int(highest) - 2
            if highest == short[key].extremes.highest + 1 and 0 <= start <= _LARGEST_START:
                limit = bound - start
                test = Criterion(
                    "length", of.columns, limit, field=of.field, tokens=of.tokens, bound=bound
                )
                op, module, operand = key
                yield with_loop_length(test, Site(op, module, None, operand), own_first)
