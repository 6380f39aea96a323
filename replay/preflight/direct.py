"""A preflight of a model and a loader in this process, with no job and no GPU.

No loop is seen here, so a batch's program is a single call: of the user's ``step``, or else of the
model, with the arguments that the signature of its ``forward`` suggests.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import Dataset

from ..errors import ReplayError
from ..frameworks.wrappers import named_modules, unwrap
from ..progress import progress_bar
from ..record import context
from ..record.encode import Encoder
from ..record.samples.tokenizers import Tokenizers
from ..record.sources import Sources
from ..results.finding import Phase
from ..results.preflight import LoaderCount, PreflightGap, PreflightReport
from ..shadow.client import ReplayClient
from ..shadow.model.rebuild import parameters_on_meta
from ..shadow.run import JobPlace
from ..shadow.trees import Leaves, with_leaves
from ..store.records import CallRecord, Gpu
from ..store.settings import Settings
from ..store.tree import path_name
from ..text import error_line
from .batches import LoaderBatch, length_of, read_batches
from .conclusion import conclude
from .findings import INTERRUPTED, Moment, RankFindings
from .inspector import Inspector, LoaderPass, plain_torch
from .live_model import store_model
from .program import BatchLayout, Callee, Program, StoredModel, Value, layout_of, named_inputs

StepFunction = Callable[[Any, Any], Any]
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MOST_LAYOUTS = 256
_IGNORED_LABEL = -100
_GIVE_A_STEP = "pass step=lambda model, batch: ..., which does with a batch what your loop does"
_LOOP_NOT_SEEN = PreflightGap(
    "what the loop does outside the model, such as a loss, was not seen",
    _GIVE_A_STEP,
    blocks_clean=False,
)
_FIELD_MISSING = PreflightGap("some batches lack a field that others have", _GIVE_A_STEP)


def preflight_directly(
    given: Module | Callable[[], Module],
    loader: Iterable[Any],
    step: StepFunction | None,
    max_batches: int | None,
) -> PreflightReport:
    """Return the report of `replay.preflight`, whose arguments these are."""
    if max_batches is not None and max_batches < 1:
        raise ReplayError(f"max_batches is {max_batches}. Give 1 or more.")
    if step is not None and not callable(step):
        raise ReplayError(
            f"step is a {type(step).__name__}. Pass a function of the model and a batch."
        )
    model = _model_from(given)
    if isinstance(loader, (Dataset, str, bytes, os.PathLike)) or not isinstance(loader, Iterable):
        raise ReplayError(
            f"loader is a {type(loader).__name__}. "
            "Pass a DataLoader, or another iterable of batches."
        )
    with (
        tempfile.TemporaryDirectory(prefix="replay-") as folder,
        progress_bar("Preflight") as progress,
    ):
        check = _DirectCheck(model, loader, step, folder)
        gaps = [] if step else [_LOOP_NOT_SEEN]
        try:
            check.run(max_batches, progress)
        except KeyboardInterrupt:
            gaps.insert(0, INTERRUPTED)
        with contextlib.closing(ReplayClient(trusted=True)) as client:
            return conclude(Path(folder), [check.findings], gaps, client, is_a_job=False)


def _model_from(given: Module | Callable[[], Module]) -> Module:
    """The model itself, or the one that a class or function builds without weights."""
    if isinstance(given, Module):
        return unwrap(given)
    if not callable(given):
        raise ReplayError(
            f"model is a {type(given).__name__}. Pass a torch.nn.Module, or its class."
        )
    name = getattr(given, "__name__", "the function")
    try:
        with parameters_on_meta(), torch.device("cpu"):
            built = given()
    except Exception as error:
        cause = error_line(error)
        raise ReplayError(
            f"{name}() fails ({cause}). Build the model on the CPU or on meta, and pass that."
        ) from None
    if not isinstance(built, Module):
        raise ReplayError(
            f"{name}() gives a {type(built).__name__}. Pass a torch.nn.Module, or its class."
        )
    return unwrap(built)


class _DirectCheck:
    """One pass over the loader, which makes a program for each layout of batch that it meets."""

    def __init__(
        self, model: Module, loader: Iterable[Any], step: StepFunction | None, folder: str
    ) -> None:
        phase: Phase = "train" if model.training else "eval"
        count = LoaderCount("the loader", phase)
        self.findings = RankFindings(0, 1, [count], state="exited", folder=folder)
        self._model = model
        self._loader = loader
        self._step = step
        self._pass = LoaderPass(count, lambda position: Moment(position, None, phase))
        self._layouts: set[BatchLayout] = set()
        self._stored: tuple[StoredModel, str] | None = None  # with its digest
        self._looks_for_labels = step is None
        self._sources = Sources(os.getcwd())
        info = context.describe_process(0, 1, guard=False)
        holders = [getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)]
        info.tokenizers = Tokenizers(Settings(folder)).save_changed(holders, search=True) or []
        self._inspector = Inspector(
            self.findings, info, JobPlace(Gpu()), self._sources, "max_batches"
        )

    def run(self, max_batches: int | None, progress: Callable[[int, int | None], None]) -> None:
        count = self._pass.count
        with read_batches(self._loader) as reader, plain_torch():
            count.total = length_of(self._loader)
            for batch in self._inspector.batches(self._pass, reader, max_batches):
                self._decide(batch)
                progress(reader.count, self.findings.planned)
            self._inspector.note_draws(count, self._loader, reader)
        if not count.batches:
            raise ReplayError(
                "the loader gave no batch. "
                "Pass one that has data, and has not been read to its end."
            )

    def _decide(self, batch: LoaderBatch) -> None:
        layout = layout_of(batch.leaves)
        if layout not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
                self._pass.programs.clear()
            self._layouts.add(layout)
            self._pass.programs.append(self._program_for(batch))
        failing = self._pass.count.failing
        if not self._inspector.decide(self._pass, batch):
            self.findings.note(_FIELD_MISSING)
        elif self._looks_for_labels and self._pass.count.failing == failing:
            self._look_for_labels(batch)

    def _program_for(self, batch: LoaderBatch) -> Program:
        """The program of every batch with this one's layout."""
        values: Leaves = {path: Value() for path in batch.leaves}
        template = with_leaves(batch.value, values)
        if self._step:
            arguments = _Arguments(["model", "batch"], (template,))
        else:
            arguments = _arguments_of_forward(self._model, batch.value, template)
        self._stored = self._stored or self._store_model(batch)
        model, digest = self._stored
        modules = named_modules(self._model).values()
        record = CallRecord(
            model=digest,
            target="",
            function=0 if self._step else None,
            inputs=named_inputs([*arguments.names, *arguments.kwargs]),
            positional=len(arguments.names),
            state=[],
            training="".join(str(int(module.training)) for module in modules),
            on_host=False,
        )
        return Program.of_call(
            Callee(model, record), arguments.args, arguments.kwargs, batch.leaves, values
        )

    def _store_model(self, batch: LoaderBatch) -> tuple[StoredModel, str]:
        """Write the model's record, with the step and the classes that its batches hold."""
        encoder = Encoder(0)
        encoder.encode(batch.value)
        classes = {cls for cls in encoder.classes if not cls.__module__.startswith("transformers.")}
        path = Path(self.findings.folder, "model")
        description = store_model(self._model, path, classes, [self._step] if self._step else [])
        self._sources.note_functions(description.functions)
        return StoredModel(path), description.record.digest

    def _look_for_labels(self, batch: LoaderBatch) -> None:
        """Note a field that would break a loss which was not seen.

        Such a field is not given to the model, and has an integer for each row of its scores.
        """
        _, program = self._pass.recent[-1]
        for path, labels in batch.leaves.items():
            if path in program.inputs or not _may_be_labels(labels):
                continue
            scores = self._inspector.judge.judge(program, batch.leaves).output_shapes
            classes = _count_classes(scores, tuple(labels.shape))
            labels = labels.long()
            outside = (labels >= classes) | ((labels < 0) & (labels != _IGNORED_LABEL))
            if classes > 1 and outside.any():
                what = (
                    f"{path_name(path)} holds {int(labels[outside][0])} in batch {batch.position}, "
                    f"and the model gives {classes} scores: "
                    "a loss that takes it for a class will assert"
                )
                self.findings.note(PreflightGap(what, _GIVE_A_STEP))
                self._looks_for_labels = False


