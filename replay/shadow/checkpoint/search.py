"""Find the state dicts at a path. A folder may hold several, of one model or of many."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...frameworks.checkpoints.files import INDEX_FILE, NUMBERED_SHARD, TRAINING_STATE, WEIGHTS_FILE
from .formats import distributed, is_one_save, read_state, shards, zero
from .stored import Damaged, StateDict, Tensors, Unreadable, natural_order

_MAX_SAVES = 256
_FOLDER_LEVELS = 3  # such as out/, checkpoint-500/, pytorch_model_fsdp_0/


class Search:
    def __init__(self, path: Path, trusted: bool) -> None:
        self._path, self._trusted = _whole_save(path), trusted
        self.refusals: list[Unreadable] = []  # of what was passed over

    def levels(self) -> Iterator[list[StateDict]]:
        """The state dicts at the path, then those one folder further down, and so on. Raises Damaged."""
        if not self._path.is_dir():
            yield self._read([self._path])
            return
        folders = [self._path]
        for _ in range(_FOLDER_LEVELS):
            saves = [save for folder in folders for save in _saves_in(folder)]
            if len(saves) > _MAX_SAVES:
                cause = f"it holds {len(saves)} checkpoints, and at most {_MAX_SAVES} are searched"
                raise Unreadable(self._path, cause, "Give the one that you mean")
            yield self._read(saves)
            folders = [child for folder in folders for child in _subfolders(folder)][
                : _MAX_SAVES * 4
            ]

    def _read(self, saves: list[Path]) -> list[StateDict]:
        states = []
        for save in saves:
            try:
                states.append(read_state(save, self._trusted))
            except Damaged:
                raise  # another model in the folder must not silently take its place
            except Unreadable as refusal:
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
    return sorted(
        (path for path in folder.iterdir() if not path.name.startswith(".")), key=natural_order
    )


def _indexes(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if INDEX_FILE.search(path.name)]


def _listed(index: Path) -> set[str]:
    with contextlib.suppress(Unreadable, OSError):  # said when the index itself is read
        return set(shards.weight_map(index).values())
    return set()


def _saves_in(folder: Path) -> list[Path]:
    if is_one_save(folder):
        return [folder]
    indexes = _indexes(folder)
    listed = {name for index in indexes for name in _listed(index)}
    files = []
    for path in _entries(folder):
        is_shard = path.name in listed or bool(indexes and NUMBERED_SHARD.search(path.name))
        if WEIGHTS_FILE.search(path.name) and not (
            is_shard or TRAINING_STATE.match(path.name) or path.is_dir()
        ):
            files.append(path)
    return [*files, *_usable(indexes, bool(files))]


def _usable(indexes: list[Path], has_other_weights: bool) -> list[Path]:
    """A download of one format may bring the other format's index, and an unsharded save leaves an old one behind."""
    with_shards = [
        index
        for index in indexes
        if any(os.path.exists(index.parent / name) for name in _listed(index))
    ]
    return with_shards if with_shards or has_other_weights else indexes


def _subfolders(folder: Path) -> list[Path]:
    if tagged := zero.latest(folder):
        others = [path for path in _entries(folder) if path.is_dir() and not zero.recognises(path)]
        children = [tagged, *others]
    else:
        children = [
            path
            for path in _entries(folder)
            if path.is_dir() and not TRAINING_STATE.match(path.name)
        ]
    return [child for child in children if os.access(child, os.R_OK | os.X_OK)]


def _joined(states: list[StateDict]) -> list[StateDict]:
    """Files of one kind in one folder that share no name may be shards that have no index."""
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
