"""Assemble the report."""

from __future__ import annotations

import json
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..results.diagnosis import (
    BatchReport,
    BatchStatus,
    CheckedOp,
    Evidence,
    FaultReport,
    GpuReport,
    LogReport,
    RankReport,
    RankRole,
    Report,
    SampleRef,
    Suspect,
    Verdict,
    WeightsReport,
)
from ..results.finding import Finding, Gap
from ..store.capture import Capture
from ..store.occasion import occasion_of
from ..store.rank import Rank
from ..store.records import GpuHealth
from ..text import as_argument
from .cause_report import report_cause
from .causes.study import FaultStudy
from .facts.code import with_code
from .facts.ending import lost_a_peer
from .facts.scanned import Scanned
from .facts.weights import weight_health
from .headline import describe_comparison, fault_headline, headline
from .investigation import Investigation
from .naming import describe_fault
from .nan.advice import report_origin
from .nan.origin import explains
from .remarks import find_notes, find_own_errors, find_warnings
from .samples import are_all_masked, describe_samples
from .survey.coverage import find_gaps, missing_ranks
from .survey.self_check import self_check
from .survey.verdicts import BatchVerdict
from .suspects import Suspects, find_suspects
from .unusual import Comparison
from .unusual.kernels import CUSTOM_KERNEL, find_kernel_suspects
from .unusual.ranks import where_it_stood

_BEST_FIRST: list[BatchStatus] = ["clean", "unchecked", "undecided", "fails"]
_NOT_REPLAYED = Gap(
    "time",
    "the batches were not replayed, since the job died of something other than an assert",
    "pass --replay",
)


def diagnose(
    investigation: Investigation,
    show_text: bool = False,
    scanned: Scanned | None = None,
    always_replay: bool = False,
) -> Report:
    """Return the report. Where the way in which the job died leaves a replay nothing to find, none is run."""
    is_replayed = always_replay or investigation.needs_replay
    if not is_replayed:
        investigation = investigation.without_replay()
    capture, verdicts, ending = investigation.capture, investigation.verdicts, investigation.ending
    gaps, study = find_gaps(capture, ending, verdicts), investigation.study
    if not is_replayed:
        gaps = [*(gap for gap in gaps if gap.kind != "time"), _NOT_REPLAYED]
    cause, samples, suspects = None, None, Suspects([], [])
    comparison = Comparison()
    verdict: Verdict = "reproduced"
    origin = investigation.nan_origin
    born = investigation.attempt(lambda: report_origin(origin) if origin else None)
    if study:
        blamed = origin if origin and explains(origin, study) else None
        cause = investigation.attempt(lambda: report_cause(study, scanned, blamed))
        samples = investigation.attempt(lambda: describe_samples(study, show_text))
        if born and blamed and (blamed.watched or blamed.data):  # a NaN spreads to innocent rows
            samples = born.samples if blamed.batch is study.fault.batch else []
    else:
        comparison = investigation.comparison
        suspects = find_suspects(investigation)
        if kernels := _kernel_suspects(investigation):
            suspects = suspects._replace(likeliest_first=[*kernels, *suspects.likeliest_first])
            gaps.insert(0, CUSTOM_KERNEL)
        verdict = "inconclusive" if gaps else "not-reproduced"
    scan = _scan_target(investigation)
    when = occasion_of(capture)
    return Report(
        verdict=verdict,
        ended=ending.kind,
        summary=fault_headline(study, cause, ending)
        if study
        else headline(ending, comparison, gaps, suspects, born),
        when=when,
        fault=with_code(_fault(study), capture) if study else _what_is_known(investigation),
        samples=samples or [],
        cause=cause,
        suspects=[with_code(suspect, capture) for suspect in suspects.likeliest_first],
        unusual=comparison.leads,
        comparison=None if study else describe_comparison(comparison, ending, gaps),
        nan_origin=born,
        checked=_checked(verdicts),
        not_checked=gaps,
        warnings=find_warnings(investigation),
        notes=[*suspects.facts, *find_notes(investigation)],
        ended_detail=ending.detail,
        log=_log(investigation),
        weights=_weights(investigation),
        world_size=capture.world_size,
        attempt=capture.attempt,
        attempts=capture.attempts,
        ranks=_ranks(investigation),
        batches=[_batch(verdict, study.finding if study else None) for verdict in verdicts],
        self_check=self_check(verdicts),
        scan_command=_scan_command(capture, *scan) if scan else None,
        scan_code=_scan_code(capture) if scan and when.cell else None,
        internal_errors=find_own_errors(investigation) or None,
    )


