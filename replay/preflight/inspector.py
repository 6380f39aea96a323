"""Put batches to their programs, and keep one rank's account of what passed, what failed and what stayed open."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..diagnosis import SampleRef
from ..finding import Finding
from ..record.sources import Sources
from ..shadow.run import JobPlace
from ..store.records import FetchRecord, RankRecord
from .batches import Batch
from .crash import CrashWriter, Moment
from .culprits import Culprits
from .findings import CRASH_FOLDER, FaultCount, FirstFault, LoaderCount, Offender, RankFindings, Unchecked, unnumbered
from .judge import WATCH_THE_RUN, Breach, Judge, Judgement
from .program import Program, layout_of

DEFAULT_FOR_ENDLESS = 100_000  # batches
_MOST_OFFENDERS = 100_000
_MOST_NOTES = 32
_CLEAN_BATCHES_KEPT = 3
_SECONDS_BETWEEN_SAVES = 0.25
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
    recent: deque[tuple[Batch, Program]] = field(default_factory=lambda: deque(maxlen=_CLEAN_BATCHES_KEPT))
    declined_at: str | None = None  # the line at which a batch first left every program's path


class Inspector:
    def __init__(self, findings: RankFindings, info: RankRecord, where: JobPlace, sources: Sources) -> None:
        self.findings, self.judge = findings, Judge(where)
        self._info, self._sources, self._blame = info, sources, Culprits(self.judge)
        self._offenders = 0
        self._latest: Judgement | None = None
        self._next_save = 0.0

    def note(self, unchecked: Unchecked) -> None:
        known = self.findings.unchecked
        is_first_to_block = unchecked.blocks_clean and not any(other.blocks_clean for other in known)
        if unchecked not in known and (len(known) < _MOST_NOTES or is_first_to_block):
            known.append(unchecked)

    def save_now_and_then(self) -> None:
        if time.monotonic() >= self._next_save:
            self.findings.save()
            self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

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
        return accepted if len(accepted) < 2 else [pair for pair in accepted if pair[0].callees] or accepted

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
                    self.note(unchecked)
        failing = [(program, judgement) for program, judgement in accepted if judgement.breaches]
        if not failing:
            course.recent.append((batch, accepted[0][0]))
        elif len(failing) == len(accepted):
            self._fail(course, batch, failing[0][0], failing[0][1].breaches)
        else:
            site = failing[0][1].breaches[0].finding.site.describe()
            self.note(
                Unchecked(f"the {site} fails on some batches, and the loop runs it in some steps only", WATCH_THE_RUN)
            )
        return True

    def culprits(self, program: Program, batch: Batch, breaches: tuple[Breach, ...]) -> list[list[SampleRef]]:
        return self._blame.samples(program, batch, breaches)

    def _fail(self, course: Course, batch: Batch, program: Program, breaches: tuple[Breach, ...]) -> None:
        course.count.failing += 1
        when = course.moment_of(batch.position)
        if self._offenders < _MOST_OFFENDERS:
            culprits = self.culprits(program, batch, breaches)
        else:
            culprits = [[] for _ in breaches]
            self.note(_TOO_MANY)
        offenders: dict[SampleRef, Offender] = {}
        named: dict[int, bool] = {}
        for breach, samples in zip(breaches, culprits):
            finding = breach.finding
            place = self._count(finding)
            named[place] = named.get(place, False) or bool(samples)
            fault = {"op": finding.op, "module": finding.module, "step": when.step, "phase": when.phase}
            for sample in samples:
                offender = Offender(**vars(sample), loader=course.count.name, rank=self.findings.rank, **fault)  # type: ignore[arg-type]
                offenders.setdefault(sample, offender)
        for place, is_named in named.items():
            self.findings.faults[place].batches += 1
            self.findings.faults[place].unattributed += not is_named
        self._offenders += len(offenders)
        self.findings.add_offenders(list(offenders.values()))
        if self.is_first(when):
            self._write_crash(course, batch, program, when)
            self.findings.save()

    def _count(self, finding: Finding) -> int:
        """The place of this fault among the rank's. A layer that repeats is one line of code, and one fault."""
        source = finding.source if finding.module is None else None  # in a model, the stack is not the job's
        for place, known in enumerate(self.findings.faults):
            if (known.op, unnumbered(known.module), known.source) == (finding.op, unnumbered(finding.module), source):
                known.lowest, known.highest = min(known.lowest, finding.min), max(known.highest, finding.max)
                return place
        description, allowed = finding.describe_value(), finding.allowed.describe()
        fault = FaultCount(finding.op, finding.module, source, description, allowed, finding.min, finding.max)
        self.findings.faults.append(fault)
        return len(self.findings.faults) - 1

    def is_first(self, when: Moment) -> bool:
        return self.findings.first is None or when.step < self.findings.first.step

    def _write_crash(self, course: Course, batch: Batch, program: Program, when: Moment) -> None:
        steps = [(batch, program)]
        for earlier, its_program in reversed(course.recent):
            if earlier.position == steps[0][0].position - 1:
                steps.insert(0, (Batch(earlier.position, earlier.value, FetchRecord), its_program))
        self.findings.first = None  # a kill from here on must not leave half a capture behind it
        self.findings.save()
        writer = CrashWriter(Path(self.findings.folder, CRASH_FOLDER), self._info, self._sources.record())
        for each, its_program in steps:
            writer.add(each, self.judge.rehearse(its_program, each.leaves), course.moment_of(each.position))
        self.findings.first = FirstFault(when.step, when.global_step)


def stopped_early(count: LoaderCount, limit: str) -> Unchecked:
    rest = "the rest" if count.total is None else f"the other {count.total - count.batches:,}"
    what = f"{count.name} was stopped at {count.batches:,} batches by {limit}, and {rest} went unchecked"
    return Unchecked(what, f"raise {limit}")


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """A loader may be taken over in the middle of an evaluation, where tensors behave otherwise."""
    with torch.inference_mode(False), torch.no_grad():
        yield
