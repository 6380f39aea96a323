"""List the files of a dataset, in the order of its rows."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ReplayError

_DATA_NAME = re.compile(r"\.(?:parquet|pq|arrows?|feather|ipc|(?:jsonl|ndjson)(?:\.gz)?|json\.gz)$", re.IGNORECASE)
_METADATA_NAMES = ("dataset_info.json", "dataset_infos.json", "state.json", "config.json", "metadata.json")
_SPLIT_NAME = re.compile(r"(?:^|[/_.-])(train|test|validation|valid|val|dev|eval)(?=[/_.-])")


class Shard(NamedTuple):
    path: Path
    split: str | None
    size: int


def find_shards(path: Path) -> list[Shard]:
    try:
        if path.is_file():
            return [_shard(path, None)]
        if (path / "dataset_dict.json").is_file():
            splits = _listed_in(path / "dataset_dict.json", "splits")
            return [shard for split in splits for shard in _saved_dataset(_inside(path, split), split)]
        if (path / "state.json").is_file():
            return _saved_dataset(path, None)
        if path.is_dir():
            return _loose_shards(path)
    except OSError as error:
        raise ReplayError(
            f"cannot read {error.filename or path}: {error.strerror}. Check the path, and that the copy is complete."
        ) from None
    problem = "is not a regular file" if path.exists() else "does not exist"
    raise ReplayError(f"{path} {problem}. Pass a Parquet, Arrow or JSON Lines file, or a folder of them.")


def _saved_dataset(folder: Path, split: str | None) -> list[Shard]:
    """Only the files that state.json lists: `map` leaves cache files beside them."""
    entries = _listed_in(folder / "state.json", "_data_files")
    names = [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]
    return [_shard(_inside(folder, name), split) for name in names]


def _listed_in(manifest: Path, key: str) -> list[Any]:
    try:
        listed = json.loads(manifest.read_bytes())[key]
    except (ValueError, KeyError, TypeError, RecursionError):
        listed = None
    if not isinstance(listed, list):
        raise ReplayError(f"{manifest} is damaged: it has no list {key!r}. Save the dataset again.")
    return listed


def _inside(folder: Path, name: object) -> Path:
    if not isinstance(name, str) or "\0" in name:
        raise ReplayError(f"{folder} lists {name!r}, which is not a file name. Save the dataset again.")
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise ReplayError(
            f"{folder} lists {name!r}, which leads outside the folder. Save it again, or copy it with `cp -rL`."
        )
    return folder / name


def _loose_shards(folder: Path) -> list[Shard]:
    # Sorted as text, as `datasets` and sorted(glob(...)) order them. Writers keep their own files under . and _.
    names = sorted(
        relative.as_posix()
        for relative in (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
        if not any(part.startswith((".", "_")) for part in relative.parts)
    )
    data = [name for name in names if _DATA_NAME.search(name)]
    data = data or [name for name in names if name.endswith(".json") and Path(name).name not in _METADATA_NAMES]
    if not data:
        raise ReplayError(f"{folder} holds no Parquet, Arrow or JSON Lines files. Pass the tokenised data's folder.")
    splits = (_SPLIT_NAME.search(name) for name in data)
    return [_shard(folder / name, split[1] if split else None) for name, split in zip(data, splits)]


def _shard(path: Path, split: str | None) -> Shard:
    return Shard(path, split, path.stat().st_size)
