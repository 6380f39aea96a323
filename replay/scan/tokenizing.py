"""Turn rows of raw text and conversations into the ids that the job's tokenizer gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .chat import Message, TemplateFailure, as_chat, texts_in
from .chunks import Chunk, flatten, from_lists
from .request import Choice, NoTokenizer, ScanRequest, TextReader, Unusable

_PIECE_CHARACTERS = 1 << 20  # a tokenizer takes hundreds of bytes of memory for each character
_NO_TEMPLATE = "The tokenizer has no chat template, so only the messages' own text was checked."
_JOINED = (
    "Text columns were joined by line breaks; what your code puts between them was not checked."
)
_REPLACED = "Some text holds U+FFFD. If that stands for bytes of another encoding, save the file as UTF-8 and scan again."


class _NotText(Exception):
    pass


class _Text(NamedTuple):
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
    """Return ``count`` rows as ids. ``samples`` has each row's values to join into each sequence."""
    if not request.criterion.reads_text:
        reason = "the capture does not show that this fault is in a tokenizer's output"
        remedy = "Scan the data that holds its numbers, or your DataLoader with crash.scan(loader)."
        raise Unusable(request.path, f"column {choice.label!r} holds text, and {reason}", remedy)
    try:
        return _tokenize(samples, records, count, choice, request.text_reader())
    except NoTokenizer as error:
        problem = f"column {choice.label!r} holds text, and {error}"
        raise Unusable(request.path, problem, error.remedy) from None


def _tokenize(
    samples: Mapping[int, list[list[Any]]],
    records: Mapping[int, Mapping[str, Any]],
    count: int,
    choice: Choice,
    reader: TextReader | None,
) -> Chunk:
    if reader is None:
        raise NoTokenizer("the capture holds no tokenizer")
    notes = {reader.note: None}
    skipped: dict[int, str] = {}
    texts: list[_Text] = []
    # TRL puts nothing between a prompt and its answer.
    glue = "" if choice.columns[0] == "prompt" else "\n"
    if glue and len(choice.sequences[0]) > 1:
        notes[_JOINED] = None
    for row, sequences in samples.items():
        try:
            texts += [
                _Text(row, *_text_of(parts, glue, reader, records[row], notes))
                for parts in sequences
            ]
        except TemplateFailure as failure:
            skipped[row] = f"the chat template fails ({failure})"
        except _NotText:
            skipped[row] = f"{choice.label} is neither text nor a conversation"
    if any("\ufffd" in text.text for text in texts):
        notes[_REPLACED] = None

    encoded: dict[int, list[list[int]]] = {text.row: [] for text in texts}
    for is_rendered in (False, True):
        alike = [text for text in texts if text.is_rendered == is_rendered]
        for text, ids in zip(
            alike, _encode(reader, [text.text for text in alike], not is_rendered)
        ):
            encoded[text.row].append(ids)
    rows = {row: flatten(ids if ids[1:] else ids[0]) for row, ids in encoded.items()}
    content = from_lists(rows, count)
    if not reader.gives_positions:
        content = content._replace(axes=[0] * count)
    doubts = (reader.doubt,) if reader.doubt else ()
    return Chunk(count, choice.label, content, skipped=skipped, notes=tuple(notes), doubts=doubts)


def _encode(reader: TextReader, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Return each text's ids. A very long text is tokenised in pieces that end before a space."""
    if all(len(text) <= _PIECE_CHARACTERS for text in texts):
        return reader.encode(texts, add_special_tokens)
    encoded = []
    for text in texts:
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = start + _PIECE_CHARACTERS
            if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
                end = space
            ids += reader.encode([text[start:end]], add_special_tokens and not start)[0]
            start = end
        encoded.append(ids)
    return encoded


def _text_of(
    parts: list[Any],
    glue: str,
    reader: TextReader,
    record: Mapping[str, Any],
    notes: dict[str, None],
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
        elif (
            part and _plain_text(part) not in said
        ):  # a prompt is often repeated in the conversation
            messages.append({"role": "user", "content": _plain_text(part)})
    rendered = reader.render(messages, record)
    if rendered is not None:
        return rendered, True
    notes[_NO_TEMPLATE] = None
    spoken = [
        {key: value for key, value in message.items() if key != "role"} for message in messages
    ]
    return "\n".join(texts_in(spoken)), False


def _plain_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    raise _NotText