def _kernel_suspects(investigation: Investigation) -> list[Suspect] | None:
    ending = investigation.ending
    if ending.kind != "illegal-access":
        return None
    leads = investigation.comparison.leads
    return investigation.attempt(
        lambda: find_kernel_suspects(investigation.verdicts, ending, leads)
    )


def _scan_target(investigation: Investigation) -> tuple[int, Sequence[SampleRef]] | None:
    """Return the rank and the samples whose like a scan can find, if it can."""
    if study := investigation.study:
        return None if study.why_not_scannable() else (study.fault.batch.rank, study.trace.samples)
    if investigation.long_rows is None:
        return None
    largest = investigation.comparison.leads[0]
    return largest.rank, largest.samples


def _scan_command(capture: Capture, rank: int, samples: Sequence[SampleRef]) -> str:
    holder = capture.rank(rank).folder
    directory = next(
        (path for path in capture.paths if holder.is_relative_to(path.resolve())), capture.paths[0]
    )
    data = list(dict.fromkeys(sample.data_path for sample in samples if sample.data_path))
    words = [as_argument(path) for path in (directory, *data)]
    attempt = (
        ["--attempt", str(capture.attempt)]
        if capture.attempts > 1 and len(capture.paths) == 1
        else []
    )
    return shlex.join(["replay", "scan", *words, *([] if data else ["YOUR_DATA"]), *attempt])


def _scan_code(capture: Capture) -> str:
    folders = [
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        for path in capture.paths
    ]
    arguments = json.dumps(folders if folders[1:] else folders[0], ensure_ascii=False)
    if capture.attempts > 1:
        arguments += f", attempt={capture.attempt}"
    return f"crash = replay.load({arguments})\ncrash.scan(loader)"


def _checked(verdicts: list[BatchVerdict]) -> list[CheckedOp]:
    counts: Counter[tuple[str, Evidence]] = Counter()
    for verdict in verdicts:
        counts.update(verdict.counts())
    return [CheckedOp(op, evidence, count) for (op, evidence), count in sorted(counts.items())]


def _fault(study: FaultStudy) -> FaultReport:
    fault, finding, source, tokenizer = (
        study.fault,
        study.finding,
        study.trace.source,
        study.tokenizer,
    )
    token = tokenizer.token(finding.value) if tokenizer and study.is_vocabulary else None
    first_cell = source.first if source and len(source.cells) else None
    # A job that is a library's command has no line of the user's.
    library_line = None if fault.source else next(iter(study.derivation.lines), None)
    return FaultReport(
        rank=fault.batch.rank,
        step=fault.batch.step,
        global_step=fault.record.global_step,
        phase=fault.record.phase,
        module=finding.module,
        model=None if finding.module is None else study.model.class_name(""),
        op=finding.op,
        value=finding.value,
        bound=finding.bound,
        position=finding.position,
        token=token,
        source=library_line.source if library_line else fault.source,
        source_text=library_line.text if library_line else None,
        token_role=tokenizer.role(study.index) if tokenizer and token is not None else None,
        input=first_cell,
        count=finding.count,
        size=math.prod(finding.shape),
        allowed=finding.allowed.describe(),
        all_masked=are_all_masked(study),
        description=describe_fault(study, finding),
        evidence="recorded" if fault.recorded else "replay",
        resumed_from=fault.record.resumed_from,
        path=None if finding.module is None else study.model.path_to(finding.module),
    )


