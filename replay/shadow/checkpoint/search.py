"""Find the state dicts at the user's path that fit the model best, or say why none does.

A folder may hold several, of one model or of many.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch.nn import Module

from ...errors import ReplayError
from ...frameworks.checkpoints.names import (
    ADAPTER_FILE,
    INDEX_FILE,
    NUMBERED_SHARD,
    TRAINING_STATE,
    WEIGHTS_FILE,
    base_of_adapter,
)
from ...store.records import ModelRecord
from ...torchapi import dtype_name
from .formats import distributed, is_one_save, read_state, weight_map, zero
from .matching import Fit, Matcher
from .stored import Damaged, StateDict, Tensors, UnreadableCheckpoint, natural_order

_MAX_SAVES = 256
_MAX_FOLDERS = 1024  # on one level
_FOLDER_LEVELS = 3  # such as out/, checkpoint-500/, pytorch_model_fsdp_0/


def best_fits(
    path: Path, model: ModelRecord, trusted: bool, modules: Mapping[str, Module] | None
) -> list[Fit]:
    """The fits that hold the most parameters, of which there is at least one.

    Raises ReplayError.
    """
    if not os.path.exists(path):
        raise ReplayError(f"{path} does not exist. Give --weights a checkpoint's file or folder.")
    try:
        return _FitFinder(model, trusted, modules).best_fits(path)
    except UnreadableCheckpoint as refusal:
        raise ReplayError(str(refusal)) from None
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}. Check that you can list it."
        raise ReplayError(message) from None


class _FitFinder:
    """Fits the state dicts that a search finds to one model."""

    def __init__(
        self, model: ModelRecord, trusted: bool, modules: Mapping[str, Module] | None
    ) -> None:
        self._trusted = trusted
        self._is_rebuilt = modules is not None
        self._matcher = Matcher(model, modules or {})
        self._parameters = {
            row.names[0]: row for row in model.tensors if row.role == "parameter" and row.names
        }
        self._base = functools.cache(self._find_base)

    def best_fits(self, path: Path) -> list[Fit]:
        search = Search(path, self._trusted)
        states, fits = self._search(search)
        most = max(map(self._coverage, fits), default=0)
        left_out = [state.left_out for state in states if state.left_out]
        if left_out and 2 * most <= len(self._parameters):
            raise left_out[0]
        if search.refusals and most == 0:
            raise search.refusals[0]
        if most == 0:
            raise ReplayError(self._why_none(path, states, fits))
        return [fit for fit in fits if self._coverage(fit) == most]

    def _search(self, search: Search) -> tuple[list[StateDict], list[Fit]]:
        """Return the state dicts and their fits. Go deeper only while parameters are lacking."""
        states: list[StateDict] = []
        fits: list[Fit] = []
        for level in search.levels():
            states += level
            fits += [self._on_its_base(fit) for state in level for fit in self._matcher.fits(state)]
            if any(self._coverage(fit) == len(self._parameters) for fit in fits):
                break
        return states, fits

    def _coverage(self, fit: Fit) -> int:
        return sum(name in self._parameters for name in fit.tensors)

    def _on_its_base(self, fit: Fit) -> Fit:
        """Add the base model's tensors to an adapter's, whose file holds only what was trained."""
        folder = base_of_adapter(fit.state.path.parent) if fit.is_adapter and fit.tensors else None
        base = self._base(folder) if folder else None
        return fit if base is None else replace(fit, tensors=base.tensors | fit.tensors)

    def _find_base(self, folder: Path) -> Fit | None:
        try:
            states = next(Search(folder, self._trusted).levels())
        except UnreadableCheckpoint:  # the report then says what is lacking
            return None
        fits = [fit for state in states for fit in self._matcher.fits(state) if not fit.is_adapter]
        return max(fits, key=self._coverage, default=None)

    def _why_none(self, path: Path, states: list[StateDict], fits: list[Fit]) -> str:
        stored = [name for state in states for name in state.tensors]
        if not stored:
            return f"{path} holds no weights. Give --weights a checkpoint's file or folder."
        misshapen = max((fit.misshapen for fit in fits), key=len, default={})
        for name, tensor in misshapen.items():
            if row := self._parameters.get(name):
                return (
                    f"{path} has {name} as {dtype_name(tensor.dtype)}{list(tensor.shape)}, "
                    f"and the model as {row.dtype}{list(row.shape)}. "
                    "Give the checkpoint of this model, whole and not quantised."
                )
        if all(ADAPTER_FILE.match(state.path.name) for state in states):
            return (
                f"{path} is a PEFT adapter that the model did not have. Give the merged weights, "
                "or its own adapter."
            )
        remedy = "Give the checkpoint of this model."
        if not self._is_rebuilt:
            remedy += (
                " If it is, its names may need converting, "
                "and for that the model must be rebuilt: try --trust."
            )
        wanted = next(iter(self._parameters), "")
        return (
            f"{path} has none of the model's parameters, such as {wanted}; it has {stored[0]}. "
            f"{remedy}"
        )


class Search:
    """The state dicts in a file or under a folder."""

    def __init__(self, path: Path, trusted: bool) -> None:
        self._path = _whole_save(path)
        self._trusted = trusted
        self.refusals: list[UnreadableCheckpoint] = []  # of what was passed over

    def levels(self) -> Iterator[list[StateDict]]:
        """The state dicts at the path, then those one folder further down, and so on.

        Raises Damaged.
        """
        if not self._path.is_dir():
            yield self._read([self._path])
            return
        folders = [self._path]
        for _ in range(_FOLDER_LEVELS):
            saves = [save for folder in folders for save in _saves_in(folder)]
            if len(saves) > _MAX_SAVES:
                cause = f"it holds {len(saves)} checkpoints, and at most {_MAX_SAVES} are searched"
                raise UnreadableCheckpoint(self._path, cause, "Give the one that you mean")
            yield self._read(saves)
            folders = [child for folder in folders for child in _subfolders(folder)]
            del folders[_MAX_FOLDERS:]

    def _read(self, saves: list[Path]) -> list[StateDict]:
        states = []
        for save in saves:
            try:
                states.append(read_state(save, self._trusted))
            except Damaged:
                raise  # another model in the folder must not silently take its place
            except UnreadableCheckpoint as refusal:
                self.refusals.append(refusal)
        return states + _joined(states)


def _whole_save(path: Path) -> Path:
    """The save that a file is one part of, or else the path itself."""
    if path.is_dir():
        return path
    is_part = path.name == distributed.METADATA or path.suffix == distributed.DATA_SUFFIX
    if (is_part or zero.OWN_FILE.search(path.name)) and is_one_save(path.parent):
        return path.parent
    if NUMBERED_SHARD.search(path.name):
        return next((index for index in _indexes(path.parent) if path.name in _listed(index)), path)
    return path


def _entries(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(visible, key=natural_order)


def _indexes(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if INDEX_FILE.search(path.name)]


def _listed(index: Path) -> set[str]:
    with contextlib.suppress(UnreadableCheckpoint, OSError):  # said when the index itself is read
        return set(weight_map(index).values())
    return set()


def _saves_in(folder: Path) -> list[Path]:
    if is_one_save(folder):
        return [folder]
    indexes = _indexes(folder)
    listed = {name for index in indexes for name in _listed(index)}
    files = []
    for path in _entries(folder):
        is_shard = path.name in listed or bool(indexes and NUMBERED_SHARD.search(path.name))
        is_weights = WEIGHTS_FILE.search(path.name) and not TRAINING_STATE.match(path.name)
        if is_weights and not is_shard and not path.is_dir():
            files.append(path)
    return [*files, *_usable(indexes, bool(files))]


def _usable(indexes: list[Path], has_other_weights: bool) -> list[Path]:
    """Return the indexes that are not leftovers.

    A download of one format may bring the other format's index, and an unsharded save leaves an old
    one behind.
    """
    with_shards = [
        index
        for index in indexes
        if any(os.path.exists(index.parent / name) for name in _listed(index))
    ]
    return with_shards if with_shards or has_other_weights else indexes


def _subfolders(folder: Path) -> list[Path]:
    children = [path for path in _entries(folder) if path.is_dir()]
    if tagged := zero.latest(folder):
        children = [tagged, *(child for child in children if not zero.recognises(child))]
    else:
        children = [child for child in children if not TRAINING_STATE.match(child.name)]
    return [child for child in children if os.access(child, os.R_OK | os.X_OK)]


def _joined(states: list[StateDict]) -> list[StateDict]:
    """Join the files of one kind and folder that share no name: they may be unindexed shards."""
    groups: dict[tuple[Path, str], list[StateDict]] = {}
    for state in states:
        if WEIGHTS_FILE.search(state.path.name):
            groups.setdefault((state.path.parent, state.path.suffix), []).append(state)
    joined = []
    for (folder, _), parts in groups.items():
        tensors: Tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        if len(parts) > 1 and len(tensors) == sum(len(part.tensors) for part in parts):
            joined.append(StateDict(folder, tensors))
    return joined
