"""Assemble the report from the parts of an investigation."""

from __future__ import annotations

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..results.diagnosis import (
    BatchReport,
    BatchStatus,
    CheckedOp,
    FaultReport,
    GpuReport,
    LogReport,
    RankReport,
    RankRole,
    Report,
    Suspect,
    Verdict,
    WeightsReport,
)
from ..results.finding import Gap
from ..results.sample import SampleRef
from ..store.capture import Capture, occasion_of
from ..store.rank import Rank
from ..store.records import GpuHealth
from ..text import as_argument
from .causes.study import FaultStudy
from .facts.ending import lost_a_peer
from .facts.fingerprint import weight_health
from .facts.scanned import Scanned
from .investigation import Investigation
from .naming import describe_samples, report_cause, report_fault, with_code
from .nan.advice import report_origin
from .nan.origin import explains
from .remarks import (
    describe_comparison,
    fault_headline,
    find_notes,
    find_own_errors,
    find_warnings,
    headline_without_fault,
)
from .survey.coverage import find_gaps, missing_ranks
from .survey.self_check import self_check
from .survey.verdicts import BatchVerdict, at_batch, check_counts
from .suspects import find_suspects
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
    """Return the report.

    Where the way in which the job died leaves a replay nothing to find, none is run.
    """
    is_replayed = always_replay or investigation.needs_replay
    if not is_replayed:
        investigation = investigation.without_replay()
    attempt = investigation.attempt
    capture = investigation.capture
    verdicts = investigation.verdicts
    ending = investigation.ending
    study = investigation.study
    gaps = find_gaps(capture, ending, verdicts)
    if not is_replayed:
        gaps = [gap for gap in gaps if gap.kind != "time"] + [_NOT_REPLAYED]
    origin = investigation.nan_origin
    born = attempt(report_origin, origin) if origin else None
    cause = None
    samples = None
    suspects: list[Suspect] = []
    notes: list[str] = []
    verdict: Verdict = "reproduced"
    if study:
        blamed = origin if origin and explains(origin, study) else None
        cause = attempt(report_cause, study, scanned, blamed)
        samples = attempt(describe_samples, study, show_text)
        if born and blamed and blamed.has_evidence:  # a NaN spreads to innocent rows
            samples = born.samples if blamed.batch is study.fault.batch else []
        fault = report_fault(study)
        summary = fault_headline(study, cause, ending)
    else:
        suspects, notes = find_suspects(investigation)
        if ending.kind == "illegal-access":
            leads = investigation.comparison.leads
            if kernels := attempt(find_kernel_suspects, verdicts, ending, leads):
                suspects = kernels + suspects
                gaps.insert(0, CUSTOM_KERNEL)
        verdict = "inconclusive" if gaps else "not-reproduced"
        fault = _what_is_known(investigation)
        summary = headline_without_fault(investigation, gaps, suspects, born)
    scan_command = _scan_command(investigation)
    when = occasion_of(capture)
    counts = sorted(check_counts(verdicts).items())
    return Report(
        verdict=verdict,
        ended=ending.kind,
        summary=summary,
        when=when,
        fault=fault,
        samples=samples or [],
        cause=cause,
        suspects=[with_code(suspect, capture) for suspect in suspects],
        unusual=[] if study else investigation.comparison.leads,
        comparison=None if study else describe_comparison(investigation.comparison, ending, gaps),
        nan_origin=born,
        checked=[CheckedOp(op, evidence, count) for (op, evidence), count in counts],
        not_checked=gaps,
        warnings=find_warnings(investigation),
        notes=[*notes, *find_notes(investigation)],
        ended_detail=ending.detail,
        log=_log(investigation),
        weights=_weights(investigation),
        world_size=capture.world_size,
        attempt=capture.attempt,
        attempts=capture.attempts,
        ranks=_ranks(investigation),
        batches=[_batch(verdict, study) for verdict in verdicts],
        self_check=self_check(verdicts),
        scan_command=scan_command,
        scan_code=_scan_code(capture) if scan_command and when.cell else None,
        internal_errors=find_own_errors(investigation) or None,
    )


