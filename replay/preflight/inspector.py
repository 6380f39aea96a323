"""Put a loader's batches to their programs, and note what passed, failed and stayed open."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..record.sources import Sources
from ..results.finding import Finding
from ..results.preflight import FaultCount, LoaderCount, Offender, PreflightGap
from ..results.sample import SampleRef
from ..shadow.run import JobPlace
from ..store.records import FetchRecord, RankRecord
from .batches import BatchReader, LoaderBatch, draws_at_random
from .crash import CrashWriter
from .findings import CRASH_FOLDER, WATCH_THE_RUN, FirstFault, Moment, RankFindings, unnumbered
from .judge import BatchJudgement, Breach, Judge
from .offenders import OffenderFinder
from .program import Program, layout_of

# A loader without a length, or with more batches than anyone could wait for, is read only so far.
_ENDLESS = 10_000_000
_BATCHES_OF_ENDLESS = 100_000
_SECONDS_OF_A_STREAM = 600  # which may yet end
_SECONDS_OF_ENDLESS = 30
_MOST_OFFENDERS = 100_000
_CLEAN_BATCHES_KEPT = 3
_MOST_FITTED = 4
_TOO_MANY = PreflightGap(
    f"only the first {_MOST_OFFENDERS:,} offending samples of a rank are named",
    "fix those, and run the preflight again",
    blocks_clean=False,
)
UNLIKE = "gives batches unlike those that the job was seen with"
_FaultSite = tuple[str, str | None, str | None]  # op, module without layer numbers, and line


@dataclass(eq=False)
class LoaderPass:
    """One pass over one loader, and the programs that its batches may take."""

    count: LoaderCount
    moment_of: Callable[[int], Moment]  # by a batch's position
    programs: list[Program] = field(default_factory=list)
    is_limited: bool = False  # a trainer stops at the count's total, whatever the loader has left
    # The latest batches that passed, which lead up to a fault in its capture.
    recent: deque[tuple[LoaderBatch, Program]] = field(
        default_factory=lambda: deque(maxlen=_CLEAN_BATCHES_KEPT)
    )
    declined_at: str | None = None  # the line at which a batch first left every program's path


class Inspector:
    """One rank's checker of batches, which keeps its findings up to date."""

    def __init__(
        self,
        findings: RankFindings,
        info: RankRecord,
        place: JobPlace,
        sources: Sources,
        limit_name: str,
    ) -> None:
        """``limit_name`` is what the user calls the limit on batches."""
        self.findings = findings
        self.judge = Judge(place)
        self._info = info
        self._sources = sources
        self._limit_name = limit_name
        self._finder = OffenderFinder(self.judge)
        self._faults: dict[_FaultSite, FaultCount] = {}
        self._offenders = 0
        self._latest: BatchJudgement | None = None

    def batches(
        self, loader_pass: LoaderPass, reader: BatchReader, max_batches: int | None
    ) -> Generator[LoaderBatch, None, None]:
        """The batches that are left to check, which are counted as they go."""
        count = loader_pass.count
        # A stream may run on past the length that it states.
        is_open_ended = reader.is_stream and not loader_pass.is_limited
        last = None if is_open_ended else count.total
        limit, seconds = _reading_limits(count.total, is_open_ended, max_batches)
        deadline = time.monotonic() + seconds
        self.findings.planned += int(limit if count.total is None else min(limit, count.total))
        batches = iter(reader)
        while True:
            count.batches = reader.count
            count.samples = reader.samples
            if last is not None and reader.count >= last:
                break
            self.findings.save_now_and_then()
            if reader.count >= limit or time.monotonic() > deadline:
                self.findings.note(self._stopped_early(count, is_default=not max_batches))
                return
            batch = next(batches, None)
            if batch is None:
                break
            yield batch
        count.complete = True

    def _stopped_early(self, count: LoaderCount, is_default: bool) -> PreflightGap:
        left = (count.total or 0) - count.batches
        rest = f"the other {left:,}" if left > 0 else "the rest"
        why = "as it seems to have no end" if is_default else f"by {self._limit_name}"
        what = (
            f"{count.name} was stopped at {count.batches:,} batches {why}, "
            f"and {rest} went unchecked"
        )
        return PreflightGap(what, f"give a larger {self._limit_name}")

    def note_draws(self, count: LoaderCount, loader: Any, reader: BatchReader) -> None:
        if draws_at_random(loader, reader):
            what = (
                f"{count.name} draws at random as it makes a batch, as in augmentation, "
                "and one draw was checked"
            )
            self.findings.note(PreflightGap(what, WATCH_THE_RUN, blocks_clean=False))

    def _judgements(
        self, loader_pass: LoaderPass, batch: LoaderBatch
    ) -> list[tuple[Program, BatchJudgement]]:
        """The judgement of each program whose path this batch takes."""
        layout = layout_of(batch.leaves)
        accepted = []
        for program in loader_pass.programs:
            if program.layout != layout or not program.takes(batch.leaves):
                continue
            judgement = self.judge.judge(program, batch.leaves)
            if judgement.declined_by is None:
                accepted.append((program, judgement))
            elif judgement.declined_by.caller and not loader_pass.declined_at:
                loader_pass.declined_at = judgement.declined_by.caller.source
        if len(accepted) < 2:
            return accepted
        # A program without a model call is that of a batch which the loop skips.
        return [pair for pair in accepted if pair[0].callees] or accepted

    def decide(self, loader_pass: LoaderPass, batch: LoaderBatch) -> bool:
        """Judge and count a batch. False if the loop treats it unlike any that it was seen with."""
        accepted = self._judgements(loader_pass, batch)
        if not accepted:
            return False
        for _, judgement in accepted:
            if judgement is not self._latest:  # a tape gives the same one for batch after batch
                self._latest = judgement
                self.findings.ops = sorted(judgement.ops.union(self.findings.ops))
                self.findings.note(*judgement.gaps)
        failing = [(program, judgement) for program, judgement in accepted if judgement.breaches]
        if not failing:
            loader_pass.recent.append((batch, accepted[0][0]))
            return True
        program, judgement = failing[0]
        if len(failing) == len(accepted):
            self._fail(loader_pass, batch, program, judgement.breaches)
        else:
            site = judgement.breaches[0].finding.site.describe()
            what = f"the {site} fails on some batches, and the loop runs it in some steps only"
            self.findings.note(PreflightGap(what, WATCH_THE_RUN))
        return True

    def objection(self, loader_pass: LoaderPass, batch: LoaderBatch) -> str | None:
        """Why this batch would not pass, for a loader that the job was not seen with.

        No fault is counted.
        """
        accepted = self._judgements(loader_pass, batch)
        layout = layout_of(batch.leaves)
        programs = loader_pass.programs
        if not accepted and all(program.layout != layout for program in programs):
            fitted = [program.fitted_to(layout) for program in programs[:_MOST_FITTED]]
            loader_pass.programs = [*programs, *filter(None, fitted)]
            accepted = self._judgements(loader_pass, batch)
        if not accepted:
            return UNLIKE
        program, judgement = accepted[0]
        self.findings.note(*judgement.gaps)
        if not judgement.breaches:
            return None
        samples = self._finder.samples(program, batch, judgement.breaches)[0]
        where = f"batch {batch.position}"
        if samples and samples[0].dataset_index is not None:
            where = f"dataset row {samples[0].dataset_index}"
        fault = judgement.breaches[0].finding.describe()
        return f"was checked as if the job trained on it, and {where} would fail: {fault}"

    def _fail(
        self,
        loader_pass: LoaderPass,
        batch: LoaderBatch,
        program: Program,
        breaches: tuple[Breach, ...],
    ) -> None:
        """Count a failing batch, name its samples, and write its capture if it is the earliest."""
        loader_pass.count.failing += 1
        when = loader_pass.moment_of(batch.position)
        if self._offenders < _MOST_OFFENDERS:
            culprits = self._finder.samples(program, batch, breaches)
        else:
            culprits = [[] for _ in breaches]
            self.findings.note(_TOO_MANY)
        self._count_faults(breaches, culprits)

        offenders: dict[SampleRef, Offender] = {}
        for breach, samples in zip(breaches, culprits):
            for sample in samples:
                offender = Offender(
                    **vars(sample),
                    loader=loader_pass.count.name,
                    rank=self._rank_of(when, batch, sample),
                    step=when.step,
                    phase=when.phase,
                    op=breach.finding.op,
                    module=breach.finding.module,
                )
                offenders.setdefault(sample, offender)
        self._offenders += len(offenders)
        self.findings.add_offenders(list(offenders.values()))

        rank = self._rank_of(when, batch, next(iter(offenders), None))
        first = self.findings.first
        if first is None or (when.step, rank) < (first.step, first.rank):
            first = FirstFault(when.step, when.global_step, rank)
            self._write_crash(loader_pass, batch, program, first)

    def _rank_of(self, when: Moment, batch: LoaderBatch, sample: SampleRef | None) -> int:
        """The rank that trains on a sample of a batch which this one has read."""
        if when.splits > 1 and sample and sample.batch_row is not None and batch.provenance.size:
            return sample.batch_row * when.splits // batch.provenance.size
        return self.findings.rank if when.rank is None else when.rank

    def _count_faults(self, breaches: tuple[Breach, ...], culprits: list[list[SampleRef]]) -> None:
        """Count the batch once at each site where it fails."""
        sites = [self._site_of(breach.finding) for breach in breaches]
        attributed = {site for site, samples in zip(sites, culprits) if samples}
        for site in set(sites):
            self._faults[site].batches += 1
            if site not in attributed:
                self._faults[site].unattributed += 1

    def _site_of(self, finding: Finding) -> _FaultSite:
        """The key of this finding's count, which then covers its values.

        A layer that repeats is one line of code, and so one fault.
        """
        # In a model, the stack is not the job's.
        source = finding.source if finding.module is None else None
        site = finding.op, unnumbered(finding.module), source
        if site not in self._faults:
            self._faults[site] = FaultCount(
                finding.op,
                finding.module,
                source,
                finding.describe_value(),
                finding.allowed.describe(),
                *finding.extremes,
            )
            self.findings.faults.append(self._faults[site])
        self._faults[site].widen(*finding.extremes)
        return site

    def _write_crash(
        self, loader_pass: LoaderPass, batch: LoaderBatch, program: Program, first: FirstFault
    ) -> None:
        """Write the capture of this batch, after those that this rank would run just before it."""
        steps = [(batch, program)]
        position = batch.position
        for earlier, its_program in reversed(loader_pass.recent):
            is_just_before = earlier.position == position - 1
            if is_just_before and loader_pass.moment_of(position - 1).rank is None:
                position -= 1
                # It is too late to find its samples.
                steps.insert(0, (LoaderBatch(position, earlier.value, FetchRecord), its_program))
        self.findings.first = None  # a kill from here on must not leave half a capture behind it
        self.findings.save()
        info = replace(self._info, rank=first.rank)
        writer = CrashWriter(Path(self.findings.folder, CRASH_FOLDER), info, self._sources.record())
        for each, its_program in steps:
            run = self.judge.run_program(its_program, each.leaves)
            writer.add(each, run, loader_pass.moment_of(each.position))
        self.findings.first = first
        self.findings.save()


def _reading_limits(
    total: int | None, is_open_ended: bool, max_batches: int | None
) -> tuple[float, float]:
    """After how many batches, and how many seconds, a loader is given up."""
    if max_batches:
        return max_batches, math.inf
    if total is None:
        return _BATCHES_OF_ENDLESS, _SECONDS_OF_A_STREAM
    if total > _ENDLESS:
        return _BATCHES_OF_ENDLESS, _SECONDS_OF_ENDLESS
    if is_open_ended and total:
        return total + _BATCHES_OF_ENDLESS, math.inf
    return math.inf, math.inf


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Leave inference mode, since a job may be cancelled in the middle of an evaluation."""
    with torch.inference_mode(False), torch.no_grad():
        yield
