"""The job's tokenizer: rebuilt from a capture, or loaded by the name that the user gives.

A captured definition is data, so no code from the capture runs, and neither torch nor transformers
is imported.
"""

from __future__ import annotations

import importlib.util
import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ReplayError
from ..store.capture import Capture
from ..store.files import DamagedRecord
from ..store.records import TokenizerRecord
from .chat import Message, render_chat
from .criterion import Criterion
from .request import NoTokenizer, TextReader

_MOST_BYTES = 256 << 20


@dataclass
class _WholeTokenizer:
    """Tokenises as the job does."""

    title: str
    encode_batch: Callable[[list[str], bool], list[list[int]]]
    templates: Mapping[str, str] = field(default_factory=dict)
    special_tokens: Mapping[str, object] = field(default_factory=dict)
    doubt: str | None = None
    gives_positions: bool = True

    def __post_init__(self) -> None:
        self.note = (
            f"Text was tokenised whole with {self.title}, so what your code cuts off counts too."
        )

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        whole = [
            text if text.isascii() else text.encode(errors="replace").decode() for text in texts
        ]
        try:
            return self.encode_batch(whole, add_special_tokens) if whole else []
        except Exception as error:
            raise NoTokenizer(f"{self.title} fails on it ({str(error)[:120]})") from None

    def render(self, chat: list[Message], row: Mapping[str, Any]) -> str | None:
        return (
            render_chat(self.templates, self.special_tokens, chat, row) if self.templates else None
        )


class _AddedTokens:
    """A tokenizer cuts added tokens out of the text before all else, so their spelling is enough to find them."""

    gives_positions = False

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self._pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
        self.note = (
            "The capture holds only the tokenizer's vocabulary, "
            "so text was searched for the exact spelling of its added tokens."
        )
        self.doubt: str | None = (
            "What the tokenizer or a chat template adds or normalises was not checked. "
            "Name the job's tokenizer with --tokenizer."
        )

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return [[self._ids[token] for token in self._pattern.findall(text)] for text in texts]

    def render(self, chat: list[Message], row: Mapping[str, Any]) -> None:
        return None


def named_tokenizer(name: str, criterion: Criterion) -> TextReader:
    """Return the tokenizer of a model's name, a folder or a tokenizer.json. None of its code runs."""
    path = Path(name)
    definition = path / "tokenizer.json" if path.is_dir() else path
    has_settings = any((path / file).is_file() for file in ("tokenizer_config.json", "config.json"))
    title = f"the tokenizer {name}"
    if not has_settings and definition.is_file():
        try:
            backend = _backend(definition.read_text(encoding="utf-8"))
        except (NoTokenizer, OSError, ValueError):
            remedy = "Pass a tokenizer.json or its folder, and install a recent `tokenizers`."
            raise ReplayError(f"cannot load {definition} as a tokenizer. {remedy}") from None
        reader = _WholeTokenizer(title, _batch_encoder(backend))
        vocabulary = backend.get_vocab()
    else:
        tokenizer = _from_transformers(name)

        def encode(texts: list[str], special: bool) -> list[list[int]]:
            return list(tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"])

        templates = tokenizer.chat_template or {}
        if isinstance(templates, str):
            templates = {"default": templates}
        reader = _WholeTokenizer(title, encode, templates, tokenizer.special_tokens_map)
        vocabulary = tokenizer.get_vocab()
    if criterion.value is not None and criterion.value not in vocabulary.values():
        reader.doubt = (
            f"No token of {name} has the id {criterion.value}, on which the job crashed. "
            "If the job adds tokens, save its tokenizer after that, and pass the folder."
        )
    return reader


def _from_transformers(name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        remedy = "Run `pip install transformers`, or pass the path of its tokenizer.json."
        raise ReplayError(f"loading the tokenizer {name} needs transformers. {remedy}")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's, the file system's, or any tokenizer's own
        reason = " ".join(str(error).split())[:160].rstrip(".")
        remedy = "Pass a model's name, or a folder that the tokenizer's save_pretrained wrote."
        raise ReplayError(f"cannot load the tokenizer {name} ({reason}). {remedy}") from None


def _backend(definition: str) -> Any:
    """Return the `tokenizers` library's tokenizer for its JSON."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise NoTokenizer(
            "tokenising it needs `tokenizers`", "Run `pip install tokenizers`."
        ) from None
    try:
        backend = Tokenizer.from_str(definition)
    except Exception:  # the only class that it raises
        reason = "this version of `tokenizers` cannot load the captured one"
        raise NoTokenizer(reason, "Run `pip install --upgrade tokenizers`.") from None
    # These two hold whatever the job's last call asked for.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _batch_encoder(backend: Any) -> Callable[[list[str], bool], list[list[int]]]:
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
    return lambda texts, special: [found.ids for found in encode(texts, add_special_tokens=special)]


def captured_tokenizer(capture: Capture, criterion: Criterion) -> TextReader | None:
    """Return the tokenizer that the job used, or None where the capture holds none."""
    holders = {name: rank for rank in capture.ranks for name in rank.info.tokenizers}
    try:
        records = [rank.tokenizer(name) for name, rank in holders.items()]
        if len(records) > 1:
            records = [record for record in records if _can_offend(record, criterion)]
            if len(records) != 1:
                raise NoTokenizer(
                    "the job had several tokenizers, and the capture does not show which was at fault"
                )
        return _rebuild(records[0], criterion) if records else None
    except (DamagedRecord, KeyError, ValueError, TypeError, zlib.error, RecursionError):
        raise NoTokenizer("the captured tokenizer is damaged") from None


def _unpacked(record: TokenizerRecord, name: str) -> str | None:
    blob = record.blobs().get(name)
    return (
        None if blob is None else zlib.decompressobj().decompress(blob.data, _MOST_BYTES).decode()
    )


def _vocabulary(record: TokenizerRecord) -> dict[int, str]:
    return {
        int(index): str(token) for index, token in json.loads(_unpacked(record, "vocabulary") or "")
    }


def _can_offend(record: TokenizerRecord, criterion: Criterion) -> bool:
    if criterion.kind != "range":
        return True
    vocabulary = _vocabulary(record)
    return (
        criterion.value in vocabulary
        if criterion.value is not None
        else not all(map(criterion.allows, vocabulary))
    )


def _rebuild(record: TokenizerRecord, criterion: Criterion) -> TextReader:
    definition = _unpacked(record, "definition")
    if definition is not None:
        usage = json.loads(_unpacked(record, "usage") or "")
        backend = _backend(definition)
        if usage["split_special_tokens"]:
            backend.encode_special_tokens = True
        templates, special_tokens = dict(usage["chat_templates"]), dict(usage["special_tokens"])
        return _WholeTokenizer(
            "the captured tokenizer", _batch_encoder(backend), templates, special_tokens
        )
    vocabulary, added = _vocabulary(record), set(record.added)
    offending = {index for index in vocabulary if not criterion.allows(index)}
    if criterion.kind == "range" and offending and offending <= added:
        return _AddedTokens({vocabulary[index]: index for index in added if vocabulary.get(index)})
    raise NoTokenizer(
        "the capture holds only the tokenizer's vocabulary, "
        "since an older replay made it or the tokenizer is not a fast one"
    )
