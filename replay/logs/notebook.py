"""Stream the cell outputs of a saved .ipynb. `json.load` would hold every embedded image in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

_OPENING = re.compile(r'\s*\{\s*"(?:cells|nbformat|nbformat_minor|metadata)"\s*:')
_NOTEBOOK_KEY = re.compile(r'"(?:cells|nbformat|kernelspec)"\s*:')
_PUNCTUATION = re.compile(r'[\[\]{}:"]')
_STRING_BODY = re.compile(r'[^"\\]*(?:\\(?:u[^"]{4}|[^u])[^"\\]*){0,4096}')
_LONGEST_ESCAPE = len(r"\u0000")
_TEXT_KEYS = ("text", "text/plain", "traceback")


def is_notebook(head: str) -> bool:
    return bool(_OPENING.match(head) and _NOTEBOOK_KEY.search(head))


def notebook_outputs(chunks: Iterable[str]) -> Iterator[str]:
    """What the cells printed and raised. Their code and Markdown may quote errors, so they are left out."""
    scanner = _OutputScanner()
    return ("".join(scanner.feed(chunk)) for chunk in chunks)


class _OutputScanner:
    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False
        self._string = ""  # only its start, which is enough to recognise a key
        self._key = ""
        self._depth = 0
        self._outputs_depth: int | None = None
        self._text_depth: int | None = None
        self._after_colon = False

    def feed(self, chunk: str) -> Iterator[str]:
        text, at = self._unread + chunk, 0
        self._unread = ""
        while at < len(text):
            if not self._in_string:
                mark = _PUNCTUATION.search(text, at)
                if mark is None:
                    return
                at = mark.end()
                yield self._punctuate(mark.group())
                continue
            body = _STRING_BODY.match(text, at)
            assert body is not None
            at = body.end()
            self._string = (self._string + body.group()[:32])[:32]
            wanted = self._text_depth is not None or (self._after_colon and self._at_text_key())
            if wanted:
                yield _unescape(body.group())
            if text.startswith('"', at):
                if wanted and (self._key == "traceback" or self._text_depth is None):
                    yield "\n"
                self._in_string = self._after_colon = False
                at += 1
            elif len(text) - at < _LONGEST_ESCAPE:
                self._unread = text[at:]
                return
            elif not body.group():
                at += 1  # a malformed escape

    def _at_text_key(self) -> bool:
        return self._outputs_depth is not None and self._key in _TEXT_KEYS

    def _punctuate(self, mark: str) -> str:
        """Follow the nesting, and return a line break where an output's text ends."""
        if mark == '"':
            self._in_string, self._string = True, ""
            return ""
        self._after_colon = mark == ":"
        if mark == ":":
            self._key = self._string
        elif mark in "[{":
            self._depth += 1
            if mark == "[" and self._at_text_key():
                self._text_depth = self._depth
            elif mark == "[" and self._key == "outputs" and self._outputs_depth is None:
                self._outputs_depth = self._depth
        else:
            closed, self._depth = self._depth, self._depth - 1
            if closed == self._outputs_depth:
                self._outputs_depth = None
            if closed == self._text_depth:
                self._text_depth = None
                return "\n"
        return ""


def _unescape(body: str) -> str:
    try:
        return str(json.loads(f'"{body}"', strict=False))
    except ValueError:
        return body
