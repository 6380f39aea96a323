"""A preflight of a model and a loader in this process, with no job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import Dataset

from ..errors import ReplayError
from ..record import context
from ..record.samples.tokenizers import Tokenizers
from ..record.sources import Sources
from ..results.finding import Phase
from ..shadow.client import ShadowClient
from ..shadow.run import JobPlace
from ..store.records import Gpu
from ..store.settings import Settings
from ..store.tree import path_name
from .batches import Batch, Reader, length_of, read_batches
from .conclusion import conclude
from .findings import INTERRUPTED, LoaderCount, Moment, PreflightReport, RankFindings, Unchecked
from .given import GIVE_A_STEP, GivenModel, Step
from .inspector import Course, Inspector, plain_torch
from .program import Layout, layout_of

_MOST_LAYOUTS = 256
_IGNORED_LABEL = -100
_LOOP = Unchecked(
    "what the loop does outside the model, such as a loss, was not seen",
    GIVE_A_STEP,
    blocks_clean=False,
)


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
        raise ReplayError(
            f"loader is a {type(loader).__name__}. Pass a DataLoader, or another iterable of batches."
        )
    findings = RankFindings(0, 1, folder=str(folder))
    info = context.describe_process(0, 1, guard=False)
    users = [getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)]
    info.tokenizers = Tokenizers(Settings(str(folder))).save_changed(users, search=True) or []
    sources = Sources(os.getcwd())
    inspector = Inspector(findings, info, JobPlace(Gpu()), sources, "max_batches")
    given = GivenModel(model, step, folder, sources)
    phase: Phase = "train" if model.training else "eval"
    course = Course(
        LoaderCount("the loader", phase), lambda position: Moment(position, None, phase)
    )
    findings.loaders.append(course.count)
    notes = [] if step else [_LOOP]
    try:
        with read_batches(loader) as reader, plain_torch():
            _Pass(inspector, course, given, step is None).run(loader, reader, max_batches, progress)
    except KeyboardInterrupt:
        notes.insert(0, INTERRUPTED)
    findings.state = "exited"
    with contextlib.closing(ShadowClient(trusted=True)) as client:
        return conclude(folder, [findings], notes, client, is_a_job=False)


class _Pass:
    def __init__(
        self, inspector: Inspector, course: Course, given: GivenModel, looks_for_labels: bool
    ) -> None:
        self._inspector, self._course, self._given = inspector, course, given
        self._looks_for_labels = looks_for_labels
        self._layouts: set[Layout] = set()

    def run(
        self,
        loader: Any,
        reader: Reader,
        max_batches: int | None,
        progress: Callable[[int, int | None], None],
    ) -> None:
        count = self._course.count
        count.total = length_of(loader)
        for batch in self._inspector.batches(self._course, reader, max_batches):
            self._decide(batch)
            progress(reader.count, self._inspector.findings.planned)
        self._inspector.note_draws(count, loader, reader)
        if not count.batches:
            raise ReplayError(
                "the loader gave no batch. Pass one that has data, and has not been read to its end."
            )

    def _decide(self, batch: Batch) -> None:
        course, layout = self._course, layout_of(batch.leaves)
        if layout not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts, course.programs = set(), []
            self._layouts.add(layout)
            course.programs.append(self._given.program_for(batch))
        failing = course.count.failing
        if not self._inspector.decide(course, batch):
            self._inspector.findings.note(
                Unchecked("some batches lack a field that others have", GIVE_A_STEP)
            )
        elif self._looks_for_labels and course.count.failing == failing:
            self._look_for_labels(batch)

    def _look_for_labels(self, batch: Batch) -> None:
        """An integer field that the model does not take, and that has one number for each row of its scores."""
        program = self._course.recent[-1][1]
        unused = [(path, leaf) for path, leaf in batch.leaves.items() if path not in program.inputs]
        for path, labels in unused:
            if not (
                isinstance(labels, Tensor)
                and labels.dtype in (torch.int64, torch.uint8)
                and labels.numel()
            ):
                continue
            shapes = self._inspector.judge.judge(program, batch.leaves).output_shapes
            classes = next(
                filter(None, (_classes(shape, tuple(labels.shape)) for shape in shapes)), 0
            )
            outside = (labels.long() >= classes) | (
                (labels < 0) & (labels.long() != _IGNORED_LABEL)
            )
            if classes > 1 and outside.any():
                what = (
                    f"{path_name(path)} holds {int(labels[outside][0])} in batch {batch.position}, and the model gives "
                    f"{classes} scores: a loss that takes it for a class will assert"
                )
                self._inspector.findings.note(Unchecked(what, GIVE_A_STEP))
                self._looks_for_labels = False


def _classes(scores: tuple[int, ...], labels: tuple[int, ...]) -> int | None:
    if scores and scores[:-1] == labels:
        return scores[-1]
    return scores[1] if len(scores) > 1 and (scores[0], *scores[2:]) == labels else None
