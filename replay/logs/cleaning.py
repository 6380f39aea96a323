"""Undo what terminals, collectors, editors and web pages did to a log's text."""

from __future__ import annotations

import re

# The escape character itself is often spelled out, replaced or lost when a log is copied.
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[()][A-Z0-9])"
)
_SPELLED_COLOUR = re.compile(
    r"(?:\^\[|\\x1b|\\u001b|\\033|#033|[\ufffd\u241b\u2190])?\[\d{1,3}(?:;\d{1,3}){0,12}m"
)
_COLOUR_ENDING = re.compile(r"\[(?:0|39|00)m")
# Not every backslash-n: Windows paths hold "\native", and an assert's condition may end in one.
_SPELLED_NEWLINE = re.compile(
    r"\\n(?=[ \[/']|\"(?!`? failed)|\.\./|\\n|Traceback|CUDA |[\w.]{0,100}(?:Error|Exception)\b)"
)
# Copied from an editor or a hosted notebook, paths and line numbers become Markdown links.
_LINK = re.compile(
    r"\[([^\[\]\n]{1,400})\]\([a-z][\w+.-]{1,40}:(?:[^()\s]|\([^()\s]{0,100}\)){0,2000}\)"
)
_HTML_TAG = re.compile(r"</?(?:a|b|code|div|font|pre|span)(?: [^<>\n]{0,2000})?>")
_HTML_BREAK = re.compile(r"<br ?/?>")
_CURLY_FILE = re.compile(r"File [\u201c\u201d]([^\u201c\u201d\n]{1,400})[\u201c\u201d]")
_RAY_REPEAT = re.compile(r" \[repeated \d{1,9}x across cluster\]")
_REPLACEMENTS = {
    "\x00": "",  # PowerShell's >> appends UTF-16 to a file of any encoding
    "\r\n": "\n",
    "\r": "\n",
    "\ufeff": "",
    "\u200b": "",
    "\xa0": " ",
    "\t": "    ",
    "\x85": "\n",
    "\u2028": "\n",
}
_OCTAL = {
    "#015": "\n",
    "#012": "\n",
    "#011": " ",
}  # as syslog and CloudWatch spell control characters
_ENTITIES = {
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&#34;": '"',
    "&#39;": "'",
    "&#x27;": "'",
    "&amp;": "&",
}


def clean(text: str) -> str:
    """Return the text as the job printed it, as far as that can be told. Each `if` only saves time."""
    if "\\" in text and "\\n" in text:
        text = _SPELLED_NEWLINE.sub("\n", text).replace('\\"', '"')
    if "#" in text:
        text = _replace(text, _OCTAL)
    text = _replace(text, _REPLACEMENTS)
    if "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    if _COLOUR_ENDING.search(text):
        text = _SPELLED_COLOUR.sub("", text)
    if "](" in text:
        text = _LINK.sub(r"\1", text)
    if "</" in text or "<br" in text:
        text = _HTML_TAG.sub("", _HTML_BREAK.sub("\n", text))
    if "&" in text:
        text = _replace(text, _ENTITIES)
    if "\u201d" in text:
        text = _CURLY_FILE.sub(r'File "\1"', text)
    if "across cluster" in text:
        text = _RAY_REPEAT.sub("", text)
    return text


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
