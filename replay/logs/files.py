"""Find the logs among the paths that the user gave."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import ReplayError
from ..frameworks.launchers import LAUNCHERS

MOST_FILES = 20_000

# Code and documents quote errors that never happened, and weights and data are slow to open one by one.
_NOT_LOGS = re.compile(
    r"\.(?:py[cix]?|md|rst|sh|sbatch|slurm|c|cc|cpp|cuh?|hp*|js|ya?ml|toml|patch|diff"
    r"|safetensors|pth?|ckpt|bin|np[yz]|pkl|parquet|arrow|png|jpe?g|so)$",
    re.IGNORECASE,
)
_NOT_LOG_FOLDERS = ("__pycache__", "site-packages", "node_modules")
_RANK_IN_PATH = [re.compile(launcher.log_path) for launcher in LAUNCHERS if launcher.log_path] + [
    re.compile(
        r"(?<![a-z])(?<!node.)(?<!lora.)rank[-_.]?(?P<label>\d{1,7})(?!\d)[^/]*(?:/std\w+[^/]*)?$",
        re.IGNORECASE,
    )
]


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Return each file once, in the order given, with a folder replaced by the files in it that could be logs."""
    found: dict[str, Path] = {}
    for path in paths:
        files = _files_under(path) if os.path.isdir(path) else [path]
        for file in files:
            found.setdefault(os.path.realpath(file), file)
            if len(found) > MOST_FILES:
                raise ReplayError(
                    f"{path} brings the files to more than {MOST_FILES}. Name the job's own logs."
                )
    return list(found.values())


def label_in(path: Path) -> int | None:
    """Return the rank that a log's path names, as in `rank3.log`, or None. It may be a local rank."""
    for pattern in _RANK_IN_PATH:
        if named := pattern.search(path.as_posix()):
            return int(named["label"])
    return None


def _files_under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name not in _NOT_LOG_FOLDERS
        )
        for name in sorted(names):
            path = Path(root, name)
            if not name.startswith(".") and not _NOT_LOGS.search(name) and os.path.isfile(path):
                yield path
