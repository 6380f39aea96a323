"""A batch's samples as their owner knows them: by row, line, file or id in the loaded data.

This runs in the job at every batch. It raises nothing, runs none of the user's code, and does not
import torch.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...frameworks.data.hf_methods import LAST_IMPORTED, METHODS, Method
from ...frameworks.data.names import FileName, TargetFileName
from ...results.sample import SampleOrigin
from ...store.secrets import screened
from ..boot.sitecustomize import ImportWatcher
from .layers import trace_rows

if TYPE_CHECKING:
    from ..patches import Patches

_MOST_FOLDERS = 1 << 15
_MASK_SUFFIXES = (".npy", ".png", ".bmp", ".tif", ".tiff", ".gif")

_wrapped: set[Method] = set()


def origins_of(dataset: object, indices: list[int], root: str) -> list[SampleOrigin]:
    """Return the origin of ``dataset[index]`` for each index. ``root`` is the job's folder."""
    try:
        paths = _Paths(os.path.abspath(root), os.getcwd())
        return [_fit_to_store(origin, paths) for origin in trace_rows(dataset, indices)]
    except Exception:  # a dataset can hold anything
        return [SampleOrigin(trail_ends="untracked")] * len(indices)


class _Paths(NamedTuple):
    """The folders from which a data file's name is spelled."""

    root: str
    current: str  # what the job's relative paths start from


def _fit_to_store(origin: SampleOrigin, paths: _Paths) -> SampleOrigin:
    """Return the origin with its paths relative to the job's folder, and without secrets."""
    index, name, file, line, data_path, why_unknown, source, file_row = origin
    file = file and _shown(file, paths)
    data_path = data_path and _shown(data_path, paths)
    if data_path == os.curdir and file is not None:
        data_path = file  # the job's folder holds much besides data

    if isinstance(name, FileName):
        folder, _, base = name.rpartition("/")
        is_mask = type(name) is TargetFileName and base.lower().endswith(_MASK_SUFFIXES)
        if "://" in folder:  # an address may hold a token
            name = base
        elif folder and _is_folder(folder, paths):  # or else the dataset joins it to another
            folder = _shown(folder, paths)
            name = base if folder == os.curdir else f"{folder}/{base}"
            if file is None:
                file = name
                if is_mask:
                    data_path = folder
    texts = name, file, data_path, source  # any of them may be a signed URL
    name, file, data_path, source = [text and screened(str(text)) for text in texts]
    return SampleOrigin(index, name, file, line, data_path, why_unknown, source, file_row)


@functools.lru_cache(maxsize=_MOST_FOLDERS)
def _is_folder(path: str, paths: _Paths) -> bool:
    return os.path.isdir(os.path.join(paths.current, path))


@functools.lru_cache(maxsize=_MOST_FOLDERS)
def _shown(path: str, paths: _Paths) -> str:
    path = os.path.normpath(os.path.join(paths.current, path))
    return os.curdir if path == paths.root else path.removeprefix(paths.root + os.sep)


def follow_datasets(patches: Patches | None) -> None:
    """Follow rows through the `datasets` library, from now or from when the job imports it.

    Without ``patches``, which need torch, this holds until the process ends. A second call changes
    nothing.
    """
    if LAST_IMPORTED in sys.modules:
        _wrap_methods(patches)
    elif ImportWatcher not in map(type, sys.meta_path):
        # The job's `sitecustomize` is another copy of that module, with a class of its own.
        watcher = ImportWatcher(LAST_IMPORTED, lambda: _wrap_methods(patches))
        if patches is not None:
            patches.on_undo(watcher.stop)


def _wrap_methods(patches: Patches | None) -> None:
    for method in METHODS:
        # Another version may lack the method, and a `datasets` package may be the user's own.
        with contextlib.suppress(Exception):
            if method not in _wrapped:
                restore = _wrap(method)
                if patches is not None:
                    patches.on_undo(restore)


def _wrap(method: Method) -> Callable[[], None]:
    """Return the function that undoes the wrapping."""
    module = sys.modules[method.module]
    owner = module if method.owner is None else vars(module)[method.owner]
    original = vars(owner)[method.name]
    is_decorated = isinstance(original, (classmethod, staticmethod))
    function = original.__func__ if is_decorated else original
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with contextlib.suppress(Exception):  # the result's rows are then unknown
            method.returned(signature.bind(*args, **kwargs).arguments, result)
        return result

    replacement = type(original)(wrapper) if is_decorated else wrapper
    setattr(owner, method.name, replacement)
    _wrapped.add(method)

    def restore() -> None:
        if vars(owner).get(method.name) is replacement:
            setattr(owner, method.name, original)
            _wrapped.discard(method)

    return restore
