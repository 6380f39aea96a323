"""The report in words: labelled sections that the terminal and the HTML page both show."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator

from ..cuda.failures import HARDWARE_XIDS
from ..results.diagnosis import (
    CauseReport,
    FaultReport,
    GpuReport,
    Proof,
    RankReport,
    Report,
    Sample,
    SampleRef,
    Suspect,
    Unusual,
)
from ..results.finding import DerivationLine
from ..text import counted, number_ranges
from .occasion import describe_occasion
from .view import Code, Section, View

_SHOWN = 5
_LONGEST_TEXT = 400
_DERIVATION_LINES_SHOWN = 8
_DERIVATION_LABELS = {"op": "Op", "index": "Index by", "bound": "Bound by"}
_BANNERS = {
    "reproduced": "REPRODUCED on CPU",
    "not-reproduced": "NOT REPRODUCED",
    "inconclusive": "INCONCLUSIVE",
}
# Where there was no assert to reproduce, the banner says how the job died.
_DEATHS = {
    "illegal-access": "ILLEGAL MEMORY ACCESS",
    "out-of-memory": "OUT OF MEMORY",
    "timeout": "TIMED OUT",
}
_ENDINGS = {
    "assert": "A device-side assert",
    "illegal-access": "An illegal memory access",
    "out-of-memory": "Out of memory",
    "timeout": "A collective timed out",
    "exception": "An ordinary exception",
    "signal": "A signal",
    "success": "The job finished",
    "unknown": "The capture does not show how",
}
_TOKEN_ROLES = {"added": "an added token", "special": "a special token"}
_CHECKPOINT = {
    True: "The checkpoint matches the weights sampled at the crash.",
    False: "The checkpoint's weights are not those of the crash, so what they show is only a hint.",
    None: "The capture cannot tell whether the checkpoint's weights are those of the crash.",
}


def view_of(report: Report) -> View:
    """Return the report in words."""
    banner = _BANNERS[report.verdict]
    tone = report.verdict
    if report.verdict != "reproduced" and report.ended in _DEATHS:
        banner = _DEATHS[report.ended]
        tone = "inconclusive"  # a death that stays unexplained is no good news
    return View(banner, tone, report.summary, sections(report))


def sections(report: Report) -> list[Section]:
    first = _fault(report) if report.verdict == "reproduced" else _no_fault(report)
    when = Section("When", [describe_occasion(report.when)])
    return [
        section
        for section in (when, *first, *_nan_origin(report), *_context(report))
        if section.lines
    ]


def _listed(*parts: str | None, separator: str = ", ") -> str:
    return separator.join(part for part in parts if part)


def _capped(lines: list[str], noun: str) -> list[str]:
    if len(lines) <= _SHOWN + 1:
        return lines
    return [*lines[:_SHOWN], f"and {len(lines) - _SHOWN} more {noun}; --json lists them"]


def _step(step: int | None, global_step: int | None) -> str | None:
    batch = None if step is None else f"batch {step}"
    if global_step is None:
        return batch
    return f"global step {global_step} ({batch} of this attempt)"


def _moment(report: Report) -> str:
    fault = report.fault
    step = _step(fault.step, fault.global_step)
    resumed = fault.resumed_from and f"resumed from {fault.resumed_from}"
    return _listed(f"rank {fault.rank} of {report.world_size}", fault.phase, step, resumed)


def _fault(report: Report) -> Iterator[Section]:
    fault, cause = report.fault, report.cause
    module = (
        "outside the model"
        if fault.module is None
        else f"in {fault.module or 'the forward of the model itself'}"
    )
    kind = fault.path[-1].type if fault.path else None
    op, caller = (
        _listed(f"{fault.op} {module}", kind),
        fault.source and f"called from {_place(fault)}",
    )
    site = (
        [op, caller, *_source_text(fault)]
        if caller and fault.source_text
        else [_listed(op, caller)]
    )
    yield Section("Where", [_moment(report), *site])
    yield Section("Value", [line for line in (fault.description, _value_details(fault)) if line])
    yield Section("Sample", _samples(report.samples) or ["None identified."])
    if cause:
        yield Section("Cause", [cause.summary])
        yield Section("Why now", [cause.why_now])
        yield from _derivation(cause, fault)
        yield Section("Fix", list(_fixes(cause)), starts_group=True)
        yield Section("Proof", [" ".join(_proofs(cause, fault))])
        if cause.next_fault:
            yield Section(
                "Next", [f"A second fault waits behind this one: {cause.next_fault.summary}."]
            )


def _derivation(cause: CauseReport, fault: FaultReport) -> Iterator[Section]:
    """The lines behind the fault. One that only repeats "Where" is left out."""
    if [line.source for line in cause.derivation] == [fault.source]:
        return
    for part, label in _DERIVATION_LABELS.items():
        lines = [line for line in cause.derivation if line.part == part]
        shown = [
            text for line in lines[:_DERIVATION_LINES_SHOWN] for text in _derivation_line(line)
        ]
        if len(lines) > _DERIVATION_LINES_SHOWN:
            shown.append(
                f"and {counted(len(lines) - _DERIVATION_LINES_SHOWN, 'earlier line')}; --json lists them"
            )
        yield Section(label, shown, starts_group=part == "op")


def _derivation_line(line: DerivationLine) -> Iterator[str]:
    values = [f"{name}: {value}" for name, value in line.values.items()]
    place = line.source.rpartition("/")[2] if line.part != "op" else line.source
    yield _listed(place, *values[:_SHOWN], separator="; ")
    if line.text:
        yield Code(line.text)


def _place(fault: FaultReport) -> str:
    return _listed(fault.source, fault.function and f"in {fault.function}")


def _source_text(fault: FaultReport) -> list[Code]:
    return [Code(fault.source_text)] if fault.source_text else []


def _value_details(fault: FaultReport) -> str:
    token = count = origin = None
    if fault.token is not None:
        role = fault.token_role and _TOKEN_ROLES.get(
            fault.token_role, f"the tokenizer's {fault.token_role} token"
        )
        token = _listed(repr(fault.token), role)
    if fault.count and fault.count > 1:
        count = _listed(
            f"{fault.count} of {fault.size} values", "all masked" if fault.all_masked else None
        )
    if fault.input and fault.input not in (fault.description or ""):
        origin = f"it comes from {fault.input}"
    return _listed(token, count, origin, separator="; ")


def sample_name(sample: SampleRef) -> str:
    row = "the whole batch" if sample.batch_row is None else f"batch row {sample.batch_row}"
    if sample.dataset_index is not None:
        return f"dataset row {sample.dataset_index} ({row})"
    if sample.stream_position is not None:
        return f"position {sample.stream_position} of the stream ({row})"
    return row


def _samples(samples: list[Sample]) -> list[str]:
    lines = []
    for sample in samples[: _SHOWN + 1]:
        line = sample_name(sample)
        if sample.length is not None:
            is_padded = (sample.padded_to or 0) > sample.length
            line += _listed(
                f": {sample.length} tokens", f"padded to {sample.padded_to}" if is_padded else None
            )
        lines.append(_listed(line, sample.origin, separator="; "))
        if sample.text is not None:
            lines.append(
                f"  {sample.text[:_LONGEST_TEXT]}{'...' if len(sample.text) > _LONGEST_TEXT else ''}"
            )
    if len(samples) > _SHOWN + 1:
        lines.append(f"and {len(samples) - _SHOWN - 1} more; --json lists them")
    return lines


def _fixes(cause: CauseReport) -> Iterator[str]:
    for number, remedy in enumerate(cause.remedies, 1):
        mark = f"{number}. " if len(cause.remedies) > 1 else ""
        yield f"{mark}{remedy.text}{':' if remedy.code else '.'}"
        if remedy.code:
            yield from map(Code, remedy.code.split("\n"))
        if remedy.price:
            yield f"{' ' * len(mark)}Price: {remedy.price}."


def _proofs(cause: CauseReport, fault: FaultReport) -> Iterator[str]:
    replayed = fault.evidence == "replay"
    outcomes: dict[Proof, str] = {
        "passed": "every recorded batch passes replay"
        if replayed
        else "every recorded batch passes the op's rule",
        "second-fault": "this fault goes, and another follows",
        "failed": "a recorded batch still fails",
    }
    is_single = len(cause.remedies) == 1
    for proof, outcome in outcomes.items():
        if numbers := _numbers_with(cause, proof):
            name = "this fix" if is_single else f"fix {' or '.join(numbers)}"
            yield f"With {name}, {outcome}."
    if untested := _numbers_with(cause, "untested"):
        yield "Untested." if is_single else f"Untested: fix {' and '.join(untested)}."


def _numbers_with(cause: CauseReport, proof: Proof) -> list[str]:
    return [str(number) for number, remedy in enumerate(cause.remedies, 1) if remedy.proof == proof]


def _no_fault(report: Report) -> Iterator[Section]:
    if report.ended == "assert" and report.fault.rank is not None:
        yield Section("Where", [f"The assert came from {_moment(report)}."])
    suspects = _capped(list(map(_suspect, report.suspects)), "ops")
    if report.suspects:
        suspects[1:1] = _source_text(report.suspects[0])
    yield Section("Suspect", suspects)
    yield Section("Unusual", list(_unusual(report)))
    yield Section("Stood", _standings(report.ranks))
    if all(batch.status == "unchecked" for batch in report.batches):
        return
    ops = [
        f"{c.op} x{c.count} ({'replayed' if c.evidence == 'replay' else 'recorded'})"
        for c in report.checked
    ]
    total = counted(len(report.batches), "batch", "batches")
    clean = sum(batch.status == "clean" for batch in report.batches)
    yield Section(
        "Checked", [f"{clean} of {total} clean. {', '.join(ops) or 'No asserting op was seen.'}"]
    )
    if report.verdict == "not-reproduced" and report.ended == "assert":
        yield from _hardware(report)


def _unusual(report: Report) -> Iterator[str]:
    if report.comparison:
        yield report.comparison
    for lead in report.unusual[:_SHOWN]:
        yield from _lead(lead)
    if len(report.unusual) > _SHOWN:
        yield f"and {len(report.unusual) - _SHOWN} more; --json lists them"
    if report.unusual:
        yield "This is a lead: nothing shows that it caused the death."


def _lead(lead: Unusual) -> Iterator[str]:
    yield f"rank {lead.rank}, {_step(lead.step, lead.global_step)}: {lead.what}"
    yield from _samples(lead.samples)


def _standings(ranks: list[RankReport]) -> list[str]:
    """Return a line for each place at which ranks stood, the rarest first."""
    by_place: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        if rank.stood:
            by_place[rank.stood].append(rank.rank)
    rarest_first = sorted(by_place.items(), key=lambda pair: len(pair[1]))
    return _capped([f"{_who(numbers)} {place}." for place, numbers in rarest_first], "places")


def _who(ranks: list[int]) -> str:
    return f"{'Rank' if len(ranks) == 1 else 'Ranks'} {number_ranges(ranks)}"


def _suspect(suspect: Suspect) -> str:
    op = (
        f"{suspect.op} in {suspect.module}"
        if suspect.module not in (None, "", suspect.op)
        else suspect.op
    )
    text = (
        f"{_listed(op, _place(suspect))} (rank {suspect.rank}, batch {suspect.step}): {suspect.why}"
    )
    return _listed(text, *map(sample_name, suspect.samples[:_SHOWN]), separator="; ")


def _hardware(report: Report) -> Iterator[Section]:
    ranks = [rank for rank in report.ranks if rank.role == "asserted"]
    lines = [line for rank in ranks[:_SHOWN] for line in _gpu(rank)]
    yield Section(
        "GPU", lines or ["The capture does not show which rank asserted."], starts_group=True
    )
    advice = (
        "A faulty GPU, a driver or kernel bug, or memory that another kernel overwrote could do this. None is proven. "
        "Resume on another GPU: if the job passes this batch there, test this one:"
    )
    command = ["dcgmi", "diag", "-r", "3"]
    if ranks and ranks[0].gpu and ranks[0].gpu.uuid:
        command += ["-i", ranks[0].gpu.uuid]
    yield Section("Next", [advice, Code(shlex.join(command)), Code("sudo dmesg | grep Xid")])


def _gpu(rank: RankReport) -> Iterator[str]:
    gpu = rank.gpu or GpuReport(None, None, None, None)
    facts = _listed(gpu.name, gpu.uuid, gpu.driver and f"driver {gpu.driver}")
    yield f"rank {rank.rank} on {rank.host}: {facts or 'no GPU is recorded'}"
    xids = "unknown" if gpu.xids is None else str(gpu.xids or "none")
    if HARDWARE_XIDS & set(gpu.xids or ()):
        xids += " (of the kind that hardware causes)"
    errors = "unknown" if gpu.new_ecc_errors is None else gpu.new_ecc_errors
    remap = " A memory row could not be remapped." if gpu.row_remap_failed else ""
    yield f"New uncorrected ECC errors: {errors}. Xid events: {xids}.{remap}"


def _nan_origin(report: Report) -> Iterator[Section]:
    born = report.nan_origin
    if born is None:
        return
    step = _step(born.step, born.global_step)
    rank = "the capture does not show on which rank" if born.rank is None else f"rank {born.rank}"
    is_the_cause = (
        report.cause is not None and report.cause.fixes == born.fixes
    )  # and so has been said above
    lines = [
        _listed(rank, step),
        *([] if is_the_cause else [born.summary]),
        *_samples(born.samples),
    ]
    yield Section("NaN born", lines, starts_group=True)
    has_a_fix = report.cause is not None and report.cause.id == "non-finite-values"
    yield Section("NaN fix", [] if has_a_fix else born.fixes)


def _context(report: Report) -> Iterator[Section]:
    yield Section("Ranks", list(_ranks(report)), starts_group=True)
    ended = _listed(_ENDINGS[report.ended], report.ended_detail, separator=": ").rstrip(".")
    yield Section("Ended", [_listed(f"{ended}.", _log(report), separator=" ")])
    yield Section("Weights", list(_weights(report)))
    gaps = [
        f"{gap.what[:1].upper()}{gap.what[1:]}. To settle it, {gap.remedy}."
        for gap in report.not_checked
    ]
    yield Section("Unchecked", _capped(gaps, "things"))
    yield Section("Warning", _capped(report.warnings, "warnings"))
    yield Section("Note", report.notes)
    if report.scan_command:
        lines = report.scan_code.split("\n") if report.scan_code else [report.scan_command]
        is_too_large = (
            report.fault.bound is not None and (report.fault.value or 0) >= report.fault.bound
        )
        largest = ", and the largest value, which a fix must fit" if is_too_large else ""
        purpose = f"Find every other sample that would do the same{largest}:"
        if report.verdict != "reproduced":
            purpose = "List the samples of about that size:"
        yield Section("Scan", [purpose, *map(Code, lines)], starts_group=True)
    for traceback in (report.internal_errors or [])[:1]:
        apology = "replay's own code failed, so this report lacks something. Please report this traceback:"
        yield Section("Our bug", [apology, *map(Code, traceback.splitlines())], starts_group=True)


def _ranks(report: Report) -> Iterator[str]:
    first = report.fault.rank, report.fault.step
    failing = [
        batch
        for batch in report.batches
        if batch.status == "fails" and (batch.rank, batch.step) != first
    ]
    if failing:
        where = number_ranges(list({batch.rank for batch in failing}))
        yield f"{counted(len(failing), 'other batch fails', 'other batches fail')} too, on rank {where}."
    bystanders = [rank for rank in report.ranks if rank.role == "bystander"]
    if not bystanders:
        return
    who = _who([rank.rank for rank in bystanders])
    if report.ended == "success":
        yield f"{who}: clean batches."
    else:
        fate = (
            "died waiting for"
            if any(rank.lost_a_peer for rank in bystanders)
            else "only went down with"
        )
        yield f"{who}: clean batches; {fate} rank {report.fault.rank}."


def _log(report: Report) -> str | None:
    log = report.log
    if log is None or log.agrees is None:
        return None
    if log.agrees:
        return f"The log's kernel, {log.kernel}, agrees with the replay."
    return f"The log's kernel, {log.kernel}, disagrees with the replay: it belongs to {' or '.join(log.ops[:3])}."


def _weights(report: Report) -> Iterator[str]:
    weights, checkpoint = report.weights, report.weights.checkpoint
    if (
        weights.finite is False
        and not report.nan_origin
        and not (report.cause and report.cause.id == "non-finite-values")
    ):
        since = (
            "" if weights.non_finite_since is None else f" since batch {weights.non_finite_since}"
        )
        yield f"They were non-finite{since}: {', '.join(weights.non_finite[:3])}."
    if checkpoint is None:
        return
    yield _CHECKPOINT[checkpoint.same]
    if checkpoint.missing:
        yield f"It lacks {counted(len(checkpoint.missing), 'parameter')}, such as {checkpoint.missing[0]}."
    if checkpoint.first_non_finite is None:
        yield "Every output that could be computed is finite."
    else:
        yield f"The first module whose output is not finite is {checkpoint.first_non_finite or 'the model itself'}."
