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
    Suspect,
    Unusual,
)
from ..results.finding import DerivationLine
from ..results.sample import Sample, SampleRef
from ..text import counted, enumerated, number_ranges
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
_EVIDENCE = {"replay": "replayed", "recorded": "recorded"}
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
    """Return the sections that have something to say."""
    when = Section("When", [describe_occasion(report.when)])
    first = _fault(report) if report.verdict == "reproduced" else _no_fault(report)
    everything = (when, *first, *_nan_origin(report), *_context(report))
    return [section for section in everything if section.lines]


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
    fault = report.fault
    yield Section("Where", [_moment(report), *_site(fault)])
    yield Section("Value", [line for line in (fault.description, _value_details(fault)) if line])
    yield Section("Sample", _samples(report.samples) or ["None identified."])
    if cause := report.cause:
        yield Section("Cause", [cause.summary])
        yield Section("Why now", [cause.why_now])
        yield from _derivation(cause, fault)
        yield Section("Fix", list(_fixes(cause)), starts_group=True)
        yield Section("Proof", [" ".join(_proofs(cause, fault))])
        if waiting := cause.next_fault:
            yield Section("Next", [f"A second fault waits behind this one: {waiting.summary}."])


def _site(fault: FaultReport) -> list[str]:
    op = f"{fault.op} outside the model"
    if fault.module is not None:
        op = f"{fault.op} in {fault.module or 'the forward of the model itself'}"
    if fault.path:
        op = _listed(op, fault.path[-1].type)
    if not fault.source:
        return [op]
    caller = f"called from {_place(fault)}"
    return [op, caller, Code(fault.source_text)] if fault.source_text else [f"{op}, {caller}"]


def _derivation(cause: CauseReport, fault: FaultReport) -> Iterator[Section]:
    """Yield the lines behind the fault, unless they only repeat "Where"."""
    if [line.source for line in cause.derivation] == [fault.source]:
        return
    for part, label in _DERIVATION_LABELS.items():
        lines = [line for line in cause.derivation if line.part == part]
        shown: list[str] = []
        for line in lines[:_DERIVATION_LINES_SHOWN]:
            shown += _derivation_line(line)
        if hidden := lines[_DERIVATION_LINES_SHOWN:]:
            shown.append(f"and {counted(len(hidden), 'earlier line')}; --json lists them")
        yield Section(label, shown, starts_group=part == "op")


def _derivation_line(line: DerivationLine) -> Iterator[str]:
    values = [f"{name}: {value}" for name, value in line.values.items()]
    place = line.source.rpartition("/")[2] if line.part != "op" else line.source
    yield _listed(place, *values[:_SHOWN], separator="; ")
    if line.text:
        yield Code(line.text)


def _place(fault: FaultReport) -> str:
    return _listed(fault.source, fault.function and f"in {fault.function}")


def _value_details(fault: FaultReport) -> str:
    details = []
    if fault.token is not None:
        role = fault.token_role
        meaning = role and _TOKEN_ROLES.get(role, f"the tokenizer's {role} token")
        details.append(_listed(repr(fault.token), meaning))
    if fault.count and fault.count > 1:
        masked = ", all masked" if fault.all_masked else ""
        details.append(f"{fault.count} of {fault.size} values{masked}")
    if fault.input and fault.input not in (fault.description or ""):
        details.append(f"it comes from {fault.input}")
    return "; ".join(details)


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
            line += f": {sample.length} tokens"
            if (sample.padded_to or 0) > sample.length:
                line += f", padded to {sample.padded_to}"
        lines.append(_listed(line, sample.origin, separator="; "))
        if sample.text is not None:
            rest = "..." if len(sample.text) > _LONGEST_TEXT else ""
            lines.append(f"  {sample.text[:_LONGEST_TEXT]}{rest}")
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
    test = "replay" if fault.evidence == "replay" else "the op's rule"
    outcomes: dict[Proof, str] = {
        "passed": f"every recorded batch passes {test}",
        "second-fault": "this fault goes, and another follows",
        "failed": "a recorded batch still fails",
    }
    is_single = len(cause.remedies) == 1
    for proof, outcome in outcomes.items():
        if numbers := _numbers_with(cause, proof):
            name = "this fix" if is_single else f"fix {enumerated(numbers, 'or')}"
            yield f"With {name}, {outcome}."
    if untested := _numbers_with(cause, "untested"):
        yield "Untested." if is_single else f"Untested: fix {enumerated(untested)}."


def _numbers_with(cause: CauseReport, proof: Proof) -> list[str]:
    return [str(number) for number, remedy in enumerate(cause.remedies, 1) if remedy.proof == proof]


