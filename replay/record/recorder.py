"""What one process knows of its job, and the records that need no model: fetched batches, and the end."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from .. import torchapi
from ..cuda.failures import is_device_failure
from ..frameworks.trainers import Trainers
from ..results.finding import Phase
from ..store.filing import events
from ..store.records import BlindSpot, EndRecord, RaisedError, Where
from ..store.secrets import known_secrets, redact
from ..store.settings import Settings
from . import context
from .audit import AuditSchedule
from .encode import Encoder
from .model.registry import Model, Models
from .nan.watch import NanWatch
from .observer import Observer
from .rank_writer import Journal
from .samples.loaders import LoaderTrails, Trail
from .samples.tokenizers import Tokenizers
from .sites import CallSite, CallSites, frame_at
from .sources import Sources

NO_TRAINER = events.TrainerStep()


class Recorder:
    nan: NanWatch  # made with the journal

    def __init__(
        self,
        settings: Settings,
        root: str,
        observer: Observer | None = None,
        forked_as: tuple[int, int] | None = None,
    ) -> None:
        """``forked_as`` is the rank and world size that a forked process inherited."""
        self.settings = settings
        self.root = root
        self.observer = observer
        self.forked_as = forked_as
        self.trails = LoaderTrails()
        self.models = Models(root)
        self.trainers = Trainers()
        self.sources = Sources(root)
        self.sites = CallSites(self.sources)
        self.audits = AuditSchedule(settings.last)
        self.model_on_host = False
        self.gpu: int | None = None
        self.device: torch.device | None = None
        self.opened: Journal | None = None
        self.announce = ""  # said at the first record, so that launchers stay quiet
        self.cell: str | None = None  # the notebook's, as last saved
        self.has_new_loader = False
        self.last_model: Model | None = None
        # Events are filed later, so these only pace the evidence. They never count too few steps.
        self.step = -1
        self.calls_in_step = 0
        self._first_module: int | None = None  # of the step, or None once it is over
        self._group = 0  # the id of the process group that gave the journal its rank
        self.loading: dict[
            int, weakref.ref[Any]
        ] = {}  # the iterators that have yielded, and may yield more
        self._positions: weakref.WeakKeyDictionary[Trail, itertools.count[int]] = (
            weakref.WeakKeyDictionary()
        )
        self._tokenizers = Tokenizers(settings)
        self._collate = weakly(None)
        self._collate_id = 0
        self._last_exception = -1
        self.graphs_explained = torchapi.compiled_graphs()

    @property
    def journal(self) -> Journal:
        """Opened at the first record, so that launchers, which import torch too, leave nothing."""
        group = id(getattr(torchapi.groups, "_default_pg", None))
        if self.opened is not None and group == self._group:
            return self.opened
        self._group = group
        identity = context.group_rank()
        if self.opened is None or (
            identity and identity != (self.opened.rank, self.opened.world_size)
        ):
            if self.opened is not None:  # it has only now joined its process group
                self.opened.info.superseded = True
                self.opened.save_info()
                self.opened.close()
                self.models = Models(self.root)
                self.sites = CallSites(self.sources)
                self.gpu = None
            self.opened = Journal(
                self.settings, is_helper=context.rank_and_size() == self.forked_as
            )
            self.nan = NanWatch(self.opened, self.trainers)
            if self.announce:
                sys.stderr.write(self.announce)
                self.announce = ""
        return self.opened

    def loader_restarted(self, trail: Trail) -> None:
        self.has_new_loader = True
        self._positions[trail] = itertools.count()
        if self.opened is not None:
            self.opened.send(events.LoaderStarted(trail.loader))

    def fetched(self, iterator: Any, batch: Any, reads_ahead: bool) -> None:
        trail = self.trails.of(iterator)
        if trail is None or torchapi.context_of_call() == "graph-capture":
            return
        journal = self.journal
        self.check_compiled()
        encoder = Encoder(journal.record_bytes, probes=True)
        tree = encoder.encode(batch)
        pieces, tensors = encoder.plan()
        record = trail.provenance(iterator, batch, self.root)
        record.batch = tree
        record.left_out = encoder.left_out
        record.written = int(time.time())
        positions = self._positions.get(trail)
        record.position = None if positions is None else next(positions)
        if trail.number not in self.loading:
            self.loading[trail.number] = weakref.ref(
                iterator, functools.partial(self.loading.pop, trail.number)
            )
        if id(trail.collate) != self._collate_id or self.has_new_loader:
            self._collate = weakly(trail.collate)
            self._collate_id = id(trail.collate)
        trail.holds_one |= reads_ahead
        self._first_module = None
        event = events.Fetched(
            record, pieces, trail.loader, trail.number, reads_ahead, list(self.loading)
        )
        journal.send(event, tensors)
        if self.observer:
            self.observer.batch_fetched(iterator, batch, record, reads_ahead)

    def loader_finished(self, iterator: Any) -> None:
        trail = self.trails.of(iterator)
        if trail is not None:
            trail.exhausted = not trail.holds_one
            trail.holds_one = False
            if trail.exhausted:
                self.loading.pop(trail.number, None)
            if self.opened is not None:
                self.opened.send(events.LoaderEnded(trail.number, list(self.loading)))

    def may_begin_step(self, module: int) -> None:
        """A call begins one after a fetch or a backward pass, or if its module began the last."""
        if self._first_module in (None, module):
            self.step += 1
            self.calls_in_step = 1
            self._first_module = module

    def backward_began(self, roots: Sequence[object]) -> None:
        if self.opened is not None:
            self.opened.backward_passes += 1
            self._first_module = None
            self.nan.backward_began(roots)

    def backward_ended(self, keeps_graph: bool) -> None:
        if self.opened is not None:
            self.nan.backward_ended(keeps_graph)

    def optimizer_stepped(self, optimizer: object) -> None:
        if self.opened is not None:
            self.nan.optimizer_stepped(optimizer)

    @property
    def phase(self) -> Phase | None:
        """The phase of what was filed last, which is the job's own only under the guard."""
        return self.opened.writer.state.phase if self.opened else None

    @property
    def global_step(self) -> int | None:
        return self.opened.writer.state.global_step if self.opened else None

    def note_device(self, device: torch.device) -> None:
        """The GPU is the one that holds the model, which need not be torch's current one."""
        on_gpu = torch.cuda.is_initialized()
        self.model_on_host = device.type == "cpu" and not on_gpu
        if self.gpu is None and on_gpu:
            self.gpu = (
                device.index if device.type == "cuda" else torch.cuda.current_device()
            )  # offloaded weights
            self.device = torch.device("cuda", self.gpu)
            self.journal.info.gpu = context.describe_gpu(self.gpu)
            self.journal.save_info()

    def save_tokenizers(self, frame: FrameType | None, search: bool) -> None:
        self.has_new_loader = False
        trainer = self.trainers.running(frame)
        users = [self._collate(), trainer.tokenizer if trainer else None]
        if saved := self._tokenizers.save_changed(users, search=search):
            self.journal.info.tokenizers = saved
            self.journal.save_info()

    def save_sources(self, site: CallSite) -> None:
        """Write the lines that have been named so far, after the event that ran at ``site``."""
        journal = self.journal
        self.sources.save(journal, journal.running_step() if site.cell != self.cell else 0)
        self.cell = site.cell
        site.is_new = False

    def trainer_step(self, site: CallSite, frame: FrameType | None) -> events.TrainerStep:
        trainers = self.trainers
        trainer = trainers.running(
            None if site.trainer_depth is None else frame_at(frame, site.trainer_depth)
        )
        return events.TrainerStep(
            trainers.global_step(trainer, True), trainers.global_step(trainer, False)
        )

    def site_of_op(self, site: CallSite, frame: FrameType, where: Where) -> events.OpSite:
        step, resumed_from = NO_TRAINER, None
        if site.trainer_depth is not None or self.trainers.engine:
            step = self.trainer_step(site, frame)
            resumed_from = self.trainers.resumed_from
        return events.OpSite(
            where, site.source, resumed_from, step, list(self.loading), int(time.time())
        )

    def check_compiled(self, spot: BlindSpot = "compiled-loop") -> None:
        """Note that code was compiled since the last check, if it was."""
        graphs = torchapi.compiled_graphs()
        if graphs != self.graphs_explained:
            self.graphs_explained = graphs
            self.journal.note_blind_spot(spot)

    def note_compiled_model(self) -> bool:
        """After a model call. Returns whether any model of this process runs compiled code."""
        self.check_compiled("compiled-model")
        return "compiled-model" in self.journal.info.blind_spots

    def ended(self, error: BaseException | None, final: bool) -> None:
        """Keep the last exception. One that the job goes on to catch is outdated by any later record."""
        journal = self.opened
        if journal is None or (error is None and self._last_exception == journal.sent):
            return
        failure = _failure_of_device(journal) if final else None
        if failure and not (isinstance(error, Exception) and is_device_failure(error)):
            error = failure  # the host ran on, and came to its end without noticing
        self.check_compiled()
        record = EndRecord(exception=None if error is None else _raised(error), final=final)
        journal.send(events.Ended(record))
        if final:
            journal.close(device_is_dead=failure is not None)
        if error is not None and final:
            self._last_exception = journal.sent


def _failure_of_device(journal: Journal) -> Exception | None:
    try:
        journal.catch_up()
    except Exception as error:
        if not is_device_failure(error):
            raise
        return error.with_traceback(None)  # its frames are ours
    return None


def _raised(error: BaseException) -> RaisedError:
    frames = traceback.extract_tb(error.__traceback__)[-30:]
    return RaisedError(
        type(error).__name__,
        redact(str(error)[:20_000], known_secrets())[:2000],
        [f"{os.path.basename(f.filename)}:{f.lineno} in {f.name}" for f in frames],
    )


def weakly(value: Any) -> Callable[[], Any]:
    """A collator may be a method of the model, which must be free to go."""
    try:
        return weakref.WeakMethod(value) if inspect.ismethod(value) else weakref.ref(value)
    except TypeError:
        return lambda: None