def _may_be_labels(leaf: Any) -> bool:
    return (
        isinstance(leaf, Tensor) and leaf.dtype in (torch.int64, torch.uint8) and leaf.numel() > 0
    )


def _count_classes(outputs: Iterable[tuple[int, ...]], labels: tuple[int, ...]) -> int:
    """The size of the one axis, last or second, that an output has beyond the labels'. Else 0."""
    for shape in filter(all, outputs):
        if shape and shape[:-1] == labels:
            return shape[-1]
        if len(shape) > 1 and (shape[0], *shape[2:]) == labels:
            return shape[1]
    return 0


@dataclass
class _Arguments:
    """A call's arguments, with a `Value` in place of each of the batch's leaves."""

    names: list[str]  # of the positional ones
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


def _arguments_of_forward(model: Module, batch: Any, template: Any) -> _Arguments:
    """A mapping goes by name, a sequence fills what is required, and anything else goes whole."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [each.name for each in parameters if each.kind in _BY_POSITION]
    required = [
        each.name for each in parameters if each.name in positional and each.default is each.empty
    ]
    has_parts = not isinstance(template, Value)
    if has_parts and isinstance(batch, Mapping):
        fields = dict(template.items())
        named = {each.name for each in parameters if each.kind in _BY_NAME}
        if named & fields.keys() and fields.keys() >= set(required):
            if any(each.kind is each.VAR_KEYWORD for each in parameters):
                named.update(key for key in fields if isinstance(batch[key], Tensor))
            return _Arguments([], (), {key: item for key, item in fields.items() if key in named})
        if len(positional) != 1:
            given = ", ".join(map(str, fields))
            wanted = ", ".join(required or sorted(named)[:6])
            raise ReplayError(f"the batch has {given}, and forward takes {wanted}; {_GIVE_A_STEP}.")
    names = positional or ["arg0"]
    if has_parts and isinstance(batch, (list, tuple)):
        count = max(len(required), 1)
        if len(batch) < count:
            raise ReplayError(
                f"the batch has {len(batch)} parts, and forward needs {count}; {_GIVE_A_STEP}."
            )
        return _Arguments(names[:count], tuple(template[:count]))
    return _Arguments(names[:1], (template,))