def _scan_command(investigation: Investigation) -> str | None:
    """Return the command that lists all samples like the blamed ones, if a scan can find them."""
    capture = investigation.capture
    study = investigation.study
    samples: Iterable[SampleRef]
    if study and not study.why_not_scannable():
        rank = study.rank
        samples = study.trace.samples
    elif not study and investigation.long_rows:
        largest = investigation.comparison.leads[0]
        rank = capture.rank(largest.rank)
        samples = largest.samples
    else:
        return None
    holders = (path for path in capture.paths if rank.folder.is_relative_to(path.resolve()))
    data = dict.fromkeys(sample.data_path for sample in samples if sample.data_path)
    paths = [next(holders, capture.paths[0]), *(data or ["YOUR_DATA"])]
    words = ["replay", "scan", *map(as_argument, paths)]
    if capture.attempts > 1 and len(capture.paths) == 1:
        words += ["--attempt", str(capture.attempt)]
    return shlex.join(words)


def _scan_code(capture: Capture) -> str:
    """Return the same scan in Python, for a crash in a notebook."""
    here = Path.cwd()
    folders = [
        str(path.relative_to(here) if path.is_relative_to(here) else path) for path in capture.paths
    ]
    arguments = json.dumps(folders if folders[1:] else folders[0], ensure_ascii=False)
    if capture.attempts > 1:
        arguments += f", attempt={capture.attempt}"
    return f"crash = replay.load({arguments})\ncrash.scan(loader)"


def _asserted_rank(investigation: Investigation) -> Rank | None:
    first = investigation.ending.asserted[:1]
    ranks = (rank for rank in investigation.capture.ranks if rank.number in first and rank.batches)
    return next(ranks, None)


def _what_is_known(investigation: Investigation) -> FaultReport:
    """Return where the job died, for a report without a fault."""
    if rank := _asserted_rank(investigation):
        return at_batch(FaultReport(), rank.batches[-1])
    ending = investigation.ending
    if ending.struck and ending.kind != "exception":
        return FaultReport(rank=ending.struck[0])
    return FaultReport()


def _log(investigation: Investigation) -> LogReport | None:
    log = investigation.ending.log
    fault = investigation.fault
    if log is None or not log.is_device_assert:
        return None
    agrees = fault.finding.op in log.ops if fault and log.ops else None
    return LogReport(log.kernel, log.ops, agrees, log.traceback_misleading)


def _weights(investigation: Investigation) -> WeightsReport:
    if investigation.study:
        health = investigation.study.weights
    else:
        capture = investigation.capture
        rank = _asserted_rank(investigation) or capture.rank(capture.batches[0].rank)
        health = weight_health(rank, rank.batches[-1])
    return replace(health, checkpoint=investigation.checkpoint)


def _ranks(investigation: Investigation) -> list[RankReport]:
    capture = investigation.capture
    ending = investigation.ending
    statuses = defaultdict(list)
    for verdict in investigation.verdicts:
        statuses[verdict.batch.rank].append(verdict.status)
    culprits = {*ending.asserted, *(fault.batch.rank for fault in investigation.faults)}
    health = {gpu.uuid: gpu for job in capture.jobs for gpu in job.gpus if gpu.uuid}
    reports = [RankReport(rank=number, role="missing") for number in missing_ranks(capture)]
    for rank in capture.ranks:
        if rank.batches:
            worst = max(statuses[rank.number], key=_BEST_FIRST.index)
            report = RankReport(
                rank=rank.number,
                host=rank.info.host,
                gpu=_gpu(rank, health),
                last_step=rank.batches[-1].step,
                exception=rank.exception.headline if rank.exception else None,
                lost_a_peer=lost_a_peer(rank.exception),
                stood=where_it_stood(rank, ending) if ending.is_a_hang else None,
                role=_rank_role(rank.number, worst, culprits),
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


def _batch(verdict: BatchVerdict, study: FaultStudy | None) -> BatchReport:
    batch = verdict.batch
    report = BatchReport(batch.rank, batch.step, batch.phase, verdict.status)
    if study and (extremes := verdict.extremes(study.site)):
        number = float if study.finding.kind == "probability" or not extremes.are_finite else int
        return replace(report, min=number(extremes.lowest), max=number(extremes.highest))
    return report
