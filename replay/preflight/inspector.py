"""Put batches to their programs, and keep one rank's account of what passed, what failed and what stayed open."""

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
from ..results.diagnosis import SampleRef
from ..results.finding import Finding
from ..shadow.run import JobPlace
from ..store.records import FetchRecord, RankRecord
from .batches import Batch, Reader, draws_at_random
from .crash import CrashWriter
from .findings import (
    CRASH_FOLDER,
    WATCH_THE_RUN,
    FaultCount,
    FirstFault,
    LoaderCount,
    Moment,
    Offender,
    RankFindings,
    Unchecked,
    unnumbered,
)
from .judge import Breach, Judge, Judgement
from .offenders import Culprits
from .program import Program, layout_of

# A loader without a length, or with more batches than anyone could wait for, is read only so far.
_ENDLESS = 10_000_000
_BATCHES_OF_ENDLESS = 100_000
_SECONDS_OF_A_STREAM = 600  # which may yet end
_SECONDS_OF_ENDLESS = 30
_MOST_OFFENDERS = 100_000
_CLEAN_BATCHES_KEPT = 3
_MOST_FITTED = 4
_TOO_MANY = Unchecked(
    f"only the first {_MOST_OFFENDERS:,} offending samples of a rank are named",
    "fix those, and run the preflight again",
    blocks_clean=False,
)


@dataclass(eq=False)
class Course:
    """One pass over one loader."""

    count: LoaderCount
    moment_of: Callable[[int], Moment]  # by a batch's position
    programs: list[Program] = field(default_factory=list)
    is_limited: bool = False  # a trainer stops at the count's total, whatever the loader has left
    recent: deque[tuple[Batch, Program]] = field(
        default_factory=lambda: deque(maxlen=_CLEAN_BATCHES_KEPT)
    )
    declined_at: str | None = None  # the line at which a batch first left every program's path


