"""A preflight of a model and a loader in this process, with no job."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from ..errors import ReplayError
from ..finding import Phase
from ..record import context
from ..record.data.loaders import LoaderTrails
from ..record.data.tokenizers import Tokenizers
from ..record.patches import Patches, follow_loaders
from ..record.sources import Sources
from ..shadow.client import ShadowClient
from ..shadow.run import JobPlace
from ..store.records import FetchRecord, Gpu
from ..store.settings import Settings
from ..store.tree import path_name
from .batches import Batch, reader_of
from .conclusion import conclude
from .crash import Moment
from .findings import LoaderCount, PreflightReport, RankFindings, Unchecked
from .given import GIVE_A_STEP, GivenModel, Step
from .inspector import DEFAULT_FOR_ENDLESS, Course, Inspector, plain_torch, stopped_early
from .program import Layout, layout_of

_MOST_LAYOUTS = 256
_IGNORED_LABEL = -100
_LOOP = Unchecked("what the loop does outside the model, such as a loss, was not seen", GIVE_A_STEP, blocks_clean=False)


def preflight_directly(
    model: Module,
    loader: Iterable[Any],
    step: Step | None,
    max_batches: int | None,
    folder: Path,
    progress: Callable[[int, int | None], None],
) -> PreflightReport:
    """``folder`` is for scratch files."""
    if isinstance(loader, (Dataset, str, bytes, os.PathLike)) or not isinstance(loader, Iterable):
        raise ReplayError(f"loader is a {type(loader).__name__}. Pass a DataLoader, or another iterable of batches.")
    findings = RankFindings(0, 1, folder=str(folder))
    info = context.describe_process(0, 1, guard=False)
    users = [getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)]
    info.tokenizers = Tokenizers(Settings(str(folder))).save_changed(users, search=True) or []
    sources = Sources(os.getcwd())
    inspector, given = Inspector(findings, info, JobPlace(Gpu()), sources), GivenModel(model, step, folder, sources)
    phase: Phase = "train" if model.training else "eval"
    course = Course(LoaderCount("the loader", phase), lambda position: Moment(position, None, phase))
    findings.loaders.append(course.count)
    interrupted = False
    try:
        with _random_state_kept(), plain_torch():
            _Pass(inspector, course, given, step is None).run(loader, max_batches, progress)
    except KeyboardInterrupt:
        interrupted = True
    findings.finished = True
    with contextlib.closing(ShadowClient(trusted=True)) as client:
        return conclude(folder, [findings], [] if step else [_LOOP], interrupted, client)


class _Pass:
    def __init__(self, inspector: Inspector, course: Course, given: GivenModel, looks_for_labels: bool) -> None:
        self._inspector, self._course, self._given = inspector, course, given
        self._looks_for_labels = looks_for_labels
        self._layouts: set[Layout] = set()

    def run(self, loader: Any, max_batches: int | None, progress: Callable[[int, int | None], None]) -> None:
        count = self._course.count
        with contextlib.suppress(TypeError):
            count.total = len(loader)
        limit = max_batches or (DEFAULT_FOR_ENDLESS if count.total is None else sys.maxsize)
        with contextlib.closing(_batches(loader, count)) as batches:  # type: ignore[type-var]
            for batch in batches:
                self._decide(batch)
                count.batches += 1
                progress(count.batches, count.total)
                if count.batches == limit and count.batches != count.total:
                    self._inspector.note(stopped_early(count, "max_batches"))
                    return
        count.complete = True
        if not count.batches:
            raise ReplayError("the loader gave no batch. Pass one that has data, and has not been read to its end.")

    def _decide(self, batch: Batch) -> None:
        course, layout = self._course, layout_of(batch.leaves)
        if layout not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts, course.programs = set(), []
            self._layouts.add(layout)
            course.programs.append(self._given.program_for(batch))
        failing = course.count.failing
        if not self._inspector.decide(course, batch):
            self._inspector.note(Unchecked("some batches lack a field that others have", GIVE_A_STEP))
        elif self._looks_for_labels and course.count.failing == failing:
            self._look_for_labels(batch)

    def _look_for_labels(self, batch: Batch) -> None:
        """An integer field that the model does not take, and that has one number for each row of its scores."""
        program = self._course.recent[-1][1]
        unused = [(path, leaf) for path, leaf in batch.leaves.items() if path not in program.inputs]
        for path, labels in unused:
            if not (isinstance(labels, Tensor) and labels.dtype in (torch.int64, torch.uint8) and labels.numel()):
                continue
            shapes = self._inspector.judge.judge(program, batch.leaves).output_shapes
            classes = next(filter(None, (_classes(shape, tuple(labels.shape)) for shape in shapes)), 0)
            outside = (labels.long() >= classes) | ((labels < 0) & (labels.long() != _IGNORED_LABEL))
            if classes > 1 and outside.any():
                what = (
                    f"{path_name(path)} holds {int(labels[outside][0])} in batch {batch.position}, and the model gives "
                    f"{classes} scores: a loss that takes it for a class will assert"
                )
                self._inspector.note(Unchecked(what, GIVE_A_STEP))
                self._looks_for_labels = False


def _classes(scores: tuple[int, ...], labels: tuple[int, ...]) -> int | None:
    if scores and scores[:-1] == labels:
        return scores[-1]
    return scores[1] if len(scores) > 1 and (scores[0], *scores[2:]) == labels else None


def _batches(loader: Any, count: LoaderCount) -> Iterator[Batch]:
    if not isinstance(getattr(loader, "base_dataloader", loader), DataLoader):
        count.samples = None
        for position, value in enumerate(loader):
            yield Batch(position, value, lambda value=value: _plain_provenance(value))  # type: ignore[misc]
        return
    trails, patches = LoaderTrails(), Patches()
    follow_loaders(patches, lambda action, *args: action(trails, *args), lambda trail: None)
    try:
        reader = reader_of(loader, trails)
        with contextlib.suppress(StopIteration):
            while True:
                batch, count.samples = reader.read(), reader.samples
                yield batch
    finally:
        patches.undo()


def _plain_provenance(value: Any) -> FetchRecord:
    """Without a DataLoader, rows are known only where all tensors agree on how many there are."""
    sizes = {leaf.shape[:1] for leaf in Batch(0, value, FetchRecord).leaves.values() if isinstance(leaf, Tensor)}
    size = next(iter(sizes.pop()), None) if len(sizes) == 1 else None
    return FetchRecord(size=size, collation="stacked" if size else "custom")


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Shuffling draws numbers. With them put back, the user's next run reads the batches that were checked."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield
