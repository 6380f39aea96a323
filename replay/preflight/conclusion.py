"""Join the ranks' findings into one report, and diagnose the first crash that they foresee."""

from __future__ import annotations

import os
import shlex
import shutil
from dataclasses import fields, replace
from pathlib import Path

from ..analysis.causes.study import FaultStudy
from ..analysis.diagnose import diagnose
from ..analysis.facts.scanned import Scanned
from ..analysis.investigation import Investigation
from ..results.diagnosis import Report, SampleRef
from ..shadow.client import ShadowClient
from ..store.capture import open_capture
from ..text import number_ranges
from .findings import (
    CRASH_FOLDER,
    WATCH_THE_RUN,
    FaultCount,
    LoaderCount,
    Offender,
    PreflightReport,
    RankFindings,
    Unchecked,
    Verdict,
    unnumbered,
)

_LATER_EPOCHS = Unchecked(
    "later epochs, which batch the samples anew, were not read", WATCH_THE_RUN, blocks_clean=False
)
_LATER_IN_A_JOB = Unchecked(
    "later epochs, loaders that the job makes later, and code that only later steps run were not reached",
    "give such a loader to `replay.preflight(model, loader)`, or " + WATCH_THE_RUN,
    blocks_clean=False,
)


def conclude(
    run_dir: Path,
    ranks: list[RankFindings],
    unchecked: list[Unchecked],
    client: ShadowClient,
    is_a_job: bool = True,
) -> PreflightReport:
    """``run_dir`` then holds the capture of the first crash, or else that of the job's first steps."""
    if not any(note.ends_the_job for note in unchecked):
        unchecked = [*unchecked, *_coverage(ranks)]
    unchecked = [*unchecked, *(note for rank in ranks for note in rank.unchecked)]
    scan_command = _scan_command(run_dir, ranks)
    if scan_command:
        what = (
            "the job's batches do not come from a DataLoader, so only its first steps were checked"
        )
        unchecked.append(
            Unchecked(what, f"test its data files against their capture with `{scan_command}`")
        )
    samples = _distinct([offender for rank in ranks for offender in rank.offenders()])
    loaders, faults = _joined_loaders(ranks), _joined_faults(ranks)
    earliest = min((rank for rank in ranks if rank.first), key=_when, default=None)
    first = _diagnose(run_dir, earliest, faults, client) if earliest else None
    if first and first.verdict == "reproduced":
        samples = _with_samples_of(first, samples, loaders)
    elif earliest:
        what = "a batch fails its checks, but a replay of its step does not confirm that"
        unchecked.insert(0, Unchecked(what, "run the job under `replay capture --guard`"))
        first = None
    if loaders:
        unchecked.append(_LATER_IN_A_JOB if is_a_job else _LATER_EPOCHS)
    unchecked = sorted(dict.fromkeys(unchecked), key=lambda note: not note.blocks_clean)
    verdict: Verdict = "clean"
    if first:
        verdict = "will-assert"
    elif (
        faults
        or not loaders
        or not all(count.complete for count in loaders)
        or any(note.blocks_clean for note in unchecked)
    ):
        verdict = "inconclusive"
    return PreflightReport(
        verdict=verdict,
        summary=_summary(verdict, first, loaders, unchecked),
        first=first,
        samples=samples,
        faults=faults,
        loaders=loaders,
        checked=sorted({op for rank in ranks for op in rank.ops}),
        not_checked=unchecked,
        world_size=max((rank.world_size for rank in ranks), default=1),
        scan_command=scan_command,
    )


def _when(rank: RankFindings) -> tuple[int, int, int]:
    """The rank that read a batch knows its samples, where another was only sent it."""
    return (
        (rank.first.step, rank.first.rank, rank.rank) if rank.first else (0, rank.rank, rank.rank)
    )


def _scan_command(run_dir: Path, ranks: list[RankFindings]) -> str | None:
    """For a job whose data no loader leads to. DATA stands for files that it was not seen to read."""
    without = [rank for rank in ranks if rank.has_no_loader]
    if any(
        rank.loaders for rank in ranks
    ):  # a process that ran to its end was then only one stage of the launch
        without = [rank for rank in without if rank.state != "exited"]
    if not without or not any(run_dir.glob("rank-*/model-*")):
        return None
    data = [os.path.relpath(path) for path in without[0].data_files] or ["DATA"]
    paths = [os.path.relpath(run_dir), *data]
    return shlex.join(
        ["replay", "scan", *(os.path.join(os.curdir, p) if p.startswith("-") else p for p in paths)]
    )


