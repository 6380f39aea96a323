"""Regroup text into blocks of whole lines, and undo what terminals, collectors and web pages did to it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from .statements import last_break

LONGEST_LINE = 1 << 16
_BREAK_WINDOW = 4096

# The escape character itself is often spelled out, replaced or lost when a log is copied.
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[()][A-Z0-9])"
)
_SPELLED_COLOUR = re.compile(r"(?:\^\[|\\x1b|\\u001b|\\033|#033|[\ufffd\u241b\u2190])?\[\d{1,3}(?:;\d{1,3}){0,12}m")
_COLOUR_ENDING = re.compile(r"\[(?:0|39|00)m")
# Not every backslash-n: Windows paths hold "\native".
_SPELLED_NEWLINE = re.compile(r"\\n(?=[ \[/\"']|\.\./|\\n|Traceback|CUDA |[\w.]{0,100}(?:Error|Exception)\b)")
_COLLECTOR_RECORD = re.compile(r'^\{ ?"[^\n]*\}(?=[ ,]*$)', re.MULTILINE)
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE", "data", "exc_info", "exception")
_REPLACEMENTS = {
    "\x00": "",  # PowerShell's >> appends UTF-16 to a file of any encoding
    "\ufeff": "",
    "\u200b": "",
    "\xa0": " ",
    "\t": "    ",
    "\u201c": '"',
    "\u201d": '"',
    "\x85": "\n",
    "\u2028": "\n",
}
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&amp;": "&"}


def read_blocks(chunks: Iterable[str]) -> Iterator[str]:
    """Clean text that ends at a line's end, or between two statements of a very long line."""
    unfinished = ""
    for chunk in chunks:
        text = unfinished + chunk
        # A final carriage return may be half of a CRLF.
        end = resume = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        if len(text) - end > LONGEST_LINE:
            end = resume = last_break(text, len(text) - _BREAK_WINDOW)
            if not end:  # overlap, so that no phrase is cut in two
                end, resume = len(text), len(text) - _BREAK_WINDOW
        unfinished = text[resume:]
        if end:
            yield _clean(text[:end])
    yield _clean(unfinished)


def _clean(text: str) -> str:
    text = _plain_newlines(text)
    if "{" in text and '"' in text:
        text = _plain_newlines(_COLLECTOR_RECORD.sub(_message_of, text))
    if "\\" in text and "\\n" in text:
        text = _SPELLED_NEWLINE.sub("\n", text).replace('\\"', '"')
    if "#" in text:  # syslog and CloudWatch spell control characters in octal
        text = text.replace("#015", "\n").replace("#012", "\n").replace("#011", " ")
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    if "&" in text:
        for old, new in _ENTITIES.items():
            text = text.replace(old, new)
    if "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    if _COLOUR_ENDING.search(text):
        text = _SPELLED_COLOUR.sub("", text)
    return text


def _plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _message_of(record: re.Match[str]) -> str:
    """The text inside one line of a JSON log, such as Docker's."""
    line = record.group()
    if not any(f'"{key}"' in line for key in _MESSAGE_KEYS):
        return line
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return line
    messages = [fields[key].rstrip("\n") for key in _MESSAGE_KEYS if isinstance(fields.get(key), str)]
    return "\n".join(messages) or line
