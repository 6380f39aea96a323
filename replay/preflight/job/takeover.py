"""Stand between the job and its loaders, keep this rank's findings, and decide when the job has shown all it will."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from ...frameworks.callsite import is_user_file, stack, user_source
from ...frameworks.schedules import Schedule, evaluate_after_the_next_step, evaluate_after_this_epoch, schedule_of
from ...record.data.loaders import LoaderTrails, Trail
from ...record.recorder import Recorder
from ...shadow.run import JobPlace
from ...store.records import FetchRecord, Gpu
from ..batches import Batch, Reader
from ..crash import Moment
from ..findings import CRASH_FOLDER, FOLDER_PREFIX, INTERRUPTED, FirstFault, RankFindings, Unchecked
from ..inspector import Inspector, plain_torch
from ..judge import WATCH_THE_RUN
from .reading import Reading, Start, name_of
from .trace import RealStep
from .tracer import Tracer
from .unreached import check_unreached

_MOST_READINGS = 32
_MOST_EMPTY_EPOCHS, _SECONDS_OF_EMPTY_EPOCHS = 1000, 20.0


class JobOver(SystemExit):
    """Ends the job with status 0."""


@dataclass(eq=False)
class HandedTrail(Trail):
    """Batches are not handed over in the order in which the loader made them."""

    source: Any = None  # the loader
    reading: Reading | None = None
    handed: FetchRecord | None = None

    def restart(self) -> None:
        super().restart()
        self.reading = None

    def provenance(self, iterator: Any, batch: Any, root: str) -> FetchRecord:
        handed, self.handed = self.handed, None
        return replace(handed) if handed else super().provenance(iterator, batch, root)


class HandedTrails(LoaderTrails):
    def started(self, iterator: Any, loader: Any) -> Trail:
        self._trails[iterator] = trail = HandedTrail(**vars(super().started(iterator, loader)), source=loader)
        return trail


class Takeover:
    def __init__(self, recorder: Recorder, tracer: Tracer) -> None:
        self.readings: list[Reading] = []
        self.made: dict[int, tuple[Any, str | None]] = {}  # by its dataset's id: a loader, and the line that made it
        self.has_skipped = False  # the job is no longer doing what it would have
        self.is_finished = self.is_draining = False
        self.inspector: Inspector | None = None
        self._recorder, self._tracer, self._settings = recorder, tracer, recorder.settings
        self._reading_of: weakref.WeakKeyDictionary[RealStep, Reading] = weakref.WeakKeyDictionary()
        self._iterated: dict[int, Any] = {}  # datasets
        self._iterators: deque[Any] = deque(maxlen=2)  # an exception would drop them before they can be drained
        self._steps_skipped = 0
        self._empty_epochs, self._empty_seconds, self._last_empty_epoch = 0, 0.0, 0.0

    @property
    def may_have_caused_errors(self) -> bool:
        """An epoch that was cut short can leave a mean of nothing, or a variable unset."""
        return self.has_skipped and all(each.is_read or each.has_read_all for each in self.readings[-1:])

    def open(self) -> Inspector:
        """At the first model call, so that launchers and helpers leave nothing."""
        if self.inspector is None:
            journal = self._recorder.journal
            folder = os.path.join(self._settings.run_dir, f"{FOLDER_PREFIX}{journal.rank}-{os.urandom(4).hex()}")
            os.mkdir(folder, 0o700)
            gpu = None if self._recorder.model_on_host else journal.info.gpu or Gpu()
            findings = RankFindings(journal.rank, journal.world_size, folder=folder)
            where = JobPlace(gpu, journal.rank, journal.world_size, is_only_rank=True)
            self.inspector = Inspector(findings, journal.info, where, self._recorder.sources)
            findings.save()
        return self.inspector

    def next_batch(self, iterator: Any, trail: HandedTrail, fetch: Callable[[Any], Any], frame: FrameType) -> Any:
        reading = trail.reading = trail.reading or self._new_reading(iterator, trail, fetch, frame)
        batch = None
        for step in reading.steps[-1:]:
            step.is_over = True
        if not reading.is_read and reading.is_ready:
            batch = self._drain(reading, may_pause=self.open().findings.world_size == 1)
        elif not reading.is_read:
            try:
                batch = reading.reader.read()
            except StopIteration:
                reading.is_read = reading.course.count.complete = True
        if batch is None and reading.last_batches:
            batch = reading.last_batches.pop(0)
            self._steps_skipped -= 1
        if batch is None:
            self._tracer.current = None
            raise StopIteration
        step = RealStep(batch.copy())
        if all(each.ran for each in reading.steps[-1:]):
            self._tracer.current = step
        reading.keep(step, self._tracer)
        self._tracer.handed(step, batch.value)
        self._reading_of[step], trail.handed = reading, batch.provenance
        return batch.value

    def _new_reading(self, iterator: Any, trail: HandedTrail, fetch: Callable[[Any], Any], frame: FrameType) -> Reading:
        dataset, root = getattr(trail.source, "dataset", None), self._recorder.root
        self._iterated[id(dataset)] = dataset
        if type(dataset).__module__.startswith("accelerate."):  # it wraps a stream to shard it
            self._iterated[id(vars(dataset).get("dataset"))] = dataset
        key = id(dataset), *map(_place, stack(frame))
        reader = Reader(weakref.proxy(iterator), trail, fetch, root)
        reading = Reading(trail.source, weakref.ref(iterator), reader, key, user_source(frame, root))
        if any(other.key == key and (other.is_read or other.has_read_all) for other in self.readings):
            self._skip_epoch(reading)
        return reading

    def _skip_epoch(self, reading: Reading) -> None:
        """The job gets an empty one, and goes on to whatever it does after its last."""
        reading.is_read = self.has_skipped = True
        now = time.monotonic()
        if self._empty_epochs:
            self._empty_seconds += min(now - self._last_empty_epoch, 1.0)  # a longer pause was another loader's turn
        self._empty_epochs, self._last_empty_epoch = self._empty_epochs + 1, now
        if self._empty_epochs > _MOST_EMPTY_EPOCHS or self._empty_seconds > _SECONDS_OF_EMPTY_EPOCHS:
            self.end("it kept coming back to loaders that were checked")

    def _drain(self, reading: Reading, may_pause: bool) -> Batch | None:
        inspector, before = self.open(), reading.reader.count
        self.has_skipped = self.is_draining = True
        try:
            with plain_torch():
                reading.learn(inspector, self._tracer)
                unlike = reading.drain(inspector, self._settings.max_batches, may_pause)
        except KeyboardInterrupt:
            inspector.note(INTERRUPTED)
            self.is_finished = True
            raise
        finally:
            self.is_draining = False
            inspector.findings.save()
        self._steps_skipped += reading.reader.count - before - (unlike is not None)
        if reading.is_read:
            reading.choose_last_batches(inspector.findings.world_size)
            if reading.start and reading.start.trainer:
                evaluate_after_the_next_step(reading.start.trainer)
        return unlike

    def step_began(self, step: RealStep, frame: FrameType) -> None:
        """A model is being called on this batch for the first time."""
        recorder, reading = self._recorder, self._reading_of[step]
        current = recorder.journal.steps.current
        step.number = current.number if current else 0
        if reading.start is not None:
            return
        if len(self.readings) == _MOST_READINGS:
            self.end(f"it went through more than {_MOST_READINGS} loaders", blocks_clean=True)
        trainer, training = recorder.trainers.running(frame), recorder.phase == "train"
        schedule = Schedule()
        with contextlib.suppress(AttributeError, TypeError):  # a version that keeps its plans elsewhere
            schedule = schedule_of(trainer, recorder.trainers.engine and recorder.trainers.engine(), training)
        if trainer and training:
            evaluate_after_this_epoch(trainer)
        moment = Moment(step.number + self._steps_skipped, recorder.global_step, recorder.phase)
        start = Start(step.batch.position, moment if training else self._evaluated_at(moment), schedule, trainer)
        reading.begin(start, name_of(reading, recorder.phase, {each.course.count.name for each in self.readings}))
        self.readings.append(reading)
        self._iterators.append(reading.iterator())
        self.open().findings.loaders.append(reading.course.count)

    def _evaluated_at(self, now: Moment) -> Moment:
        """The job is evaluating early or late, and with a step number that leaves out the skipped batches."""
        training = next((each for each in reversed(self.readings) if each.course.count.phase == "train"), None)
        if training is None or training.start is None or not training.is_read:
            return now
        start = training.start
        batches = training.reader.count - start.position
        if start.schedule.first_evaluation is not None and start.schedule.first_evaluation <= batches:
            evaluations = self.readings[self.readings.index(training) + 1 :]
            batches = start.schedule.first_evaluation
            now = now._replace(step=start.moment.step + batches + sum(each.reader.count for each in evaluations))
        if now.global_step is None or start.trainer is None or start.moment.global_step is None:
            return now._replace(global_step=None)
        done = start.moment.global_step - start.trainer.kind.counts_from - (-batches // start.schedule.accumulation)
        return now._replace(global_step=done)

    def guard_stopped(self, error: Exception) -> None:
        """While nothing was skipped, the recorder's capture is the one that the crash would leave."""
        inspector, journal = self.open(), self._recorder.journal
        if self._tracer.current:
            self._tracer.current.faulted = True
        step = journal.steps.current.number if journal.steps.current else 0
        if self.has_skipped:
            if inspector.findings.first is None:
                what = f"in a step that ran for real, {str(error).splitlines()[0]}"
                inspector.note(Unchecked(what, WATCH_THE_RUN))
        elif inspector.findings.first is None:
            shutil.copytree(journal.ring.folder, Path(inspector.findings.folder, CRASH_FOLDER))
            inspector.findings.first = FirstFault(step, self._recorder.global_step)
        inspector.findings.save()

    def end(self, why: str, blocks_clean: bool = False) -> NoReturn:
        self.finish(Unchecked(f"the job was ended because {why}", _FOR_THE_REST, blocks_clean))
        raise JobOver

    def finish(self, cut_short: Unchecked | None) -> None:
        """``cut_short`` says why, if the job has not come to its own end."""
        inspector = self.inspector
        if inspector is None or self.is_finished:
            return
        self.is_finished = self.is_draining = True
        with plain_torch():
            for reading in self.readings:
                reading.learn(inspector, self._tracer)
                if cut_short and not reading.is_read and reading.iterator() is not None:
                    reading.drain(inspector, self._settings.max_batches, may_pause=False)
                reading.close(inspector)
            if cut_short or self.has_skipped:
                self._check_unreached(inspector)
        findings = inspector.findings
        complete = {each.key[0] for each in self.readings if each.course.count.complete}
        for reading in self.readings:
            count = reading.course.count
            if not count.complete and reading.key[0] in complete and not count.failing:
                findings.loaders.remove(count)  # a trial, such as Lightning's sanity check
            elif not (count.complete or reading.is_read) and cut_short:
                inspector.note(Unchecked(f"the job left {count.name} before it could be taken over", WATCH_THE_RUN))
        if cut_short:
            inspector.note(cut_short)
        elif not self.has_skipped:  # the whole job ran, and the guard checked every op
            findings.unchecked = []
        findings.finished = True
        findings.save()

    def _check_unreached(self, inspector: Inspector) -> None:
        trained = next((each for each in self.readings if each.course.programs), None)
        for key, (loader, source) in self.made.items():
            if trained and key not in self._iterated:
                name = f"the unread loader made at {os.path.basename(source or 'an unknown line')}"
                trails = self._recorder.trails
                check_unreached(loader, name, trained.course, inspector, trails, self._settings.max_batches)


_FOR_THE_REST = "give any loader that comes later to `replay.preflight(model, loader)`"


def _place(frame: FrameType) -> object:
    """A library asks for an epoch's first batch from several lines."""
    is_users = is_user_file(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")
    return (frame.f_code, frame.f_lineno) if is_users else frame.f_code