def _asserted_rank(investigation: Investigation) -> Rank | None:
    asserted = investigation.ending.asserted
    return next(
        (
            rank
            for rank in investigation.capture.ranks
            if rank.number in asserted[:1] and rank.batches
        ),
        None,
    )


def _what_is_known(investigation: Investigation) -> FaultReport:
    ending = investigation.ending
    rank = _asserted_rank(investigation)
    if rank is None:
        return FaultReport(
            rank=next(iter(ending.struck), None) if ending.kind != "exception" else None
        )
    last = rank.batches[-1]
    return FaultReport(
        rank=rank.number, step=last.step, global_step=last.global_step, phase=last.phase
    )


def _log(investigation: Investigation) -> LogReport | None:
    log, fault = investigation.ending.log, investigation.fault
    if log is None or not log.is_device_assert:
        return None
    agrees = fault.finding.op in log.ops if fault and log.ops else None
    return LogReport(log.kernel, log.ops, agrees, log.traceback_misleading)


def _weights(investigation: Investigation) -> WeightsReport:
    rank = _asserted_rank(investigation) or next(
        rank for rank in investigation.capture.ranks if rank.batches
    )
    health = (
        investigation.study.weights
        if investigation.study
        else weight_health(rank, rank.batches[-1])
    )
    return replace(health, checkpoint=investigation.checkpoint)


def _ranks(investigation: Investigation) -> list[RankReport]:
    capture = investigation.capture
    worst: dict[int, BatchStatus] = {}
    for verdict in investigation.verdicts:
        worst[verdict.batch.rank] = max(
            worst.get(verdict.batch.rank, "clean"), verdict.status, key=_BEST_FIRST.index
        )
    culprits = {
        *investigation.ending.asserted,
        *(fault.batch.rank for fault in investigation.faults),
    }
    health = {gpu.uuid: gpu for job in capture.jobs for gpu in job.gpus if gpu.uuid}
    reports = [RankReport(rank=number, role="missing") for number in missing_ranks(capture)]
    for rank in capture.ranks:
        if rank.batches:
            report = RankReport(
                rank=rank.number,
                host=rank.info.host,
                gpu=_gpu(rank, health),
                last_step=rank.batches[-1].step,
                exception=rank.exception.headline if rank.exception else None,
                lost_a_peer=lost_a_peer(rank.exception),
                stood=where_it_stood(rank, investigation.ending)
                if investigation.ending.is_a_hang
                else None,
                role=_rank_role(rank.number, worst[rank.number], culprits),
            )
            reports.append(report)
    return sorted(reports, key=lambda report: report.rank)


def _rank_role(number: int, worst: BatchStatus, culprits: set[int]) -> RankRole:
    if worst == "fails":
        return "faulty"
    if number in culprits:
        return "asserted"
    return "bystander" if worst == "clean" and culprits else worst


def _gpu(rank: Rank, health: dict[str, GpuHealth]) -> GpuReport | None:
    gpu = rank.info.gpu
    if gpu is None:
        return None
    seen = health.get(gpu.uuid or "", GpuHealth())
    driver = seen.driver or gpu.driver
    return GpuReport(
        gpu.index, gpu.name, gpu.uuid, driver, seen.new_ecc_errors, seen.row_remap_failed, seen.xids
    )


def _batch(verdict: BatchVerdict, plotted: Finding | None) -> BatchReport:
    batch = verdict.batch
    report = BatchReport(batch.rank, batch.step, batch.phase, verdict.status)
    extremes = verdict.extremes(plotted.site) if plotted else None
    if extremes is None or plotted is None:
        return report
    number = float if plotted.kind == "probability" or not extremes.are_finite else int
    return replace(report, min=number(extremes.lowest), max=number(extremes.highest))
