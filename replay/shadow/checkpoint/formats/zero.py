"""A DeepSpeed checkpoint folder, of any ZeRO stage.

DeepSpeed's own reader would run what its pickles name.
"""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..stored import Damaged, StateDict, StoredTensor, Tensors, UnreadableCheckpoint, natural_order
from .inert_pickle import FileTensor
from .torch_file import load_inert

OWN_FILE = re.compile(r"[-_](model|optim)_states\.pt$")
_MODEL_FILES = "*mp_rank_*_model_states.pt"
_MODEL_PARALLEL_FILES = ("*mp_rank_01_model_states.pt", "layer_*-model_states.pt")


def latest(folder: Path) -> Path | None:
    """The folder of the last save, if ``folder`` is the one that was given to `save_checkpoint`."""
    pointer = folder / "latest"
    if not pointer.is_file() or pointer.stat().st_size > 255:
        return None
    tagged = folder / Path(pointer.read_text(errors="replace").strip()).name
    return tagged if tagged != folder and recognises(tagged) else None


def recognises(folder: Path) -> bool:
    return any(folder.glob(_MODEL_FILES))


def read(folder: Path) -> StateDict:
    if any(any(folder.glob(pattern)) for pattern in _MODEL_PARALLEL_FILES):
        cause = "DeepSpeed split it by tensor or pipeline parallelism"
        remedy = "Merge it into one state dict with the tools of your training code"
        raise UnreadableCheckpoint(folder, cause, remedy)
    whole = folder / "mp_rank_00_model_states.pt"  # below stage 3, it holds whole parameters
    if whole.is_file():
        model: Any = load_inert(whole)
        return StateDict(folder, _whole_tensors(model))
    return StateDict(folder, _stage_3(folder))


def _whole_tensors(model: dict[str, Any]) -> Tensors:
    saved = (model["module"] or {}).items()
    return {
        name: StoredTensor(t.shape, t.dtype, t.read)
        for name, t in saved
        if isinstance(t, FileTensor) and t.numel
    }


def _by_rank(folder: Path, pattern: str) -> list[Any]:
    return [load_inert(path) for path in sorted(folder.glob(pattern), key=natural_order)]


def _stage_3(folder: Path) -> Tensors:
    """Return the tensors of ZeRO stage 3.

    Each rank holds an equal, padded slice of every parameter. Those of trained ones lie end to end.
    """
    models = _by_rank(folder, f"zero_pp_rank_{_MODEL_FILES}")
    saves = _by_rank(folder, "*zero_pp_rank_*_optim_states.pt")
    optimizers = [saved["optimizer_state_dict"] for saved in saves]
    if not optimizers:
        cause = "ZeRO stage 3 keeps the weights in the *_optim_states.pt files, and it has none"
        raise UnreadableCheckpoint(folder, cause, "Copy those too")
    counts = optimizers[0]["partition_count"]
    ranks = max(counts) if isinstance(counts, list) else counts
    if not models or len(optimizers) != ranks:
        found = min(len(optimizers), len(models))
        raise Damaged(folder, f"{ranks} ranks saved it, and it has the files of {found}")
    tensors = _whole_tensors(models[0])
    flat_groups = [optimizer["fp32_flat_groups"] for optimizer in optimizers]
    start = 0
    for group in models[0]["param_shapes"]:
        for name, shape in group.items():
            stop = start + math.ceil(math.prod(shape) / ranks)
            read = functools.partial(_join_spans, flat_groups, start, stop, shape)
            tensors[name] = StoredTensor(shape, torch.float32, read)
            start = stop
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        if len(models) != ranks:
            cause = f"{ranks} ranks saved it, and it has the frozen weights of {len(models)}"
            raise Damaged(folder, cause)
        pieces = [model["frozen_param_fragments"][name] for model in models]
        read = functools.partial(_join, pieces, shape)
        tensors[name] = StoredTensor(shape, pieces[0].dtype, read)
    return tensors


def _join_spans(
    ranks: list[list[FileTensor]], start: int, stop: int, shape: tuple[int, ...]
) -> Tensor:
    pieces = []
    for groups in ranks:
        before = 0
        for group in groups:
            pieces.append(group.part(start - before, stop - before))
            before += group.numel
    return _join([piece for piece in pieces if piece.numel], shape)


def _join(pieces: list[FileTensor], shape: tuple[int, ...]) -> Tensor:
    return torch.cat([piece.read().reshape(-1) for piece in pieces])[: math.prod(shape)].view(shape)
