"""A batch's samples as their owner knows them: by row, line, file or id in the data that was loaded.

This runs in the job at every batch. It raises nothing, runs none of the user's code, and does not import torch.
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
from ...frameworks.data.place import Place
from ...results.sample import Origin
from ...store.secrets import screened
from .layers import places_of

if TYPE_CHECKING:
    from ..patches import Patches

_MOST_FOLDERS = 1 << 15
_MASK_SUFFIXES = (".npy", ".png", ".bmp", ".tif", ".tiff", ".gif")

_wrapped: set[Method] = set()


def origins_of(dataset: object, indices: list[int], root: str) -> list[Origin]:
    """Return the origin of ``dataset[index]`` for each index. ``root`` is the job's folder."""
    try:
        paths = _Paths(os.path.abspath(root), os.getcwd())
        return [_origin(place, paths) for place in places_of(dataset, indices)]
    except Exception:  # a dataset can hold anything
        return [Origin(trail_ends="untracked")] * len(indices)


class _Paths(NamedTuple):
    root: str
    current: str  # what the job's relative paths start from


def _origin(place: Place, paths: _Paths) -> Origin:
    name = None if place.name is None else place.name.text
    file = None if place.file is None else _shown(place.file, paths)
    data_path = None if place.data_path is None else _shown(place.data_path, paths)
    if data_path == os.curdir and file is not None:
        data_path = file  # the job's folder holds much besides data

    if place.name is not None and place.name.is_file:
        folder, _, base = place.name.text.rpartition("/")
        if "://" in folder:  # an address may hold a token
            name = base
        elif folder and _is_folder(
            folder, paths
        ):  # otherwise the dataset joins it to a folder of its own
            folder = _shown(folder, paths)
            name = base if folder == os.curdir else f"{folder}/{base}"
            if file is None:
                file = name
                if place.name.is_target and base.lower().endswith(_MASK_SUFFIXES):
                    data_path = folder
    # A name or a path may be a signed URL.
    name, file, data_path, source = [
        text and screened(text) for text in (name, file, data_path, place.source)
    ]
    return Origin(
        place.row, name, file, place.line, data_path, place.trail_ends, source, place.file_row
    )


@functools.lru_cache(maxsize=_MOST_FOLDERS)
def _is_folder(path: str, paths: _Paths) -> bool:
    return os.path.isdir(os.path.join(paths.current, path))


@functools.lru_cache(maxsize=_MOST_FOLDERS)
def _shown(path: str, paths: _Paths) -> str:
    path = os.path.normpath(os.path.join(paths.current, path))
    return os.curdir if path == paths.root else path.removeprefix(paths.root + os.sep)


def follow_datasets(patches: Patches | None) -> None:
    """Keep the trail of rows through the `datasets` library, from now or from when the job imports it.

    Without ``patches``, which need torch, this holds until the process ends. A second call changes nothing.
    """
    if LAST_IMPORTED in sys.modules:
        _wrap_methods(patches)
    elif not any(type(finder) is _ImportWatcher for finder in sys.meta_path):
        watcher = _ImportWatcher(LAST_IMPORTED, lambda: _wrap_methods(patches))
        sys.meta_path.insert(0, watcher)
        if patches is not None:
            patches.on_undo(watcher.stop)


def _wrap_methods(patches: Patches | None) -> None:
    for method in METHODS:
        # Another version may lack the method, and the user may have a `datasets` package of their own.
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
        with contextlib.suppress(Exception):  # the result then has no trail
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


class _ImportWatcher:
    """Calls ``imported`` once the module ``name`` has run."""

    def __init__(self, name: str, imported: Callable[[], None]) -> None:
        self._name, self._imported = name, imported

    def stop(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader = spec.loader if spec else None
        if (
            loader is None
            or isinstance(loader, type)
            or "exec_module" in getattr(loader, "__dict__", ["exec_module"])
        ):
            return spec

        def exec_module(module: Any) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            if self in sys.meta_path:
                self.stop()
                self._imported()

        vars(loader)["exec_module"] = exec_module
        return spec
