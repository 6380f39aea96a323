"""Check one loader that the job has used: learn the loop from its real steps, and read the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...results.preflight import PreflightGap
from ...text import counted
from ..batches import BatchReader, LoaderBatch
from ..findings import WATCH_THE_RUN, Moment
from ..inspector import Inspector, LoaderPass
from ..program import Program
from .learning import StepTrace, programs_of, step_trace, unexplained, whole_traces
from .loaders import LoaderUse
from .prompts import prompt_tokenizer_of
from .trace import RealStep
from .tracer import LoopTracer

_MOST_UNDECIDED = 64
_GENERATION = PreflightGap(
    "generation was checked on its prompts only: what follows them depends on the weights",
    WATCH_THE_RUN,
)
_NO_WHOLE_STEP = PreflightGap(
    "no step of the job ran to its end", "run the preflight again once one can"
)
_GIVE_THE_STEP = "give the loop's step to `replay.preflight(model, loader, step=...)`"


class LearnedLoop:
    """What the loop does with the batches of one loader, as far as its real steps have shown."""

    def __init__(self, use: LoaderUse, inspector: Inspector, tracer: LoopTracer) -> None:
        self.use = use
        self.programs: list[Program] = []
        self.gaps: list[PreflightGap] = []  # why the programs may not stand for other batches
        self.prepare: Callable[[LoaderBatch], LoaderBatch] = lambda batch: batch
        self._inspector = inspector
        self._tracer = tracer
        self._traces: dict[RealStep, StepTrace] = {}
        self._taught: set[StepTrace] = set()
        self._prompts = prompt_tokenizer_of(use)
        if any(step.generates for step in use.steps):
            self.gaps.append(_GENERATION)
        if self._prompts:
            self.prepare = self._prompts.tokenised
            self.programs.append(self._prompts.program_for(self.prepare(use.steps[0].batch)))
        self.learn([step for step in use.steps if step.ran])

    def learn(self, steps: list[RealStep]) -> bool:
        """Add these steps to the programs, and return whether that changed them."""
        if self._prompts:
            return False
        for step in steps:
            if step not in self._traces:
                self._traces[step] = step_trace(step, self._tracer.events)
        traces = whole_traces(list(self._traces.values()))
        programs, gaps = programs_of(traces) if traces else ({}, [])
        if programs.keys() == self._taught:
            return False
        self._taught = set(programs)
        self.programs[:] = programs.values()
        self.gaps += gaps
        for trace, program in programs.items():
            self._compare_with_the_job(trace.step, program)
        ended = (trace.step.reached_backward or not trace.step.is_cut for trace in traces)
        if traces and not any(ended):
            self.gaps.append(_NO_WHOLE_STEP)
        return True

    def _compare_with_the_job(self, step: RealStep, program: Program) -> None:
        run = self._inspector.judge.run_program(program, step.batch.leaves)
        if not step.faulted and (op := unexplained(step.seen_in_models, run)):
            what = (
                f"the job ran {op.op} at {op.source} on values that a replay of that step "
                "does not have"
            )
            self.gaps.append(PreflightGap(what, WATCH_THE_RUN))

    def moment_of(self, position: int) -> Moment:
        """When the job gets to this batch of its loader."""
        assert self.use.start is not None
        start = self.use.start
        dispatch = self.use.dispatch
        step, global_step, phase = start.moment[:3]
        later, share = divmod(position - start.position, dispatch.batches_a_step)
        if global_step is not None and phase != "eval":
            global_step += later // start.schedule.accumulation
        rank = share if dispatch.batches_a_step > 1 else None
        step += later + start.schedule.evaluated_before(later)
        return Moment(step, global_step, phase, rank, dispatch.splits)


class LoaderCheck:
    """Puts each batch to the loop's programs, and keeps those that fit none."""

    def __init__(self, loop: LearnedLoop, loader_pass: LoaderPass, inspector: Inspector) -> None:
        self.loader_pass = loader_pass
        self._loop = loop
        self._inspector = inspector
        self._undecided: list[LoaderBatch] = []
        self._uncounted = 0  # undecided batches that there was no room for

    def _decide(self, batch: LoaderBatch) -> bool:
        return self._inspector.decide(self.loader_pass, self._loop.prepare(batch))

    def judge_fetched(self) -> None:
        """Judge the batches that the job had fetched by the time it was cancelled."""
        use = self._loop.use
        assert use.start is not None
        steps = [step for step in use.steps if step.batch.position >= use.start.position]
        self._undecided = [step.batch for step in steps if not self._decide(step.batch)]
        self.learn_from_the_job()

    def learn_from_the_job(self) -> None:
        """Learn from undecided batches that the loop has run or skipped, and judge them again."""
        positions = {batch.position for batch in self._undecided}
        steps = [step for step in self._loop.use.steps if step.batch.position in positions]
        if self._loop.learn([step for step in steps if step.ran or (step.is_over and step.roots)]):
            self._undecided = [batch for batch in self._undecided if not self._decide(batch)]

    def read(self, reader: BatchReader, max_batches: int | None) -> Iterator[LoaderBatch]:
        """Judge the rest of the loader.

        Yields each batch that fits no program, and may be taught meanwhile.
        """
        yield from [batch for batch in self._undecided if not self._ran(batch)][:1]
        batches = self._inspector.batches(self.loader_pass, reader, max_batches)
        with contextlib.closing(batches):
            for batch in batches:
                if self._decide(batch):
                    continue
                if len(self._undecided) == _MOST_UNDECIDED:
                    self._uncounted += 1
                    continue
                self._undecided.append(batch.copy())
                yield batch
        self._close()

    def _ran(self, batch: LoaderBatch) -> bool:
        """Whether the guard has seen the whole of its step."""
        return any(
            step.batch is batch and step.ran and not step.is_cut for step in self._loop.use.steps
        )

    def _close(self) -> None:
        findings = self._inspector.findings
        name = self.loader_pass.count.name
        for note in self._loop.gaps:
            findings.note(note)
        left = self._uncounted + sum(not self._ran(batch) for batch in self._undecided)
        if left:
            line = f", at {self.loader_pass.declined_at}" if self.loader_pass.declined_at else ""
            what = (
                f"the loop treats {counted(left, 'batch', 'batches')} of {name} unlike "
                f"its first{line}"
            )
            findings.note(PreflightGap(what, _GIVE_THE_STEP))
