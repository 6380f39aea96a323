"""Join the ranks' findings into one report, and diagnose the first crash that they foresee."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from ..analysis.causes.study import FaultStudy
from ..analysis.diagnose import diagnose
from ..analysis.facts.scanned import Scanned
from ..analysis.investigation import Investigation
from ..results.diagnosis import Report
from ..results.preflight import (
    FaultCount,
    LoaderCount,
    Offender,
    PreflightGap,
    PreflightReport,
    PreflightVerdict,
    counted_batches,
)
from ..results.sample import SampleRef
from ..shadow.client import ReplayClient
from ..store.capture import open_capture
from ..text import as_argument, number_ranges
from .findings import CRASH_FOLDER, WATCH_THE_RUN, RankFindings, sum_if_known, unnumbered

_LATER_EPOCHS = PreflightGap(
    "later epochs, which batch the samples anew, were not read", WATCH_THE_RUN, blocks_clean=False
)
_LATER_IN_A_JOB = PreflightGap(
    "later epochs, loaders that the job makes later, "
    "and code that only later steps run were not reached",
    "give such a loader to `replay.preflight(model, loader)`, or " + WATCH_THE_RUN,
    blocks_clean=False,
)
_NOT_CONFIRMED = PreflightGap(
    "a batch fails its checks, but a replay of its step does not confirm that",
    "run the job under `replay capture --guard`",
)


def conclude(
    run_dir: Path,
    ranks: list[RankFindings],
    ending: list[PreflightGap],
    client: ReplayClient,
    is_a_job: bool = True,
) -> PreflightReport:
    """Return the report. ``ending`` is what was amiss with how the checks ended.

    ``run_dir`` then holds the capture of the first crash, or else that of the job's first steps.
    """
    gaps = list(ending)
    if not any(gap.ends_the_job for gap in ending):
        gaps += _unfinished_ranks(ranks)
    gaps += [gap for rank in ranks for gap in rank.gaps]
    scan_command = _scan_command(run_dir, ranks)
    if scan_command:
        what = (
            "the job's batches do not come from a DataLoader, so only its first steps were checked"
        )
        remedy = f"test its data files against their capture with `{scan_command}`"
        gaps.append(PreflightGap(what, remedy))

    samples = _distinct([offender for rank in ranks for offender in rank.offenders()])
    loaders = _joined_loaders(ranks)
    faults = _joined_faults(ranks)
    first = None
    if failing := [rank for rank in ranks if rank.first]:
        diagnosis = _diagnose(run_dir, min(failing, key=_first_fault_order), faults, client)
        if diagnosis.verdict == "reproduced":
            first = diagnosis
            samples = _with_samples_of(first, samples, loaders)
        else:
            gaps.insert(0, _NOT_CONFIRMED)

    if loaders:
        gaps.append(_LATER_IN_A_JOB if is_a_job else _LATER_EPOCHS)
    gaps = sorted(dict.fromkeys(gaps), key=lambda gap: not gap.blocks_clean)
    verdict, summary = _verdict(first, faults, loaders, gaps)
    return PreflightReport(
        verdict=verdict,
        summary=summary,
        first=first,
        samples=samples,
        faults=faults,
        loaders=loaders,
        checked=sorted({op for rank in ranks for op in rank.ops}),
        not_checked=gaps,
        world_size=max((rank.world_size for rank in ranks), default=1),
        scan_command=scan_command,
    )


def _verdict(
    first: Report | None,
    faults: list[FaultCount],
    loaders: list[LoaderCount],
    gaps: list[PreflightGap],
) -> tuple[PreflightVerdict, str]:
    """The verdict, and its reason in a line."""
    if first:
        return "will-assert", first.summary
    for gap in gaps:
        if gap.blocks_clean:
            return "inconclusive", gap.what
    if not loaders:
        return "inconclusive", "no loader was seen to feed a model to its end"
    if faults or not all(count.complete for count in loaders):
        return "inconclusive", "a loader was not read to its end"
    *others, listed = [f"{count.name} ({counted_batches(count.batches)})" for count in loaders]
    if others:
        listed = f"{', '.join(others)} or {listed}"
    return "clean", f"no batch breaks a CUDA rule in one epoch of {listed}"


def _first_fault_order(rank: RankFindings) -> tuple[int, int, int]:
    """The earliest fault sorts first, and the rank that read its batch before one that was sent it.

    Only the reader knows the batch's samples.
    """
    if rank.first is None:
        return 0, rank.rank, rank.rank
    return rank.first.step, rank.first.rank, rank.rank


def _scan_command(run_dir: Path, ranks: list[RankFindings]) -> str | None:
    """The command that tests the data of a job without a loader.

    DATA stands for files that it was not seen to read.
    """
    without = [rank for rank in ranks if rank.has_no_loader]
    if any(rank.loaders for rank in ranks):
        # A process that ran to its end was then only one stage of the launch.
        without = [rank for rank in without if rank.state != "exited"]
    if not without or not any(run_dir.glob("rank-*/model-*")):
        return None
    data = [os.path.relpath(path) for path in without[0].data_files] or ["DATA"]
    return shlex.join(["replay", "scan", *map(as_argument, [os.path.relpath(run_dir), *data])])


def _unfinished_ranks(ranks: list[RankFindings]) -> Iterator[PreflightGap]:
    def in_state(state: str) -> set[int]:
        return {rank.rank for rank in ranks if rank.state == state}

    world_size = max((rank.world_size for rank in ranks), default=0)
    if missing := set(range(world_size)) - {rank.rank for rank in ranks}:
        yield PreflightGap(
            f"nothing is known of {_ranks(missing)}",
            "read the other nodes' reports, or give --dir a folder that all nodes share",
        )
    # A cancelled rank may have a helper process, which has its number and never finishes.
    if unfinished := (in_state("running") - in_state("cancelled")) | in_state("checking"):
        yield PreflightGap(
            f"{_ranks(unfinished)} ended before the preflight did",
            "see the job's own output for the reason",
        )


def _ranks(numbers: set[int]) -> str:
    noun = "rank" if len(numbers) == 1 else "ranks"
    return f"{noun} {number_ranges(list(numbers))}"


def _diagnose(
    run_dir: Path, rank: RankFindings, faults: list[FaultCount], client: ReplayClient
) -> Report:
    """Diagnose this rank's first fault.

    The ranks' real steps are not those before the crash, so the capture holds this rank alone.
    """
    assert rank.first is not None
    for folder in run_dir.glob("rank-*"):
        shutil.rmtree(folder)
    Path(rank.folder, CRASH_FOLDER).rename(run_dir / f"rank-{rank.first.rank:05d}-0")
    investigation = Investigation(open_capture([run_dir]), trust=True, client=client)
    report = diagnose(investigation, scanned=_needed_by_all(investigation.study, faults))
    return replace(
        report,
        ended="assert",
        ended_detail=None,
        fault=replace(report.fault, step=rank.first.step, global_step=rank.first.global_step),
        ranks=[each for each in report.ranks if each.role != "missing"],
        not_checked=[gap for gap in report.not_checked if gap.kind != "missing"],
        scan_command=None,  # the preflight has listed them all
    )


def _needed_by_all(study: FaultStudy | None, faults: list[FaultCount]) -> Scanned | None:
    """The size that all the data needs, if that is more than the first fault shows."""
    if study is None or study.finding.kind != "index":
        return None
    finding = study.finding
    site = study.op, unnumbered(finding.module)
    alike = [fault for fault in faults if (fault.op, unnumbered(fault.module)) == site]
    if len(alike) != 1 or alike[0].highest <= max(finding.max, finding.high):
        return None
    highest = int(alike[0].highest)
    length = study.trace.length
    if length and length.actual:
        longest = length.actual + highest - int(finding.max)
        return Scanned(longest, highest + 1, is_length=True)
    return Scanned(highest, highest + 1)


def _identity(sample: Offender) -> tuple[object, ...]:
    """What tells samples apart. A sampler that pads its shards gives one sample to two ranks."""
    if sample.dataset_index is not None:
        return sample.loader, sample.dataset_index
    return sample.loader, sample.rank, sample.step, sample.batch_row


def _distinct(samples: list[Offender]) -> list[Offender]:
    firsts: dict[tuple[object, ...], Offender] = {}
    for sample in sorted(samples, key=lambda sample: (sample.step or 0, sample.rank)):
        firsts.setdefault(_identity(sample), sample)
    return list(firsts.values())


def _with_samples_of(
    first: Report, samples: list[Offender], loaders: list[LoaderCount]
) -> list[Offender]:
    """``samples``, and those that only the diagnosis names.

    It alone does so for a fault that took real weights to find, which the guard stopped.
    """
    fault = first.fault
    in_step = [each for each in samples if (each.rank, each.step) == (fault.rank, fault.step)]
    named = {sample.batch_row for sample in in_step}
    likely_loaders = [
        *(sample.loader for sample in in_step),
        *(count.name for count in loaders if count.phase == fault.phase),
        *(count.name for count in loaders),
        "",
    ]
    added = [
        Offender(
            **{field.name: getattr(sample, field.name) for field in fields(SampleRef)},
            loader=likely_loaders[0],
            rank=fault.rank or 0,
            step=fault.step,
            phase=fault.phase,
            op=fault.op or "",
            module=fault.module,
        )
        for sample in first.samples
        if sample.batch_row not in named
    ]
    return _distinct(added + samples)


def _joined_loaders(ranks: list[RankFindings]) -> list[LoaderCount]:
    joined: dict[str, LoaderCount] = {}
    for rank in ranks:
        for count in rank.loaders:
            known = joined.get(count.name)
            if known is None:
                joined[count.name] = replace(count)
                continue
            known.samples = sum_if_known(known.samples, count.samples)
            known.total = sum_if_known(known.total, count.total)
            known.batches += count.batches
            known.ran += count.ran
            known.failing += count.failing
            known.complete &= count.complete
    return list(joined.values())


def _joined_faults(ranks: list[RankFindings]) -> list[FaultCount]:
    joined: dict[tuple[object, ...], FaultCount] = {}
    for rank in sorted(ranks, key=_first_fault_order):
        for fault in rank.faults:
            site = fault.op, fault.module, fault.source
            known = joined.setdefault(site, replace(fault, batches=0, unattributed=0))
            known.widen(fault.lowest, fault.highest)
            known.batches += fault.batches
            known.unattributed += fault.unattributed
    return list(joined.values())
