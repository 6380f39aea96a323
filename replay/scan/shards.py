"""List the files of a dataset, in the order of its rows."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ReplayError
from .formats import TITLES

# What lies beside data and is none. Any other file is scanned, or named as not checked.
_NOT_DATA = re.compile(
    r"(readme|license|licence|citation)(\..*)?|dataset_infos?\.json|_success|_(common_)?metadata"
    r"|.*\.(md|lock|crc|py|pyc|sh|ya?ml)|\.git.*|\.ds_store|\..*\.tmp|\._.*|thumbs\.db",
    re.IGNORECASE,
)
TOOL_FOLDERS = (".git", ".cache", ".huggingface", ".ipynb_checkpoints", "__pycache__", "__MACOSX")
_HUB_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")
_SPLIT_WORD = re.compile(
    r"(?:^|[/_.-])((?:train|test|validation|valid|val|dev|eval)"
    r"(?:_(?!part|shard|chunk)[a-z]+(?![a-z\d]))*)(?=[/_.-])"
)
_CACHED_MAP = re.compile(r"(cache-[0-9a-f]+)(?:_\d+_of_\d+)?\.arrow")
_CACHED_SPLIT = re.compile(r".+?-([\w.]+?)(?:-\d{5}-of-\d{5})?\.arrow")


class Shard(NamedTuple):
    """One file of a dataset."""

    path: Path
    size: int
    split: str | None = None
    dataset: str = ""  # rows are numbered on across the shards that share this and the split
    left_out: str | None = None  # why it is not to be read


def find_shards(paths: Iterable[Path]) -> list[Shard]:
    """Return each file once: one may be named twice, or lie in a folder that is named too."""
    once: dict[str, Shard] = {}
    for path in paths:
        for shard in _shards_of(path):
            once.setdefault(os.path.abspath(shard.path), shard)
    return list(once.values())


def sorted_entries(folder: Path) -> list[Path]:
    """Return a folder's entries in the order of whole paths, as `datasets` and `glob` sort them."""
    return sorted(folder.iterdir(), key=lambda path: f"{path}/" if path.is_dir() else str(path))


def _shards_of(path: Path) -> list[Shard]:
    try:
        if path.is_file():
            return [Shard(path, path.stat().st_size, dataset=str(path))]
        if path.is_dir():
            shards = list(_walk(path, path, {os.path.realpath(path)}))
            if not shards:
                raise ReplayError(f"{path} holds no {TITLES} files. Pass the data's folder.")
            return shards
    except OSError as error:
        raise ReplayError(
            f"cannot read {error.filename or path}: {error.strerror}. Check the path, "
            "and that the copy is complete."
        ) from None
    problem = "is not a regular file" if path.exists() else "does not exist"
    raise ReplayError(f"{path} {problem}. Pass a data file, or a folder of them.")


def _walk(folder: Path, top: Path, seen: set[str]) -> Iterator[Shard]:
    if (folder / "dataset_dict.json").is_file():
        for split in _listed_in(folder / "dataset_dict.json", "splits"):
            yield from _saved_dataset(_inside(folder, split), split)
        return
    has_info = (folder / "dataset_info.json").is_file()  # without state.json, it is a cache
    if (folder / "state.json").is_file() and (folder == top or has_info):
        yield from _saved_dataset(folder, None)
        return
    for path in sorted_entries(folder):
        name = path.name
        is_folder = path.is_dir()
        if name in TOOL_FOLDERS or (not is_folder and _NOT_DATA.fullmatch(name)):
            continue
        if name.startswith((".", "_")):
            yield Shard(path, 0, left_out="its name starts with . or _, so loaders pass it over")
        elif is_folder:
            if (real := os.path.realpath(path)) not in seen:  # a link may lead back
                seen.add(real)
                yield from _walk(path, top, seen)
        elif not path.is_file():
            yield Shard(path, 0, left_out="it is a broken link, or not a regular file")
        elif has_info and (named := _CACHED_MAP.fullmatch(name) or _CACHED_SPLIT.fullmatch(name)):
            yield Shard(path, path.stat().st_size, named[1], str(folder))
        else:
            yield _loose_shard(path, top)


def _loose_shard(path: Path, top: Path) -> Shard:
    """Return a file that no manifest lists, in the split that its path names."""
    name = path.relative_to(top).as_posix()
    named = _HUB_SHARD.search(name)
    if named is None or named[1] in ("data", "part", "shard", "chunk"):
        named = _SPLIT_WORD.search(name)
    if named is None:
        return Shard(path, path.stat().st_size, None, str(top))
    # en/train-0.parquet and fr/train-0.parquet are two datasets.
    above = name[: named.start(1)].rpartition("/")[0]
    return Shard(path, path.stat().st_size, named[1], str(top / above))


def _saved_dataset(folder: Path, split: str | None) -> list[Shard]:
    """Return the files that state.json lists, and not the caches that `map` leaves beside them."""
    shards = []
    for entry in _listed_in(folder / "state.json", "_data_files"):
        path = _inside(folder, entry.get("filename") if isinstance(entry, dict) else None)
        shards.append(Shard(path, path.stat().st_size, split, str(folder)))
    return shards


def _listed_in(manifest: Path, key: str) -> list[Any]:
    try:
        listed = json.loads(manifest.read_bytes())[key]
    except (ValueError, KeyError, TypeError, RecursionError):
        listed = None
    if not isinstance(listed, list):
        raise ReplayError(f"{manifest} is damaged: it has no list {key!r}. Save the dataset again.")
    return listed


def _inside(folder: Path, name: object) -> Path:
    """Return the file that a manifest names, which may only be one in its folder."""
    if not isinstance(name, str) or "\0" in name:
        raise ReplayError(
            f"{folder} lists {name!r}, which is not a file name. Save the dataset again."
        )
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise ReplayError(
            f"{folder} lists {name!r}, which leads outside the folder. Save it again, "
            "or copy it with `cp -rL`."
        )
    return folder / name