class Inspector:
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
        self._culprits = Culprits(self.judge)
        self._offenders = 0
        self._latest: Judgement | None = None

    def batches(
        self, course: Course, reader: Reader, max_batches: int | None
    ) -> Generator[Batch, None, None]:
        """The batches that are left to check, which are counted as they go."""
        count, findings = course.count, self.findings
        is_endless = count.total is None or count.total > _ENDLESS
        limit = max_batches or (_BATCHES_OF_ENDLESS if is_endless else math.inf)
        deadline = math.inf
        if is_endless and not max_batches:
            deadline = time.monotonic() + (
                _SECONDS_OF_A_STREAM if count.total is None else _SECONDS_OF_ENDLESS
            )
        if (
            reader.is_stream and count.total and not course.is_limited
        ):  # it may run on past the length that it states
            limit = min(limit, max_batches or count.total + _BATCHES_OF_ENDLESS)
        last = count.total if course.is_limited or not reader.is_stream else None
        findings.planned += int(limit if count.total is None else min(limit, count.total))
        batches = iter(reader)
        while last is None or reader.count < last:
            count.batches, count.samples = reader.count, reader.samples
            findings.save_now_and_then()
            if reader.count >= limit or time.monotonic() > deadline:
                findings.note(self._stopped_early(count, is_default=not max_batches))
                return
            batch = next(batches, None)
            if batch is None:
                break
            yield batch
        count.batches, count.samples = reader.count, reader.samples
        count.complete = True

    def _stopped_early(self, count: LoaderCount, is_default: bool) -> Unchecked:
        left = (count.total or 0) - count.batches
        rest = f"the other {left:,}" if left > 0 else "the rest"
        why = "as it seems to have no end" if is_default else f"by {self._limit_name}"
        what = f"{count.name} was stopped at {count.batches:,} batches {why}, and {rest} went unchecked"
        return Unchecked(what, f"give a larger {self._limit_name}")

    def note_draws(self, count: LoaderCount, loader: Any, reader: Reader) -> None:
        if draws_at_random(loader, reader):
            what = f"{count.name} draws at random as it makes a batch, as in augmentation, and one draw was checked"
            self.findings.note(Unchecked(what, WATCH_THE_RUN, blocks_clean=False))

    def judgements(self, course: Course, batch: Batch) -> list[tuple[Program, Judgement]]:
        """By each program whose path this batch takes."""
        layout, leaves, accepted = layout_of(batch.leaves), batch.leaves, []
        for program in course.programs:
            if program.layout != layout or not program.inputs.keys() <= leaves.keys():
                continue
            if any(leaves.get(path) != value for path, value in program.fixed.items()):
                continue
            judgement = self.judge.judge(program, leaves)
            if judgement.declined_by is None:
                accepted.append((program, judgement))
            elif judgement.declined_by.caller and not course.declined_at:
                course.declined_at = judgement.declined_by.caller.source
        # A program without a model call is that of a batch which the loop skips.
        return (
            accepted
            if len(accepted) < 2
            else [pair for pair in accepted if pair[0].callees] or accepted
        )

    def decide(self, course: Course, batch: Batch) -> bool:
        """False if the loop treats this batch unlike any that it was seen with."""
        accepted = self.judgements(course, batch)
        if not accepted:
            return False
        for _, judgement in accepted:
            if judgement is not self._latest:
                self._latest = judgement
                self.findings.ops = sorted(judgement.ops.union(self.findings.ops))
                for unchecked in judgement.unchecked:
                    self.findings.note(unchecked)
        failing = [(program, judgement) for program, judgement in accepted if judgement.breaches]
        if not failing:
            course.recent.append((batch, accepted[0][0]))
        elif len(failing) == len(accepted):
            self._fail(course, batch, failing[0][0], failing[0][1].breaches)
        else:
            site = failing[0][1].breaches[0].finding.site.describe()
            self.findings.note(
                Unchecked(
                    f"the {site} fails on some batches, and the loop runs it in some steps only",
                    WATCH_THE_RUN,
                )
            )
        return True

    def objection(self, course: Course, batch: Batch) -> str | None:
        """Why this batch would not pass, for a loader that the job was not seen with. No fault is counted."""
        accepted = self.judgements(course, batch)
        layout = layout_of(batch.leaves)
        if not accepted and all(program.layout != layout for program in course.programs):
            fitted = (program.fitted_to(layout) for program in course.programs[:_MOST_FITTED])
            course.programs = [*course.programs, *filter(None, fitted)]
            accepted = self.judgements(course, batch)
        if not accepted:
            return "gives batches unlike those that the job was seen with"
        program, judgement = accepted[0]
        for unchecked in judgement.unchecked:
            self.findings.note(unchecked)
        if not judgement.breaches:
            return None
        rows = [
            sample.dataset_index
            for sample in self._culprits.samples(program, batch, judgement.breaches)[0]
        ]
        where = (
            f"dataset row {rows[0]}" if rows and rows[0] is not None else f"batch {batch.position}"
        )
        fault = judgement.breaches[0].finding.describe()
        return f"was checked as if the job trained on it, and {where} would fail: {fault}"

    def _fail(
        self, course: Course, batch: Batch, program: Program, breaches: tuple[Breach, ...]
    ) -> None:
        course.count.failing += 1
        when = course.moment_of(batch.position)
        if self._offenders < _MOST_OFFENDERS:
            culprits = self._culprits.samples(program, batch, breaches)
        else:
            culprits = [[] for _ in breaches]
            self.findings.note(_TOO_MANY)
        offenders: dict[SampleRef, Offender] = {}
        named: dict[int, bool] = {}
        for breach, samples in zip(breaches, culprits):
            finding = breach.finding
            place = self._count(finding)
            named[place] = named.get(place, False) or bool(samples)
            fault = {
                "op": finding.op,
                "module": finding.module,
                "step": when.step,
                "phase": when.phase,
            }
            for sample in samples:
                rank = self._rank_of(when, batch, sample)
                offender = Offender(**vars(sample), loader=course.count.name, rank=rank, **fault)  # type: ignore[arg-type]
                offenders.setdefault(sample, offender)
        for place, is_named in named.items():
            self.findings.faults[place].batches += 1
            self.findings.faults[place].unattributed += not is_named
        self._offenders += len(offenders)
        self.findings.add_offenders(list(offenders.values()))
        rank = self._rank_of(when, batch, next(iter(offenders), None))
        first = self.findings.first
        if first is None or (when.step, rank) < (first.step, first.rank):
            self._write_crash(course, batch, program, FirstFault(when.step, when.global_step, rank))
            self.findings.save()

    def _rank_of(self, when: Moment, batch: Batch, sample: SampleRef | None) -> int:
        """The rank that trains on a sample of a batch which this one has read."""
        if when.splits > 1 and sample and sample.batch_row is not None and batch.provenance.size:
            return sample.batch_row * when.splits // batch.provenance.size
        return self.findings.rank if when.rank is None else when.rank

    def _count(self, finding: Finding) -> int:
        """The place of this fault among the rank's. A layer that repeats is one line of code, and one fault."""
        source = (
            finding.source if finding.module is None else None
        )  # in a model, the stack is not the job's
        for place, known in enumerate(self.findings.faults):
            if (known.op, unnumbered(known.module), known.source) == (
                finding.op,
                unnumbered(finding.module),
                source,
            ):
                known.lowest, known.highest = (
                    min(known.lowest, finding.min),
                    max(known.highest, finding.max),
                )
                return place
        description, allowed = finding.describe_value(), finding.allowed.describe()
        fault = FaultCount(
            finding.op, finding.module, source, description, allowed, finding.min, finding.max
        )
        self.findings.faults.append(fault)
        return len(self.findings.faults) - 1

    def _write_crash(
        self, course: Course, batch: Batch, program: Program, first: FirstFault
    ) -> None:
        steps = [(batch, program)]
        for earlier, its_program in reversed(course.recent):
            if (
                earlier.position == steps[0][0].position - 1
                and course.moment_of(earlier.position).rank is None
            ):
                steps.insert(0, (Batch(earlier.position, earlier.value, FetchRecord), its_program))
        self.findings.first = None  # a kill from here on must not leave half a capture behind it
        self.findings.save()
        info = replace(self._info, rank=first.rank)
        writer = CrashWriter(Path(self.findings.folder, CRASH_FOLDER), info, self._sources.record())
        for each, its_program in steps:
            writer.add(
                each, self.judge.rehearse(its_program, each.leaves), course.moment_of(each.position)
            )
        self.findings.first = first


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """A job may be cancelled in the middle of an evaluation, where tensors behave otherwise."""
    with torch.inference_mode(False), torch.no_grad():
        yield
