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
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ReplayError
from ..store.capture import Capture
from ..store.files import DamagedRecord
from ..store.records import TokenizerRecord
from .criterion import Criterion

# It takes texts and whether to add special tokens, and returns each text's ids.
Encode = Callable[[list[str], bool], list[list[int]]]

_MOST_BYTES = 256 << 20
_NAME_A_TOKENIZER = (
    "Name the job's with --tokenizer, or scan your DataLoader with crash.scan(loader)."
)


class NoTokenizer(Exception):
    """Text cannot be scanned. The message is the reason."""

    def __init__(
        self, reason: str = "the capture holds no tokenizer", remedy: str = _NAME_A_TOKENIZER
    ) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Tokenizer(NamedTuple):
    """Turns text into the job's token ids."""

    encode: Encode
    note: str  # what it can and cannot see
    templates: Mapping[str, str] = {}  # for chats, by name
    special_tokens: Mapping[str, object] = {}
    doubts: tuple[str, ...] = ()  # why it could miss an offender
    gives_positions: bool = True


def named_tokenizer(name: str, criterion: Criterion) -> Tokenizer:
    """Return the tokenizer of a model's name, a folder or a tokenizer.json. No code of it runs."""
    path = Path(name)
    definition = path / "tokenizer.json" if path.is_dir() else path
    has_settings = any((path / file).is_file() for file in ("tokenizer_config.json", "config.json"))
    title = f"the tokenizer {name}"
    if not has_settings and definition.is_file():
        try:
            loaded = _from_definition(definition.read_text(encoding="utf-8"))
        except (NoTokenizer, OSError, ValueError):
            raise ReplayError(
                f"cannot load {definition} as a tokenizer. "
                "Pass a tokenizer.json or its folder, and install a recent `tokenizers`."
            ) from None
        tokenizer = _whole(title, _batch_encoder(loaded), {}, {})
    else:
        loaded = _from_transformers(name)

        def encode(texts: list[str], special: bool) -> list[list[int]]:
            return loaded(texts, add_special_tokens=special, verbose=False)["input_ids"]

        templates = loaded.chat_template or {}
        if isinstance(templates, str):
            templates = {"default": templates}
        tokenizer = _whole(title, encode, templates, loaded.special_tokens_map)
    if criterion.value is None or criterion.value in loaded.get_vocab().values():
        return tokenizer
    doubt = (
        f"No token of {name} has the id {criterion.value}, on which the job crashed. "
        "If the job adds tokens, save its tokenizer after that, and pass the folder."
    )
    return tokenizer._replace(doubts=(doubt,))


def captured_tokenizer(capture: Capture | None, criterion: Criterion) -> Tokenizer | NoTokenizer:
    """Return the tokenizer that the job used, or why there is none.

    That is not raised, so that it is worked out once for all files.
    """
    ranks = capture.ranks if capture else []
    holders = {name: rank for rank in ranks for name in rank.info.tokenizers}
    if not holders:
        return NoTokenizer()
    try:
        records = [rank.tokenizer(name) for name, rank in holders.items()]
        if len(records) > 1:
            records = [record for record in records if _can_offend(record, criterion)]
        if len(records) == 1:
            return _rebuild(records[0], criterion)
    except NoTokenizer as reason:
        return reason
    except (DamagedRecord, KeyError, ValueError, TypeError, zlib.error, RecursionError):
        return NoTokenizer("the captured tokenizer is damaged")
    return NoTokenizer(
        "the job had several tokenizers, and the capture does not show which was at fault"
    )


def _whole(
    title: str, encode: Encode, templates: Mapping[str, str], special_tokens: Mapping[str, object]
) -> Tokenizer:
    """Return a tokenizer that does all that the job's does."""

    def encode_any_text(texts: list[str], special: bool) -> list[list[int]]:
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        valid = [text.encode(errors="replace").decode() for text in texts]
        try:
            return encode(valid, special) if valid else []
        except Exception as error:
            raise NoTokenizer(f"{title} fails on it ({str(error)[:120]})") from None

    note = f"Text was tokenised whole with {title}, so what your code cuts off counts too."
    return Tokenizer(encode_any_text, note, templates, special_tokens)


