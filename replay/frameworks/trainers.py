"""Read the step number of the trainer that is running. A new trainer is one entry in `TRAINERS`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..store.secrets import screened
from .callsite import first_argument


@dataclass(frozen=True)
class Trainer:
    """How to find a library's trainer on the stack, and how it numbers its steps."""

    modules: tuple[str, ...]
    methods: tuple[str, ...]  # the entry points, whose first argument is the trainer
    resume_argument: str
    steps_done: Callable[[Any], object]
    counts_from: int  # the number under which it logs its first step


TRAINERS = (
    Trainer(
        ("transformers.trainer",),
        ("train", "evaluate", "predict"),
        "resume_from_checkpoint",
        lambda trainer: trainer.state.global_step,
        counts_from=1,
    ),
    Trainer(
        ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"),
        ("fit", "validate", "test", "predict"),
        "ckpt_path",
        lambda trainer: trainer.global_step,
        counts_from=0,
    ),
)
_BY_MODULE = {module: trainer for trainer in TRAINERS for module in trainer.modules}
_METHODS = frozenset(method for trainer in TRAINERS for method in trainer.methods)


@dataclass(frozen=True)
class RunningTrainer:
    """A trainer that is on the job's stack."""

    kind: Trainer
    instance: Any

    @property
    def tokenizer(self) -> object:
        return vars(self.instance).get("processing_class")


def trainer_frame(frame: FrameType | None) -> FrameType | None:
    """Return the outermost frame of a trainer's entry point, whose few locals hold no batch."""
    found = None
    while frame is not None:
        if frame.f_code.co_name in _METHODS and frame.f_globals.get("__name__") in _BY_MODULE:
            found = frame
        frame = frame.f_back
    return found


class Trainers:
    """Finds the job's trainer, its step, and the checkpoint that it resumed from."""

    def __init__(self) -> None:
        self.engine: weakref.ref[Any] | None = None  # the last DeepSpeed engine that was called
        self.resumed_from: str | None = None

    def running(self, frame: FrameType | None) -> RunningTrainer | None:
        found = trainer_frame(frame)
        self.resumed_from = None
        if found is None:
            return None
        kind = _BY_MODULE[found.f_globals["__name__"]]
        resumed = found.f_locals.get(kind.resume_argument)
        if resumed and isinstance(resumed, (str, os.PathLike)):
            self.resumed_from = screened(str(resumed))
        return RunningTrainer(kind, first_argument(found))

    def global_step(self, trainer: RunningTrainer | None, training: bool) -> int | None:
        """Return the number under which the trainer would log the step in progress."""
        if trainer:
            done = trainer.kind.steps_done(trainer.instance)
            first = trainer.kind.counts_from
        else:
            done = getattr(self.engine and self.engine(), "global_steps", None)
            first = 1
        if not isinstance(done, int):
            return None
        return done + first if training else done
