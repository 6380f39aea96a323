"""One file a format. A file's first bytes say which it is in, since people name checkpoints as they like."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ....frameworks.checkpoints.files import INDEX_FILE
from ..stored import StateDict, Unreadable, brief
from . import distributed, foreign, safetensors_file, shards, torch_file, zero


def is_one_save(folder: Path) -> bool:
    """Whether the folder's files together hold one state dict."""
    return distributed.recognises(folder) or zero.recognises(folder)


def read_state(path: Path, trusted: bool) -> StateDict:
    """Opens a file, an index of shards, or a folder that ``is_one_save``. Raises only Unreadable."""
    with _explained(path):
        if path.is_dir():
            return zero.read(path) if zero.recognises(path) else distributed.read(path)
        if INDEX_FILE.search(path.name):
            return shards.read(path, lambda shard: _read_file(shard, trusted))
        return _read_file(path, trusted)


def _read_file(path: Path, trusted: bool) -> StateDict:
    if not path.is_file():
        raise Unreadable(path, "it is a pipe or a device", "Give a file on a disk")
    with path.open("rb") as file:
        head = file.read(512)
    if safetensors_file.recognises(head):
        return safetensors_file.read(path)
    if torch_file.recognises(head):
        return torch_file.read(path, trusted)
    raise foreign.refusal(path, head)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except OSError as error:
        cause = error.strerror or brief(error)
        raise Unreadable(
            Path(error.filename or path), cause, "Check that you can read the file"
        ) from None
    except Exception as error:
        cause = f"it is not laid out as replay expects ({type(error).__name__}: {brief(error)})"
        raise Unreadable(
            path, cause, "Save the weights with torch.save(model.state_dict(), FILE)"
        ) from None
