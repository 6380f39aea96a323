"""Find the tokenizer in use, and keep enough of it to name a token and to tokenise text offline."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import json
import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from ...frameworks.peek import is_exactly, library_class, peek, state_of
from ...frameworks.wrappers import cell_value
from ...jsonform import Json
from ...store.settings import Settings
from ...store.writer import Blob, record_path, write_record
from ..model.reach import functions_in, names_in

_MAX_TOKENIZERS = 4
_ROLES = ("pad", "eos", "bos", "unk", "sep", "cls", "mask")


def _subclasses(cls: Any) -> set[type]:
    return {cls, *(deeper for sub in cls.__subclasses__() for deeper in _subclasses(sub))}


def _reachable(value: Any, depth: int) -> Iterator[Any]:
    """Yield the value, and what it refers to through up to ``depth`` attributes or variables."""
    yield value
    if depth:
        inner = [*state_of(value).values(), peek(value, "__self__")]
        if type(value) is functools.partial:
            inner += [*value.args, *value.keywords.values()]
        for function in functions_in(value):
            inner += [function.__globals__.get(name) for name in names_in(function.__code__)]
            inner += map(cell_value, function.__closure__ or ())
        for item in inner:
            if not isinstance(item, (type, type(sys))):
                yield from _reachable(item, depth - 1)


class Tokenizers:
    """Saves the job's tokenizers into the run's folder, again whenever they change."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: list[weakref.ref[Any]] = []
        self._saved: list[tuple[int, int, str]] = []

    def save_changed(self, users: list[Any], search: bool) -> list[str] | None:
        """Save the tokenizers in use, and return their records' names, or None if none changed.

        They are those that a collator or trainer in ``users`` refers to, or else all that are
        alive. Looking for the live ones is slow, and happens only with ``search``.
        """
        base = library_class("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
        if base is None:
            return None
        classes = _subclasses(base)
        try:
            reached = (item for user in users for item in _reachable(user, 2))
            found = list({id(item): item for item in reached if type(item) in classes}.values())
            if not found:
                others = gc.get_referrers(*classes) if search else [ref() for ref in self._known]
                found = [item for item in others if type(item) in classes]
            state = [(id(item), len(item.get_added_vocab()), _usage(item)) for item in found]
        except Exception:  # users' objects may object to being looked at
            return None
        if state == self._saved or len(found) > _MAX_TOKENIZERS:
            return None
        self._known = list(map(weakref.ref, found))
        self._saved = state
        names = {_save(tokenizer, self._settings) for tokenizer in found}
        return sorted(filter(None, names))


def _describe(tokenizer: Any) -> tuple[Json, bytes]:
    """Return the body of a `TokenizerRecord`, and the vocabulary as JSON."""
    vocabulary = tokenizer.get_vocab()
    special = tokenizer.special_tokens_map
    body = {
        "kind": "tokenizer",
        "class": type(tokenizer).__name__,
        "size": len(vocabulary),
        "base_size": int(tokenizer.vocab_size),
        "roles": {
            role: vocabulary.get(str(special[f"{role}_token"]))
            for role in _ROLES
            if f"{role}_token" in special
        },
        "special": sorted(index for index in tokenizer.all_special_ids if index is not None),
        "added": sorted(tokenizer.get_added_vocab().values()),
    }
    return body, json.dumps(sorted((index, token) for token, index in vocabulary.items())).encode()


def _usage(tokenizer: Any) -> str:
    """Return, as JSON, what transformers adds to the definition to tokenise text or a chat."""
    templates = vars(tokenizer).get("chat_template") or {}
    usage = {
        "chat_templates": templates if isinstance(templates, dict) else {"default": templates},
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(vars(tokenizer).get("split_special_tokens")),
    }
    return json.dumps(usage, default=str)


def _backend(tokenizer: Any) -> Any:
    """Return the `tokenizers` object inside a fast tokenizer, or None."""
    backend = vars(tokenizer).get("_tokenizer")
    return backend if is_exactly(backend, "tokenizers", "Tokenizer") else None


def _pipeline(tokenizer: Any) -> bytes:
    """Return what tells apart two tokenizers with one vocabulary.

    The whole definition is slow to write out.
    """
    backend = _backend(tokenizer)
    with contextlib.suppress(Exception):  # there is no backend, or a stage is written in Python
        stages = backend.normalizer, backend.pre_tokenizer, backend.post_processor
        return b"".join(stage.__getstate__() for stage in stages if stage is not None)
    return b""


def _definition(tokenizer: Any) -> bytes | None:
    with contextlib.suppress(Exception):  # there is no backend, or a stage is written in Python
        return _backend(tokenizer).to_str().encode()
    return None


def _save(tokenizer: Any, settings: Settings) -> str | None:
    """Write the tokenizer's record, and return its name. Ranks share it, by its content."""
    try:
        body, vocabulary = _describe(tokenizer)
        usage = _usage(tokenizer).encode()
    except Exception:  # a custom tokenizer need not list its vocabulary
        return None
    content = json.dumps(body).encode() + vocabulary + usage + _pipeline(tokenizer)
    name = f"tokenizer-{hashlib.sha256(content).hexdigest()[:16]}"
    path = record_path(settings.run_dir, name)
    if not os.path.exists(path):
        draft = f"{path}.{os.urandom(4).hex()}"
        parts = {"vocabulary": vocabulary, "usage": usage, "definition": _definition(tokenizer)}
        blobs = {key: Blob.raw(zlib.compress(part, 1)) for key, part in parts.items() if part}
        write_record(draft, body, blobs, settings.share)
        os.replace(draft, path)
    return name
