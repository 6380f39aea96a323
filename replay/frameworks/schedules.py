"""What a trainer plans to do with its loaders, and how Accelerate deals out their batches."""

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
_TRAINER_STEPS = ("evaluation_loop", "prediction_step", "training_step")


@dataclass(frozen=True)
class Dispatch:
    """How the batches that one rank reads reach the others. By default each reads its own."""

    is_reader: bool = True
    batches_a_step: int = 1  # one for each rank
    splits: int = 1  # the ranks among which each batch is divided


def handing_loaders() -> list[type]:
    """Return the classes of Accelerate's loaders, if it is imported."""
    module = sys.modules.get(READS_AHEAD)
    return [module.DataLoaderShard, module.DataLoaderDispatcher] if module else []


def dispatch_of(loader: Any) -> Dispatch | None:
    """Return how a loader that only rank 0 reads reaches the others, or None for any other."""
    if type(loader).__name__ != "DataLoaderDispatcher":
        return None
    state = sys.modules[READS_AHEAD].PartialState()
    is_reader = state.process_index == 0
    if vars(loader).get("split_batches"):
        return Dispatch(is_reader, splits=state.num_processes)
    return Dispatch(is_reader, batches_a_step=state.num_processes)


@dataclass(frozen=True)
class Schedule:
    """A trainer's plan for a loader. All is in batches, counted from the one that is running."""

    accumulation: int = 1
    left: int | None = None  # that the trainer will read at most
    first_evaluation: int | None = None  # where it evaluates within an epoch
    between_evaluations: int = 1
    evaluation_size: int = 0
    epochs_before_evaluation: int = 1

    def evaluated_before(self, batch: int) -> int:
        """Return how many batches of evaluation come before this training batch."""
        if self.first_evaluation is None or batch < self.first_evaluation:
            return 0
        evaluations = 1 + (batch - self.first_evaluation) // self.between_evaluations
        return evaluations * self.evaluation_size


def _is_lightning(trainer: RunningTrainer) -> bool:
    return "fit" in trainer.kind.methods


def schedule_of(trainer: RunningTrainer | None, engine: Any, training: bool) -> Schedule:
    """Return the plan for the running loader. ``engine`` is DeepSpeed's, where there is one."""
    if trainer is None:
        return Schedule(engine.gradient_accumulation_steps() if engine else 1)
    if _is_lightning(trainer):
        return _of_lightning(trainer.instance)
    if training and trainer.instance.is_in_train:
        return _of_transformers(trainer.instance)
    return Schedule()


def _evaluation_strategy(args: Any) -> str:
    return args.eval_strategy if hasattr(args, "eval_strategy") else args.evaluation_strategy


def _evaluation_sets(trainer: Any) -> dict[str | None, Any]:
    data = trainer.eval_dataset
    return data if isinstance(data, dict) else {None: data}


def _of_transformers(trainer: Any) -> Schedule:
    args = trainer.args
    state = trainer.state
    window = args.gradient_accumulation_steps
    left = (state.max_steps - state.global_step) * window
    if _evaluation_strategy(args) != "steps":
        return Schedule(window, left)
    period = int(getattr(state, "eval_steps", args.eval_steps))
    first = period - state.global_step % period
    size = 0
    for dataset in _evaluation_sets(trainer).values():
        if isinstance(dataset, Sized):
            size += math.ceil(len(dataset) / (args.eval_batch_size * args.world_size))
    return Schedule(window, left, first * window, period * window, size)


def _of_lightning(trainer: Any) -> Schedule:
    loop = trainer.fit_loop.epoch_loop
    if not trainer.training:
        if trainer.validating and len(trainer.num_val_batches) == 1:
            return Schedule(left=_finite(loop.val_loop.max_batches[:1]))
        return Schedule()
    window = trainer.accumulate_grad_batches
    limits = [trainer.num_training_batches - loop.batch_idx]
    if trainer.max_steps > 0:
        limits.append((trainer.max_steps - trainer.global_step) * window)
    left = _finite(limits)
    period = _finite([trainer.val_check_batch or math.inf])
    if not (trainer.enable_validation and period and period < trainer.num_training_batches):
        return Schedule(window, left, epochs_before_evaluation=trainer.check_val_every_n_epoch or 1)
    size = _finite([sum(loop.val_loop.max_batches)]) or 0
    return Schedule(window, left, period - loop.batch_idx % period, period, size)


def _finite(limits: list[float]) -> int | None:
    """Return the lowest of the limits, or None if none is finite."""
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
    """Return the trainer's evaluation loaders. Making them may call the user's own code."""
    if _is_lightning(trainer):
        return _evaluations_of_lightning(trainer.instance)
    return _evaluations_of_transformers(trainer.instance)


def _evaluations_of_transformers(trainer: Any) -> list[Evaluation]:
    if trainer.eval_dataset is None:
        return []
    homes = (getattr(type(trainer), step).__module__ for step in _TRAINER_STEPS)
    is_stock = LIBRARIES.issuperset(map(package_of, homes))
    evaluations = []
    for key, dataset in _evaluation_sets(trainer).items():
        name = "Trainer's eval loader"
        if key is None:
            loader = trainer.get_eval_dataloader()
        else:
            loader = trainer.get_eval_dataloader(dataset)
            name += f" {key!r}"
        evaluation = Evaluation(
            name,
            loader,
            is_planned=_evaluation_strategy(trainer.args) != "no",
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
        combined = loop._data_source.dataloader()
        combined_class = sys.modules[type(loop).__module__].CombinedLoader
        if not isinstance(combined, combined_class):
            combined = combined_class(combined, "sequential")
    limits = loop.max_batches if is_set_up else []
    if type(trainer.limit_val_batches) is int:
        limits = [trainer.limit_val_batches] * len(combined.flattened)
    return [
        Evaluation(
            "Lightning's validation loader",
            loader,
            is_whole_on_each_rank=not is_set_up,
            limit=_finite(limits[number : number + 1]),
            remedy="run the preflight with num_sanity_val_steps=2, "
            "which shows what validation_step does",
        )
        for number, loader in enumerate(combined.flattened)
    ]