def _coverage(ranks: list[RankFindings]) -> list[Unchecked]:
    notes = []
    world_size = max((rank.world_size for rank in ranks), default=0)
    if missing := sorted(set(range(world_size)) - {rank.rank for rank in ranks}):
        what = f"nothing is known of {_ranks(missing)}"
        notes.append(
            Unchecked(
                what, "read the other nodes' reports, or give --dir a folder that all nodes share"
            )
        )
    cancelled = {rank.rank for rank in ranks if rank.state == "cancelled"}
    running = {rank.rank for rank in ranks if rank.state == "running"} - cancelled
    if unfinished := sorted(running | {rank.rank for rank in ranks if rank.state == "checking"}):
        what = f"{_ranks(unfinished)} ended before the preflight did"
        notes.append(Unchecked(what, "see the job's own output for the reason"))
    return notes


def _ranks(numbers: list[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {number_ranges(numbers)}"


def _diagnose(
    run_dir: Path, rank: RankFindings, faults: list[FaultCount], client: ShadowClient
) -> Report:
    """The ranks' real steps are not those before the crash, so the capture holds the failing rank alone."""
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
    """A fix must fit the largest value in the data, and not only the first."""
    if study is None or study.finding.kind != "index":
        return None
    site = study.op, unnumbered(study.finding.module)
    alike = [fault for fault in faults if (fault.op, unnumbered(fault.module)) == site]
    if len(alike) != 1 or alike[0].highest <= max(study.finding.max, study.finding.high):
        return None
    highest, length = int(alike[0].highest), study.trace.length
    if length and length.actual:
        return Scanned(
            length.actual + highest - int(study.finding.max), highest + 1, is_length=True
        )
    return Scanned(highest, highest + 1)


def _identity(sample: Offender) -> tuple[object, ...]:
    """A sampler that pads its shards gives one sample to two ranks."""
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
    """A fault that took real weights to find was stopped by the guard, and only the diagnosis names its samples."""
    fault = first.fault
    in_step = [
        sample for sample in samples if (sample.rank, sample.step) == (fault.rank, fault.step)
    ]
    named = {sample.batch_row for sample in in_step}
    alike = [count.name for count in loaders if count.phase == fault.phase]
    loader = next(
        iter([*(sample.loader for sample in in_step), *alike, *(count.name for count in loaders)]),
        "",
    )
    added = [
        Offender(
            **{field.name: getattr(sample, field.name) for field in fields(SampleRef)},
            loader=loader,
            rank=fault.rank or 0,
            step=fault.step,
            phase=fault.phase,
            op=fault.op or "",
            module=fault.module,
        )
        for sample in first.samples
        if sample.batch_row not in named
    ]
    return _distinct([*added, *samples])


def _joined_loaders(ranks: list[RankFindings]) -> list[LoaderCount]:
    joined: dict[str, LoaderCount] = {}
    for count in (count for rank in ranks for count in rank.loaders):
        known = joined.get(count.name)
        if known is None:
            joined[count.name] = replace(count)
            continue
        known.samples = (
            None
            if known.samples is None or count.samples is None
            else known.samples + count.samples
        )
        known.total = (
            None if known.total is None or count.total is None else known.total + count.total
        )
        known.batches += count.batches
        known.ran += count.ran
        known.failing += count.failing
        known.complete &= count.complete
    return list(joined.values())


def _joined_faults(ranks: list[RankFindings]) -> list[FaultCount]:
    joined: dict[tuple[object, ...], FaultCount] = {}
    for fault in (fault for rank in sorted(ranks, key=_when) for fault in rank.faults):
        known = joined.get((fault.op, fault.module, fault.source))
        if known is None:
            joined[fault.op, fault.module, fault.source] = replace(fault)
            continue
        known.lowest, known.highest = (
            min(known.lowest, fault.lowest),
            max(known.highest, fault.highest),
        )
        known.batches += fault.batches
        known.unattributed += fault.unattributed
    return list(joined.values())


def _summary(
    verdict: Verdict, first: Report | None, loaders: list[LoaderCount], unchecked: list[Unchecked]
) -> str:
    if first:
        return first.summary
    if verdict == "clean":
        named = [
            f"{count.name} ({count.batches:,} {'batch' if count.batches == 1 else 'batches'})"
            for count in loaders
        ]
        listed = " or ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
        return f"no batch breaks a CUDA rule in one epoch of {listed}"
    default = (
        "a loader was not read to its end"
        if loaders
        else "no loader was seen to feed a model to its end"
    )
    return next((note.what for note in unchecked if note.blocks_clean), default)
