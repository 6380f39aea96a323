"""The recorder's state, and the events that need no model: fetched batches, and the end."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from .. import torchapi
from ..cuda.failures import is_device_failure
from ..frameworks.trainers import Trainers
from ..store.filing import events
from ..store.records import BlindSpot, EndRecord, RaisedError, Where
from ..store.secrets import known_secrets, redact
from ..store.settings import Settings
from . import context
from .audit import AuditSchedule
from .encode import Encoder
from .model.registry import Model, ModelRegistry, weakly
from .nan.watch import NanWatch
from .observer import Observer
from .rank_writer import RankWriter
from .samples.loaders import IteratorState, IteratorStates
from .samples.tokenizers import Tokenizers
from .sources import CallSite, Sources, frame_at

NO_TRAINER = events.TrainerStep()


class Recorder:
    """What one process knows of its job. Hooks reach it only through `RecordingGate.safely`."""

    nan: NanWatch  # made with the writer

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
        self.iterators = IteratorStates()
        self.models = ModelRegistry(root)
        self.trainers = Trainers()
        self.sources = Sources(root)
        self.audits = AuditSchedule(settings.last)
        self.model_on_host = False
        self.gpu: int | None = None
        self.device: torch.device | None = None
        self.opened: RankWriter | None = None  # `writer`, for callers that must not open it
        self.announce = ""  # said at the first record, so that launchers stay quiet
        self.cell: str | None = None  # the notebook's, as last saved
        self.has_new_loader = False
        self.last_model: Model | None = None
        self._group = 0  # the id of the process group that gave the writer its rank
        # The iterators that have yielded and may yield more, by their numbers.
        self.loading: dict[int, weakref.ref[Any]] = {}
        self._positions: weakref.WeakKeyDictionary[IteratorState, itertools.count[int]] = (
            weakref.WeakKeyDictionary()
        )
        self._tokenizers = Tokenizers(settings)
        self._collate = weakly(None)
        self._collate_id = 0
        self._last_exception = -1  # `writer.sent` after a final exception
        self.graphs_explained = torchapi.compiled_graphs()

    @property
    def writer(self) -> RankWriter:
        """The writer of this process's folder.

        It is opened at the first record, so that launchers, which import torch too, leave nothing.
        """
        group = id(getattr(torchapi.groups, "_default_pg", None))
        if self.opened is not None and group == self._group:
            return self.opened
        self._group = group
        identity = context.group_rank()
        if self.opened is not None:
            if identity in (None, (self.opened.rank, self.opened.world_size)):
                return self.opened
            # The process has only now joined its group, and has another rank than it seemed to.
            self.opened.info.superseded = True
            self.opened.save_info()
            self.opened.log.close(device_is_dead=False)
            self.models = ModelRegistry(self.root)
            self.sources.sites.clear()
            self.gpu = None
        self.opened = RankWriter(self.settings, is_helper=context.rank_and_size() == self.forked_as)
        self.nan = NanWatch(self.opened, self.trainers)
        if self.announce:
            sys.stderr.write(self.announce)
            self.announce = ""
        return self.opened

    def loader_restarted(self, state: IteratorState) -> None:
        self.has_new_loader = True
        self._positions[state] = itertools.count()
        if self.opened is not None:
            self.opened.send(events.LoaderStarted(state.loader))

    def fetched(self, iterator: Any, batch: Any, reads_ahead: bool) -> None:
        """Record a batch that ``iterator`` has just yielded."""
        state = self.iterators.of(iterator)
        if state is None or torchapi.context_of_call() == "graph-capture":
            return
        writer = self.writer
        self.check_compiled()
        encoder = Encoder(writer.log.record_bytes, probes=True)
        tree = encoder.encode(batch)
        pieces, tensors = encoder.plan()
        record = state.provenance(iterator, batch, self.root)
        record.batch = tree
        record.left_out = encoder.left_out
        record.written = int(time.time())
        positions = self._positions.get(state)
        record.position = None if positions is None else next(positions)
        if state.number not in self.loading:
            forget = functools.partial(self.loading.pop, state.number)
            self.loading[state.number] = weakref.ref(iterator, forget)
        if id(state.collate) != self._collate_id or self.has_new_loader:
            self._collate = weakly(state.collate)
            self._collate_id = id(state.collate)
        state.holds_one |= reads_ahead
        self.audits.first_module = None
        event = events.Fetched(
            record, pieces, state.loader, state.number, reads_ahead, list(self.loading)
        )
        writer.send(event, tensors)
        if self.observer:
            self.observer.batch_fetched(iterator, batch, record, reads_ahead)

    def loader_finished(self, iterator: Any) -> None:
        state = self.iterators.of(iterator)
        if state is None:
            return
        state.exhausted = not state.holds_one
        state.holds_one = False
        if state.exhausted:
            self.loading.pop(state.number, None)
        if self.opened is not None:
            self.opened.send(events.LoaderEnded(state.number, list(self.loading)))

    def backward_began(self, roots: Sequence[object]) -> None:
        if self.opened is not None:
            self.opened.backward_passes += 1
            self.audits.first_module = None
            self.nan.backward_began(roots)

    def backward_ended(self, keeps_graph: bool) -> None:
        if self.opened is not None:
            self.nan.backward_ended(keeps_graph)

    def optimizer_stepped(self, optimizer: object) -> None:
        if self.opened is not None:
            self.nan.optimizer_stepped(optimizer)

    def note_device(self, device: torch.device) -> None:
        """Learn the job's GPU from the device of its model, which need not be the current one."""
        on_gpu = torch.cuda.is_initialized()
        self.model_on_host = device.type == "cpu" and not on_gpu
        if self.gpu is None and on_gpu:
            is_offloaded = device.type != "cuda"
            self.gpu = torch.cuda.current_device() if is_offloaded else device.index
            self.device = torch.device("cuda", self.gpu)
            self.writer.info.gpu = context.describe_gpu(self.gpu)
            self.writer.save_info()

    def save_tokenizers(self, frame: FrameType | None, search: bool) -> None:
        self.has_new_loader = False
        trainer = self.trainers.running(frame)
        users = [self._collate(), trainer.tokenizer if trainer else None]
        if saved := self._tokenizers.save_changed(users, search=search):
            self.writer.info.tokenizers = saved
            self.writer.save_info()

    def save_sources(self, site: CallSite) -> None:
        """Write the lines that have been named so far, after the event that ran at ``site``."""
        writer = self.writer
        self.sources.save(writer, writer.running_step() if site.cell != self.cell else 0)
        self.cell = site.cell
        site.is_new = False

    def trainer_step(self, site: CallSite, frame: FrameType | None) -> events.TrainerStep:
        trainers = self.trainers
        depth = site.trainer_depth
        trainer = trainers.running(None if depth is None else frame_at(frame, depth))
        return events.TrainerStep(
            trainers.global_step(trainer, True), trainers.global_step(trainer, False)
        )

    def site_of_op(self, site: CallSite, frame: FrameType, where: Where) -> events.OpSite:
        step = NO_TRAINER
        resumed_from = None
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
            self.writer.note_blind_spot(spot)

    def ended(self, error: BaseException | None, final: bool) -> None:
        """Record an exception or the job's end. With ``final``, file what is left in the log.

        An exception that the job goes on to catch is outdated by any later record.
        """
        writer = self.opened
        if writer is None or (error is None and self._last_exception == writer.sent):
            return
        failure = _failure_of_device(writer) if final else None
        if failure and not (isinstance(error, Exception) and is_device_failure(error)):
            error = failure  # the host ran on, and came to its end without noticing
        self.check_compiled()
        record = EndRecord(exception=None if error is None else _raised(error), final=final)
        writer.send(events.Ended(record))
        if final:
            writer.log.close(device_is_dead=failure is not None)
        if error is not None and final:
            self._last_exception = writer.sent


def _failure_of_device(writer: RankWriter) -> Exception | None:
    """Wait for the device, and return its error if it turns out to be dead."""
    try:
        writer.catch_up()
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
