"""What a trainer plans to do with its loaders, and how Accelerate hands their batches to the ranks."""

from __future__ import annotations

import math
import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from .libraries import LIBRARIES, READS_AHEAD, package_of
from .trainers import RunningTrainer

# They make a loader from the user's, which their code calls `dataloader`.
LOADER_REBUILDERS = frozenset(("accelerate", "lightning", "lightning_fabric", "pytorch_lightning"))


@dataclass(frozen=True)
class Dispatch:
    """How the batches that one rank reads reach the others. By default each reads its own."""

    is_reader: bool = True
    batches_a_step: int = 1  # one for each rank
    splits: int = 1  # the ranks among which each batch is divided


def handing_loaders() -> list[type]:
    """The classes of Accelerate's loaders, if it is imported."""
    module = sys.modules.get(READS_AHEAD)
    return [module.DataLoaderShard, module.DataLoaderDispatcher] if module else []


def dispatch_of(loader: Any) -> Dispatch | None:
    """None unless it is a loader that only rank 0 reads."""
    if type(loader).__name__ != "DataLoaderDispatcher":
        return None
    state = sys.modules[READS_AHEAD].PartialState()
    is_reader = state.process_index == 0
    if vars(loader).get("split_batches"):
        return Dispatch(is_reader, splits=state.num_processes)
    return Dispatch(is_reader, batches_a_step=state.num_processes)


@dataclass(frozen=True)
class Schedule:
    """All in batches, counted from the one that is running."""

    accumulation: int = 1
    left: int | None = None  # that the trainer will read at most
    first_evaluation: int | None = None  # where it evaluates within an epoch
    between_evaluations: int = 1
    evaluation_size: int = 0
    epochs_before_evaluation: int = 1

    def evaluated_before(self, batch: int) -> int:
        """How many batches of evaluation come before this training batch."""
        if self.first_evaluation is None or batch < self.first_evaluation:
            return 0
        return self.evaluation_size * (
            1 + (batch - self.first_evaluation) // self.between_evaluations
        )


def _is_lightning(trainer: RunningTrainer) -> bool:
    return "fit" in trainer.kind.methods


def schedule_of(trainer: RunningTrainer | None, engine: Any, training: bool) -> Schedule:
    """``engine`` is DeepSpeed's, where there is one."""
    if trainer is None:
        return Schedule(engine.gradient_accumulation_steps() if engine else 1)
    if _is_lightning(trainer):
        return _of_lightning(trainer.instance, training)
    return (
        _of_transformers(trainer.instance)
        if training and trainer.instance.is_in_train
        else Schedule()
    )


def _evaluation_setting(args: Any) -> str:
    return "eval_strategy" if hasattr(args, "eval_strategy") else "evaluation_strategy"


def _of_transformers(trainer: Any) -> Schedule:
    args, state = trainer.args, trainer.state
    window = args.gradient_accumulation_steps
    left = (state.max_steps - state.global_step) * window
    if getattr(args, _evaluation_setting(args)) != "steps":
        return Schedule(window, left)
    period = int(getattr(state, "eval_steps", args.eval_steps))
    sets = (
        trainer.eval_dataset.values()
        if isinstance(trainer.eval_dataset, dict)
        else [trainer.eval_dataset]
    )
    size = sum(
        math.ceil(len(s) / (args.eval_batch_size * args.world_size))
        for s in sets
        if isinstance(s, Sized)
    )
    return Schedule(
        window, left, (period - state.global_step % period) * window, period * window, size
    )


def _of_lightning(trainer: Any, training: bool) -> Schedule:
    if not trainer.training:
        is_limited = trainer.validating and len(trainer.num_val_batches) == 1
        return Schedule(
            left=_finite(trainer.fit_loop.epoch_loop.val_loop.max_batches[:1])
            if is_limited
            else None
        )
    window, done = trainer.accumulate_grad_batches, trainer.fit_loop.epoch_loop.batch_idx
    limits = [trainer.num_training_batches - done]
    if trainer.max_steps > 0:
        limits.append((trainer.max_steps - trainer.global_step) * window)
    period = _finite([trainer.val_check_batch or math.inf])
    if not (trainer.enable_validation and period and period < trainer.num_training_batches):
        return Schedule(
            window, _finite(limits), epochs_before_evaluation=trainer.check_val_every_n_epoch or 1
        )
    size = _finite([sum(trainer.fit_loop.epoch_loop.val_loop.max_batches)]) or 0
    return Schedule(window, _finite(limits), period - done % period, period, size)


def _finite(limits: list[float]) -> int | None:
    least = min(limits, default=math.inf)
    return None if least == math.inf else int(least)


@dataclass(frozen=True)
class Evaluation:
    """A loader that a trainer evaluates with."""

    name: str
    loader: Any
    is_planned: bool = True  # the trainer reads it by itself, during training
    is_like_training: bool = False  # its batches take the same way to the same loss
    is_made_anew: bool = False  # for each evaluation
    is_whole_on_each_rank: bool = False  # it is not sharded, or not yet
    limit: int | None = None  # on its batches
    originals: tuple[Any, ...] = ()  # the user's loaders that it may stand for
    remedy: str | None = None  # that would show how its batches are used


def evaluations_of(trainer: RunningTrainer) -> list[Evaluation]:
    """It may call the user's own code, to make the loaders."""
    if _is_lightning(trainer):
        return _evaluations_of_lightning(trainer.instance)
    return _evaluations_of_transformers(trainer.instance)


def _evaluations_of_transformers(trainer: Any) -> list[Evaluation]:
    data = trainer.eval_dataset
    if data is None:
        return []
    is_planned = getattr(trainer.args, _evaluation_setting(trainer.args)) != "no"
    steps = (
        getattr(type(trainer), name)
        for name in ("evaluation_loop", "prediction_step", "training_step")
    )
    is_stock = all(package_of(step.__module__) in LIBRARIES for step in steps)
    evaluations = []
    for key, dataset in data.items() if isinstance(data, dict) else [(None, data)]:
        loader = (
            trainer.get_eval_dataloader() if key is None else trainer.get_eval_dataloader(dataset)
        )
        evaluation = Evaluation(
            "Trainer's eval loader" if key is None else f"Trainer's eval loader {key!r}",
            loader,
            is_planned,
            is_like_training=is_stock,
            is_made_anew=True,
            is_whole_on_each_rank=dispatch_of(loader) is not None,
            originals=(getattr(loader, "base_dataloader", None),),
        )
        evaluations.append(evaluation)
    return evaluations


def _evaluations_of_lightning(trainer: Any) -> list[Evaluation]:
    if not trainer.enable_validation:
        return []
    loop = trainer.fit_loop.epoch_loop.val_loop
    combined = loop._combined_loader
    is_set_up = combined is not None
    if not is_set_up:
        given = loop._data_source.dataloader()
        combined_class = sys.modules[type(loop).__module__].CombinedLoader
        combined = (
            given if isinstance(given, combined_class) else combined_class(given, "sequential")
        )
    limits = loop.max_batches if is_set_up else []
    if type(trainer.limit_val_batches) is int:
        limits = [trainer.limit_val_batches] * len(combined.flattened)
    return [
        Evaluation(
            "Lightning's validation loader",
            loader,
            is_whole_on_each_rank=not is_set_up,
            limit=_finite(limits[number : number + 1]),
            remedy="run the preflight with num_sanity_val_steps=2, which shows what validation_step does",
        )
        for number, loader in enumerate(combined.flattened)
    ]
