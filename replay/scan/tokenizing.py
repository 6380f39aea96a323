"""Turn rows of raw text and conversations into the ids that the job's tokenizer gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .chat import Message, TemplateFailure, as_chat, render_chat, texts_in
from .chunks import Chunk, flatten, from_lists
from .request import Choice, ScanRequest
from .tokenizer import NoTokenizer, Tokenizer

_PIECE_CHARACTERS = 1 << 20  # a tokenizer takes hundreds of bytes of memory for each character
_NO_TEMPLATE = "The tokenizer has no chat template, so only the messages' own text was checked."
_JOINED = (
    "Text columns were joined by line breaks; what your code puts between them was not checked."
)
_REPLACED = (
    "Some text holds U+FFFD. If that stands for bytes of another encoding, "
    "save the file as UTF-8 and scan again."
)


class _NotText(Exception):
    """A value that is neither text nor a conversation."""


class _Text(NamedTuple):
    """One sequence of a row, ready to be tokenised."""

    row: int
    text: str
    is_rendered: bool  # a chat template writes the special tokens itself


def tokenize_rows(
    samples: Mapping[int, list[list[Any]]],
    records: Mapping[int, Mapping[str, Any]],
    count: int,
    choice: Choice,
    request: ScanRequest,
) -> Chunk:
    """Return ``count`` rows as ids, or raise NoTokenizer.

    ``samples`` has each row's values to join into each sequence.
    """
    if not request.criterion.reads_text:
        raise NoTokenizer(
            "the capture does not show that this fault is in a tokenizer's output",
            "Scan the data that holds its numbers, or your DataLoader with crash.scan(loader).",
        )
    tokenizer = request.tokenizer()
    if isinstance(tokenizer, NoTokenizer):
        raise tokenizer.with_traceback(None)
    notes = [tokenizer.note]
    skipped: dict[int, str] = {}
    texts: list[_Text] = []
    # TRL puts nothing between a prompt and its answer.
    glue = "" if choice.columns[0] == "prompt" else "\n"
    if glue and len(choice.sequences[0]) > 1:
        notes.append(_JOINED)
    for row, sequences in samples.items():
        try:
            texts += [
                _Text(row, *_text_of(parts, glue, tokenizer, records[row], notes))
                for parts in sequences
            ]
        except TemplateFailure as failure:
            skipped[row] = f"the chat template fails ({failure})"
        except _NotText:
            skipped[row] = f"{choice.label} is neither text nor a conversation"
    if any("\ufffd" in text.text for text in texts):
        notes.append(_REPLACED)

    encoded: dict[int, list[list[int]]] = {text.row: [] for text in texts}
    for is_rendered in (False, True):
        alike = [text for text in texts if text.is_rendered == is_rendered]
        all_ids = _encode(tokenizer, [text.text for text in alike], not is_rendered)
        for text, ids in zip(alike, all_ids):
            encoded[text.row].append(ids)
    rows = {row: flatten(ids if ids[1:] else ids[0]) for row, ids in encoded.items()}
    content = from_lists(rows, count)
    if not tokenizer.gives_positions:
        content = content._replace(axes=[0] * count)
    return Chunk(
        count, choice.label, content, skipped=skipped, notes=notes, doubts=tokenizer.doubts
    )


def _encode(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Return each text's ids. A very long text is tokenised in pieces that end before a space."""
    if all(len(text) <= _PIECE_CHARACTERS for text in texts):
        return tokenizer.encode(texts, add_special_tokens)
    encoded = []
    for text in texts:
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = start + _PIECE_CHARACTERS
            if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
                end = space
            ids += tokenizer.encode([text[start:end]], add_special_tokens and not start)[0]
            start = end
        encoded.append(ids)
    return encoded


def _text_of(
    parts: list[Any], glue: str, tokenizer: Tokenizer, record: Mapping[str, Any], notes: list[str]
) -> tuple[str, bool]:
    """Return one sequence's text, and whether a chat template made it."""
    parts = [part for part in parts if part is not None]
    chats = [as_chat(part) for part in parts]
    if not any(chats):
        return glue.join(map(_plain_text, parts)), False
    said = {text for chat in chats for text in texts_in(chat)}
    messages: list[Message] = []
    for part, chat in zip(parts, chats):
        if chat:
            messages += chat
        elif part and _plain_text(part) not in said:  # a chat often repeats the prompt
            messages.append({"role": "user", "content": _plain_text(part)})
    if tokenizer.templates:
        return render_chat(tokenizer, messages, record), True
    notes.append(_NO_TEMPLATE)
    spoken = [{**message, "role": None} for message in messages]
    return "\n".join(texts_in(spoken)), False


def _plain_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    raise _NotText
