"""One file of `torch.save`.

It holds a state dict, alone or anywhere inside other dicts, or with `--trust` a whole module.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ....torchapi import MEMBER_TABLES
from ..stored import Damaged, StateDict, StoredTensor, UnreadableCheckpoint, brief
from .inert_pickle import ZIP_MAGIC, FileTensor, Inert, NeedsTorch, NotTorch, unpickle

_MAX_DEPTH = 64
SAVE_STATE_DICT = "Save the weights with torch.save(model.state_dict(), FILE)"
_TRUST = "Pass --trust if you trust whoever made it, or save model.state_dict()"
_SAVE_WHOLE = "Save a full state dict, or use torch.distributed.checkpoint"
# Objects that stand where a state dict has its tensors.
_NOT_PLAIN = {
    "DTensor": ("one rank's part of sharded tensors", _SAVE_WHOLE),
    "ShardedTensor": ("one rank's part of sharded tensors", _SAVE_WHOLE),
    "_rebuild_meta_tensor_no_storage": (
        "meta tensors, which have no values",
        "Save the model once it is loaded",
    ),
    "_rebuild_qtensor": ("quantised tensors", "Give the weights from before quantisation"),
}


def recognises(head: bytes) -> bool:
    is_pickle = head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5")
    return is_pickle or head.startswith(ZIP_MAGIC)


def read(path: Path, trusted: bool) -> StateDict:
    try:
        saved = load_inert(path)
    except Damaged:
        raise
    except UnreadableCheckpoint:
        if not trusted:
            raise
        saved = _load_trusted(path)
    walk = _TensorCollector(path, trusted)
    walk.visit(saved, ())
    return walk.state


def load_inert(path: Path) -> object:
    try:
        return unpickle(lambda: path.open("rb"))
    except NotTorch:
        cause = "it is a zip file that torch.save did not write"
        remedy = "Unpack it if it holds a checkpoint, or save model.state_dict()"
        raise UnreadableCheckpoint(path, cause, remedy) from None
    except NeedsTorch as kind:
        cause = f"it is {kind}, and loading that may run its code"
        raise UnreadableCheckpoint(path, cause, _TRUST) from None
    except (EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise Damaged(path, "it is cut short") from None
        failure = brief(error)
    except OSError:
        raise
    except Exception as error:
        failure = brief(error)
    cause = f"its pickle does not load unless its code is run, or is damaged ({failure})"
    raise UnreadableCheckpoint(path, cause, _TRUST)


def _load_trusted(path: Path) -> object:
    try:
        with path.open("rb") as file:
            return torch.load(file, "cpu", weights_only=False)
    except Exception as error:
        cause = f"torch.load fails on it ({brief(error)})"
        raise UnreadableCheckpoint(path, cause, SAVE_STATE_DICT) from None


class _TensorCollector:
    """Collects every tensor under the keys that lead to it."""

    def __init__(self, path: Path, trusted: bool) -> None:
        self.state = StateDict(path, {})
        self._trusted = trusted
        self._seen: dict[int, object] = {}

    def visit(self, value: object, keys: tuple[str, ...]) -> None:
        name = ".".join(keys)
        if isinstance(value, FileTensor):
            self.state.tensors[name] = StoredTensor(value.shape, value.dtype, value.read)
        elif isinstance(value, Tensor):
            self.state.tensors[name] = StoredTensor(tuple(value.shape), value.dtype, value.detach)
        elif id(value) not in self._seen and len(keys) < _MAX_DEPTH:
            self._seen[id(value)] = value
            for key, child in self._children(value):
                self.visit(child, (*keys, str(key)))

    def _children(self, value: object) -> Iterator[tuple[object, object]]:
        if isinstance(value, Mapping):
            yield from ((key, child) for key, child in value.items() if isinstance(key, (str, int)))
        elif isinstance(value, (list, tuple)):
            for at, child in enumerate(value):
                if not isinstance(child, (int, float, str)):
                    yield at, child
        elif isinstance(value, torch.nn.Module):
            yield from value.state_dict().items()
        elif isinstance(value, Inert):
            yield from self._children(value.entries)
            yield from self._attributes(value)

    def _attributes(self, value: Inert) -> Iterator[tuple[object, object]]:
        if known := _NOT_PLAIN.get(value.origin.rpartition(".")[2]):
            what, remedy = known
            self.state.left_out = UnreadableCheckpoint(self.state.path, f"it holds {what}", remedy)
            return
        state = value.state if isinstance(value.state, dict) else {}
        if "_parameters" not in state:
            yield from self._children(state)
        elif self._trusted:
            for part in MEMBER_TABLES:
                yield from self._children(state.get(part))
        else:
            cause = f"it holds a pickled module ({value.origin}), not a state dict"
            self.state.left_out = UnreadableCheckpoint(self.state.path, cause, _TRUST)