def _added_tokens_only(ids: dict[str, int]) -> Tokenizer:
    """Return a tokenizer that finds only these added tokens.

    A real one cuts them out of the text before all else, so their spelling is enough.
    """
    pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
    note = (
        "The capture holds only the tokenizer's vocabulary, "
        "so text was searched for the exact spelling of its added tokens."
    )
    doubt = (
        "What the tokenizer or a chat template adds or normalises was not checked. "
        "Name the job's tokenizer with --tokenizer."
    )

    def encode(texts: list[str], special: bool) -> list[list[int]]:
        return [[ids[token] for token in pattern.findall(text)] for text in texts]

    return Tokenizer(encode, note, doubts=(doubt,), gives_positions=False)


def _from_transformers(name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise ReplayError(
            f"loading the tokenizer {name} needs transformers. "
            "Run `pip install transformers`, or pass the path of its tokenizer.json."
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's, the file system's, or any tokenizer's own
        reason = " ".join(str(error).split())[:160].rstrip(".")
        raise ReplayError(
            f"cannot load the tokenizer {name} ({reason}). "
            "Pass a model's name, or a folder that the tokenizer's save_pretrained wrote."
        ) from None


def _from_definition(definition: str) -> Any:
    """Return the `tokenizers` library's tokenizer for its JSON."""
    try:
        import tokenizers
    except ImportError:
        reason = "tokenising it needs `tokenizers`"
        raise NoTokenizer(reason, "Run `pip install tokenizers`.") from None
    try:
        loaded = tokenizers.Tokenizer.from_str(definition)
    except Exception:  # the only class that it raises
        reason = "this version of `tokenizers` cannot load the captured one"
        raise NoTokenizer(reason, "Run `pip install --upgrade tokenizers`.") from None
    # These two hold whatever the job's last call asked for.
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _batch_encoder(loaded: Any) -> Encode:
    encode = getattr(loaded, "encode_batch_fast", loaded.encode_batch)
    return lambda texts, special: [found.ids for found in encode(texts, add_special_tokens=special)]


def _unpacked(record: TokenizerRecord, name: str) -> str:
    return zlib.decompressobj().decompress(record.blobs()[name].data, _MOST_BYTES).decode()


def _vocabulary(record: TokenizerRecord) -> dict[int, str]:
    return {int(index): str(token) for index, token in json.loads(_unpacked(record, "vocabulary"))}


def _can_offend(record: TokenizerRecord, criterion: Criterion) -> bool:
    if criterion.kind != "range":
        return True
    if criterion.value is not None:
        return criterion.value in _vocabulary(record)
    return not all(map(criterion.allows, _vocabulary(record)))


def _rebuild(record: TokenizerRecord, criterion: Criterion) -> Tokenizer:
    if "definition" in record.blobs():
        usage = json.loads(_unpacked(record, "usage"))
        loaded = _from_definition(_unpacked(record, "definition"))
        if usage["split_special_tokens"]:
            loaded.encode_special_tokens = True
        templates = dict(usage["chat_templates"])
        special_tokens = dict(usage["special_tokens"])
        return _whole("the captured tokenizer", _batch_encoder(loaded), templates, special_tokens)
    vocabulary = _vocabulary(record)
    offending = {index for index in vocabulary if not criterion.allows(index)}
    if criterion.kind == "range" and offending and offending.issubset(record.added):
        added = {vocabulary[index]: index for index in record.added if vocabulary.get(index)}
        return _added_tokens_only(added)
    raise NoTokenizer(
        "the capture holds only the tokenizer's vocabulary, "
        "since an older replay made it or the tokenizer is not a fast one"
    )
