"""Check a cancelled job's data: the loaders that it used, its trainer's evaluation, and others."""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ...frameworks.schedules import Evaluation, evaluations_of
from ...record.samples.loaders import IteratorStates
from ...record.session import Session
from ...results.preflight import LoaderCount, PreflightGap
from ...shadow.run import JobPlace
from ...store.records import Gpu
from ..batches import BatchReader, LoaderBatch, LoaderRaised, followed, length_of
from ..findings import FIX_IT, Moment, RankFindings, headline, read_findings
from ..inspector import UNLIKE, Inspector, LoaderPass, plain_torch
from .files import FileWatch
from .loader_check import LearnedLoop, LoaderCheck
from .loaders import Loaders, LoaderUse, at_line, count_of, unique_name
from .tracer import LoopTracer

_MOST_SUBSTITUTES = 4
_MOST_LOADERS = 64
_GIVE_IT = "give it to `replay.preflight(model, loader, step=...)`"


class CancelledJob(Protocol):
    """What the checks need of the process that they run in."""

    session: Session
    files: FileWatch
    loaders: Loaders
    tracer: LoopTracer
    updates: int
    means_to_train: bool
    is_fed_by_a_peer: bool
    can_hand: LoaderUse | None  # the loop is waiting for this loader's next batch


class JobChecks:
    """The checks of one rank, loader by loader."""

    def __init__(self, job: CancelledJob, findings: RankFindings) -> None:
        recorder = job.session.recorder
        info = recorder.writer.info
        gpu = None if recorder.model_on_host else info.gpu or Gpu()
        place = JobPlace(gpu, findings.rank, findings.world_size, is_only_rank=True)
        self._job = job
        self._findings = findings
        self._inspector = Inspector(findings, info, place, recorder.sources, "--max-batches")
        self._states: IteratorStates = recorder.iterators
        self._max_batches = job.session.settings.max_batches
        self._checked: list[Any] = []  # loaders

    def run(self) -> Iterator[LoaderBatch]:
        """Run the checks. Each batch that is yielded is one that the loop must be seen with."""
        gc.freeze()  # each full collection would otherwise walk all of the job's objects
        steps = self._steps()
        while True:
            with plain_torch(), followed(self._states):
                batch = next(steps, None)
            if batch is None:
                return
            yield batch

    def _steps(self) -> Iterator[LoaderBatch]:
        job = self._job
        uses = sorted(job.loaders.used(), key=lambda use: (not use.trains, use is not job.can_hand))
        if not (uses and uses[0] is job.can_hand):
            self._tell_peers(wants_a_step=False)
        self._note_what_was_not_seen(uses)
        loops = [LearnedLoop(use, self._inspector, job.tracer) for use in uses[:_MOST_LOADERS]]
        abandoned = []
        for loop in loops:
            use = loop.use
            is_inference = use.iterator() is not None and not job.updates
            if use.ran_whole and not use.trains:
                self._findings.loaders.append(count_of(use, self._findings))
                self._checked.append(use.loader)
            elif use.trains or is_inference or any(step.faulted for step in use.steps):
                yield from self._check_used(loop)
            else:
                abandoned.append(loop)
        main = next((loop for loop in loops if loop.programs), None)
        if main is not None:
            self._check_evaluations(main, loops)
            self._check_others(main, abandoned)

    def _note(self, what: str, remedy: str = _GIVE_IT, blocks_clean: bool = True) -> None:
        self._findings.note(PreflightGap(what, remedy, blocks_clean=blocks_clean))

    def _is_checked(self, loader: Any) -> bool:
        return any(loader is checked for checked in self._checked)

    def _note_what_was_not_seen(self, uses: list[LoaderUse]) -> None:
        job = self._job
        findings = self._findings
        if len(uses) > _MOST_LOADERS:
            self._note(f"the job went through more than {_MOST_LOADERS} loaders")
        if job.tracer.is_full:
            self._note("the job's first steps ran too many ops outside the model")
        if job.is_fed_by_a_peer or any(use.trains for use in uses):
            return
        if job.updates or not (job.loaders.uses or job.loaders.made):
            findings.has_no_loader = True
            findings.data_files = job.files.likeliest_data()
        elif job.means_to_train and findings.first is None and not findings.gaps:
            self._note(
                "the job was cancelled before it had trained, "
                "since what it does before takes too long",
                "run the preflight without the evaluation at its start",
            )

    # Loaders that the job has used

    def _check_used(self, loop: LearnedLoop) -> Iterator[LoaderBatch]:
        use = loop.use
        start = use.start
        assert start is not None
        count = count_of(use, self._findings)
        if start.schedule.left is not None and not use.was_preloaded:
            planned = start.position + start.schedule.left * use.dispatch.batches_a_step
            count.total = min(count.total or planned, planned)
        is_limited = count.total != length_of(use.loader)
        loader_pass = LoaderPass(count, loop.moment_of, loop.programs, is_limited=is_limited)
        check = LoaderCheck(loop, loader_pass, self._inspector)
        self._findings.loaders.append(count)
        self._checked.append(use.loader)
        rest = None if use.is_exhausted else use.iterator()
        has_all_fetched = use.passes == 1 and use.last_dropped < start.position
        can_go_on = has_all_fetched and (rest is not None or use.is_exhausted)
        with self._errors_noted(count):
            if can_go_on and not use.was_preloaded:
                check.judge_fetched()
                reader = BatchReader(rest, self._states, use.fetched, use.samples)
            else:
                reader = BatchReader.from_the_start(use.loader, self._states)
            unlike = check.read(reader, self._max_batches)
            if use is self._job.can_hand:
                yield from self._substitutes(loop, check, unlike)
            for _ in unlike:
                pass
            self._note_limits(use.loader, count, reader)
        self._tell_peers(wants_a_step=False)

    def _substitutes(
        self, loop: LearnedLoop, check: LoaderCheck, unlike: Iterator[LoaderBatch]
    ) -> Iterator[LoaderBatch]:
        """Yield the batches that the loop is to be seen with. If one rank runs a step, all must."""
        batch = next(unlike, None)
        if self._findings.world_size > 1:
            self._tell_peers(wants_a_step=batch is not None)
            if self._any_rank_wants_a_step():
                yield batch or loop.use.steps[0].batch.copy()
                check.learn_from_the_job()
            return
        for _ in range(_MOST_SUBSTITUTES):
            if batch is None or self._job.can_hand is not loop.use:
                return
            yield batch
            check.learn_from_the_job()
            batch = next(unlike, None)

    def _tell_peers(self, wants_a_step: bool) -> None:
        if self._findings.wants_a_step is None:
            self._findings.wants_a_step = wants_a_step
            self._findings.save()

    def _any_rank_wants_a_step(self) -> bool:
        while True:
            ranks = read_findings(self._job.files.scratch)
            answered = (rank for rank in ranks if rank.wants_a_step is not None)
            answers = {rank.rank: rank.wants_a_step for rank in answered}
            if not any(rank.is_at_work and rank.rank not in answers for rank in ranks):
                return any(answers.values()) and len(answers) == self._findings.world_size
            time.sleep(0.1)

    @contextlib.contextmanager
    def _errors_noted(self, count: LoaderCount) -> Iterator[None]:
        try:
            yield
        except LoaderRaised as failure:
            what = f"{count.name} raises {headline(failure.error)}, at batch {count.batches:,}"
            self._note(what, FIX_IT)

    def _note_limits(self, loader: Any, count: LoaderCount, reader: BatchReader) -> None:
        if getattr(getattr(loader, "batch_sampler", None), "drop_last", False):
            what = f"{count.name} drops its last, short batch, whose samples a later epoch may read"
            self._note(what, "run the preflight once with drop_last=False", blocks_clean=False)
        self._inspector.note_draws(count, loader, reader)

    # Loaders that the job has not got to

    def _check_evaluations(self, main: LearnedLoop, loops: list[LearnedLoop]) -> None:
        trainer = main.use.trainer
        if trainer is None or not main.use.trains:
            return
        try:
            evaluations = evaluations_of(trainer)
        except Exception as error:  # it runs the job's own code
            self._note(f"the trainer's evaluation loader cannot be made: {headline(error)}", FIX_IT)
            return
        seen = [loop for loop in loops if loop.use.trainer and not loop.use.trains]
        before = 0
        for number, evaluation in enumerate(evaluations):
            own = next((loop for loop in seen if loop.use.loader is evaluation.loader), None)
            has_run = evaluation.is_made_anew and number < sum(loop.use.ran_whole for loop in seen)
            is_checked = self._is_checked(evaluation.loader)
            is_left_to_rank_0 = evaluation.is_whole_on_each_rank and self._findings.rank
            self._checked += [evaluation.loader, *evaluation.originals]
            if not (has_run or is_checked or is_left_to_rank_0):
                before += self._check_evaluation(evaluation, main, own, before)

    def _check_evaluation(
        self, evaluation: Evaluation, main: LearnedLoop, own: LearnedLoop | None, before: int
    ) -> int:
        """Check an evaluation loader, and return how many batches it has.

        ``own`` is its loop, if that has run. ``before`` batches of other such loaders come first.
        """
        loader = evaluation.loader
        if own and own.programs:
            loop = own
            programs = own.programs
        else:
            loop = main
            programs = [program.for_evaluation() for program in main.programs]
        name = unique_name(evaluation.name, self._findings)
        count = LoaderCount(name, "eval", total=length_of(loader), ran=own.use.ran if own else 0)
        loader_pass = LoaderPass(count, self._evaluation_moments(main, before), programs)
        if evaluation.limit is not None:
            count.total = min(count.total or evaluation.limit, evaluation.limit)
            loader_pass.is_limited = True
        if evaluation.is_planned and (loop is own or evaluation.is_like_training):
            self._findings.loaders.append(count)
            with self._errors_noted(count):
                reader = BatchReader.from_the_start(loader, self._states)
                check = LoaderCheck(loop, loader_pass, self._inspector)
                for _ in check.read(reader, self._max_batches):
                    pass
                self._note_limits(loader, count, reader)
        else:
            self._check_as_if(loader, loader_pass, loop, evaluation.remedy or _GIVE_IT)
        return count.batches

    def _evaluation_moments(self, main: LearnedLoop, before: int) -> Callable[[int], Moment]:
        """Return when the job gets to each batch of its first evaluation."""
        start = main.use.start
        assert start is not None and start.trainer is not None
        schedule = start.schedule
        left_in_epoch = self._findings.loaders[0].batches - start.position
        epoch = math.ceil(left_in_epoch / main.use.dispatch.batches_a_step)
        trained = schedule.first_evaluation or epoch * schedule.epochs_before_evaluation
        trained = min(trained, schedule.left or trained)
        updates = start.moment.global_step
        if updates is not None:
            updates += math.ceil(trained / schedule.accumulation) - start.trainer.kind.counts_from
        first = start.moment.step + trained + before
        return lambda position: Moment(first + position, updates, "eval")

    def _check_others(self, main: LearnedLoop, abandoned: list[LearnedLoop]) -> None:
        """Check the loaders of which nothing shows whether the job reads them, or what for."""
        self._job.loaders.forget_unused()
        others = {}
        for loop in abandoned:
            use = loop.use
            others[id(use.loader)] = use.loader, use.source, loop if loop.programs else main
        for loader, made in list(self._job.loaders.made.items()):
            if made.dispatch.is_reader:
                others.setdefault(id(loader), (loader, made.source, main))
        for loader, source, loop in others.values():
            if not self._is_checked(loader):
                name = unique_name(f"the unread loader{at_line(source)}", self._findings)
                count = LoaderCount(name, total=length_of(loader))
                self._check_as_if(loader, LoaderPass(count, main.moment_of, loop.programs), loop)

    def _check_as_if(
        self, loader: Any, loader_pass: LoaderPass, loop: LearnedLoop, remedy: str = _GIVE_IT
    ) -> None:
        """Pass the batches that would pass in ``loop``. One that would not proves nothing."""
        count = loader_pass.count
        self._findings.loaders.append(count)
        with self._errors_noted(count):
            reader = BatchReader.from_the_start(loader, self._states)
            for batch in self._inspector.batches(loader_pass, reader, self._max_batches):
                try:
                    objection = self._inspector.objection(loader_pass, loop.prepare(batch))
                except (KeyError, TypeError):  # it has no prompts
                    objection = UNLIKE
                if objection:
                    self._note(f"{count.name} {objection}", remedy)
                    return
            self._note_limits(loader, count, reader)
            what = f"{count.name} was checked as if the job trained on it"
            self._note(what, remedy, blocks_clean=False)