def _no_fault(report: Report) -> Iterator[Section]:
    if report.ended == "assert" and report.fault.rank is not None:
        yield Section("Where", [f"The assert came from {_moment(report)}."])
    suspects = _capped(list(map(_suspect, report.suspects)), "ops")
    if report.suspects and (code := report.suspects[0].source_text):
        suspects.insert(1, Code(code))
    yield Section("Suspect", suspects)
    yield Section("Unusual", list(_unusual(report)))
    yield Section("Stood", _standings(report.ranks))
    statuses = [batch.status for batch in report.batches]
    if set(statuses) <= {"unchecked"}:
        return
    total = counted(len(statuses), "batch", "batches")
    ops = ", ".join(f"{op.op} x{op.count} ({_EVIDENCE[op.evidence]})" for op in report.checked)
    ops = ops or "No asserting op was seen."
    yield Section("Checked", [f"{statuses.count('clean')} of {total} clean. {ops}"])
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
    op = suspect.op
    if suspect.module not in (None, "", op):
        op = f"{op} in {suspect.module}"
    text = f"{_listed(op, _place(suspect))} (rank {suspect.rank}, batch {suspect.step})"
    samples = map(sample_name, suspect.samples[:_SHOWN])
    return _listed(f"{text}: {suspect.why}", *samples, separator="; ")


def _hardware(report: Report) -> Iterator[Section]:
    ranks = [rank for rank in report.ranks if rank.role == "asserted"]
    lines = [line for rank in ranks[:_SHOWN] for line in _gpu(rank)]
    yield Section(
        "GPU", lines or ["The capture does not show which rank asserted."], starts_group=True
    )
    advice = (
        "A faulty GPU, a driver or kernel bug, or memory that another kernel overwrote could do "
        "this. None is proven. Resume on another GPU: if the job passes this batch there, "
        "test this one:"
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
    rank = "the capture does not show on which rank" if born.rank is None else f"rank {born.rank}"
    lines = [_listed(rank, _step(born.step, born.global_step))]
    was_said_as_the_cause = report.cause and report.cause.fixes == born.fixes
    if not was_said_as_the_cause:
        lines.append(born.summary)
    yield Section("NaN born", lines + _samples(born.samples), starts_group=True)
    if not _is_caused_by_nan(report):
        yield Section("NaN fix", born.fixes)


def _is_caused_by_nan(report: Report) -> bool:
    return report.cause is not None and report.cause.id == "non-finite-values"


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
        yield Section("Scan", [_purpose_of_a_scan(report), *map(Code, lines)], starts_group=True)
    for traceback in (report.internal_errors or [])[:1]:
        apology = (
            "replay's own code failed, so this report lacks something. "
            "Please report this traceback:"
        )
        yield Section("Our bug", [apology, *map(Code, traceback.splitlines())], starts_group=True)


def _purpose_of_a_scan(report: Report) -> str:
    fault = report.fault
    if report.verdict != "reproduced":
        return "List the samples of about that size:"
    purpose = "Find every other sample that would do the same"
    if fault.bound is not None and (fault.value or 0) >= fault.bound:
        purpose += ", and the largest value, which a fix must fit"
    return f"{purpose}:"


def _ranks(report: Report) -> Iterator[str]:
    first = report.fault.rank, report.fault.step
    failing = (batch for batch in report.batches if batch.status == "fails")
    if others := [batch.rank for batch in failing if (batch.rank, batch.step) != first]:
        fail = counted(len(others), "other batch fails", "other batches fail")
        yield f"{fail} too, on rank {number_ranges(list(set(others)))}."
    bystanders = [rank for rank in report.ranks if rank.role == "bystander"]
    if not bystanders:
        return
    clean = f"{_who([rank.rank for rank in bystanders])}: clean batches"
    if report.ended == "success":
        yield f"{clean}."
    elif any(rank.lost_a_peer for rank in bystanders):
        yield f"{clean}; died waiting for rank {report.fault.rank}."
    else:
        yield f"{clean}; only went down with rank {report.fault.rank}."


def _log(report: Report) -> str | None:
    log = report.log
    if log is None or log.agrees is None:
        return None
    if log.agrees:
        return f"The log's kernel, {log.kernel}, agrees with the replay."
    return (
        f"The log's kernel, {log.kernel}, disagrees with the replay: "
        f"it belongs to {' or '.join(log.ops[:3])}."
    )


def _weights(report: Report) -> Iterator[str]:
    weights = report.weights
    checkpoint = weights.checkpoint
    if weights.finite is False and not report.nan_origin and not _is_caused_by_nan(report):
        first = weights.non_finite_since
        since = "" if first is None else f" since batch {first}"
        yield f"They were non-finite{since}: {', '.join(weights.non_finite[:3])}."
    if checkpoint is None:
        return
    yield _CHECKPOINT[checkpoint.same]
    if checkpoint.missing:
        yield (
            f"It lacks {counted(len(checkpoint.missing), 'parameter')}, "
            f"such as {checkpoint.missing[0]}."
        )
    if checkpoint.first_non_finite is None:
        yield "Every output that could be computed is finite."
    else:
        yield (
            "The first module whose output is not finite is "
            f"{checkpoint.first_non_finite or 'the model itself'}."
        )
